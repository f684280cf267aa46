"""Writing files safely: whole or not at all, never over an input, and one run at a time.

A file is written under a hidden scratch name beside its place, and is then renamed. A process that is killed leaves its
scratch file behind, and a later one that writes to the folder deletes it once it is old.
"""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DarknetError, option, require_known_version
from .file_kinds import MODEL_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES
from .files import StrPath, as_path, is_special, recorded_inputs, translating_os_errors

_SCRATCH = re.compile(r"\.partial-[0-9a-f-]{12,}")
_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600  # a recording stands still for as long as its camera is away


def free_path(
    path: Path, form: str = "{stem}-{n}{suffix}", start: int = 2, is_taken: Callable[[Path], bool] = os.path.lexists
) -> Path:
    """`path` if it is free, or else the first free name of this `form`. By default: a.csv, a-2.csv, a-3.csv."""
    numbered = (path.with_name(form.format(stem=path.stem, suffix=path.suffix, n=n)) for n in count(start))
    return next(choice for choice in chain([path], numbered) if not is_taken(choice))


def require_not_input(path: Path, inputs: Iterable[object], chosen_by: str) -> None:
    """Raise if the output `path` is one of the `inputs` or any file read so far. `chosen_by` names its option."""
    paths = (as_path(given) for given in chain(inputs, recorded_inputs()) if isinstance(given, str | os.PathLike))
    if os.path.isfile(path) and any(os.path.exists(given) and os.path.samefile(path, given) for given in paths):
        raise DarknetError(f"{path} is an input, and would be overwritten; choose another {chosen_by}")


def report_path(given: StrPath, inputs: Iterable[object], chosen_by: str) -> Path:
    """Check the path that a report is to be written to, and return it.

    It may not be an input, nor an existing picture, video or model file. Otherwise a user who takes the option for a
    switch, and writes `--json *.jpg`, would lose the first picture.
    """
    path = as_path(given)
    require_not_input(path, inputs, chosen_by)
    suffix = path.suffix.lower()
    if os.path.isfile(path) and (suffix in PICTURE_SUFFIXES | VIDEO_SUFFIXES | MODEL_SUFFIXES or suffix[1:].isdigit()):
        raise DarknetError(f"{chosen_by} would overwrite {path}, which is no report; give it a name for a new file")
    return path


@contextmanager
def atomic(path: Path, *, durable: bool = False, choose_place: Callable[[Path], Path] | None = None) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` only if the block succeeds.

    A `durable` file is flushed to the disk first, so that it outlives a power cut. `choose_place` is given the finished
    scratch file, and says which path it is to have after all.
    """
    with translating_os_errors(path, "write"):
        if is_special(path):  # such as /dev/null, which must not be replaced
            yield path
            return
        scratch = _scratch_in(_followed(path).parent, path.suffix)
        try:
            yield scratch
            if durable:
                flush_to_disk(scratch)
            os.replace(scratch, _followed(choose_place(scratch) if choose_place else path))
        except BaseException:
            scratch.unlink(missing_ok=True)
            raise


def _followed(path: Path) -> Path:
    """A link stays, and the file that it leads to is replaced."""
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Write a whole file in UTF-8, with the text's own line ends."""
    with atomic(path) as scratch:
        scratch.write_text(text, "utf-8", "replace", newline="")


def copy_file(source: Path, path: Path) -> None:
    with atomic(path) as scratch:
        shutil.copyfile(source, scratch)


def set_aside(
    path: Path, companions: Callable[[Path], Iterable[Path]] = lambda _: (), *, as_bak: bool = False, move: bool = False
) -> Path:
    """Copy or `move` a file that is about to be replaced to a free name, and return that.

    The name is a.old1.csv, a.old2.csv and so on, or `as_bak` a.csv.bak, a.csv.bak2. `companions` gives the files that
    go with a name, and those that exist are kept with it.
    """
    if as_bak:
        kept = free_path(Path(f"{path}.bak"), "{stem}{suffix}{n}")
    else:
        kept = free_path(path, "{stem}.old{n}{suffix}", start=1)
    keep = os.replace if move else copy_file
    with translating_os_errors(kept, "write"):
        for old, new in zip([path, *companions(path)], [kept, *companions(kept)], strict=True):
            if old.exists():
                keep(old, new)
    return kept


def _refuse(_: Path, place: Path) -> None:
    raise DarknetError(
        f"{place.parent} already has {place.name}; nothing was written, so choose another {option('out')}"
    )


@contextmanager
def atomic_folder(folder: Path, if_taken: Callable[[Path, Path], object] = _refuse) -> Iterator[Path]:
    """Yield a scratch folder, whose entries move into `folder` only if the block succeeds.

    Before any moves, `if_taken` gets each entry whose place is taken, and that place. Unless it raises, what is there
    is replaced.
    """
    with translating_os_errors(folder, "write"):
        scratch = _scratch_in(folder)
        scratch.mkdir()
        try:
            yield scratch
            places = {entry: folder / entry.name for entry in sorted(scratch.iterdir())}
            for entry, place in places.items():
                if os.path.lexists(place):
                    if_taken(entry, place)
            for entry, place in places.items():
                entry.replace(place)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def remove_abandoned(folder: StrPath) -> None:
    """Delete the scratch files and folders that nothing has written to for a long time."""
    for path in Path(folder).glob(".partial-*"):
        with suppress(OSError):
            if _SCRATCH.fullmatch(path.stem) and time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                remove = shutil.rmtree if path.is_dir() else os.unlink
                remove(path)


_remove_abandoned_once = lru_cache(maxsize=4096)(remove_abandoned)  # a job may write a million files to one folder


def _scratch_in(folder: Path, suffix: str = "") -> Path:
    if not os.path.isdir(folder):
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file, not a folder")
        folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_once(os.path.abspath(folder))
    return folder / f".partial-{secrets.token_hex(6)}{suffix}"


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
    """Yield the JSON and the arrays of a training state or a recording, whose version is `latest` at most.

    Both are a NumPy .npz file with versioned JSON under "about".
    Arrays are read as they are used, so any error within the block counts as damage, and is reported as `if_damaged`.
    """
    with translating_os_errors(path), path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as arrays:
                about = json.loads(arrays["about"].item())
                require_known_version(path, about["version"], latest)
                yield about, arrays
        except DarknetError:
            raise
        except Exception as error:  # zipfile, zlib, NumPy and json each have several kinds for damaged bytes
            raise DarknetError(f"{path}: {if_damaged}") from error
