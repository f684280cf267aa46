"""Generated code checks no bounds. So they are proved, and random graphs run between pages that may not be touched."""

import ctypes
import mmap
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from native_support import on_every_target
from support import DEMO, tolerates_warnings, write

import darknet_py as dn
from darknet_py.model.graph import open_graph
from darknet_py.native import operations
from darknet_py.native.kernels.fitting import Fitting
from darknet_py.native.kernels.winograd import Winograd
from darknet_py.native.plan import Buffer, OutOfBoundsError, make_plan, write_module
from darknet_py.native.program import Picture, Program
from darknet_py.native.targets import TARGETS
from darknet_py.network.load import NetworkWeights


def guarded(at_the_end):
    """An allocator whose arrays each lie right against a page that ends the process if it is touched."""

    def allocate(length):
        size = -(-4 * length // mmap.PAGESIZE) * mmap.PAGESIZE
        block = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        for guard in (0, mmap.PAGESIZE + size):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
        start = mmap.PAGESIZE + (size - 4 * length if at_the_end else 0)
        return block[start : start + 4 * length].view(np.float32)

    return lambda lengths: list(map(allocate, lengths))


def random_section(pick, layers):
    def earlier():
        return pick(range(max(layers, 1)))

    activation = f"activation={pick(['linear', 'leaky', 'mish', 'swish', 'logistic'])}"
    filters, size, stride = pick([1, 3, 8, 16, 20, 32, 48, 70]), pick([1, 2, 3, 5]), pick([1, 1, 2, 3])
    whole_vectors = pick([4, 8, 16]) * pick(range(1, 12))  # on some target, so that Winograd's method is considered
    return pick([
        f"[conv] filters={filters} size={size} stride={stride} pad={pick([0, 1, 1])} {activation}",
        f"[conv] filters={filters} size={size} stride_x={stride} stride_y=1 padding={pick([0, 1, 3])} {activation}",
        f"[conv] filters={whole_vectors} size=3 pad=1 batch_normalize=1 {activation}",
        f"[conv] filters={pick([16, 21])} stride={pick([1, 4, 16])} [conv] filters={whole_vectors} size=3 pad=1",
        f"[conv] filters={pick([16, 32, 64])} size=3 pad=1 {activation} [shortcut] from={earlier()} {activation}",
        f"[conv] filters={filters} size=3 pad=1 dilation={pick([2, 3])} {activation}",
        f"[conv] filters={filters} groups={pick([2, 4, filters])} size={size} stride={stride} pad=1 {activation}",
        f"[conv] filters=24 [conv] filters=24 groups=24 size={size} pad=1 stride={stride} [conv] filters={filters}",
        f"[conv] filters={filters} size=3 stride=2 pad=1 antialiasing={pick([1, 2])} {activation}",
        f"[maxpool] size={pick([2, 3, 5, 9])} stride={stride}",
        f"[local_avgpool] size={pick([2, 3, 5])} stride={stride}",
        f"[route] layers={earlier()}",
        f"[route] layers=-1,{earlier()}",
        f"[route] layers={earlier()},-1,{earlier()}",
        f"[route] layers=-1 groups=2 group_id={pick([0, 1])}",
        f"[shortcut] from={earlier()} {activation}",
        f"[shortcut] from={earlier()},{earlier()} weights_type=per_channel weights_normalization=softmax",
        f"[sam] from={earlier()}",
        f"[avgpool] [scale_channels] from={layers - 1}",
        f"[upsample] stride={pick([2, -2])}",
        f"[{pick(['reorg', 'reorg3d'])}] stride=2",
        "[batchnorm]",
    ])  # fmt: skip


def random_cfg(seed, path):
    """Sections are added at random, and those that do not fit are dropped."""
    pick = random.Random(seed).choice
    text, layers = f"[net] width={pick(range(1, 34))} height={pick(range(1, 26))} channels={pick([1, 3, 16, 21])}", 0
    while layers < 9:
        longer = f"{text} {random_section(pick, layers)}"
        try:
            layers, text = len(open_graph(write(path, longer.replace(" ", "\n"))).nodes), longer
        except dn.DarknetError:
            continue
    return write(path, text.replace(" ", "\n"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@tolerates_warnings
@on_every_target
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 100))])
def test_a_random_graph_stays_in_its_buffers_and_gives_the_same_bits_on_any_threads(
    seed, target, tmp_path, monkeypatch
):
    # In float32, BLAS rounds Winograd's filters differently for each size of block. The generated code must not.
    transform = Winograd.transform.fget
    monkeypatch.setattr(Winograd, "transform", property(lambda kernel: transform(kernel).astype(np.float64)))
    if seed % 2:
        monkeypatch.setattr(operations, "_LARGE_MAP", 0)  # so that these small maps are fused too
    net = dn.load(random_cfg(seed, tmp_path / "random.cfg"), device="cpu").requires_grad_(False)
    for name, tensor in net.named_parameters():
        if name.endswith("bias"):
            tensor.uniform_(-0.5, 0.5)
    x = torch.rand(1, *net.graph.input_shape)
    picture = x[0].permute(1, 2, 0).numpy()
    outputs = []
    for threads, at_the_end in [(1, False), (2, True), (5, False)]:
        program = Program(
            make_plan(net.graph, target, threads), NetworkWeights(net).complete_layers(net.graph), guarded(at_the_end)
        )
        program(picture * np.nan)  # which must leave no trace
        outputs += program(picture)
    [expected] = net(x)
    np.testing.assert_allclose(outputs[0], expected[0].permute(1, 2, 0), rtol=1e-4, atol=1e-4)
    assert outputs[0].tobytes() == outputs[1].tobytes() == outputs[2].tobytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@on_every_target
