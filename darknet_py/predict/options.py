"""What a user can choose: about the detections themselves, and about a whole job with its outputs.

Each option is declared once, as a field. The flags and the keywords of `detect`, and the settings that `resume`
compares, follow from that. This module imports no OpenCV, since `--help` needs it.
"""

# ruff: noqa: RUF009  (`flag` gives a dataclass field)

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from ..base.errors import DarknetError, option
from ..base.files import as_path
from ..base.flags import flag, read_size
from ..base.limits import checked_fraction
from ..base.types import Size
from ..engines.spec import InferenceOptions
from ..formats.data import as_url
from ..model.classes import ClassKey, Names, class_numbers

Tile = Size | int | Literal["auto"]
LabelFormat = Literal["yolo", "voc", "coco"]

STDOUT = "-"  # in place of a file's name
DEFAULT_FOLDER = "predictions"
_FOLDERS = ("out", "save_labels", "save_crops")
# The fields that no user sets.
INTERNAL: set[str] = {"is_size_fixed", "hints_at_tiles", "scored_classes", "nms_in_pixels", "is_served"}


class OptionError(DarknetError):
    """Some options cannot go together. The command line reports it as bad usage."""


def _read_class_thresh(text: str) -> tuple[str, float]:
    if re.search(r"=[\s0-9.]+,", text):
        raise ValueError(f"{text!r} has several classes; repeat the option for each")
    if not (match := re.fullmatch(r"(.+)=\s*([0-9]*\.?[0-9]+)\s*", text)):
        raise ValueError(f"{text!r} is not a class and its threshold, such as person=0.6")
    return match[1].strip(), float(match[2])


def _read_tile(text: str) -> Tile:
    return "auto" if text == "auto" else read_size(text)


def _read_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"{text!r} is not a shard such as 0/4; they count from 0, so the last of 4 is 3/4")
    return int(match[1]), int(match[2])


