"""A folder with a .txt file of labels for each picture: Darknet's own, and the YOLO exports of CVAT and Roboflow."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ....base.errors import DarknetError, Report
from ....base.types import Size
from ....formats.labels import find_labels
from ....formats.names import names_file, read_names
from ....formats.sniff import DATA_SUFFIXES
from ..form import BESIDE_THE_LABELS, ClassNames, Labels, TextForm


class DarknetFolder(TextForm):
    title = "Darknet labels"
    rank = 2

    @property
    def is_there(self) -> bool:
        """A few stray files do not win over a set that is labelled in XML. One click in labelImg leaves those."""
        labelled = (
            sum(find_labels(picture) is not None for picture in self.survey.pictures) if self.path.is_dir() else 0
        )
        in_xml = sum(map(self.survey.belongs_to_a_picture, self.survey.with_suffix(".xml"))) if labelled else 0
        if 0 < labelled < in_xml / 2:
            self.report.warn(
                f"its {labelled} .txt label files are not read, since {in_xml} pictures have XML", self.path
            )
        return labelled > 0 and labelled >= in_xml / 2

    def remarks(self) -> list[str]:
        unread = len(self.survey.with_suffix(".xml", ".json"))
        return [f"{unread} XML or JSON files are not read, since Darknet's labels go first"] if unread else []

    def labels(self, picture: Path, size: Size, names: Sequence[str] | None) -> Labels | None:
        """Folders whose own lists of names differ have their class numbers matched by name."""
        file = find_labels(picture) if self._own_names else None
        if file is None or (own := self._own_names.get(file.parent)) is None:
            return super().labels(picture, size, names)
        if labels := super().labels(picture, size, own):
            labels.rows[:, 0] = [self.number_of(own[int(label)], names) for label in labels.rows[:, 0]]
        return labels

    @cached_property
    def _own_names(self) -> dict[Path, list[str]]:
        """The names beside each folder's labels, if they are not all the same."""
        files = [file for file in self.survey.files if file.name in BESIDE_THE_LABELS]
        lists = {file.parent: read_names(file, Report()) for file in files}
        return lists if len(set(map(tuple, lists.values()))) > 1 else {}

    def names(self) -> ClassNames | None:
        """Those of the one file that has names. Among several, a .data file decides."""
        if self._own_names:
            in_order = sorted(
                self._own_names, key=lambda folder: self.survey.parts_in(folder)[-1:] not in ([], ["train"])
            )
            names = dict.fromkeys(name for folder in in_order for name in self._own_names[folder])
            return ClassNames(list(names), "matched by name between the folders' lists")
        found = self.names_files()
        for data in self.survey.with_suffix(*DATA_SUFFIXES)[:1] if len(found) != 1 else ():
            with suppress(DarknetError):
                file = names_file(data, Report())
                if file.absolute().is_relative_to(self.survey.folder):
                    return ClassNames(read_names(file, Report()), f"from {file.name}")
        if len(found) > 1:
            choices = " or ".join(each.origin for each in found)
            raise DarknetError(f"{self.path}: the classes could be {choices}; choose with --names")
        return found[0] if found else None