@pytest.mark.parametrize("at_the_end", [False, True])
def test_the_resize_reads_nothing_beside_the_picture(at_the_end, target):
    program = Program(make_plan(open_graph(DEMO[0]), target, outputs=[-1]), [], guarded(at_the_end))
    for shape in (4, 1, 3), (1, 4, 3), (2, 2, 3), (300, 7, 3), (7, 300, 3), (4, open_graph(DEMO[0]).size[0], 3):
        [floats] = guarded(at_the_end)([int(np.prod(shape)) // 4])
        for fit in ("stretch", "crop"):
            assert not program(Picture(floats.view(np.uint8).reshape(shape), fit))[0].any()


@tolerates_warnings
def test_many_more_random_graphs_have_a_plan_on_every_target(tmp_path):
    for seed in range(100, 140):
        graph = open_graph(random_cfg(seed, tmp_path / "random.cfg"))
        for target in TARGETS.values():
            assert make_plan(graph, target, threads=1 + seed % 4).stages


def test_a_plan_with_a_buffer_too_small_is_never_compiled():
    plan = make_plan(open_graph(DEMO[0]), TARGETS["avx2"])
    for argument in (0, 2, 3):  # the weights, the output and the input
        buffers, number = list(plan.buffers), plan.stages[1][0].arguments[argument].buffer
        buffers[number] = Buffer(buffers[number].floats * 9 // 10)
        with pytest.raises(OutOfBoundsError):
            write_module(replace(plan, buffers=buffers))


@pytest.mark.parametrize("place", [lambda n: n, lambda n: n % 2, lambda n: n.at_least(0)])
def test_an_index_of_unknown_range_is_never_compiled(place, monkeypatch):
    """As in C, the remainder of an integer that may be negative may be negative too."""

    def write_kernel(self, code, given):
        unknown = code.call("i64", "random")
        (given.inputs[0].origin + place(unknown)).load(1)

    monkeypatch.setattr(Fitting, "write", write_kernel)
    with pytest.raises(OutOfBoundsError):
        write_module(make_plan(open_graph(DEMO[0]), TARGETS["avx2"]))
