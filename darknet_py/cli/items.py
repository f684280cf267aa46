"""The pictures, videos and streams that a command was given, and the names that its outputs take from them."""

import logging
import os
import re
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DarknetError
from ..base.files import as_path, natural_order, suffix_of
from ..media.playback import Live
from ..media.sources import Named, is_video, named_by

_log = logging.getLogger("darknet_py")


class Items:
    """`all` lists them, and `errors` has the sources that gave none.

    There may be a million, so nothing but its name is kept for each. Neither they nor the `protected` files may be
    overwritten. What an earlier run wrote to the folders `outputs`, or as video frames to `frames`, is left out.
    """

    def __init__(
        self,
        sources: Sequence[str],
        protected: Iterable[str | None],
        outputs: Iterable[str | None] = (),
        frames: str | None = None,
    ) -> None:
        self.errors: list[DarknetError] = []
        self._named = [str(as_path(path)) for path in (*sources, *protected) if path]
        self._folders = [str(path) for path in map(as_path, sources) if os.path.isdir(path)]
        self._real_folder = lru_cache(maxsize=1024)(os.path.realpath)
        self._started = time.strftime("%Y%m%d-%H%M%S")
        self.all: list[Named] = []
        for source in sources:
            items = list(self._expand(source))
            for folder in filter(None, outputs):
                items = _without_outputs(items, source, as_path(folder), self._real)
            self.all += items
        if frames:
            self.all = _without_frames(self.all, as_path(frames), self._real)
        self.live = [item for item in self.all if isinstance(item, Live)]

    @property
    def files(self) -> Iterator[str]:
        return (item for item in self.all if isinstance(item, str))

    def shard(self, index: int, shards: int) -> list[Named]:
        """One in so many items. They are sorted first, since shells and systems list the same files in other orders."""
        share = sorted(self.all, key=_same_everywhere)[index::shards]
        return sorted(share, key=lambda item: natural_order(_same_everywhere(item)))

    def name(self, source: str) -> Path:
        """A source's path from the deepest folder that holds them all. A camera or a stream gets a video's name."""
        if source in self._live_names:
            return self._live_names[source]
        path = os.path.abspath(source)
        is_under_root = self.root and path.startswith(self.root)
        return Path(path[len(self.root) :] if is_under_root else path.replace(":", "", 1).lstrip("/\\"))

    def picture_name(self, source: str, frame: int | None) -> Path:
        """The same, but a video's frame is named as a picture of its own.

        A camera's frames count from 0 each time that it is opened, so their names also have the time of that.
        """
        name = self.name(source)
        stem = f"{name.stem}-{self._started}" if source in self._live_names else name.stem
        return name if frame is None else name.with_name(f"{stem}_{frame:06}.jpg")

    def is_taken(self, name: Path) -> bool:
        """Whether a source has this `name`."""
        return self._is_input(os.path.join(self.root, name))

    def writable(self, path: Path, option: str) -> Path:
        """Give `path` back, or raise if it is one of the inputs. `option` is the flag that chose it."""
        if self._is_input(str(path)):
            raise DarknetError(f"{path} is an input, and would be overwritten; choose another {option}")
        return path

    def require_distinct_stems(self, option: str) -> None:
        """Raise if two files would have the same labels or crops, as a.jpg and a.png would."""

        def stem(file: str) -> tuple[str, bool]:
            return os.path.splitext(os.path.abspath(file))[0], is_video(file)

        hashes, counts = np.unique(_hashes(map(stem, self.files)), return_counts=True)
        shared, first = set(hashes[counts > 1].tolist()), dict[tuple[str, bool], str]()
        for file in self.files if shared else ():
            if hash(stem(file)) in shared and not os.path.samefile(other := first.setdefault(stem(file), file), file):
                raise DarknetError(f"{option} would give {other} and {file} the same name; rename one of them")

    def _expand(self, source: str) -> Iterator[Named]:
        try:
            is_list = suffix_of(source) == ".txt"
            for item in named_by(source):
                if is_list and isinstance(item, str) and _names_others(item):
                    yield from self._expand_line(item)
                else:
                    yield item
        except DarknetError as error:
            self.errors.append(error)

    def _expand_line(self, line: str) -> Iterable[Named]:
        try:
            return named_by(Path(line))
        except DarknetError as error:
            self.errors.append(error)
            return ()

    def _real(self, path: str) -> str:
        """`realpath`, which would look at every folder of the path again for each file."""
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(self._real_folder(folder), name)

    def _is_input(self, path: str) -> bool:
        if not os.path.exists(path):
            return False
        wanted = hash(os.path.normcase(os.path.realpath(path)))
        return bool(self._inputs.take(self._inputs.searchsorted(wanted), mode="clip") == wanted)

    @cached_property
    def _inputs(self) -> NDArray[np.int64]:
        paths = (path for group in (self._named, self.files) for path in group)
        return np.sort(_hashes(os.path.normcase(self._real(path)) for path in paths))

    @cached_property
    def root(self) -> str:
        """The deepest folder that holds all the sources, with a separator at its end, or "" if there is none."""
        parents = {*(os.path.dirname(file) for file in self.files), *self._folders}
        folders = {os.path.abspath(parent) for parent in parents if os.path.isdir(parent or os.curdir)}
        return (
            os.path.join(os.path.commonpath(folders), "") if len({Path(each).anchor for each in folders}) == 1 else ""
        )

    @cached_property
    def _live_names(self) -> dict[str, Path]:
        def is_free(name: Path) -> bool:
            return name not in names.values() and not self.is_taken(name)

        names: dict[str, Path] = {}
        for source, item in {str(item): item for item in self.live}.items():
            stem = f"camera{item.address}" if isinstance(item.address, int) else "stream"
            names[source] = next(name for name in numbered(Path(f"{stem}.mp4")) if is_free(name))
        return names


