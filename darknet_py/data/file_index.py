"""The files under a data set's folder, and which picture a path from another machine stands for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Literal, TypeVar

from ..base.errors import DarknetError, Report
from ..base.file_kinds import PICTURE_SUFFIXES
from ..base.files import files_under, suffix_of, translating_os_errors, with_suffixes
from ..base.ledger import LEDGER_NAME, Ledger
from ..formats.labels import find_labels, read_labels

Part = Literal["train", "valid", "test"]
Key = TypeVar("Key")
Value = TypeVar("Value")

PART_WORDS: dict[str, Part] = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject"}  # VOC's, whose pictures have the names of the real ones
_PREDICTIONS = re.compile(r"predictions(-\d+)?")


class FileIndex:
    """The files under a folder, by their absolute paths, without the outputs of earlier runs."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))

    @cached_property
    def files(self) -> list[Path]:
        """All the files, with the shallowest first. A folder that has only outputs was given for their sake."""
        files = sorted(map(Path, files_under(self.folder)), key=lambda file: (len(file.parts), file))
        files = [file for file in files if file.parent.name not in _MASK_FOLDERS]
        depth = len(self.folder.parts)
        under = grouped((folder, file) for file in files for folder in file.parents[: len(file.parts) - depth - 1])
        outputs = set[Path]()
        for folder, inside in under.items():
            is_in_runs = folder.parent.name == "runs" and folder.parent != self.folder  # ours or Ultralytics'
            outputs.update(inside if is_in_runs or _is_a_run_or_project(folder) else _saved_by_detect(folder, inside))
        files = [file for file in files if file not in outputs]
        outputs = _saved_by_detect(self.folder, files)
        others = [file for file in files if file not in outputs]
        return others if any(suffix_of(file) in PICTURE_SUFFIXES for file in others) else files

    @cached_property
    def pictures(self) -> list[Path]:
        return list(map(Path, with_suffixes(map(str, self.files), PICTURE_SUFFIXES, self.folder)))

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if suffix_of(file) in suffixes]

    def belongs_to_a_picture(self, file: Path) -> bool:
        """Whether a picture has the file's name, as a.jpg has that of its annotation, a.xml."""
        return file.stem.casefold() in self._by_stem

    def labels_of(self, picture: Path) -> Path | None:
        """A picture's .txt file of labels, from one of the usual places or else from a folder of any name."""
        return find_labels(picture) or self._labels_apart.get(picture)

    def is_a_label_file(self, file: Path) -> bool:
        """Whether the file holds some picture's labels, as test.txt does for a test.jpg beside it."""
        return any(self.labels_of(picture) == file for picture in self._by_stem.get(file.stem.casefold(), ()))

    def warn_of_orphan_labels(self, report: Report) -> None:
        """Count the .txt files that have boxes, and that are no picture's label file."""
        orphans = [file for file in self.with_suffix(".txt") if not self.is_a_label_file(file) and has_boxes(file)]
        if orphans:
            report.warn(
                f"{len(orphans)} label files with boxes match no picture, such as {orphans[0]}. A label file has its "
                "picture's name, and lies beside it or in a folder of labels",
                self.folder,
            )

    def parts_in(self, path: Path) -> list[Part]:
        """The parts that the names in a path speak of, such as train2017 and obj_valid_data, outermost first."""
        return parts_named(path.relative_to(self.folder).parts if path.is_relative_to(self.folder) else [])

    def picture_for(self, written: str, near: Path) -> Path | None:
        """The picture that the file `near` means by `written`, which may be a bare name with no suffix.

        Of several with that name, it is the one whose path ends most like `written`, and then the nearest to the file.
        One that lies in another part's folder is not taken, since train/ and valid/ may each have a 001.jpg.
        """
        path = PurePosixPath(written.replace("\\", "/"))
        stem = path.stem if suffix_of(path.name) in PICTURE_SUFFIXES else path.name
        found = self._by_stem.get(stem.casefold(), [])
        wanted = (parts_named(path.parts[-3:-1]) or self.parts_in(near))[-1:]
        if wanted and wanted[0] in self._parts:
            found = [each for each in found if self.parts_in(each.parent)[-1:] in (wanted, [])]

        def likeness(picture: Path) -> tuple[int, bool, int]:
            folders = _shared(picture.parent.parts[::-1], path.parent.parts[::-1])
            return folders, picture.name == path.name, _shared(picture.parts, near.parts)

        ranked = sorted(found, key=likeness, reverse=True)
        if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
            raise DarknetError(f"{near}: {written} could be {ranked[0]} or {ranked[1]}; move one of them away")
        return ranked[0] if ranked else None

    @cached_property
    def _labels_apart(self) -> dict[Path, Path]:
        """For the folders of pictures with no labels in the usual places, the files of their names in other folders."""
        usual = {picture: file for picture in self.pictures if (file := find_labels(picture))}
        taken = {path.parent for pair in usual.items() for path in pair}
        files = [each for each in self.with_suffix(".txt") if each.parent not in taken]
        by_folder = grouped((file.parent, file) for file in files if self.belongs_to_a_picture(file))
        found: dict[Path, Path] = {}
        for file in (each for inside in by_folder.values() if any(map(has_boxes, inside)) for each in inside):
            named = self._by_stem[file.stem.casefold()]
            part = self.parts_in(file.parent)[-1:]
            named = [each for each in named if not part or self.parts_in(each.parent)[-1:] in (part, [])]
            picture = max(named, key=lambda each: _likeness(each.parent, file.parent), default=None)
            if picture and picture.parent not in taken and found.setdefault(picture, file) != file:
                raise DarknetError(f"{picture} could be labelled by {found[picture]} or {file}; move one folder away")
        return found

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        return grouped((picture.stem.casefold(), picture) for picture in self.pictures)

    @cached_property
    def _parts(self) -> set[Part]:
        return {part for folder in {picture.parent for picture in self.pictures} for part in self.parts_in(folder)[-1:]}


