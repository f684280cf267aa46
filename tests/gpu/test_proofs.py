"""A device is checked against the CPU."""

import os
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import DEMO, assert_same, write

import darknet_py as dn
from darknet_py.network import devices


def wrong(*names, factor=1.5):
    """A kernel in which these operations give every other channel too large."""

    def kernel(name, args, result):
        if name in names:
            for tensor in result if isinstance(result, tuple) else [result]:
                if tensor is not None:
                    tensor[(slice(None),) * (tensor.dim() > 1) + (slice(None, None, 2),)] *= factor
        return result

    return kernel


def without_convolutions(name, args, result):
    if name == "conv2d":
        raise RuntimeError("no engine\nand advice on debugging")
    return result


def is_checked(caplog, job):
    caplog.clear()
    with caplog.at_level("INFO"):
        job()
    return "against the CPU" in caplog.text


@pytest.mark.parametrize("gpu", ["cuda", "mps"], indirect=True)
def test_load_gives_way_or_says_what_differed(gpu, monkeypatch):
    gpu.kernel = wrong("convolution", factor=1.001)
    with pytest.warns(dn.DarknetWarning, match="^the CPU is used, since the forward pass of .*shapes.cfg is wrong on"):
        assert dn.load(*DEMO[:2]).layers[0].weight.is_cpu
    with pytest.raises(dn.DarknetError, match=r"the output of layer 7 .* differs from the CPU's by 0\.\d+%"):
        dn.load(*DEMO[:2], device=gpu.kind)
    monkeypatch.setenv("DARKNET_PY_TRUST_DEVICE", "1")
    assert dn.load(*DEMO[:2]).layers[0].weight.device == gpu.device


def test_load_draws_the_same_values_as_on_a_cpu(gpu):
    drawn = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(1)
        drawn.append((dn.load(DEMO[0], device=device).cpu().state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*drawn, rtol=0, atol=0)


def test_a_pass_is_remembered_for_the_model_the_device_the_driver_and_torch(gpu, model, caplog, monkeypatch):
    def load():
        devices._passed.clear()  # as in a new process
        dn.load(*model)

    driver = write(Path("bin/nvidia-smi"), "#!/bin/sh\necho 999.1")
    driver.chmod(0o755)
    changes = [
        lambda: None,
        lambda: dn.load(model[0], device="cpu").save_weights(model[1]),
        lambda: write(model[0], model[0].read_text().replace("leaky", "relu")),
        lambda: setattr(gpu, "name", f"{gpu.name} Ti"),
        lambda: monkeypatch.setenv("PATH", f"{driver.parent.absolute()}{os.pathsep}{os.environ['PATH']}"),
        lambda: monkeypatch.setattr(torch, "__version__", "9.9"),
    ]
    for change in changes:
        change()
        devices._nvidia_driver.cache_clear()
        assert [is_checked(caplog, load) for _ in range(2)] == [True, False]
    devices._nvidia_driver.cache_clear()


@pytest.mark.parametrize(
    ("kernel", "precision", "message"),
    [
        (wrong("conv2d"), "fp32", "the output of layer 7 .* differs"),
        (wrong("conv2d"), "bf16", "the output of layer 7 .* differs.*Try fp32"),
        (wrong("conv2d", factor=1e9), "fp16", "the output of layer 7 .* is not finite"),
        (wrong("flip"), "tf32", "the resized picture differs"),
        (wrong("exp"), "fp32", "the decoding of the boxes differs"),
        (without_convolutions, "fp32", "fails on cuda in fp32: no engine$"),
    ],
)
def test_a_detector_gives_way_or_says_what_differed(kernel, precision, message, gpu):
    gpu.kernel = kernel
    with pytest.warns(dn.DarknetWarning, match=f"^the CPU is used.*{message}"):
        detector = dn.Detector(*DEMO[:2], precision=precision)
    assert detector.engine == "native"
    assert_same(detector(DEMO[2]), dn.Detector(*DEMO[:2], device="cpu")(DEMO[2]))
    with pytest.raises(dn.DarknetError, match=message):
        dn.Detector(*DEMO[:2], precision=precision, device="cuda")


@pytest.mark.parametrize("gpu", ["cuda", "mps"], indirect=True)
def test_a_device_that_fails_when_there_is_no_candidate_is_noticed(gpu):
    def kernel(name, args, result):
        if name == "exp" and not result.numel():
            raise RuntimeError("Placeholder tensor is empty!")
        return result

    gpu.kernel = kernel
    with pytest.raises(dn.DarknetError, match="tensor is empty"):
        dn.Detector(*DEMO[:2], device=gpu.kind)


def test_a_replay_that_reads_a_stale_input_is_noticed(gpu):
    gpu.kernel = lambda name, args, result: (
        result.zero_() if name == "copy_" and result.is_contiguous() and gpu.graphs else result
    )
    with pytest.raises(dn.DarknetError, match="the output of layer 7"):
        dn.Detector(*DEMO[:2], device="cuda")


def test_each_precision_is_proven_once_even_with_no_cache(gpu, caplog, monkeypatch):
    monkeypatch.setenv("DARKNET_PY_CACHE", str(DEMO[0] / "unwritable"))
    state = torch.get_rng_state()
    checked = [is_checked(caplog, partial(dn.Detector, *DEMO[:2], precision=name)) for name in ("fp32", "fp16") * 2]
    assert checked == [True, True, False, False]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("operation", "precision", "message"),
    [
        ("native_batch_norm", "fp32", "the output of layer 0"),
        ("native_batch_norm_backward", "fp32", "the gradient of layer 0"),
        ("native_batch_norm_backward", "bf16", "the gradient of layer 0"),
        ("convolution_backward", "fp16", "the gradient of layer 1"),
        ("sigmoid", "fp32", "the loss"),
    ],
)
def test_training_gives_way_or_says_what_differed(operation, precision, message, gpu, data, recipe):
    gpu.kernel, options = wrong(operation, factor=2), {"seed": 0, "workers": 0}
    with pytest.raises(dn.DarknetError, match=f"training of .*toy.cfg is wrong on cuda in {precision}: {message}"):
        dn.train(data, recipe(), device="cuda", precision=precision, backup="named", **options)
    assert not Path("named").exists()
    with pytest.warns(dn.DarknetWarning, match=f"^the CPU is used.*{message}"):
        run = dn.train(data, recipe(), precision=precision, backup="picked", **options)
    assert run.weights.read_bytes() == dn.train(data, recipe(), device="cpu", **options).weights.read_bytes()


