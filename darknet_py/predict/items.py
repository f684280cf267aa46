"""The pictures, videos and streams of a job, and the names that its outputs take from them.

A source is what the user names, such as a folder. An item is one picture, video, camera or stream in it.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

from ..base.errors import DarknetError, log, option
from ..base.files import as_path, natural_order, suffix_of
from ..base.ledger import LEDGER_NAME
from ..media.pictures import Live
from ..media.sources import Named, is_video, named_by
from .options import DEFAULT_FOLDER, JobOptions


class Items:
    """`all` lists them, and `errors` has the sources that gave none. What an earlier run saved is left out.

    There may be a million, so nothing but its name is kept for each. No output may replace one, nor the `model_files`.
    """

    def __init__(self, sources: Sequence[str | int], model_files: Iterable[object], options: JobOptions) -> None:
        self.errors: list[DarknetError] = []
        self._given = [str(as_path(path)) for path in (*sources, *model_files) if isinstance(path, str | os.PathLike)]
        self._folders = [str(path) for path in map(as_path, map(str, sources)) if os.path.isdir(path)]
        self._real_folder = lru_cache(maxsize=1024)(os.path.realpath)
        output_folders = [as_path(name) for name in (options.out, options.save_crops) if name]
        if options.out is None and not options.no_save:
            renamed = (ledger.parent for ledger in Path().glob(f"{DEFAULT_FOLDER}-*/{LEDGER_NAME}"))
            output_folders += [Path(DEFAULT_FOLDER), *renamed]
        self.all: list[Named] = []
        for source in sources:
            items = list(self._expand(source))
            for folder in output_folders:
                items = self._without_outputs(items, as_path(str(source)), folder)
            self.all += items
        if options.save_labels:
            self.all = self._without_saved_frames(as_path(options.save_labels))
        self.live = [item for item in self.all if isinstance(item, Live)]
        self._live_names = {str(item): _as_file_name(item) for item in self.live}

    @property
    def files(self) -> Iterator[str]:
        return (item for item in self.all if isinstance(item, str))

    @cached_property
    def root(self) -> str:
        """The deepest folder that holds all the sources, with a separator at its end, or "" if there is none."""
        parents = {*map(os.path.dirname, self.files), *self._folders}
        folders = {os.path.abspath(parent) for parent in parents if os.path.isdir(parent or os.curdir)}
        drives = {Path(folder).anchor for folder in folders}
        return os.path.join(os.path.commonpath(folders), "") if len(drives) == 1 else ""

    def shard(self, index: int, shards: int) -> list[Named]:
        """One in so many items. They are sorted first, since shells and systems list the same files in other orders."""
        share = sorted(self.all, key=_portable_key)[index::shards]
        return sorted(share, key=lambda item: natural_order(_portable_key(item)))

    def name(self, source: str) -> Path:
        """A file's path from `root`. A camera or a stream gets a video's name."""
        if source in self._live_names:
            return self._live_names[source]
        path = os.path.abspath(source)
        if self.root and path.startswith(self.root):
            return Path(path.removeprefix(self.root))
        return Path(path.replace(":", "", 1).lstrip("/\\"))  # on Windows, the drive becomes a folder

    def picture_name(self, source: str, frame: int | None, timestamp: str | None) -> Path:
        """The same, but a video's frame is named as a picture of its own.

        A camera's frames count from 0 each time that it is opened, so their names also have their time.
        """
        name = self.name(source)
        stem = f"{name.stem}-{as_stem(timestamp)}" if timestamp else name.stem
        return name if frame is None else name.with_name(f"{stem}_{frame:06}.jpg")

    def is_taken(self, name: Path) -> bool:
        """Whether an item has this `name`."""
        return self.is_input(os.path.join(self.root, name))

    def is_live(self, source: str) -> bool:
        return source in self._live_names

    def is_input(self, path: str | Path) -> bool:
        return os.path.exists(path) and os.path.normcase(os.path.realpath(path)) in self._inputs

    def require_distinct_stems(self, keyword: str) -> None:
        """Raise if two files would have the same labels or crops, as a.jpg and a.png would."""
        pictures: dict[str, str] = {}
        videos: dict[str, str] = {}
        for file in self.files:
            by_stem = videos if is_video(file) else pictures
            first = by_stem.setdefault(os.path.splitext(os.path.abspath(file))[0], file)
            if first != file and self._real(first) != self._real(file):
                raise DarknetError(f"{option(keyword)} would give {first} and {file} the same name; rename one of them")

    def _expand(self, source: str | int | Path) -> Iterator[Named]:
        """A list's lines may be folders, globs or lists themselves, to a depth of one."""
        is_list = isinstance(source, str) and suffix_of(source) == ".txt"
        try:
            for item in named_by(source):
                if is_list and isinstance(item, str) and _names_others(item):
                    yield from self._expand(Path(item))
                else:
                    yield item
        except DarknetError as error:
            self.errors.append(error)

    def _without_outputs(self, items: list[Named], source: Path, folder: Path) -> list[Named]:
        """A folder or a glob that takes in an output `folder` would bring the last run's pictures."""
        if not os.path.isdir(folder) or os.path.isfile(source) or source.resolve().is_relative_to(folder.resolve()):
            return items
        inside = os.path.join(folder.resolve(), "")
        kept = [item for item in items if isinstance(item, Live) or not self._real(item).startswith(inside)]
        if 0 < len(kept) < len(items):
            log.info("%s is where this command saves, so its %d files are no sources", folder, len(items) - len(kept))
        return kept or items

    def _without_saved_frames(self, folder: Path) -> list[Named]:
        """Leave out the frames of these very videos that an earlier run saved in `folder`, beside their labels."""
        stems = {Path(file).stem for file in self.files if is_video(file)}
        inside = os.path.join(folder.resolve(), "")

        def is_frame(file: str) -> bool:
            name = re.fullmatch(r"(.*)_\d{6,}\.jpg", os.path.basename(file))
            return name is not None and name[1] in stems and self._real(file).startswith(inside)

        return [item for item in self.all if isinstance(item, Live) or not is_frame(item)] if stems else self.all

    @cached_property
    def _inputs(self) -> set[str]:
        return {os.path.normcase(self._real(path)) for path in chain(self._given, self.files)}

    def _real(self, path: str) -> str:
        """Like `realpath`, which would look at every folder of the path again for each file."""
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(self._real_folder(folder), name)


def as_stem(timestamp: str) -> str:
    """The local time to the millisecond, as it can stand in a file's name."""
    return datetime.fromisoformat(timestamp).strftime("%Y%m%d-%H%M%S-%f")[:-3]


def _as_file_name(live: Live) -> Path:
    """The words of its name, which has no secrets. A long one keeps its end, where any tag tells cameras apart."""
    words = re.findall(r"[a-zA-Z0-9]+", live.name.rpartition("://")[2])
    return Path(f"{'-'.join(words)[-80:].lstrip('-') or 'stream'}.mp4")


def _names_others(line: str) -> bool:
    """Whether a list's line is a folder, a glob or another list. A missing picture stays, and fails in its turn."""
    if os.path.exists(line):
        return os.path.isdir(line) or suffix_of(line) == ".txt"
    return bool(re.search(r"[*?[]", line))


def _portable_key(item: Named) -> str:
    """A key to sort by that does not depend on how a path is spelt, nor on how a file system stores accents."""
    path = os.path.abspath(item).replace(os.sep, "/") if isinstance(item, str) else str(item)
    return unicodedata.normalize("NFC", path)
