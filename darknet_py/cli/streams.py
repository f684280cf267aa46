"""Keeps a command alive when stdout or stderr stops taking text, so that the files it is writing are not lost."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from ..base.addresses import without_secrets

_BROKEN_PIPE = 141  # the exit status that shells give for SIGPIPE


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

    def write(self, text: str) -> int:
        return super().write(without_secrets(text))


def is_stdout_lost() -> bool:
    """Whether printed results no longer arrive, as once `head` has its lines."""
    return isinstance(sys.stdout, _Forgiving) and sys.stdout.failure is not None


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """Run a command to its end whatever becomes of stdout and stderr. Results that were lost change its exit status."""
    stdout = _Forgiving(sys.stdout)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, _Discreet(sys.stderr))):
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