def grouped(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    """The values that come with each key."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def indexes_around(pictures: Iterable[Path], *others: Path) -> list[FileIndex]:
    """The innermost folders that hold these pictures together with their label files, and the `others`.

    One that lies inside another is left out.
    """
    pairs = {
        (picture.parent, (find_labels(picture) or picture).parent) for picture in pictures if os.path.isfile(picture)
    }
    folders = {Path(os.path.commonpath([os.path.abspath(each) for each in pair])) for pair in pairs} | set(others)
    return [FileIndex(folder) for folder in sorted(folders) if folders.isdisjoint(folder.parents)]


def has_boxes(file: Path) -> bool:
    """Whether a text file has a line of labels, unlike a list, a file of names or a README."""
    try:
        return len(read_labels(file, None, Report(), as_box=lambda numbers: numbers[:4])) > 0
    except DarknetError:
        return False


def start_of(file: Path, count: int) -> bytes:
    """The first bytes of a text file, to be searched for ASCII whatever its encoding."""
    with translating_os_errors(file), file.open("rb") as opened:
        return opened.read(count).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")


def parts_named(names: Iterable[str]) -> list[Part]:
    """The part that each of these names speaks of, for those that speak of just one."""
    spoken = (
        {PART_WORDS[word] for word in map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", name)) if word in PART_WORDS}
        for name in names
    )
    return [parts.pop() for parts in spoken if len(parts) == 1]


def _is_a_run_or_project(folder: Path) -> bool:
    """Whether `train` or `init` wrote the folder."""
    if (folder / "model.data").exists() and (folder / "model.cfg").exists():
        return True
    return (folder / "obj.data").exists() and (folder / "pictures").is_dir() and any(folder.glob("*-custom.cfg"))


def _saved_by_detect(folder: Path, files: Sequence[Path]) -> set[Path]:
    """The annotated copies and the crops among a folder's files. Frames that were saved for labelling are data."""
    kinds = {}
    if (folder / LEDGER_NAME).exists():
        with closing(Ledger(folder / LEDGER_NAME)) as ledger:
            kinds = {
                file: entry.kind for file in files for entry in ledger.entries(file.relative_to(folder).as_posix())
            }
    if _PREDICTIONS.fullmatch(folder.name) and "save_labels" not in kinds.values():
        return set(files)  # a camera's pictures have no entries
    return {file for file, kind in kinds.items() if kind in ("out", "save_crops")}


def _likeness(first: Path, second: Path) -> int:
    """How many characters two paths share at their starts and their ends, as day1_images and day1_labels do."""
    return _shared(str(first), str(second)) + _shared(str(first)[::-1], str(second)[::-1])


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many items two sequences have in common from their start."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
