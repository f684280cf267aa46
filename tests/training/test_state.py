"""The training state: what it takes for a run to continue from one."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import STORED, write

import darknet_py as dn
from darknet_py.base.files import sha256_of
from darknet_py.training.checkpoints import read_state


def rewrite(weights, trainer=(), arrays=()):
    with np.load(weights.with_suffix(".state")) as archive:
        about, stored = json.loads(archive["about"].item()), dict(archive)
    about["trainer"] |= trainer
    with weights.with_suffix(".state").open("wb") as file:
        np.savez_compressed(file, **stored | dict(arrays) | {"about": json.dumps(about)})


@pytest.mark.parametrize(
    "damage",
    [
        {"trainer": {"seed": "7"}},
        {"trainer": {"seed": -1}},
        {"trainer": {"last_scored": None}},
        {"trainer": {"average_loss": [1]}},
        {"trainer": {"setup": "none"}},
        {"arrays": {"momentum_buffer/0.weight": np.zeros(5, np.float32)}},
        {"arrays": {"momentum_buffer/0.weight": np.float32("nan")}},
    ],
)
def test_a_damaged_state_is_refused_with_the_way_on(damage, data, recipe):
    final = dn.train(data, recipe(), max_batches=1).weights
    rewrite(final, **damage)
    with pytest.raises(dn.DarknetError, match="delete it to go on from the weights alone"):
        dn.train(data, recipe(), final, backup="other")


def drop_a_picture(data):
    listed = data.parent / "train.txt"
    listed.write_text("\n".join(listed.read_text().splitlines()[1:]))


def move_a_label(data):
    Path((data.parent / "train.txt").read_text().split()[0]).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")


@pytest.mark.parametrize(
    ("edit", "keys", "flags", "changed"),
    [
        (drop_a_picture, {}, [], "the list of pictures, the labels"),
        (move_a_label, {}, [], "the labels"),
        (None, {"net": "adam=1"}, [], "adam (it was False)"),
        (None, {"head": "jitter=0.1"}, [], "the layers"),
        (None, {}, ["--seed", 2], "seed (it was 1)"),
    ],
)
def test_a_changed_run_is_not_called_exact(edit, keys, flags, changed, data, recipe, cli):
    final = dn.train(data, recipe(), max_batches=1, seed=1).weights
    if edit:
        edit(data)
    said = cli("train", data, recipe(**keys), final, "--backup", "other", "--max-batches", 2, *flags).stderr
    assert f"since this has changed: {changed}\n" in said
    assert "exactly" not in said


def test_only_a_run_that_is_known_to_be_the_same_is_called_exact(data, recipe, cli):
    data.write_text(f"{data.read_text()}saveweights = 1\n")
    first = dn.train(data, recipe(), max_batches=2).weights.with_name("toy_1.weights")
    again = ("train", data, recipe("# a comment"), first, "--max-batches", 2, "--backup")
    assert "continuing exactly" in cli(*again, "second").stderr
    longer = cli(*again, "longer", "--max-batches", 3).stderr
    assert "exactly" not in longer and "max_batches was 2" in longer
    rewrite(first, {"setup": {}})  # as in version 1
    assert "continuing from the training state" in cli(*again, "third").stderr


@pytest.fixture(params=[3, 4], ids="version {}".format)
def stored_run(request):
    """The command that resumes a stored run, with the data set that it had. tests/stored/README.md has its options."""
    for name in "ab":
        cv2.imwrite(f"{name}.png", np.arange(16 * 16 * 3).astype(np.uint8).reshape(16, 16, 3))
        write(Path(f"{name}.txt"), "0 0.5 0.5 0.25 0.5\n")
    write(Path("train.txt"), "a.png\nb.png\n")
    write(Path("a.data"), "classes=1\ntrain=train.txt\nbackup=.\n")
    shutil.copy(STORED / "state.cfg", "state.cfg")
    shutil.copy(STORED / "state-run.weights", "state_last.weights")
    shutil.copy(STORED / f"state-run-v{request.param}.state", "state_last.state")
    return "train", "a.data", "state.cfg", "--resume", "--device", "cpu"


def test_a_stored_run_resumes_exactly_with_its_options(stored_run, cli):
    said = cli(*stored_run).stderr
    assert "continuing exactly" in said
    assert "from iteration 2 to 4 on cpu, with seed 7" in said
    assert {"learning_rate=0.01", "width=32"} <= set(Path("state_used.cfg").read_text().split())


def test_a_stored_runs_weights_load_at_its_size(stored_run):
    assert dn.load("state.cfg", "state_last.weights", device="cpu").size == (32, 16)


def test_every_part_of_a_stored_runs_setup_is_still_compared(stored_run, cli):
    write(Path("train.txt"), "a.png\n")
    write(Path("state.cfg"), Path("state.cfg").read_text() + "jitter=0.1\n")
    flags = "--batch=4 --subdivisions=2 --lr=0.02 --size=16 --freeze=1 --precision=bf16 --sparsity=0 --seed=8"
    said = cli(*stored_run, *flags.split(), "--teacher=state.cfg", "--teacher-weights=state_last.weights").stderr
    changed = said.partition("since this has changed: ")[2].splitlines()[0]
    assert set(changed.split(", ")) == {
        "batch (it was 2)", "subdivisions (it was 1)", "learning_rate (it was 0.01)", "size (it was 32x16)",
        "freeze (it was 0)", "precision (it was fp32)", "sparsity (it was 0.01)", "seed (it was 7)",
        "the layers", "the list of pictures", "the labels", "the teacher",
    }  # fmt: skip


def test_no_key_of_a_stored_setup_has_been_renamed(stored_run, cli):
    """A key that only the stored state has is never compared, and nothing would say so."""
    last = Path("state_last.weights")
    stored = read_state(last, sha256_of(last)).trainer.setup
    cli(*stored_run)
    assert stored.keys() <= read_state(last, sha256_of(last)).trainer.setup.keys()


def test_a_state_from_before_version_3_recalls_its_batch_size_and_length():
    old = {"seed": 7, "options": "--batch 8 --subdivisions 2 --size 64x32", "setup": {"max_batches": "90"}}
    with Path("a.state").open("wb") as file:
        np.savez(file, about=json.dumps({"version": 2, "weights_sha256": "0", "counters": old}))
    given = read_state(Path("a.weights"), "0").trainer.given
    assert given == {"batch": 8, "subdivisions": 2, "size": [64, 32], "max_batches": 90, "map": False}
