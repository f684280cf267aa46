"""Files are written whole or not at all."""

import os
import time

from support import python, write

from darknet_py.base.outputs import atomic, remove_abandoned

KILLED_WHILE_WRITING = """
import os, pathlib
from darknet_py.base.outputs import atomic, atomic_folder
with atomic(pathlib.Path("out/a.json")) as file, atomic_folder(pathlib.Path("out")) as folder:
    file.write_text("[")
    (folder / "a.onnx").touch()
    os.kill(os.getpid(), 9)
"""


def age(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_what_a_killed_writer_left_goes_after_a_week_and_other_files_stay(tmp_path):
    python(KILLED_WHILE_WRITING)
    out = tmp_path / "out"
    write(out / ".partial-notes.txt", "")
    age(out.iterdir(), days=6)
    remove_abandoned(out)
    assert len(os.listdir(out)) == 3
    age(out.iterdir(), days=8)
    with atomic(out / "b.json") as file:
        file.write_text("[]")
    assert sorted(os.listdir(out)) == [".partial-notes.txt", "b.json"]
