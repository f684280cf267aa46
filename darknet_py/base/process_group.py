"""This process's place among those that torchrun started. It needs no torch."""

import os


def world_size() -> int:
    """How many processes there are, which is 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    """This one's number among them, from 0."""
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def local_rank() -> int:
    """Its number among those on this machine, which picks its GPU."""
    return int(os.environ.get("LOCAL_RANK", 0))
