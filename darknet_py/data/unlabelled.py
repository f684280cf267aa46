"""Pictures with no labels, for a model that learns from a teacher."""

import os
from pathlib import Path

from ..base.errors import DarknetError, Report
from ..formats.files import StrPath, as_path
from ..formats.folders import files_under, with_suffixes
from ..formats.sniff import PICTURE_SUFFIXES
from .dataset import DatasetReader, Split, open_dataset


class PictureFolder(DatasetReader):
    """All the pictures in a folder and below it. It is not among `readers/`, since no other command can use it."""

    def has(self, split: Split) -> bool:
        return split == "train"

    def pictures(self, split: Split) -> list[Path]:
        if not (pictures := with_suffixes(files_under(self.path), PICTURE_SUFFIXES, self.path)):
            raise DarknetError(f"{self.path}: there is no picture in this folder")
        return list(map(Path, pictures))

    def names(self) -> None:
        return None


def open_pictures(data: StrPath, report: Report, cfg: object) -> DatasetReader:
    """Open a data set as `open_dataset` does, or else a plain folder of pictures."""
    return PictureFolder(as_path(data), report) if os.path.isdir(as_path(data)) else open_dataset(data, report, cfg)
