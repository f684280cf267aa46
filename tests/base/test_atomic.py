"""Files are written whole or not at all."""

import os

from support import python, write

from darknet_py.base.outputs import atomic, remove_abandoned

KILLED_WHILE_WRITING = """
import os, pathlib
from darknet_py.base.outputs import atomic, scratch_folder
with atomic(pathlib.Path("out/a.json")) as file, scratch_folder(pathlib.Path("out")) as folder:
    file.write_text("[")
    (folder / "a.onnx").touch()
    os.kill(os.getpid(), 9)
"""


def test_the_next_writer_deletes_what_a_killed_one_left(tmp_path):
    python(KILLED_WHILE_WRITING)
    assert len(os.listdir("out")) == 2
    with atomic(tmp_path / "out" / "b.json") as file:
        file.write_text("[]")
        remove_abandoned(tmp_path / "out")  # which must spare a writer that lives
    assert os.listdir("out") == ["b.json"]


def test_scratch_files_of_unknown_writers_go_after_a_day_and_other_files_stay(tmp_path):
    for name in (".partial-0123456789ab.weights", ".partial-notes.txt"):
        os.utime(write(tmp_path / name, ""), (0, 0))
    write(tmp_path / ".partial-ba9876543210.weights", "")
    remove_abandoned(tmp_path)
    assert sorted(os.listdir()) == [".partial-ba9876543210.weights", ".partial-notes.txt"]