@dataclass(frozen=True, kw_only=True)
class DetectionOptions:
    """The fields are the arguments of `Detector` with the same names, down to `overlap`."""

    thresh: float = flag(0.25, "The score that a box must exceed.", "F", is_fraction=True, heading="Choosing objects")
    nms: float = flag(
        0.45, "The overlap (IoU) past which a better box suppresses another; 0 is off.", "F", is_fraction=True
    )
    hier: float | None = flag(None, "Descend a WordTree while the path stays above this.", "F", is_fraction=True)
    classes: Iterable[ClassKey] | None = flag(None, "Keep only these, by name or number.", "A,B", repeats=True)
    class_thresh: Mapping[Any, float] | None = flag(
        None, "A class's own threshold.", "NAME=T", parse=_read_class_thresh, repeats=True
    )
    agnostic_nms: bool = flag(False, "Let boxes of different classes suppress each other.")
    tile: Tile | None = flag(None, "Also look at a large picture in tiles.", "WxH|auto", parse=_read_tile)
    overlap: float = flag(0.2, "The share of their sides that tiles have in common.", "F", is_fraction=True)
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

    # These two, like those of `InferenceOptions`, have the flags that other commands have.
    names: Names | None = None
    size: Size | None = None

    track: bool = flag(False, "Give each object a lasting id.", heading="Video and cameras")
    every: int = flag(1, "Take one in every N frames.", "N", least=1)
    latest: bool = flag(False, "Skip to the newest frame of a camera or a stream.")
    reconnect: bool = flag(False, "Wait for a camera or a stream that has dropped.")
    show: bool = flag(False, "Show the results in a window. Escape ends the run.")
    is_served: bool = False  # whether a browser may show them

    out: str | None = flag(
        None, "The folder for annotated copies, or one copy's name.  [default: predictions]", "PATH", heading="Outputs"
    )
    no_save: bool = flag(False, "Write no annotated pictures or video.")
    json: str | None = flag(None, "Write the results as JSON; - is stdout.", "FILE")
    jsonl: str | None = flag(None, "Write a line of JSON for each picture; - is stdout.", "FILE")
    csv: str | None = flag(None, "Write a row for each object; - is stdout.", "FILE")
    save_labels: str | None = flag(None, "Write labels to correct, for the pictures that have none.", "DIR")
    label_format: LabelFormat | None = flag(None, "Their format.  [default: yolo]", choices=get_args(LabelFormat))
    save_crops: str | None = flag(None, "Write each object's picture, in a folder for its class.", "DIR")
    blur: Iterable[ClassKey] = flag((), "Blur these classes in all that is saved or shown.", "A,B", repeats=True)
    segment: float = flag(600, "The length of each video file of a camera or a stream.", "SECONDS", parse=float)
    force: bool = flag(False, "Replace files that would otherwise be kept.")

    resume: bool = flag(False, "Skip what the --jsonl file holds already.", heading="Large batches")
    shard: tuple[int, int] | None = flag(
        None, "Do part I, from 0, of N parts of the sources.", "I/N", parse=_read_shard
    )

    def __post_init__(self) -> None:
        self._read_values()
        self._require_compatible_outputs()
        self._require_resumable()
        InferenceOptions.__post_init__(self)
        DetectionOptions.__post_init__(self)

    @property
    def reports(self) -> list[str]:
        """The JSON, JSON Lines and CSV outputs that were asked for."""
        return [name for name in (self.json, self.jsonl, self.csv) if name is not None]

    @property
    def saves_pixels(self) -> bool:
        return bool(not self.no_save or self.save_crops or self.save_labels)

    @property
    def writes_files(self) -> bool:
        return self.saves_pixels or any(name != STDOUT for name in self.reports)

    def keywords_of(self, folder: Path) -> list[str]:
        """The options that name this folder."""
        return [each for each in _FOLDERS if getattr(self, each) and as_path(getattr(self, each)) == folder]

    def _read_values(self) -> None:
        """A program may give a path for a name, and any option as it is typed."""
        for keyword in (*_FOLDERS, "json", "jsonl", "csv"):
            if not isinstance(getattr(self, keyword), str | None):
                object.__setattr__(self, keyword, str(as_path(getattr(self, keyword))))
        blur = () if self.blur is None else self.blur
        object.__setattr__(self, "blur", (blur,) if isinstance(blur, str | int) else tuple(blur))
        try:
            if self.shard is not None:
                typed = "/".join(map(str, self.shard)) if isinstance(self.shard, tuple | list) else str(self.shard)
                object.__setattr__(self, "shard", _read_shard(typed))
            if isinstance(self.tile, str):
                object.__setattr__(self, "tile", _read_tile(self.tile))
        except ValueError as error:
            raise OptionError(str(error)) from None
        if self.label_format not in (None, *get_args(LabelFormat)):
            raise OptionError(f"{option('label_format')} is one of {', '.join(get_args(LabelFormat))}")
        if not (isinstance(self.segment, int | float) and self.segment > 0):
            raise OptionError(f"{option('segment')} is a number of seconds above 0, not {self.segment!r}")

    def _require_compatible_outputs(self) -> None:
        if any(as_url(name or "") for name in (*self.reports, self.out, self.save_labels, self.save_crops)):
            raise OptionError("an output is a file or a folder, and cannot be a URL")
        if self.out is not None and self.no_save:
            raise OptionError(f"give {option('out')} or {option('no_save')}, not both")
        files = [*self.reports, *filter(None, [self.out])]
        if len(set(map(os.path.abspath, files))) < len(files):
            each = ", ".join(map(option, ("out", "json", "jsonl")))
            raise OptionError(f"{each} and {option('csv')} each need a file of their own")
        if self.label_format and not self.save_labels:
            raise OptionError(f"{option('label_format')} is for {option('save_labels')}")
        if self.blur and not (self.saves_pixels or self.show or self.is_served):
            raise OptionError(f"{option('blur')} is for what is saved or shown, and nothing is")

    def _require_resumable(self) -> None:
        if not self.resume:
            return
        resume, jsonl = option("resume"), option("jsonl")
        if self.is_served:
            raise OptionError(f"{resume} is for detect; a server adds to its cameras' rows by itself")
        if self.jsonl in (None, STDOUT):
            raise OptionError(f"{resume} goes on from a {jsonl} file, so name one")
        if self.json is not None:
            raise OptionError(f"{resume} cannot go on with a {option('json')} list; use {jsonl} alone")
        if self.track:
            raise OptionError(f"{resume} cannot go on with {option('track')}, whose ids would start again")
