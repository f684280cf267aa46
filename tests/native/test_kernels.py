"""The generated code against what C computed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from manual import example
from native_support import LACKING, SUPPORTED, assert_matches_c, on_every_target
from support import ROOT, recording, shared, tolerates_warnings, write

from darknet_py.base.errors import UnsuitedError
from darknet_py.layers.elementwise import make_activation
from darknet_py.media.resize import fitted
from darknet_py.model.graph import open_graph
from darknet_py.native import lowering, self_test
from darknet_py.native.kernels.convolution import Convolution
from darknet_py.native.kernels.kernel import ACTIVATIONS, Kernel
from darknet_py.native.plan import make_plan
from darknet_py.native.program import Picture, Program
from darknet_py.native.targets import TARGETS

pytestmark = tolerates_warnings


@on_every_target
@pytest.mark.parametrize("name", SUPPORTED)
def test_layers_match_c(name, target):
    def run(model, x):
        return Program(make_plan(model.graph, target), model.weights.complete_layers(model.graph))(x)

    assert_matches_c(name, run)


@pytest.mark.parametrize("name", LACKING)
def test_a_layer_with_no_kernel_is_named(name):
    with pytest.raises(UnsuitedError, match=rf"lacks .*{LACKING[name]}.*, which layer \d"):
        make_plan(open_graph(recording("layers", name)[0]), TARGETS["avx2"])


@pytest.mark.parametrize("cfg", sorted((ROOT / "cfg").glob("*.cfg")), ids=lambda path: path.stem)
def test_every_bundled_cfg_has_work_for_16_threads(cfg, monkeypatch, request):
    """With 16 threads, a stage takes as long as the thread with the most tasks."""
    if cfg.stem == "yolo-fastest-1.1":
        request.applymarker(pytest.mark.xfail(reason="it reaches 11.8, as its maps have few rows", strict=True))
    if cfg.stem == "yolo9000":
        monkeypatch.chdir(shared("cfg/alexeyab"))  # for its tree
    plan = make_plan(open_graph(cfg), TARGETS["avx2"], threads=16)
    work = np.array([sum(operation.kernel.multiplications for operation in stage) for stage in plan.operations])
    tasks = np.array([plan.tasks(stage) for stage in plan.stages])
    assert work.sum() / (work / tasks * np.ceil(tasks / 16)).sum() > 12


@on_every_target
@pytest.mark.parametrize("vectors", [5, 7])
def test_a_prime_number_of_vectors_on_a_tiny_map(vectors, target, tmp_path):
    filters = vectors * target.lanes
    text = f"[net] width=2 height=2 channels=16 [conv] filters={filters} size=3 pad=1 activation=linear"
    graph = open_graph(write(tmp_path / "a.cfg", text.replace(" ", "\n")))
    x, weight, bias = torch.randn(16, 2, 2), torch.randn(filters, 16, 3, 3) / 12, torch.randn(filters)
    program = Program(make_plan(graph, target), [{"weight": weight.numpy(), "bias": bias.numpy()}])
    [output] = program(x.permute(1, 2, 0).numpy())
    np.testing.assert_allclose(output, torch.conv2d(x, weight, bias, padding=1).permute(1, 2, 0), atol=1e-5)


@on_every_target
def test_the_self_tests_network_matches_c(target):
    np.testing.assert_allclose(self_test.run(target)[0], self_test.EXPECTED, atol=1e-5)


@pytest.mark.parametrize("name", TARGETS)
def test_the_self_test_uses_every_kernel(name):
    kinds = {*Kernel.__subclasses__(), *Convolution.__subclasses__()} - {Convolution}
    assert {type(function.kernel) for function in make_plan(self_test.graph(), TARGETS[name]).functions} == kinds


@on_every_target
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_resize_is_the_numpy_one(channels, target):
    random = np.random.default_rng(channels)
    for size in (1, 1), (7, 40), (33, 18):
        graph = open_graph(write(Path("a.cfg"), f"[net]\nwidth=1\nheight=1\nchannels={channels}\n[avgpool]"), size)
        program = Program(make_plan(graph, target, outputs=[-1]), [])
        for shape in [(1, 1), (9, 1), (1, 9), (2, 2), size[::-1], (5, size[0]), *random.integers(1, 70, (15, 2))]:
            pixels = random.integers(0, 256, (*shape, channels), np.uint8)[:, ::-1]
            for fit in ("stretch", "letterbox", "crop"):
                np.testing.assert_allclose(program(Picture(pixels, fit))[0], fitted(pixels, size, fit), atol=1e-5)


def program_of(tmp_path, sections, target):
    graph = open_graph(write(tmp_path / "a.cfg", f"[net]\nwidth=8\nheight=8\nchannels=17\n{sections}"))
    return Program(make_plan(graph, target), [])


@on_every_target
@pytest.mark.parametrize(
    "section", ["[maxpool]\nsize=3\nstride=1", "[maxpool]\nsize=5\nstride=1", "[maxpool]\nmaxpool_depth=1"]
)
def test_a_maximum_keeps_nan(section, target, tmp_path):
    program = program_of(tmp_path, section, target)
    for place in [(0, 0, 0), (4, 3, 8), (7, 7, 16)]:
        x = np.ones((8, 8, 17), np.float32)
        x[place] = np.nan
        assert np.isnan(program(x)[0][place[:2]]).any()


@on_every_target
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_keeps_nan_and_holds_at_the_extremes(activation, target, tmp_path):
    cfg = write(tmp_path / "a.cfg", f"[net]\nwidth=1\nheight=1\nchannels=1\n[conv]\nactivation={activation}")
    graph = open_graph(cfg)
    layers = [{"weight": np.ones(1, np.float32), "bias": np.zeros(1, np.float32)}]
    program = Program(make_plan(graph, target), layers)
    assert np.isnan(program([[[np.nan]]])[0]).all()
    values = torch.tensor([-1e4, -100, -30, -3, -0.4, 0.3, 1.5, 3, 30, 100, 1e4])
    ours = [program([[[value]]])[0].item() for value in values.tolist()]
    np.testing.assert_allclose(ours, make_activation(activation)(values), rtol=1e-5, atol=1e-5)


@on_every_target
def test_the_manuals_kernel(target, tmp_path, monkeypatch):
    """It stands in for [batchnorm] here, with that layer's scale as its gain."""
    manual = {"__package__": Kernel.__module__.rpartition(".")[0], "__name__": Kernel.__module__}
    exec(example("native/kernels/gain.py").replace('"weight"', '"scale"'), manual)
    monkeypatch.setitem(lowering._LOWERINGS, "batchnorm", manual["lower_gain"])
    graph = open_graph(write(tmp_path / "a.cfg", "[net]\nwidth=2\nheight=3\nchannels=19\n[batchnorm]"))
    [output] = Program(make_plan(graph, target), [{"scale": np.arange(19)}])(np.full((3, 2, 19), 2))
    assert (output == 2 * np.arange(19)).all()
