"""A cache on disk for what engines build and for the checks that devices pass, so that the next start is quick.

An entry is a list of byte strings, named by a hash of everything that they depend on. Entries hold machine code, so
one is used only if it is whole and nobody but the user could have written it. One that is not, or that cannot be
written, is no error: it is just built again.
"""

import hashlib
import io
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from .. import __version__
from .errors import DarknetError, log
from .outputs import atomic

_MOST_BYTES = 4_000_000_000
_LENGTH = struct.Struct("<Q")  # a file has a SHA-256 checksum, and then each part with its length in front


def cache_key(*parts: object) -> str:
    """A hash of the parts' reprs and of this package's version and source."""
    return hashlib.sha256(repr((__version__, _own_source(), *parts)).encode(errors="replace")).hexdigest()


def fetch(key: str) -> list[bytes] | None:
    """The parts that were stored under this key, or None if there is no entry that can be trusted."""
    path = _path(key)
    try:
        with path.open("rb") as file:
            if not (_is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat())):
                return None
            checksum = file.read(32)
            content = file.read()
    except OSError:
        return None
    if checksum != _checksum(key, [content]):
        return None
    with suppress(OSError):
        path.touch()  # so that it counts as recently used
    parts = []
    stream = io.BytesIO(content)
    while length := stream.read(_LENGTH.size):
        parts.append(stream.read(*_LENGTH.unpack(length)))
    return parts


def store(key: str, parts: Sequence[bytes]) -> None:
    path = _path(key)
    pieces = [piece for part in parts for piece in (_LENGTH.pack(len(part)), part)]
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            raise DarknetError(f"others can write to {path.parent}")
        with atomic(path) as scratch, scratch.open("wb") as file:
            scratch.chmod(0o600)
            file.writelines([_checksum(key, pieces), *pieces])
        _forget_the_oldest(path.parent)
    except (DarknetError, OSError) as error:
        log.info("the cache is not written: %s", error)


def cache_folder() -> Path:
    return Path(os.environ.get("DARKNET_PY_CACHE") or platformdirs.user_cache_dir("darknet-py"))


def _path(key: str) -> Path:
    """Entries lie in a folder of our own, since the one that the user names may be open to others."""
    return cache_folder() / "built" / f"{key}.engine"


def _is_private(status: os.stat_result) -> bool:
    """On Windows these fields say nothing, and a user's profile is private as it is."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(key: str, pieces: Sequence[bytes]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _forget_the_oldest(folder: Path) -> None:
    """Delete the entries that were used least recently, once the others fill the cache."""
    total = 0
    for path in sorted(folder.glob("[0-9a-f]" * 64 + ".engine"), key=lambda path: -path.stat().st_mtime):
        if total > _MOST_BYTES:
            path.unlink()
        else:
            total += path.stat().st_size


@cache
def _own_source() -> str:
    """A hash of the package's source, so that no entry outlives a change to the code that built it."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"), key=str)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
