"""Commands for the user to paste."""

from types import SimpleNamespace

import pytest

from darknet_py.base import errors as shell


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("win32", r'run C:\a\b.cfg "R&D" "my data"'), ("linux", r"run 'C:\a\b.cfg' 'R&D' 'my data'")],
)
def test_words_are_quoted_for_the_systems_shell(platform, expected, monkeypatch):
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform=platform))
    assert shell.command_line("run", r"C:\a\b.cfg", "R&D", "my data") == expected
