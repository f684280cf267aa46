"""How messages spell what the user is to type."""

from types import SimpleNamespace

import pytest

from darknet_py.base import errors


@pytest.mark.parametrize(
    ("arguments", "in_python", "in_a_shell"),
    [
        (["max_batches"], "max_batches", "--max-batches"),
        (["max_batches", 9], "max_batches=9", "--max-batches 9"),
        (["workers", 0], "workers=0", "--workers 0"),
        (["device", "cpu"], "device='cpu'", "--device cpu"),
        (["resume", True], "resume=True", "--resume"),
    ],
)
def test_an_option_is_a_flag_only_on_the_command_line(arguments, in_python, in_a_shell):
    with errors.on_the_command_line():
        assert errors.option(*arguments) == in_a_shell
    assert errors.option(*arguments) == in_python


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("win32", r'run C:\a\b.cfg "R&D" "my data"'), ("linux", r"run 'C:\a\b.cfg' 'R&D' 'my data'")],
)
def test_words_are_quoted_for_the_systems_shell(platform, expected, monkeypatch):
    monkeypatch.setattr(errors, "sys", SimpleNamespace(platform=platform))
    assert errors.command_line("run", r"C:\a\b.cfg", "R&D", "my data") == expected
