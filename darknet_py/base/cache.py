"""A cache on disk for what engines build and devices prove, so that the next start is quick.

An entry is a list of byte strings, named by a hash of everything that they depend on. Entries hold machine code, so
one is used only if it is whole and nobody but the user could have written it. One that is not, or that cannot be
written, is no error: it is just built again.
"""

import hashlib
import logging
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from .. import __version__
from .errors import DarknetError
from .outputs import atomic

_MOST_BYTES = 4_000_000_000
_LENGTH = struct.Struct("<Q")  # stands in front of each part, and a checksum in front of them all
_ENTRIES = "[0-9a-f]" * 64 + ".engine"

_log = logging.getLogger("darknet_py")


def cache_key(*parts: object) -> str:
    """A hash of the parts' reprs and of this package's version and source."""
    return hashlib.sha256(repr((__version__, _own_source(), *parts)).encode(errors="replace")).hexdigest()


def fetch(key: str) -> list[bytes] | None:
    path = _path(key)
    try:
        with path.open("rb") as file:
            if not (_is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat())):
                return None
            checksum, content = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, [content]):
        return None
    with suppress(OSError):
        path.touch()  # so that it counts as recently used
    parts, start = [], 0
    while start < len(content):
        [length], start = _LENGTH.unpack_from(content, start), start + _LENGTH.size
        parts.append(content[start : start + length])
        start += length
    return parts


def store(key: str, parts: Sequence[bytes]) -> None:
    path, pieces = _path(key), [piece for part in parts for piece in (_LENGTH.pack(len(part)), part)]
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            raise DarknetError(f"others can write to {path.parent}")
        with atomic(path) as scratch, scratch.open("wb") as file:
            scratch.chmod(0o600)
            file.writelines([_checksum(key, pieces), *pieces])
        _forget_the_oldest(path.parent)
    except (DarknetError, OSError) as error:
        _log.info("the cache is not written: %s", error)


def _path(key: str) -> Path:
    """In a folder of our own, since the one that the user names may be open to others."""
    return Path(
        os.environ.get("DARKNET_PY_CACHE") or platformdirs.user_cache_dir("darknet-py"), "built", f"{key}.engine"
    )


def _is_private(status: os.stat_result) -> bool:
    """On Windows these fields say nothing, and a user's profile is private as it is."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(key: str, pieces: Sequence[bytes]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _forget_the_oldest(folder: Path) -> None:
    """Earlier releases kept their entries one folder up, and those count too."""
    total = 0
    for path in sorted([*folder.glob(_ENTRIES), *folder.parent.glob(_ENTRIES)], key=lambda path: -path.stat().st_mtime):
        if total > _MOST_BYTES:
            path.unlink()
        else:
            total += path.stat().st_size


@cache
def _own_source() -> str:
    """Whatever is mended in the package, nothing is served from before the mend."""
    files = sorted(map(str, Path(__file__).parent.parent.rglob("*.py")))
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()
