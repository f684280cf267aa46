"""A folder with a .txt file of labels for each picture: Darknet's own, and the YOLO exports of CVAT and Roboflow."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ....base.errors import DarknetError, Report
from ....formats.labels import find_labels
from ....formats.names import names_file, read_names
from ....formats.sniff import DATA_SUFFIXES
from ..form import BESIDE_THE_LABELS, ClassNames, Labels, TextForm
from ..survey import has_boxes


class DarknetFolder(TextForm):
    title = "Darknet labels"
    rank = 2

    @property
    def is_there(self) -> bool:
        """A few stray files do not win over the XML of the same pictures. One click in labelImg leaves those."""
        if not (self.path.is_dir() and self._label_files):
            return False
        in_xml = [file.stem for file in self.survey.with_suffix(".xml") if self.survey.belongs_to_a_picture(file)]
        stems = set(in_xml)
        labelled = len(self._label_files)
        if labelled >= len(in_xml) / 2 or any(has_boxes(file) for file in self._label_files if file.stem not in stems):
            return True
        self.report.warn(
            f"its {labelled} .txt label files are not read, since {len(in_xml)} pictures have XML", self.path
        )
        return False

    @cached_property
    def _label_files(self) -> list[Path]:
        return list(filter(None, map(find_labels, self.survey.pictures)))

    def remarks(self) -> list[str]:
        stems = {file.stem for file in self._label_files}
        unread = sum(file.stem in stems for file in self.survey.with_suffix(".xml"))
        unread += len(self.survey.with_suffix(".json"))
        return [f"{unread} XML or JSON files are not read, since Darknet's labels go first"] if unread else []

    def labels(self, picture: Path, names: Sequence[str] | None) -> Labels | None:
        """Folders whose own lists of names differ have their class numbers matched by name."""
        file = find_labels(picture) if self._own_names else None
        if file is None or (own := self._own_names.get(file.parent)) is None:
            return super().labels(picture, names)
        if labels := super().labels(picture, own):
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
