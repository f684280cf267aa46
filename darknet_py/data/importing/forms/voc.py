"""Pascal VOC: an XML file for each picture, in Annotations/ or loose beside it as labelImg saves them."""

from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from ....formats.annotations import Annotation
from ..form import ClassNames, PixelForm


class Voc(PixelForm):
    title = "Pascal VOC"
    rank = 4

    @property
    def is_there(self) -> bool:
        return self.path.is_dir() and bool(self._files)

    @cached_property
    def pictures(self) -> list[Path]:
        """Those in the folders that have a labelled one. labelImg saves no file for a picture with no object."""
        folders = {picture.parent for picture in self.annotations}
        return [picture for picture in self.survey.pictures if picture.parent in folders]

    def names(self) -> ClassNames:
        """VOC has no class numbers. A file of names that covers them all gives the order, or else the alphabet."""
        used = self.names_in(self.annotations)
        fitting = (found for found in self.names_files() if used <= set(found.names))
        return next(fitting, ClassNames(sorted(used), "from the labels, in alphabetical order"))

    def names_in(self, pictures: Iterable[Path]) -> set[str]:
        return {box.name for each in pictures if each in self.annotations for box in self.annotations[each].boxes}

    def leave_out(self, names: Collection[str]) -> None:
        for annotation in self.annotations.values():
            annotation.boxes[:] = [box for box in annotation.boxes if box.name not in names]

    def find_annotations(self) -> dict[Path, Annotation]:
        """A file's own name goes before its <filename>, which is left behind when pictures are renamed."""
        found: dict[Path, Annotation] = {}
        orphans = []
        for annotation in sorted(self._files, key=lambda each: not self.survey.belongs_to_a_picture(each.file)):
            file, find = annotation.file, self.survey.picture_for
            own_name = file.relative_to(self.survey.folder).with_suffix("").as_posix()
            if not (picture := find(own_name, file) or find(annotation.picture, file)):
                orphans.append(file)
            elif found.setdefault(picture, annotation) is not annotation:
                self.report.warn(f"it is left out, since {found[picture].file} labels {picture.name} too", file)
        if orphans:
            self.report.warn(f"{len(orphans)} XML files have no picture, such as {orphans[0]}", self.path)
        return found

    @cached_property
    def _files(self) -> list[Annotation]:
        from ....formats.voc import read_voc  # whose parser a slim install lacks

        annotations: list[Annotation] = []
        for file in self.survey.with_suffix(".xml"):
            with self.report.catching():
                annotations += filter(None, [read_voc(file)])
        return annotations
