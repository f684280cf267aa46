"""The command `prune`."""

from typing import Any

import click

from ..base.machine import keep_freed_memory
from . import console, options


@click.command()
@options.model_then("", None, most=0)
@click.option("--out", required=True, metavar="STEM", help="It writes STEM.cfg, STEM.weights and STEM.names.")
@click.option(
    "--keep-flops", type=float, metavar="SHARE", help="Remove channels until this share of the BFLOPs is left."
)
@click.option("--classes", metavar="A,B", help="Keep only these classes, numbered in this order.")
@click.option("--data", metavar="DATA", help="A .data file or a folder of pictures, to rank the channels on.")
@options.names
@click.option("--force", is_flag=True, help="Replace files that are in the way.")
@options.pixels
def prune(cfg: str, weights: str | None, **settings: Any) -> None:
    """Make a smaller cfg and weights, with fewer classes or fewer channels."""
    from ..pruning.prune import prune

    keep_freed_memory()
    console.say(str(prune(cfg, weights, **settings)))
