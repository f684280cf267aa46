"""The simulated GPU itself: the other tests mean something only if it notices what a real one would."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def test_tensors_stay_on_the_device_through_views_gradients_and_threads(gpu):
    layer = torch.nn.Conv2d(1, 1, 1).to("cuda")
    output = ThreadPoolExecutor(1).submit(layer, torch.ones(1, 1, 2, 2, device="cuda")).result()
    output[0].sum().backward()
    assert {output.device, layer.weight.grad.device, output[0].new_zeros(1).device} == {gpu.device}
    assert output.cpu().device == torch.ones(1).device == torch.device("cpu")


def test_devices_do_not_mix(gpu):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2, device="cuda").numpy()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("job", "counts"),
    [
        (lambda x: x * 2 + torch.arange(3, device="cuda"), {}),
        (lambda x: torch.ones(3).to("cuda", non_blocking=True), {"uploads": 1}),
        (lambda x: torch.ones(3).to(x), {"uploads": 1, "waits": 1}),
        (lambda x: x.new_tensor([1, 2]), {"uploads": 1, "waits": 1}),
        (lambda x: x[[0, 2]], {"uploads": 1, "waits": 1}),
        (lambda x: x.cpu(), {"downloads": 1, "waits": 1}),
        (lambda x: x.tolist(), {"downloads": 1, "waits": 1}),
        (lambda x: (bool(x[0]), float(x[0]), x[x > 0], x.nonzero(as_tuple=True)), {"waits": 4}),
    ],
)
def test_transfers_and_waits_are_counted(job, counts, mode, gpu):
    with mode():
        job(torch.ones(3, device="cuda"))
    assert gpu.counts == counts
