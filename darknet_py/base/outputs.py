"""Keeping an output option from replacing a file that the command reads.

Writing files whole or not at all.

A file is written under a hidden scratch name beside its place, and is then renamed. A process that is killed leaves its
scratch file behind, so the name tells whose it is, and the next process that writes to that folder deletes it.

Keeping two runs from writing the same files.

The container of a training state and of a recording: a NumPy .npz file with versioned JSON under "about".
"""

import json
import os
import platform
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DarknetError
from .file_kinds import MODEL_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES
from .files import StrPath, as_path, recorded_inputs, translating_os_errors


def free_path(
    path: Path, form: str = "{stem}-{n}{suffix}", start: int = 2, is_taken: Callable[[Path], bool] = os.path.lexists
) -> Path:
    """`path` if it is free, or else the first free name of this `form`. By default: a.csv, a-2.csv, a-3.csv."""
    numbered = (path.with_name(form.format(stem=path.stem, suffix=path.suffix, n=n)) for n in count(start))
    return next(choice for choice in chain([path], numbered) if not is_taken(choice))


def require_not_input(path: Path, inputs: Iterable[object], option: str) -> None:
    """Raise if the output `path`, which `option` chose, is one of the `inputs` or any file read so far."""
    paths = (as_path(given) for given in chain(inputs, recorded_inputs()) if isinstance(given, str | os.PathLike))
    if os.path.isfile(path) and any(os.path.exists(given) and os.path.samefile(path, given) for given in paths):
        raise DarknetError(f"{path} is an input, and would be overwritten; choose another {option}")


def report_path(given: StrPath, inputs: Iterable[object], option: str) -> Path:
    """Check the path that a report is to be written to, and return it.

    It may not be an input, nor an existing picture, video or model file. Otherwise a user who takes the option for a
    switch, and writes `--json *.jpg`, would lose the first picture.
    """
    path = as_path(given)
    require_not_input(path, inputs, option)
    suffix = path.suffix.lower()
    if os.path.isfile(path) and (suffix in PICTURE_SUFFIXES | VIDEO_SUFFIXES | MODEL_SUFFIXES or suffix[1:].isdigit()):
        raise DarknetError(f"{option} would overwrite {path}, which is no report; give it a name for a new file")
    return path


# The second and third forms are those of release 110ffd7, which did not say whose a file was.
_SCRATCH = re.compile(r"\.partial-((?P<machine>\w{8})-(?P<process>\d{1,9})-\w{8}|[0-9a-f]{12}|\w{8}$)(\.[^.]*)?")
_ABANDONED_AFTER_SECONDS = 24 * 3600


@contextmanager
def atomic(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` only if the block succeeds.

    A `durable` file is flushed to the disk first, so that it outlives a power cut.
    """
    with translating_os_errors(path, "write"):
        if path.exists() and not path.is_file():  # such as /dev/null, which must not be replaced
            yield path
            return
        target = Path(os.path.realpath(path))
        scratch = _scratch_in(target.parent, path.suffix)
        try:
            yield scratch
            if durable:
                with scratch.open("r+b") as file:
                    os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, and delete it afterwards."""
    (scratch := _scratch_in(parent)).mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose entries move into `folder` if the block succeeds and none is there already."""
    with translating_os_errors(folder, "write"), scratch_folder(folder) as scratch:
        yield scratch
        entries = sorted(scratch.iterdir())
        if taken := [entry.name for entry in entries if os.path.lexists(folder / entry.name)]:
            raise DarknetError(f"{folder} already has {', '.join(taken)}; nothing was written, so choose another --out")
        for entry in entries:
            entry.rename(folder / entry.name)


def remove_abandoned(folder: Path) -> None:
    """Delete the scratch files and folders whose writer is gone."""
    for path in folder.glob(".partial-*"):
        with suppress(OSError):
            if _is_abandoned(path):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


_remove_abandoned_once = lru_cache(maxsize=4096)(remove_abandoned)  # a job may write a million files to one folder


def _scratch_in(folder: Path, suffix: str = "") -> Path:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_once(folder)
    return folder / f".partial-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}{suffix}"


def _is_abandoned(path: Path) -> bool:
    """Whether its process has ended. That cannot be asked of another machine's or on Windows, so there age decides."""
    if not (name := _SCRATCH.fullmatch(path.name)):
        return False
    if name["machine"] != _machine() or os.name == "nt":
        return time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS
    try:
        os.kill(int(name["process"]), 0)  # signal 0 only asks
    except ProcessLookupError:
        return True
    return False


@cache
def _machine() -> str:
    """A name for the machine or the container, within which a process's number has its meaning."""
    return f"{zlib.crc32(os.fsencode(platform.node() + _process_namespace())):08x}"


def _process_namespace() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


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


@contextmanager
def reading_archive(path: Path, latest: int, if_damaged: str) -> Iterator[tuple[dict[str, Any], Mapping[str, Any]]]:
    """Yield the JSON and the arrays of a file whose version is `latest` at most.

    Arrays are read as they are used, so any error within the block counts as damage, and is reported as `if_damaged`.
    """
    with translating_os_errors(path), path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as arrays:
                about = json.loads(arrays["about"].item())
                if about["version"] > latest:
                    raise DarknetError(f"{path}: its format {about['version']} is from a later darknet-py; upgrade")
                yield about, arrays
        except DarknetError:
            raise
        except Exception as error:  # zipfile, zlib, NumPy and json each have several kinds for damaged bytes
            raise DarknetError(f"{path}: {if_damaged}") from error
