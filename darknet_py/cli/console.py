"""How commands print. Results go to stdout and everything else to stderr, without breaking a progress bar.

A command stays alive when either stream stops taking text, so that the files that it is writing are not lost.
"""

import errno
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, cast

from ..base.addresses import shown_path, without_secrets
from ..base.errors import DarknetWarning, log
from ..base.process_group import rank

if TYPE_CHECKING:
    from tqdm import tqdm

_BROKEN_PIPE = 141  # the exit status that shells give for SIGPIPE


def say(result: str) -> None:
    """Print a result, to stdout."""
    _write(result, sys.stdout)


def note(message: str) -> None:
    """Print anything that is not a result, to stderr."""
    _write(message, sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    """There can be no bar to keep whole until tqdm is imported, which takes as long as a detection."""
    bars = sys.modules.get("tqdm")
    write = bars.tqdm.write if bars else print
    write(text, file=stream)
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
    handler = _Notes()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # or a handler that some library has put on the root would print each twice
    try:
        with warnings.catch_warnings(action="default", category=DarknetWarning):
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


class _Forgiving:
    """A stream that keeps its first error in `failure`, and from then on drops what it is given."""

    def __init__(self, stream: TextIO | None) -> None:
        self.failure: OSError | None = None
        self._is_closed = stream is None  # as Python leaves it after `>&-`
        self._stream = stream or io.StringIO()
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self._is_closed and text:
            self.failure = OSError(errno.EBADF, "it is closed")
        if not self.failure:
            with self._noting_failure():
                return self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._noting_failure():
            self._stream.flush()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # Python flushes the real stream once more as it exits, and would print this error then.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


class _Discreet(_Forgiving):
    """For stderr, where click and other libraries quote a command's arguments."""

    def __init__(self, stream: TextIO | None, arguments: Iterable[str]) -> None:
        super().__init__(stream)
        self._addresses = [argument for argument in arguments if shown_path(argument) != argument]

    def write(self, text: str) -> int:
        for address in self._addresses:
            text = text.replace(address, shown_path(address))  # it may have been an output, which exists by now
        return super().write(without_secrets(text))


def is_stdout_lost() -> bool:
    """Whether printed results no longer arrive, as once `head` has its lines."""
    return isinstance(sys.stdout, _Forgiving) and sys.stdout.failure is not None


@contextmanager
def forgiving_streams(arguments: Iterable[str]) -> Iterator[None]:
    """Run a command to its end whatever becomes of stdout and stderr. Results that were lost change its exit status."""
    stdout = _Forgiving(sys.stdout)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, _Discreet(sys.stderr, arguments))):
        try:
            yield
        except SystemExit as ending:  # which is how click ends every command
            stdout.flush()
            if ending.code or not stdout.failure:
                raise
            if isinstance(stdout.failure, BrokenPipeError):  # the reader has had enough, which needs no message
                sys.exit(_BROKEN_PIPE)
            print(f"error: cannot write to stdout: {stdout.failure.strerror}", file=sys.stderr)
            sys.exit(1)
