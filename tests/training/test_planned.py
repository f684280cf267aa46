"""`train` on a data set. The runs start from the demo's model, which knows circles, squares and triangles."""

import shlex
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from draw_shapes import write_data_set
from support import DEMO, ROOT, assert_same, noise, write

import darknet_py as dn
from darknet_py.data.dataset import LabelledPictures
from darknet_py.model.graph import open_graph
from darknet_py.sections.net import NetOptions
from darknet_py.training.augmentation import WindowSamples, turned
from darknet_py.training.options import TrainingOptions
from darknet_py.training.pace import Pace
from darknet_py.training.update import Updater

MODEL = DEMO[:2]
pytestmark = pytest.mark.filterwarnings("ignore::darknet_py.DarknetWarning")


@pytest.fixture
def shapes():
    """A folder of drawn pictures, whose classes are in the model's order."""
    folder = write_data_set(Path("drawn"), 20).parent / "pictures"
    shutil.copy(DEMO[0].with_suffix(".names"), folder / "classes.txt")
    return shutil.move(folder, "shapes")


@pytest.fixture
def clock(monkeypatch):
    """The run's clock, on which each update takes `clock.step` seconds and nothing else takes any."""
    clock = SimpleNamespace(now=0, step=1)
    update = Updater.__call__

    def timed(*arguments):
        clock.now += clock.step
        return update(*arguments)

    stand_in = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    monkeypatch.setattr("darknet_py.training.update.Updater.__call__", timed)
    for module in ("pace", "trainer", "options"):
        monkeypatch.setattr(f"darknet_py.training.{module}.time", stand_in)
    return clock


def stop_at(iteration):
    def stop(update):
        if update.iteration == iteration:
            raise dn.StopTraining

    return stop


def test_a_run_ends_with_a_folder_that_the_other_commands_take(shapes, cli):
    said = cli("train", shapes, *MODEL, "--max-batches", 3, "--lr", 1e-6, "--size", "160x128", "--device", "cpu")
    assert "Adam at a rate of 1e-06" in said.stderr
    assert all(name in said.stdout for name in ("circle", "square", "triangle", "runs/shapes/report.html"))
    assert "poor" not in said.stdout  # the classes kept their outputs
    assert open_graph(Path("runs/shapes/model.cfg")).size == (160, 128)
    shutil.move("runs", "moved"), shutil.rmtree(shapes)
    line = shlex.split(said.stdout.splitlines()[-1].replace("runs/", "moved/"))
    assert "%" in cli(*line[1:]).stdout
    cli("map", "moved/shapes/model.data", "moved/shapes")


def test_the_summary_names_a_class_that_has_no_score(shapes):
    write(Path(shapes, "classes.txt"), "circle\nsquare\ntriangle\nstar\n")
    summary = str(dn.train(shapes, *MODEL, max_batches=1, device="cpu"))
    assert "no label in those pictures, and so no score: star." in summary


def test_a_second_run_never_takes_the_firsts_folder(shapes):
    options = {"max_batches": 1, "device": "cpu"}
    assert [dn.train(shapes, *MODEL, **options).folder.name for _ in range(2)] == ["shapes", "shapes-2"]
    with pytest.raises(dn.DarknetError, match="has a run already"):
        dn.train(shapes, *MODEL, out="runs/shapes", **options)
    with pytest.raises(dn.DarknetError, match="has finished"):
        dn.train(shapes, resume=True)


def test_a_run_never_hides_the_data_or_loses_a_file(shapes):
    options = {"max_batches": 1, "device": "cpu"}
    with pytest.raises(dn.DarknetError, match="holds the data set's pictures"):
        dn.train(shapes, *MODEL, out=shapes, **options)
    write(Path("mine/report.html"), "my own")
    with pytest.warns(dn.DarknetWarning, match="is kept as"):
        dn.train(shapes, *MODEL, out="mine", **options)
    assert Path("mine/report.old1.html").read_text() == "my own"
    shutil.rmtree("mine/backup")
    with pytest.raises(dn.DarknetError, match="has finished"):
        dn.train(shapes, *MODEL, out="mine", resume=True, max_batches=2)


