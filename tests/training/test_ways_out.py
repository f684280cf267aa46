"""Runs that end badly."""

import itertools
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
from support import write

import darknet_py as dn
from darknet_py.training import update as updating

SCRIPT = """
import multiprocessing, pathlib, sys
import darknet_py as dn

def lose_the_pictures(update):
    for picture in pathlib.Path(sys.argv[1]).parent.rglob("*.jpg"):
        picture.unlink()

multiprocessing.set_start_method(sys.argv[3], force=True)
dn.train(*sys.argv[1:3], workers=2, max_batches=50, backup="backup", device="cpu", on_update=lose_the_pictures)
"""


def last_line_of_script(*arguments):
    command = [sys.executable, write(Path("script.py"), SCRIPT), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stderr.splitlines()[-1]


@pytest.mark.long
def test_the_process_ends_after_an_error_in_a_worker(data, recipe):
    assert "cannot read it: No such file" in last_line_of_script(data, recipe(), "fork")


@pytest.mark.long
def test_a_script_with_no_main_guard_is_told_so_before_anything_is_written(data, recipe):
    said = last_line_of_script(data, recipe(), "spawn")
    assert "DarknetError" in said
    assert 'if __name__ == "__main__"' in said
    assert not Path("backup").exists()


def test_no_worker_outlives_a_run_that_fails(data, recipe):
    def lose_the_pictures(_):
        for picture in data.parent.rglob("*.jpg"):
            picture.unlink()

    with pytest.raises(dn.DarknetError, match="No such file") as _held_with_its_traceback:
        dn.train(data, recipe(), workers=2, max_batches=50, on_update=lose_the_pictures)
    assert multiprocessing.active_children() == []


def test_last_is_written_at_the_end(data, recipe):
    final = dn.train(data, recipe()).weights
    assert final.with_name("toy_last.weights").read_bytes()[-500:] == final.read_bytes()[-500:]  # past the statistics


def test_a_failure_half_way_through_an_update_saves_the_one_before(data, recipe, monkeypatch):
    whole = dn.train(data, recipe(), seed=1, backup="whole", device="cpu")
    calls, loss = itertools.count(1), updating.summed_loss

    def fail_in_the_third_update(*arguments, **options):
        if next(calls) == 6:  # after both of its forward passes, which have moved batch norm's statistics
            raise ZeroDivisionError
        return loss(*arguments, **options)

    monkeypatch.setattr(updating, "summed_loss", fail_in_the_third_update)
    with pytest.raises(ZeroDivisionError):
        dn.train(data, recipe(), seed=1, backup="parts", device="cpu")
    assert dn.load(recipe(), "parts/toy_last.weights").seen == 8
    continued = dn.train(data, recipe(), "parts/toy_last.weights", backup="parts", device="cpu")
    assert continued.weights.read_bytes() == whole.weights.read_bytes()


@pytest.mark.parametrize(
    ("accident", "message"), [("delete", "No such file"), pytest.param("kill", "has died", marks=pytest.mark.long)]
)
def test_a_deleted_picture_or_a_killed_worker_loses_no_update(accident, message, data, recipe):
    done = []

    def have_it(update):
        done.append(update.seen)
        if update.iteration == 2 and accident == "kill":
            multiprocessing.active_children()[0].kill()
        elif update.iteration == 2:
            for picture in data.parent.rglob("*.jpg"):
                picture.unlink()

    with pytest.raises(dn.DarknetError, match=message):
        dn.train(data, recipe(), workers=2 * (accident == "kill"), max_batches=50, backup="backup", on_update=have_it)
    assert dn.load(recipe(), "backup/toy_last.weights").seen == done[-1]


def test_a_diverged_run_does_not_save(data, recipe):
    with pytest.raises(dn.DarknetError, match="no longer finite"):
        dn.train(data, recipe("learning_rate=1000000\nmax_batches=50"), seed=0, backup="backup")
    assert not list(Path("backup").glob("*.weights"))


def test_a_failure_of_the_last_scoring_still_leaves_the_final_weights(data, recipe):
    def lose_a_scored_picture(update):
        (data.parent / "pictures" / "00000.jpg").unlink(missing_ok=True)

    with pytest.raises(dn.DarknetError, match=r"00000\.jpg"):
        dn.train(data, cfg := recipe(), map=True, backup="backup", on_update=lose_a_scored_picture)
    assert dn.load(cfg, "backup/toy_final.weights").seen == 4 * 4
