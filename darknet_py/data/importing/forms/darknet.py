"""A folder with a .txt file of labels for each picture: Darknet's own, and the YOLO exports of CVAT and Roboflow."""

from contextlib import suppress

from ....base.errors import DarknetError, Report
from ....formats.labels import find_labels
from ....formats.names import names_file, read_names
from ....formats.sniff import DATA_SUFFIXES
from ..form import ClassNames, TextForm
from ..parts import Split


class DarknetFolder(TextForm):
    title = "Darknet labels"
    rank = 2

    @property
    def is_there(self) -> bool:
        return self.path.is_dir() and any(map(find_labels, self.survey.pictures))

    def split(self) -> Split | None:
        if unused := len(self.survey.with_suffix(".xml", ".json")):
            self.changes["XML or JSON files are not read, since Darknet's labels go first"] = unused
        return super().split()

    def names(self) -> ClassNames | None:
        """Those of the one file that has names. Among several, a .data file decides."""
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
