"""Whole runs."""

import csv
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from draw_shapes import NAMES, draw
from support import ROOT, long_but, skip_if_a_gpu_emulates, start, tolerates_warnings, write

import darknet_py as dn
from darknet_py.base.files import sha256_of
from darknet_py.training.checkpoints import read_state

BUSY = "mosaic=1\nhue=0.1\nadam=1\nema_alpha=0.9\nresize_step=8\n"
DETECTORS = [path.stem for path in sorted((ROOT / "cfg").glob("yolov*.cfg"))]


def floats(path):
    return np.fromfile(path, "<f4", offset=20)


def seed_of(weights):
    return read_state(weights, sha256_of(weights)).trainer.seed


def saving_every(data, updates):
    data.write_text(f"{data.read_text()}savelast = {updates}\n")


def test_a_run_writes_cs_files(data, recipe, cli, real_chart):
    data.write_text(f"{data.read_text()}savelast = 2\nsaveweights = 3\n")
    cfg = recipe("ema_alpha=0.9", name="toy.v2.cfg")
    cli("train", data, cfg, "--map", "--show-images", "aug")
    backup = data.parent / "backup"
    weights = [f"toy_{label}.weights" for label in ("3", "best", "ema", "final", "last")]
    assert sorted(path.name for path in backup.glob("*.weights")) == weights
    assert dn.load(cfg, backup / "toy_final.weights").seen == 16
    assert (backup / "chart.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader((backup / "toy.csv").read_text().splitlines()))
    assert [(row["iteration"], bool(row["score"])) for row in rows] == [("1", 0), ("2", 0), ("3", 0), ("4", 1)]
    assert len(list(Path("aug").glob("*.jpg"))) == 4


def test_workers_change_nothing(data, recipe):
    runs = [
        dn.train(data, recipe(BUSY, head="random=1"), seed=1, workers=n, backup=f"run{n}", device="cpu") for n in (0, 2)
    ]
    assert runs[0].weights.read_bytes() == runs[1].weights.read_bytes()


@pytest.mark.parametrize(
    "number", long_but([signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP], signal.SIGKILL)
)
def test_a_stopped_run_continues_to_the_same_bytes(number, data, recipe):
    cfg = recipe(f"{BUSY}max_batches=60", first="dont_update=40", head="random=1")
    cfg.write_text(cfg.read_text().replace("leaky\n", "leaky\n[dropout]\n"))
    saving_every(data, 5 if number == signal.SIGKILL else 1000)
    whole = dn.train(data, cfg, seed=3, backup="whole", device="cpu")
    with start(
        "train", data, cfg, "--seed", 3, "--backup", "parts", "--device", "cpu", "--workers", 1, start_new_session=True
    ) as run:
        while not run.stderr.readline().startswith("12/60"):
            assert run.poll() is None
        os.killpg(run.pid, number)
        run.communicate()
    assert run.returncode == (-number if number == signal.SIGKILL else 130)
    continued = dn.train(data, cfg, "parts/toy_last.weights", backup="parts", device="cpu")
    assert continued.weights.read_bytes() == whole.weights.read_bytes()
    assert continued.loss == whole.loss
    assert len(Path("parts/toy.csv").read_text().splitlines()) == 61


def test_a_full_disk_loses_no_checkpoint(data, recipe, real_chart):
    saving_every(data, 2)
    before, limits = {}, resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(update):
        if update.iteration == 2:
            before.update({path: path.read_bytes() for path in Path("backup").glob("toy_*")})
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    try:
        with (
            pytest.warns(dn.DarknetWarning, match="cannot write"),
            pytest.raises(dn.DarknetError, match=r"toy_last\.weights: cannot write"),
        ):
            dn.train(data, recipe(), backup="backup", on_update=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(before) == 4
    assert {
        path: path.read_bytes() for path in Path("backup").iterdir() if path.suffix not in (".csv", ".lock")
    } == before


def test_a_kill_between_the_weights_and_the_state_loses_nothing(data, recipe):
    first, second = (dn.train(data, recipe(), seed=seed, backup=f"run{seed}").weights for seed in (1, 2))
    shutil.copy(second.with_suffix(".state"), first.with_suffix(".state-new"))
    assert seed_of(first) == 1
    shutil.copy(second, first)
    assert seed_of(first) == 2


def test_a_diverged_run_names_its_iteration_and_pictures(data, recipe):
    saving_every(data, 1)
    cfg = recipe("learning_rate=1000000\nmax_batches=50")
    with pytest.raises(dn.DarknetError, match=r"(?s)no longer finite at iteration \d+.*\.jpg"):
        dn.train(data, cfg, seed=0, backup="backup")
    assert dn.load(cfg, "backup/toy_last.weights").seen > 0


def test_finished_weights_need_clear_and_are_kept(data, recipe):
    final = dn.train(data, recipe()).weights
    before = final.read_bytes()
    with pytest.raises(dn.DarknetError, match="use clear=True"):
        dn.train(data, recipe(), final)
    with pytest.warns(dn.DarknetWarning, match="are kept in"):
        dn.train(data, recipe(), final, clear=True)
    assert (final.parent / "toy.old1" / final.name).read_bytes() == before != final.read_bytes()


def test_two_runs_share_a_folder_only_under_different_names(data, recipe):
    others = []

    def start_others(update):
        if update.iteration == 1:
            with pytest.raises(dn.DarknetError, match=r"another run is writing .*toy_\*\.weights"):
                dn.train(data, recipe(name="toy.v2.cfg"), backup=Path("backup").absolute())
            others.append(dn.train(data, recipe(name="other.cfg"), backup="backup"))

    first = dn.train(data, recipe(), backup="backup", on_update=start_others)
    assert [run.weights.name for run in (first, *others)] == ["toy_final.weights", "other_final.weights"]


@tolerates_warnings
def test_a_best_that_the_state_does_not_know_is_kept(data, recipe):
    first = dn.train(data, recipe(), backup="backup", map=True)
    dn.train(data, recipe(), first.weights, backup="backup", map=True, max_batches=5)
    assert not Path("backup/toy.old1/toy_best.weights").exists()
    write(first.best, b"a later and better model")
    dn.train(data, recipe(), first.weights, backup="backup", map=True, max_batches=6)
    assert Path("backup/toy.old2/toy_best.weights").read_bytes() == b"a later and better model"
    assert dn.train(data, recipe(), first.weights, backup="other", map=True, max_batches=7).best.exists()


def test_a_state_serves_only_the_same_network_and_batch(data, recipe):
    final = dn.train(data, cfg := recipe()).weights
    with pytest.warns(dn.DarknetWarning, match=r"has changed: batch \(it was 4\)"):
        dn.train(data, cfg, final, batch=8, backup="larger")
    write(cfg, cfg.read_text().replace("classes=3", "classes=4").replace("filters=16", "filters=18"))
    write(data.parent / "shapes.names", "a\nb\nc\nd")
    with pytest.warns(dn.DarknetWarning, match=r"trained for 3 classes|no example"):
        assert dn.train(data, cfg, final, backup="wider").network.seen == 16


def test_a_lack_of_gpu_memory_names_the_options(data, recipe, monkeypatch):
    monkeypatch.setattr(dn.Network, "forward", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(dn.DarknetError, match="raise subdivisions"):
        dn.train(data, recipe())


def test_init_refuses_a_base_that_cannot_be_trained(data, recipe, cli):
    arguments = data.parent / "pictures", "--names", data.parent / "shapes.names"
    assert "cannot train with track" in cli("init", recipe("track=1"), *arguments, status=1).stderr


def test_a_backbone_or_another_class_count_is_a_start(data, recipe, model, tmp_path):
    cfg, old = recipe("learning_rate=0"), dn.load(*model, device="cpu")
    with pytest.warns(dn.DarknetWarning, match="trained for 2 classes, not 3"):
        new = dn.train(data, cfg, model[1], device="cpu").network
    backbone = write(tmp_path / "toy.conv.1", model[1].read_bytes()[: 20 + 4 * 124])
    for network in (new, dn.train(data, cfg, backbone, clear=True, backup="other", device="cpu").network):
        assert torch.equal(network.layers[0].weight, old.layers[0].weight)
        assert 0.9 < network.layers[1].weight.abs().max() / (2 / 64) ** 0.5 <= 1
        assert not network.layers[1].bias.any()


@tolerates_warnings
@pytest.mark.parametrize(
    ("net", "head", "message"),
    [
        ("batch=1\nsubdivisions=1", "", "batch=1 is for testing"),
        ("policy=steps", "", "needs steps"),
        ("policy=cosine", "", "policy=cosine"),
        ("track=1", "", "cannot train with track"),
        ("", "[lstm]", r"runs \[lstm\] but does not train"),
        ("", "[contrastive]", r"runs \[contrastive\] but does not train"),
        ("", "[conv]\nxnor=1\nsize=3\npad=1", "runs xnor layers but does not train"),
        ("subdivisions=4", "[connected]\nbatch_normalize=1", "nothing to normalise"),
        ("", "counters_per_class=1,2", "2 numbers for 3 classes"),
    ],
)
def test_a_bad_recipe_stops_the_run_before_it_starts(net, head, message, data, recipe):
    with pytest.raises(dn.DarknetError, match=message):
        dn.train(data, recipe(net, head=head))
    assert not (data.parent / "backup").exists()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near_fp32(precision, data, recipe, device):
    skip_if_a_gpu_emulates(precision, device)
    runs = [dn.train(data, recipe(), seed=0, precision=p, backup=p, device=device) for p in ("fp32", precision)]
    np.testing.assert_allclose(*(floats(run.weights) for run in runs), atol=2e-3)
    assert runs[0].weights.read_bytes() != runs[1].weights.read_bytes()


def test_a_plain_pytorch_loop_learns():
    net = dn.load(ROOT / "darknet_py" / "_demo" / "shapes.cfg", size=(64, 48), device="cpu").train()
    drawn = [draw(np.random.default_rng(seed), NAMES, (64, 48), (0.3, 0.5)) for seed in range(4)]
    x = torch.tensor(np.stack([picture for picture, _ in drawn])).permute(0, 3, 1, 2) / 255
    truth = torch.tensor([[image, *label] for image, (_, labels) in enumerate(drawn) for label in labels])
    optimizer, losses = torch.optim.SGD(net.parameters(), lr=0.005, momentum=0.9), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(net.loss(net(x), truth))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


@tolerates_warnings
@pytest.mark.parametrize("name", long_but(DETECTORS, "yolov4-tiny", "yolov2-tiny", slow=["yolov1", "yolov3-spp"]))
def test_each_bundled_detector_trains(name, data, cli):
    cli("init", name, data.parent / "pictures", "--names", data.parent / "shapes.names")
    options = {"max_batches": 2, "batch": 2, "subdivisions": 1, "size": None if "v1" in name else (64, 64)}
    run = dn.train("project/obj.data", f"project/{name}-custom.cfg", **options)
    assert run.network.seen == 4
    assert run.loss > 0
    shutil.rmtree("project")


def test_the_demo_finds_the_three_shapes(cli):
    result = cli("demo")
    assert "This is a demo" in result.stderr
    assert sorted(line.split()[0] for line in result.stdout.splitlines()[1:]) == list(NAMES)
    assert sum(path.stat().st_size for path in (ROOT / "darknet_py" / "_demo").iterdir()) < 1_000_000
