"""The commands `info`, `check` and `download`, which run no network."""

import sys
from pathlib import Path

import click

from ..base.errors import DarknetError
from ..base.types import Size
from ..data.check import check_files
from ..formats.files import as_path
from ..model.catalogue import PUBLISHED
from ..model.info import describe_graph, describe_weights
from ..model.model import open_model
from ..reports.page import page_path
from . import console, options


@click.command()
@options.model_then("", None, most=0, needs_weights=False)
@options.size
def info(cfg: str, weights: str | None, size: Size | None) -> None:
    """Show a model's layers, and what its weights' header says."""
    model = open_model(cfg, weights, size)
    console.say("\n".join(describe_graph(model.graph)))
    for line in describe_weights(model.weights, model.graph):
        console.say(line)


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.report
@options.pixels
def check(files: tuple[str, ...], report: str | None, pixels: str) -> None:
    """List every problem in a cfg and its weights, .names and .data files."""
    page = None if report is None else page_path(report)
    found, datasets = check_files(files, pixels)
    errors = found.stopping("loading", "decoding", "detection")
    problems = found.merged()
    for problem in problems:
        console.say(f"{'error' if problem in errors else 'warning'}: {problem}")
    counts = console.counted(len(errors), "error"), console.counted(len(problems) - len(errors), "warning")
    console.say(", ".join(counts) if problems else "no problems found")
    if page:
        from ..training.data_report import write_report

        if len(datasets) != 1:
            raise DarknetError("--report shows a data set, so give one .data file")
        write_report(page, datasets[0], found, errors)
        console.note(f"saved {page}")
    sys.exit(1 if errors else 0)


@click.command(epilog="NAME is one of: " + ", ".join(name.removesuffix(".weights") for name in PUBLISHED))
@click.argument("name")
@click.option("--to", metavar="DIR", help="Where to save it.  [default: weights/ if that exists, else here]")
def download(name: str, to: str | None) -> None:
    """Fetch published weights, and check them against their checksum."""
    from ..model.download import download, find_published

    entry = find_published(name)
    folder = as_path(to or ("weights" if Path("weights").is_dir() else "."))
    with console.progress_bar(desc=entry.name, unit="B", unit_scale=True) as bar:

        def show(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        path = download(entry, folder, show)
    console.say(str(path))
