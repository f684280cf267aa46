"""The advice that is given when an optional library is missing."""

import re
from importlib.metadata import requires

import pytest

import darknet_py as dn
from darknet_py.base import machine


def needs(package):
    return {re.match(r"[\w-]+", line)[0] for line in requires(package) if "extra ==" not in line}


def test_the_advice_for_tracking_installs_all_that_it_needs_but_no_opencv(monkeypatch):
    monkeypatch.setattr(machine, "find_spec", lambda name: None)
    with pytest.raises(dn.DarknetError) as caught:
        machine.require("track", "tracking")
    first, second = (command.partition("pip install ")[2].split() for command in str(caught.value).split("&&"))
    assert second == ["--no-deps", "trackers"]
    installed = set(first).union(*map(needs, first))
    assert needs("trackers") - installed == {"opencv-python"}
