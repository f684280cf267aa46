"""Results go to stdout and everything else to stderr, without breaking a progress bar."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from ..base.errors import DarknetWarning
from ..base.ranks import rank

if TYPE_CHECKING:
    from tqdm import tqdm


def say(result: str) -> None:
    """Print a result, to stdout."""
    _write(result, sys.stdout)


def note(message: str) -> None:
    """Print anything that is not a result, to stderr."""
    _write(message, sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    """There can be no bar to keep whole until tqdm is imported, which takes as long as a detection."""
    bars = sys.modules.get("tqdm")
    (bars.tqdm.write if bars else print)(text, file=stream)
    stream.flush()


def progress_bar(**options: Any) -> "tqdm[NoReturn]":
    """A tqdm bar on stderr, which shows only on a terminal, and only in the first of torchrun's processes."""
    from tqdm import tqdm

    return tqdm(file=sys.stderr, disable=True if rank() else None, leave=False, dynamic_ncols=True, **options)


@contextmanager
def counting_pictures() -> Iterator[Callable[[object, int], None]]:
    """Show a progress bar, and yield the function that advances it, which suits `evaluate`'s `on_picture`."""
    with progress_bar(unit=" pictures") as bar:

        def count(_: object, total: int) -> None:
            bar.total = total
            bar.update()

        yield count


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def showing_library_messages() -> Iterator[None]:
    """Print the library's log records and warnings as plain notes while a command runs."""
    logger, handler = logging.getLogger("darknet_py"), _Notes()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(action="default", category=DarknetWarning):
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 error" or "2 errors"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
