"""What a user can choose: about the detections themselves, and about a whole job with its outputs.

This module imports no OpenCV, since `--help` needs it.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..base.errors import DarknetError, option
from ..base.limits import checked_fraction
from ..base.types import Size
from ..engines.spec import InferenceOptions
from ..formats.data import as_url
from ..model.classes import ClassKey, Names, class_numbers

Tile = Size | int | Literal["auto"]
LabelFormat = Literal["yolo", "voc", "coco"]

STDOUT = "-"  # in place of a file's name


class OptionError(DarknetError):
    """Some options cannot go together. The command line reports it as bad usage."""


@dataclass(frozen=True, kw_only=True)
class DetectionOptions:
    """The fields are the arguments of `Detector` with the same names, down to `overlap`."""

    thresh: float = 0.25
    nms: float = 0.45
    hier: float | None = None
    classes: Iterable[ClassKey] | None = None
    class_thresh: Mapping[Any, float] | None = None
    agnostic_nms: bool = False
    tile: Tile | None = None
    overlap: float = 0.2
    hints_at_tiles: bool = False  # whether to say, once, that a picture is shrunk too far
    scored_classes: tuple[int, ...] = ()  # with a WordTree, score each of these classes instead of choosing one
    nms_in_pixels: bool = False  # whether DIoU-NMS measures distance in pixels, as C's `detector valid` does

    def __post_init__(self) -> None:
        object.__setattr__(self, "thresh", checked_fraction("thresh", self.thresh))
        object.__setattr__(self, "nms", checked_fraction("nms", self.nms))
        if self.hier is not None:
            object.__setattr__(self, "hier", checked_fraction("hier", self.hier))

    def thresholds_by_number(self, names: Sequence[str]) -> dict[int, float]:
        """`class_thresh`, with the classes' numbers for its keys."""
        given = {} if self.class_thresh is None else self.class_thresh
        if not isinstance(given, Mapping):
            raise DarknetError(f"class_thresh must be a dict from a class to its threshold, not {given!r}")
        return {
            number: checked_fraction(f"the threshold of {key}", thresh)
            for key, thresh in given.items()
            for number in class_numbers(key, names)
        }


@dataclass(frozen=True, kw_only=True)
class JobOptions(InferenceOptions, DetectionOptions):
    """Every option of the command `detect`, by its keyword. Those that cannot go together are refused."""

    names: Names | None = None
    size: Size | None = None

    track: bool = False
    every: int = 1
    latest: bool = False
    reconnect: bool = False

    out: str | None = None
    no_save: bool = False
    json: str | None = None
    jsonl: str | None = None
    csv: str | None = None
    save_labels: str | None = None
    label_format: LabelFormat | None = None
    save_crops: str | None = None
    blur: Sequence[str] = ()

    resume: bool = False
    shard: tuple[int, int] | None = None  # which part to do, from 0, and of how many

    def __post_init__(self) -> None:
        self._require_compatible_outputs()
        self._require_resumable()
        if self.tile is None and self.overlap != DetectionOptions.overlap:
            raise OptionError(f"{option('overlap')} is for {option('tile')}")
        InferenceOptions.__post_init__(self)
        DetectionOptions.__post_init__(self)

    @property
    def folder(self) -> str | None:
        """Where annotated pictures and video go."""
        return None if self.no_save else self.out or "predictions"

    @property
    def reports(self) -> list[str]:
        """The JSON, JSON Lines and CSV outputs that were asked for."""
        return [name for name in (self.json, self.jsonl, self.csv) if name is not None]

    @property
    def saves_pixels(self) -> bool:
        return bool(self.folder or self.save_crops or self.save_labels)

    @property
    def writes_files(self) -> bool:
        return self.saves_pixels or any(name != STDOUT for name in self.reports)

    def _require_compatible_outputs(self) -> None:
        if any(as_url(name or "") for name in (*self.reports, self.out, self.save_labels, self.save_crops)):
            raise OptionError("an output is a file or a folder, and cannot be a URL")
        if self.out is not None and self.no_save:
            raise OptionError(f"give {option('out')} or {option('no_save')}, not both")
        if len(set(map(os.path.abspath, self.reports))) < len(self.reports):
            raise OptionError(f"{option('json')}, {option('jsonl')} and {option('csv')} each need a file of their own")
        if self.label_format and not self.save_labels:
            raise OptionError(f"{option('label_format')} is for {option('save_labels')}")
        if self.blur and not self.saves_pixels:
            raise OptionError(f"{option('blur')} is for what is saved, and nothing is")

    def _require_resumable(self) -> None:
        if not self.resume:
            return
        resume, jsonl = option("resume"), option("jsonl")
        if self.jsonl in (None, STDOUT):
            raise OptionError(f"{resume} goes on from a {jsonl} file, so name one")
        if self.json is not None:
            raise OptionError(f"{resume} cannot go on with a {option('json')} list; use {jsonl} alone")
        if self.track:
            raise OptionError(f"{resume} cannot go on with {option('track')}, whose ids would start again")
