"""Keeping two runs from writing the same files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..base.errors import DarknetError
from .files import translating_os_errors


@contextmanager
def locked(path: Path, if_taken: str) -> Iterator[None]:
    """Hold a lock on the name `path`, or raise with the message `if_taken`.

    The lock is the operating system's, on a hidden file beside it, and is let go of when a process is killed.
    """
    import filelock

    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    with translating_os_errors(path.parent, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise DarknetError(if_taken) from None
    try:
        yield
    finally:
        lock.release()
