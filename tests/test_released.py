"""Whatever a release offered is still offered."""

import hashlib
import re

import interface


def test_everything_that_was_released_is_still_offered():
    offered = interface.offered()
    as_required = {re.sub(r"=.*\)$", ")", line) for line in offered}  # an argument may gain a default
    assert interface.listed() - offered - as_required == set()


def test_nothing_is_offered_by_accident():
    """To release something new, add the lines that `python tests/interface.py` prints to released/later.txt."""
    assert interface.offered() - interface.listed() == set()


def test_the_list_of_a_release_is_never_edited():
    checksum = hashlib.sha256((interface.LISTS / "110ffd7.txt").read_bytes()).hexdigest()
    assert checksum == "917b01a78216abfe3c938148df69b434bcef4a2ba3366c7fe8150342e04dd7c9"