def test_a_run_that_failed_at_its_start_is_planned_again_on_its_own_data_set(shapes):
    options = {"out": "run", "resume": True, "max_batches": 1, "device": "cpu"}
    with pytest.raises(dn.DarknetError, match="teacher"):
        dn.train(shapes, *MODEL, size=(16, 16), teacher="missing.cfg", **options)
    with pytest.raises(dn.DarknetError, match="is on the data set"):
        dn.train(shutil.copytree(shapes, "other"), *MODEL, **options)
    dn.train(shutil.move(shapes, "moved"), *MODEL, **options)
    assert min(open_graph(Path("run/model.cfg")).size) > 16


def test_a_missing_folder_and_a_lone_label_get_their_cause(shapes, cli):
    assert "no such folder" in cli("train", "shpaes", status=1).stderr
    for path in sorted(Path(shapes).glob("0*.txt"))[1:]:
        path.unlink()
    assert "label at least two" in cli("train", shapes, *MODEL, status=1).stderr
    assert not Path("runs").exists()


def test_new_classes_that_are_not_learned_yet_get_their_cause(shapes):
    write(Path(shapes, "classes.txt"), "ring\nbox\nwedge")
    assert "still learning after 1 update" in str(dn.train(shapes, *MODEL, max_batches=1, size=(16, 16), device="cpu"))


def test_the_schedule_follows_the_clock_and_a_resumed_run_keeps_its_time(shapes, clock):
    updates = []

    def slow_down(update):
        updates.append(update)
        clock.step = 1 if update.iteration < 5 else 4

    stopped = dn.train(shapes, *MODEL, minutes=2, device="cpu", on_update=stop_at(3))
    assert not (stopped.folder / "model.weights").exists()
    clock.now += 1000
    run = dn.train(shapes, resume=True, device="cpu", on_update=slow_down)
    assert (run.folder, updates[0].iteration) == (stopped.folder, 4)
    assert 105 < clock.now - 1000 <= 120
    assert updates[-1].rate == pytest.approx(run.network.graph.net.learning_rate_min)


def test_a_resumed_run_ends_with_the_same_weights(shapes):
    options = {"max_batches": 4, "seed": 0, "any_orientation": True, "device": "cpu"}
    whole = dn.train(shapes, *MODEL, out="whole", **options)
    dn.train(shapes, *MODEL, out="parts", on_update=stop_at(2), resume=True, **options)
    parts = dn.train(shapes, out="parts", resume=True, device="cpu")
    assert parts.weights.read_bytes() == whole.weights.read_bytes()


@pytest.mark.parametrize(("last_gain", "seconds", "length"), [(200, 1, 1.25 * 700), (9999, 1, 2000), (9999, 10, 359)])
def test_a_run_with_no_budget_ends_once_its_score_has_levelled_off_or_within_an_hour(last_gain, seconds, length, clock):
    pace = Pace(TrainingOptions("data", pace={"most": 2000}), NetOptions(max_batches=2000))
    last_scored = since_best = 0
    for iteration in count(1):
        clock.now += seconds
        pace.after_update(iteration, seconds)
        if pace.is_scoring_due(iteration, last_scored):
            last_scored = iteration
            since_best = 0 if iteration <= last_gain else since_best + 1
            pace.after_scoring(iteration, 0, since_best)
        if iteration >= pace.net.max_batches:
            break
    assert iteration == length


def test_a_class_that_has_no_label_is_found_as_before(shapes):
    for path in Path(shapes).glob("0*.txt"):
        write(path, "".join(line for line in path.read_text().splitlines(True) if not line.startswith("1 ")))
    run = dn.train(shapes, *MODEL, max_batches=20, lr=0.01, seed=0, device="cpu")
    before, after = (dn.Detector(*model)(DEMO[2])["square"] for model in (MODEL, [run.folder]))
    assert len(before)
    assert_same(after, before)


