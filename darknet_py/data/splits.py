"""A data set's split into train, valid and test, as its files state it. `holdout` makes one where they do not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..base import limits
from ..base.errors import DarknetError, Report
from ..base.file_kinds import DATA_SUFFIXES, FileKind
from ..base.files import read_text
from ..formats.data import read_data
from .file_index import PART_WORDS, FileIndex, Part, grouped

_PARTS: list[Part] = ["train", "valid", "test"]
_LIST_NAME = re.compile(rf"(.+[-_.])?({'|'.join(PART_WORDS)})(?:\d{{4}}|[-_]?list|[-_]?set)?\.txt")
_OTHER_TASKS = {"Action", "Layout", "Segmentation"}  # the folders in VOC's ImageSets that are not for detection


@dataclass(frozen=True)
class Split:
    """The pictures of each part. `origin` says in a few words where the split is from."""

    parts: dict[Part, list[Path]]
    origin: str
    is_optimistic: bool = False  # whether it cuts through a scene

    @property
    def pictures(self) -> list[Path]:
        return sorted({picture for pictures in self.parts.values() for picture in pictures})

    @classmethod
    def stated(cls, parts: Mapping[Part, Iterable[Path]], origin: str) -> "Split | None":
        """The split, if these parts make one. Of two parts the second is for validation, whatever it is called."""
        lists = {part: list(dict.fromkeys(pictures)) for part, pictures in parts.items()}
        train = lists.pop("train", [])
        # Some sets list training pictures again for validation, which would make the score too good.
        trained_on = set(train)
        unseen = [[each for each in lists.get(part, ()) if each not in trained_on] for part in ("valid", "test")]
        held_out = list(filter(None, unseen))
        if not (train and held_out):
            return None
        return cls(dict(zip(_PARTS, [train, *held_out], strict=False)), origin)


def split_in(index: FileIndex, pictures: Sequence[Path], report: Report) -> Split | None:
    """The split that a folder's lists state, or else the names of its folders."""
    if lists := _lists(index):
        known = set(pictures)
        listed = {
            part: [picture for file in files for picture in listed_pictures(file, index, report) if picture in known]
            for part, files in lists.items()
        }
        names = ", ".join(str(file.relative_to(index.folder)) for files in lists.values() for file in files)
        if split := Split.stated(listed, f"as in {names}"):
            return split
    for depth in (0, -1):  # valid/train/ holds trains, and train_data/images/val/ holds validation pictures
        parts = grouped((spoken[depth], each) for each in pictures if (spoken := index.parts_in(each.parent)))
        if split := Split.stated(parts, "as its folders are named"):
            return split
    return None


def listed_pictures(file: Path, index: FileIndex, report: Report) -> list[Path]:
    """The pictures on a list of paths or of bare names. Those that are not there are counted in a warning."""
    lines = (line.strip().strip('"') for line in read_text(file, FileKind.LIST, limits.LIST_BYTES).lines)
    found = {written: index.picture_for(written, file) for written in lines if written}
    if missing := [written for written, picture in found.items() if not picture]:
        report.warn(f"{len(missing)} of its pictures are not in {index.folder}, such as {missing[0][:200]}", file)
    return list(filter(None, found.values()))


def _lists(index: FileIndex) -> dict[Part, list[Path]]:
    """Each part's lists, from the shallowest folders that have a split. A .data file's word goes before their names."""
    texts = [file for file in index.with_suffix(".txt", ".list") if not index.is_a_label_file(file)]
    by_folder: dict[Path, dict[str, dict[str, Path]]] = defaultdict(lambda: defaultdict(dict))
    for file in texts:
        name = _LIST_NAME.fullmatch(file.name.lower())
        if name and file.parent.name not in _OTHER_TASKS:
            prefix, word = name.groups("")  # cells_train.txt has the prefix cells_ and the word train
            by_folder[file.parent][prefix][word] = file
    splits = {}
    for folder, by_prefix in by_folder.items():
        sets = {prefix: words for prefix, words in by_prefix.items() if len(words) > 1}
        if "" in sets or len(sets) == 1:  # VOC has a further set for each class, with its name as the prefix
            splits[folder] = sets.get("") or sets.popitem()[1]
    roles: dict[Path, Part] = {}
    for folder, words in splits.items():
        if len(folder.parts) == min(len(other.parts) for other in splits):
            if "train" in words and "trainval" in words:  # VOC's trainval is its train and its val
                del words["trainval" if "val" in words else "train"]
            roles |= {file: PART_WORDS[word] for word, file in words.items()}
    stated = _lists_in_a_data_file(index, texts)
    roles = {file: part for file, part in roles.items() if part not in stated.values()} | stated
    return {part: [file for file in roles if roles[file] == part] for part in _PARTS if part in roles.values()}


def _lists_in_a_data_file(index: FileIndex, texts: Sequence[Path]) -> dict[Path, Part]:
    """The lists are found by their names, since the paths to them are often those of another machine."""
    by_name = {file.name: file for file in reversed(texts)}
    for path in index.with_suffix(*DATA_SUFFIXES)[:1]:
        with suppress(DarknetError):  # .data is a common suffix
            entries = read_data(path, Report()).entries
            names = {key: re.split(r"[/\\]", entries[key].value)[-1] for key in reversed(PART_WORDS) if key in entries}
            return {by_name[name]: PART_WORDS[key] for key, name in names.items() if name in by_name}
    return {}