def numbered(name: Path) -> Iterator[Path]:
    """The name, and then those to use if it is taken: a-2.png, a-3.png and so on."""
    yield name
    yield from (name.with_stem(f"{name.stem}-{copy}") for copy in count(2))


def _without_outputs(items: list[Named], source: str, folder: Path, real: Callable[[str], str]) -> list[Named]:
    """A folder or a glob that takes in an output folder would bring the last run's pictures."""
    if not os.path.isdir(folder) or os.path.isfile(as_path(source)):
        return items
    if as_path(source).resolve().is_relative_to(folder.resolve()):
        return items
    inside = os.path.join(folder.resolve(), "")
    kept = [item for item in items if isinstance(item, Live) or not real(item).startswith(inside)] or items
    if len(kept) < len(items):
        _log.info("%s is where this command saves, so its %d files are no sources", folder, len(items) - len(kept))
    return kept


def _without_frames(items: list[Named], folder: Path, real: Callable[[str], str]) -> list[Named]:
    """Leave out the frames of these very videos that an earlier run saved in `folder`, beside their labels."""
    stems = {Path(item).stem for item in items if isinstance(item, str) and is_video(item)}
    inside = os.path.join(folder.resolve(), "")

    def is_frame(file: str) -> bool:
        name = re.fullmatch(r"(.*)_\d{6,}\.jpg", os.path.basename(file))
        return name is not None and name[1] in stems and real(file).startswith(inside)

    return [item for item in items if isinstance(item, Live) or not is_frame(item)] if stems else items


def _names_others(line: str) -> bool:
    """Whether a list's line is a folder, a glob or another list. A missing picture stays, and fails in its turn."""
    if os.path.exists(line):
        return os.path.isdir(line) or suffix_of(line) == ".txt"
    return bool(re.search(r"[*?[]", line))


def _same_everywhere(item: Named) -> str:
    """A key to sort by that does not depend on how a path is spelt, nor on how a file system stores accents."""
    path = os.path.abspath(item).replace(os.sep, "/") if isinstance(item, str) else str(item)
    return unicodedata.normalize("NFC", path)


def _hashes(values: Iterable[object]) -> NDArray[np.int64]:
    """Eight bytes stand for each value. Among a million, two share one by chance once in 40 million runs."""
    return np.fromiter(map(hash, values), np.int64)