def test_the_classes_that_labelimg_starts_with_do_not_freeze_the_model(shapes):
    stock = ["dog", "person", "cat", "tv", "car", "meatballs", *"abcdefghi"]
    write(Path(shapes, "classes.txt"), "\n".join([*stock, "circle", "square", "triangle"]))
    for path in Path(shapes).glob("0*.txt"):
        write(path, "".join(f"{int(line[0]) + 15}{line[1:]}" for line in path.read_text().splitlines(True)))
    run = dn.train(shapes, *MODEL, old_names=["dog", "square", "triangle"], max_batches=1, device="cpu")
    assert len(run.network.graph.nodes) == len(open_graph(DEMO[0]).nodes)


def test_a_folder_for_each_class_trains_a_classifier_on_the_detectors_backbone(cli):
    for number in range(20):
        Path("pets", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"pets/{'ab'[number % 2]}/{number}.png", noise(seed=number) // (1, 1, 1 + 9 * (number % 2)))
    said = cli("train", "pets", *MODEL, "--max-batches", 30, "--size", 32, "--lr", 0.01, "--seed", 0, "--device", "cpu")
    assert "accuracy 100.0%" in said.stdout
    assert dn.Classifier("runs/pets")("pets/b/1.png").name == ["b", "a"]


def test_huge_pictures_are_cut_into_tiles(monkeypatch, cli):
    monkeypatch.setattr("darknet_py.data.planning._LARGEST_INPUT", 100)
    monkeypatch.setattr("darknet_py.data.planning._TILE_INPUT", 64)
    write(Path("huge/classes.txt"), "dot")
    for number in range(5):
        cv2.imwrite(f"huge/{number}.png", noise(128, 256, number))
        write(Path(f"huge/{number}.txt"), f"0 {96 / 256} {16 / 128} {28 / 256} {28 / 128}")
    cli("init", ROOT / "cfg" / "yolov4-tiny.cfg", "huge")
    labels = {path.name: path.read_text() for path in Path("project/pictures").glob("0_*.txt")}
    assert len(labels) == 8
    assert {name: text for name, text in labels.items() if text} == {"0_64_0.txt": "0 0.5 0.25 0.4375 0.4375\n"}
    assert "#trained_on_tiles_of=64" in Path("project/yolov4-tiny-custom.cfg").read_text().splitlines()

    cli("init", ROOT / "cfg" / "yolov4-tiny.cfg", "huge", "--out", "whole", "--size", 64)
    assert len(list(Path("whole/pictures").glob("*.txt"))) == 5


def test_a_data_file_takes_no_folder_and_needs_a_cfg(data, cli):
    assert "give a cfg" in cli("train", data, status=1).stderr
    assert "are for a data set" in cli("train", data, *MODEL, "--out", "run", status=1).stderr


@pytest.mark.parametrize("size", [(64, 32), (128, 96)])
def test_windows_and_turns_keep_a_box_on_its_object(size):
    picture = np.zeros((300, 400, 3), np.uint8)
    picture[100:140, 240:300] = 255
    cv2.imwrite("a.png", picture)
    graph = open_graph(DEMO[0])
    graph = graph.edited({graph.net_section.line: {"hue": 0, "saturation": 1, "exposure": 1, "mosaic": 0}})
    box = np.array([[0, 270 / 400, 120 / 300, 60 / 400, 40 / 300]], np.float32)
    samples = WindowSamples(graph, LabelledPictures.of(["a.png"], [box]))
    made = [turned(samples, size, np.random.default_rng(seed)) for seed in range(40)]
    assert sum(len(sample.truth) for sample in made) > 15
    for pixels, truth, _ in made:
        assert pixels.shape[1::-1] == size
        for _, x, y, width, height in truth * (1, *size, *size):
            rows, columns = np.nonzero(pixels[..., 0] > 160)
            white = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            assert white == pytest.approx((x - width / 2, y - height / 2, x + width / 2, y + height / 2), abs=1.1)
