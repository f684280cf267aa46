"""A run's CSV log and chart, which people open in other programs while the run needs them."""

import csv
import re
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from support import write

import darknet_py as dn
from darknet_py.network.network import summed_loss
from darknet_py.training.logs import TrainingLog, read_log
from darknet_py.training.options import Update
from darknet_py.training.update import Updater

pytestmark = pytest.mark.usefixtures("real_chart")

HEADER = "iteration,max_batches,loss,average_loss,rate,seconds,seen,score"
ROWS = ["1,4,2.5,2.5,1e-05,0.25,4,", "2,4,1.5,2.4,0.001,0.25,8,0.5"]
CLEAN = "\r\n".join([HEADER, *ROWS, ""])
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",").replace("e-05", ",00E-05")
ADDED = "3,4,0.5,2.25,0.001,0.25,12,"
LOG = Path("toy.csv")
OWN_CHART = Path("chart_toy.png")


def continue_log(content):
    LOG.write_bytes(content)
    logger = TrainingLog(LOG, Path("chart.png"), 2, own_chart=OWN_CHART)
    logger.add(Update(3, 4, 0.5, 2.25, 0.001, 0.25, 12, None))
    logger.draw()
    return LOG.read_text().splitlines()


def test_a_log_goes_on_after_the_checkpoints_row():
    assert continue_log(f"{CLEAN}3,4,9,9,0.001,0.25,12,\r\n".encode("utf-8-sig")) == [HEADER, *ROWS, ADDED]
    assert read_log(LOG)[1]


@pytest.mark.parametrize(
    ("saved", "rows"),
    [
        (EUROPEAN, []),
        (CLEAN.replace(",8,", ',"8,000",'), ROWS[:1]),
        (CLEAN.replace("\r\n", ",my note\r\n"), []),
        (f"{CLEAN}the mean,,2", ROWS),
        (f"{CLEAN},,2,,,,,", ROWS),
        ("PK\x03\x04 a workbook", []),
    ],
    ids=["semicolons", "thousands", "a column added", "a row added", "a row with no iteration", "a workbook"],
)
def test_a_log_that_cannot_be_read_back_whole_is_known_as_such(saved, rows):
    assert not read_log(write(LOG, saved.encode()))[1]
    assert continue_log(saved.encode()) == [HEADER, *rows, ADDED]


def test_a_column_that_the_run_no_longer_writes_stays():
    saved = f"{HEADER},ap 0 cat\r\n{ROWS[0]},0.5\r\n"
    assert continue_log(saved.encode()) == [f"{HEADER},ap 0 cat", f"{ROWS[0]},0.5", f"{ADDED},"]


def test_a_log_or_chart_that_cannot_be_written_is_only_a_warning(data, recipe):
    log = Path("backup/toy.csv")

    def hold_the_log_for_two_updates(update):
        if update.iteration == 1:
            log.rename("held.csv")
            log.mkdir()
        elif update.iteration == 3:
            log.rmdir()
            Path("held.csv").rename(log)

    with pytest.warns(dn.DarknetWarning, match="Training goes on") as warned:
        run = dn.train(
            data, recipe(), backup="backup", chart=data / "chart.png", on_update=hold_the_log_for_two_updates
        )
    assert [Path(str(each.message).partition(": ")[0]).name for each in warned] == ["toy.csv", "chart.png"]
    assert run.weights.exists()
    assert [line[0] for line in log.read_text().splitlines()[1:]] == ["1", "2", "3", "4"]


def test_a_log_with_emptied_cells_is_still_charted():
    LOG.write_text(f"{HEADER}\n1,,,,,,,\n{ROWS[1]}")
    TrainingLog(LOG, Path("chart.png"), 2, own_chart=OWN_CHART).draw()
    assert Path("chart.png").exists()


@pytest.mark.parametrize("as_darknet", [False, True])
def test_a_flat_run_is_printed_and_charted_as_flat(as_darknet, data, recipe, cli, monkeypatch):
    """The first loss is 1,001 and all others are 1, so C's average after n updates is 1 + 1000 * 0.9 ** (n - 1)."""
    charts, real = [], Updater.__call__

    def update(updater, iteration, mini_batches):
        real(updater, iteration, mini_batches)
        return 1.0 if iteration else 1001.0

    monkeypatch.setattr(Updater, "__call__", update)
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: (charts.append(figure), Path(path).touch()))
    said = cli(*["detector"] * as_darknet, "train", data, recipe("max_batches=20"))
    drawn = charts[-1].axes[0].lines[0].get_xydata()
    if as_darknet:
        assert " 3: 1.000000, 811.000000 avg loss" in said.stdout
        assert drawn[2] == pytest.approx([3, 811])
    else:
        assert re.findall(r"/20: loss ([\d.]+)", said.stderr) == ["1"] * 10
        assert drawn.tolist() == [[1.5, 501], *([middle + 0.5, 1] for middle in range(3, 20, 2))]


def test_an_older_log_gains_the_new_columns():
    LOG.write_text(CLEAN)
    TrainingLog(LOG, Path("chart.png"), 2, own_chart=OWN_CHART, classes=['=a;"b"', "_$猫$"]).draw()
    header = f"{HEADER},box_loss,objectness_loss,class_loss,ap 0 =a b,ap 1 _$猫$"
    assert LOG.read_text("utf-8").splitlines() == [header, *(f"{row},,,,," for row in ROWS)]
    assert sorted(path.name for path in Path().iterdir()) == ["chart.png", "chart_toy.png", "toy.csv"]


def test_the_log_and_tensorboard_have_the_parts_of_the_loss_and_each_classs_ap(data, recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    dn.train(data, recipe(), map=True, tensorboard=True, backup=".")
    *_, last = csv.DictReader(LOG.read_text().splitlines())
    parts = [float(last[f"{part}_loss"]) for part in ("box", "objectness", "class")]
    ap = [float(value) for column, value in last.items() if column.startswith("ap ")]
    assert (sum(parts), sum(ap) / 3) == pytest.approx((float(last["loss"]), float(last["score"])))
    events = EventAccumulator("tensorboard/toy").Reload()
    assert [events.Scalars(tag)[-1].value for tag in ("loss/box", "ap/0 circle")] == pytest.approx([parts[0], ap[0]])


@pytest.mark.parametrize("head", ["yolo", "region"])
def test_a_picture_with_no_object_costs_only_objectness(head, recipe):
    net = dn.load(
        write(recipe(), recipe().read_text().replace("[yolo]", f"[{head}]").replace("mask=", "#")), device="cpu"
    )
    net.seen = 20_000  # until 12,800, [region] pulls every box toward its anchor
    _, (box, objectness, classes) = summed_loss(net, net(torch.rand(1, 3, 32, 32)), torch.empty(0, 6), None)
    assert (box, classes) == (0, 0) and objectness > 0
