"""How the maps lie in memory on each kind of device."""

import pytest
import torch
from support import noise, write

import darknet_py as dn

WATCHED = {"conv2d", "convolution", "convolution_backward", "native_batch_norm", "native_batch_norm_backward"}


def contiguity_of_maps(gpu):
    """A set that will get, for each map that a convolution or a batch norm reads, whether it is contiguous."""
    seen = set()

    def watch(name, args, result):
        if name in WATCHED:
            seen.update(x.is_contiguous() for x in args[:2] if getattr(x, "ndim", 0) == 4 and x.shape[2] > 4)
        return result

    gpu.kernel = watch
    return seen


@pytest.mark.parametrize("gpu", ["mps"], indirect=True)
def test_mps_gets_only_contiguous_maps(gpu, data, recipe):
    cfg = recipe()
    write(cfg, cfg.read_text().replace("leaky\n", "leaky\n[route]\nlayers=-1\ngroups=2\ngroup_id=1\n"))
    seen = contiguity_of_maps(gpu)
    net = dn.train(data, cfg, size=(64, 64), workers=0).network
    list(dn.Detector(net).stream([noise()] * 2, batch=2))
    permuted = torch.rand(2, 64, 64, 3, device="mps").permute(0, 3, 1, 2)
    net.loss(net.train()(permuted), torch.zeros(0, 6)).backward()
    assert seen == {True}


@pytest.mark.parametrize(("precision", "is_contiguous"), [("fp32", True), ("fp16", False)])
def test_cuda_is_channels_last_only_for_its_tensor_cores(precision, is_contiguous, gpu, data, recipe):
    seen = contiguity_of_maps(gpu)
    net = dn.train(data, recipe(), precision=precision, workers=0).network
    dn.Detector(net, precision=precision)(noise())
    assert seen == {is_contiguous}
