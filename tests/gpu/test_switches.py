"""torch's process-wide switches, which our calls set and restore."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from support import python

from darknet_py.layers.backends import computing_in

CUDA = torch.device("cuda")
SCRIPT = """
import torch
from darknet_py.layers.backends import computing_in
backends, cudnn = torch.backends, torch.backends.cudnn

def behaviour():
    "What each switch says, and whether it follows the program's next choice."
    seen, before = [], backends.fp32_precision
    for backends.fp32_precision in (before, "ieee", "tf32", before):
        switches = cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv
        seen.append([switch.fp32_precision for switch in switches])
    return seen

for choice in ["pass", "cudnn.allow_tf32 = True", "cudnn.allow_tf32 = False", "backends.fp32_precision = 'ieee'"]:
    exec(choice)
    before = behaviour()
    for precision in ("fp32", "tf32", "fp16"):
        with computing_in(precision, torch.device("cuda")):
            print(cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision, end=" ")
        print(behaviour() == before)
"""


def test_the_default_and_the_programs_own_choices_are_restored():
    """It takes a new process, since exporting has changed the default in this one."""
    assert python(SCRIPT).stdout == "ieee ieee True\ntf32 ieee True\nieee ieee True\n" * 4


def test_a_thread_never_computes_in_anothers_precision():
    def look(precision):
        with computing_in(precision, CUDA), computing_in("fp32", CUDA):
            threading.Event().wait(0.001)
            return torch.backends.cudnn.conv.fp32_precision

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(look, ["fp32", "fp32", "tf32"] * 30)) == ["ieee", "ieee", "tf32"] * 30