def test_the_check_changes_nothing_in_the_run(gpu, data, recipe, caplog):
    def train():
        runs.append(dn.train(data, cfg, seed=0, workers=0, backup=f"run{len(runs)}").weights.read_bytes())

    cfg, runs, state = recipe(), [], torch.get_rng_state()
    write(cfg, cfg.read_text().replace("leaky\n", "leaky\n[dropout]\n"))
    assert [is_checked(caplog, train) for _ in range(2)] == [True, False]
    assert runs[0] == runs[1]
    assert torch.equal(state, torch.get_rng_state())


def test_a_cudnn_that_cannot_tell_its_version_gives_way(gpu, monkeypatch):
    monkeypatch.setattr(
        torch.backends.cudnn, "version", Mock(side_effect=RuntimeError("cuDNN version incompatibility"))
    )
    with pytest.warns(dn.DarknetWarning, match="^the CPU is used.*cuDNN version incompatibility"):
        assert dn.Detector(*DEMO[:2]).engine == "native"


def test_lack_of_memory_is_not_taken_for_a_wrong_device(gpu):
    gpu.most_pictures = 0
    with pytest.raises(MemoryError, match=r"too little memory for checking .* on cuda; use a smaller size"):
        dn.Detector(*DEMO[:2])


@pytest.mark.parametrize("value", [0, float("nan")])
def test_a_check_that_could_show_nothing_is_not_remembered(value, gpu):
    gpu.kernel, blank = wrong("conv2d"), dn.load(*DEMO[:2], device="cpu").requires_grad_(False)
    for tensor in blank.parameters():
        tensor.fill_(value)
    dn.Detector(blank, device="cuda")
    with pytest.raises(dn.DarknetError, match="differs from the CPU's"):
        dn.Detector(dn.load(*DEMO[:2], device="cpu"), device="cuda")


def test_a_kernel_that_is_wrong_only_in_a_batch_is_noticed(gpu):
    def wrong_after_the_first(name, args, result):
        if name == "conv2d":
            result[1:] *= 1.5
        return result

    gpu.kernel = wrong_after_the_first
    with pytest.raises(dn.DarknetError, match="the output of layer 7"):
        dn.Detector(*DEMO[:2], device="cuda")


def test_wrong_running_statistics_are_noticed(gpu, data, recipe):
    def spoil_the_mean(name, args, result):
        if name == "native_batch_norm" and args[3] is not None:
            args[3].fill_(7)
        return result

    gpu.kernel = spoil_the_mean
    with pytest.raises(dn.DarknetError, match="the running mean or variance of layer 0"):
        dn.train(data, recipe(), device="cuda", workers=0)
