"""The loss of several heads at once."""

import pytest
import torch
from support import write
from torch.utils._python_dispatch import TorchDispatchMode

import darknet_py as dn

MASKS = ["mask=3,4\nscale_x_y=1.05", "mask=1,2,3\nscale_x_y=1.2", "mask=0\nrandom=1"]


class CountingOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


def test_the_loss_takes_few_operations():
    net = dn.load("yolov4-tiny", device="cpu", size=(64, 64))
    outputs, truth = net(torch.rand(2, 3, 64, 64)), torch.tensor([[1, 0, 0.5, 0.5, 0.2, 0.3]])
    with CountingOperations() as counting:
        net.loss(outputs, truth)
    assert 100 < counting.count <= 360


def network(tmp_path, section, keys, chosen):
    """The chosen ones of three heads, which have grids of 8x4, 4x2 and 2x1."""
    text = "[net]\nwidth=16\nheight=8\nchannels=3\n[maxpool]\n"
    for index in chosen:
        filters = (MASKS[index].split()[0].count(",") + 1) * (8 if section == "yolo" else 12)
        text += f"[route]\nlayers=0\n[conv]\nfilters={filters}\nstride={2 << index}\n"
        text += f"[{section}]\nclasses=3\nnum=5\nanchors=1,1,3,2,2,5,7,4,12,7\n{MASKS[index]}\n{keys[index]}\n"
    return dn.load(write(tmp_path / "heads.cfg", text), device="cpu")


@pytest.mark.parametrize("section", ["yolo", "Gaussian_yolo"])
@pytest.mark.parametrize(
    "keys",
    [
        [""] * 3,
        ["iou_loss=ciou\niou_thresh=0.2\nmax_delta=2"] * 3,
        ["iou_loss=giou\ntruth_thresh=0.3\nobjectness_smooth=1\ncounters_per_class=1,2,5\ndelta_normalizer=2"] * 3,
        ["iou_loss=iou\nobj_normalizer=4", "iou_loss=iou", "iou_loss=iou"],
    ],
)
def test_heads_together_learn_what_each_learns_alone(section, keys, tmp_path):
    """A head on its own is held to C's recordings in test_heads.py."""
    net = network(tmp_path, section, keys, range(3))
    maps = [torch.randn(3, *head.shape, requires_grad=True) for head in net.graph.heads]
    truth = torch.cat([torch.randint(2, (20, 1)), torch.randint(3, (20, 1)), 0.02 + 0.9 * torch.rand(20, 4)], dim=1)
    alone = sum(network(tmp_path, section, keys, [index]).loss([maps[index]], truth) for index in range(3))
    together = net.loss(maps, truth)
    torch.testing.assert_close(together, alone / 3)
    torch.testing.assert_close(torch.autograd.grad(together, maps), torch.autograd.grad(alone, maps))
