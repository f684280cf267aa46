"""Several runs in one backup folder, and what the folder tells of the weights in it."""

import itertools
import shutil
from pathlib import Path

import pytest
from draw_shapes import NAMES, write_data_set
from support import tolerates_warnings, write

import darknet_py as dn
from darknet_py.model.model import open_trained_model

pytestmark = tolerates_warnings

BACKUP = Path("backup")


def contents(folder):
    """The files of a folder, but for locks and for what was set aside."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if ".old" not in name}


def stop(_):
    raise dn.StopTraining


@pytest.fixture
def train(data, recipe):
    data.write_text(f"{data.read_text()}saveweights = 2\n")
    cfg = recipe("ema_alpha=0.9")

    def run(weights=None, cfg=cfg, data=data, **options):
        return dn.train(data, cfg, weights, backup=BACKUP, device="cpu", **options)

    return run


@pytest.fixture
def earlier(train):
    """The files of a finished run with every kind of file, but for the shared chart."""
    train(map=True, seed=1)
    write(BACKUP / "tensorboard/toy/events", "events")
    for name in ("chart.png", "chart_toy.png"):
        write(BACKUP / name, "the first chart")
    files = contents(BACKUP)
    del files["chart.png"]
    assert {"toy_best.weights", "toy_ema.weights", "toy_2.state", "toy_used.names", "toy.csv"} <= files.keys()
    return files


def test_a_second_run_sets_the_first_aside_whole(earlier, train, recipe):
    others = [write(BACKUP / name, name) for name in ("toy_2_last.weights", "toy2.csv", "toy_mine.weights")]
    train(cfg=recipe(name="toy.v2.cfg"), seed=1, max_batches=1)
    assert contents(BACKUP / "toy.old1") == earlier
    assert not any((BACKUP / f"toy_{label}.weights").exists() for label in ("best", "ema", "2"))
    assert all(path.read_text() == path.name for path in others)


def test_a_kill_at_any_move_leaves_the_next_run_to_finish(earlier, train, monkeypatch):
    move = shutil.move
    calls = itertools.count()

    def die_at_every_other(source, target):
        if next(calls) % 2:
            raise SystemExit
        move(source, target)

    monkeypatch.setattr(shutil, "move", die_at_every_other)
    for _ in range(len(earlier) - 1):
        with pytest.raises(SystemExit):
            train()
        assert not (BACKUP / "toy_last.weights").exists()
    train(max_batches=1)
    assert contents(BACKUP / "toy.old1") == earlier


@pytest.mark.parametrize("label", ["last", "best"])
def test_the_given_weights_stay(label, earlier, train):
    given = BACKUP / f"toy_{label}.weights"

    def look(_):
        assert given.read_bytes() == earlier[given.name]
        assert not (BACKUP / "toy_last.state").exists()
        raise dn.StopTraining

    train(given.absolute(), clear=True, on_update=look)
    assert contents(BACKUP / "toy.old1") == earlier
    assert train(given, clear=True, resume=True).iterations == 4
    assert given.exists()
    assert not (BACKUP / "toy.old2").exists()


def test_cs_run_is_set_aside_and_the_chart_stays_with_its_own_name(train):
    left = {name: name.encode() for name in ("toy_1000.weights", "toy_best.weights", "toy_last.weights")}
    for name, content in left.items():
        write(BACKUP / name, content)
    write(BACKUP / "chart.png", "toy's chart")
    train(cfg=shutil.copy("toy.cfg", "other.cfg"), max_batches=1)
    assert left.items() <= contents(BACKUP).items()
    train(max_batches=1)
    assert contents(BACKUP / "toy.old1") == left | {"chart_toy.png": b"toy's chart"}


def test_a_continued_run_is_not_an_earlier_one(train, model):
    train(model[1], clear=True, map=True, on_update=stop)
    train(model[1], clear=True, resume=True, on_update=stop)
    train(BACKUP / "toy_last.weights", map=True, on_update=stop)
    assert train(model[1], clear=True, resume=True, on_update=stop).iterations == 4
    assert not list(BACKUP.glob("*.old*"))


def test_going_back_to_a_checkpoint_keeps_what_came_after(earlier, train):
    train(BACKUP / "toy_2.weights", lr=0.5, on_update=stop)
    kept = contents(BACKUP / "toy.old1")
    assert kept == {name: content for name, content in earlier.items() if not name.startswith(("toy_2", "tensor"))}
    assert len((BACKUP / "toy.csv").read_text().splitlines()) == 1 + 3


@pytest.mark.parametrize("change", ["a larger batch", "a spreadsheet"])
def test_a_log_that_would_lose_rows_is_kept(change, earlier, train):
    log = BACKUP / "toy.csv"
    if change == "a spreadsheet":
        write(log, log.read_text().replace(",", ";"))
    before = log.read_bytes()
    train(resume=True, max_batches=5, batch=8 if change == "a larger batch" else 4)
    assert (BACKUP / "toy.old1/toy.csv").read_bytes() == before


def test_resume_never_takes_up_another_experiment(train, recipe, model, tmp_path):
    train(on_update=stop)
    second = recipe("learning_rate=0.002", name="toy.v2.cfg")
    with pytest.raises(dn.DarknetError, match=r"another experiment, with the cfg .*toy\.cfg"):
        train(cfg=second, resume=True)
    with pytest.raises(dn.DarknetError, match="another experiment, with the data"):
        train(data=write_data_set(tmp_path / "more", 20, size=(48, 48)), resume=True)
    assert train(model[1], resume=True, on_update=stop).iterations == 1
    assert train(cfg=second, clear=True, resume=True, on_update=stop).iterations == 1
    assert train(cfg=shutil.copy(second, "toy.v3.cfg"), resume=True, on_update=stop).iterations == 2


def test_weights_run_as_they_were_trained(train, data, cli):
    train(map=True, size=(64, 32), set={"letter_box": 1})
    final = BACKUP / "toy_final.weights"
    for label in ("final", "best", "ema", "2"):
        network = dn.load("toy.cfg", BACKUP / f"toy_{label}.weights", device="cpu")
        assert (network.size, network.graph.net.letter_box) == ((64, 32), True)
    engine = "--engine", "torch"
    scored = cli("map", data, "toy.cfg", final, *engine)
    assert "trained at 64x32" in scored.stderr
    assert scored.stdout == cli("map", data, BACKUP / "toy_used.cfg", final, *engine).stdout
    assert "trained at" not in cli("detector", "map", data, "toy.cfg", final).stderr
    assert open_trained_model("toy.cfg", final, (96, 96)).graph.size == (96, 96)
    assert open_trained_model(BACKUP / "toy_used.cfg", final).names(None) == list(NAMES)
    edited = write(Path("edited.cfg"), Path("toy.cfg").read_text().replace("width=32", "width=96"))
    assert open_trained_model(edited, final).graph.size == (96, 32)
    assert "toy_used.cfg; and toy_2.weights" in cli("map", data, BACKUP, status=1).stderr


def test_the_size_goes_with_the_weights_and_not_with_their_name(train):
    best = train(map=True, size=(64, 32)).best
    final = train(best, clear=True, size=(64, 64)).weights
    assert [open_trained_model("toy.cfg", each).graph.size for each in (best, final)] == [(64, 32), (64, 64)]
    dn.load("toy.cfg", device="cpu").save_weights(final)  # as C would
    assert open_trained_model("toy.cfg", final).graph.size == (32, 32)
