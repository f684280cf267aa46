"""What a Detector or a Classifier found in one picture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..base import limits
from ..base.boxes import Candidates, Survivors, from_xyxy
from ..base.errors import DarknetError, Report, warn
from ..base.files import StrPath, as_path
from ..base.machine import require
from ..base.outputs import require_not_input
from ..base.types import Floats, Pixels
from ..media.drawing import draw_boxes, regions
from ..media.pictures import Frame, Picture, as_frame, averaged_down, encoded, write_picture
from ..model.classes import Names, class_numbers, read_given_names

RowSelector = int | str | slice | Sequence[int] | Sequence[str] | NDArray[Any]

_NOTEBOOK_SIDE = 1024


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Result:
    """Parallel arrays with one row for each result. Indexing picks rows from all of `_COLUMNS` at once."""

    _COLUMNS: ClassVar[tuple[str, ...]] = ("score", "class_id")

    score: NDArray[np.float32]
    class_id: NDArray[np.int64]
    _names: Sequence[str]
    _frame: Frame

    @property
    def name(self) -> list[str]:
        """The class name of each row."""
        return [self._names[class_id] for class_id in self.class_id]

    @property
    def image(self) -> Pixels:
        """The picture, as BGR."""
        return self._frame.image

    @property
    def source(self) -> str | None:
        """The file, camera or stream; None for an array or a PIL image."""
        return self._frame.source

    @property
    def frame(self) -> int | None:
        """The number of the frame in its video, from 0."""
        return self._frame.number

    @property
    def time(self) -> float | None:
        """The seconds into the video, or since the first frame of a camera or a stream."""
        return self._frame.time

    @property
    def timestamp(self) -> str | None:
        """When a camera's or a stream's frame arrived, in ISO 8601 with its offset from UTC."""
        return self._frame.timestamp

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: RowSelector) -> Self:
        if isinstance(rows, bool | np.bool_):  # what `found.name == "dog"` gives
            raise DarknetError('name is a list, so choose the rows of a class as in found["dog"]')
        if isinstance(rows, str) or (isinstance(rows, list | tuple) and any(isinstance(each, str) for each in rows)):
            rows = np.isin(self.class_id, class_numbers(rows, self._names))
        chosen = np.atleast_1d(np.arange(len(self))[cast(Any, rows)])
        columns = {name: getattr(self, name) for name in self._COLUMNS}
        return replace(self, **{name: column[chosen] for name, column in columns.items() if column is not None})

    def __repr__(self) -> str:
        best = [f"{name} {score:.0%}" for name, score in zip(self[:5].name, self.score, strict=False)]
        more = [f"{len(self) - 5} more"] if len(self) > 5 else []
        return f"<{type(self).__name__}: {', '.join(best + more) or 'none'}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classifications(_Result):
    """One row for each class, best first."""


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Detections(_Result):
    """One row for each box and class, best first.

    `xyxy` is (n, 4) of left, top, right and bottom in the picture's pixels. As in C, a box may reach past the picture's
    edges: see `clipped`. `score` and `class_id` are (n,). So is `track_id` if the stream tracks: it is -1 until
    an object is confirmed.

    The constructor is for boxes from elsewhere, which keep their order. `names` has a name for each class of theirs.
    """

    _COLUMNS = ("xyxy", "score", "class_id", "track_id", "_candidate")

    xyxy: NDArray[np.float32]
    _candidate: NDArray[np.intp]  # the row of `_candidates` that each came from
    _candidates: Candidates | None  # None if the boxes are not from one pass of a network
    track_id: NDArray[np.int64] | None = None

    def __init__(
        self,
        *,
        xyxy: ArrayLike,
        score: ArrayLike,
        class_id: ArrayLike,
        names: Names | None = None,
        image: Picture | None = None,
        track_id: ArrayLike | None = None,
        _candidate: NDArray[np.intp] | None = None,
        _candidates: Candidates | None = None,
        _names: Sequence[str] = (),
        _frame: Frame | None = None,
    ) -> None:
        if _frame is None:  # the package itself, and `dataclasses.replace`, give the private fields
            if names is None or image is None:
                raise DarknetError("Detections needs names=, with one for each class, and image=, the boxes' picture")
            report = Report()
            _names, _ = read_given_names(names, report)
            report.raise_or_warn()
            xyxy, score, class_id = _checked_columns(xyxy, score, class_id, len(_names))
            _frame = as_frame(image, 3)
            _candidate = np.arange(len(score))
            track_id = None if track_id is None else _checked_ids(track_id, len(score))
        vars(self).update(xyxy=xyxy, score=score, class_id=class_id, track_id=track_id)
        vars(self).update(_candidate=_candidate, _candidates=_candidates, _names=_names, _frame=_frame)

    def clipped(self) -> Self:
        """The same detections with their boxes cut to the picture."""
        return replace(self, xyxy=self.xyxy.clip(0, np.array(self._frame.size * 2, np.float32)))

    def to_dicts(self) -> list[dict[str, Any]]:
        """A dict of plain values for each row, for pandas or JSON. The corners are clipped to the picture."""
        x1, y1, x2, y2 = self.clipped().xyxy.astype(float).round(4).T.tolist()
        scores = self.score.astype(float).round(7).tolist()
        columns = {"class_id": self.class_id.tolist(), "name": self.name, "score": scores}
        columns |= {"x1": x1, "y1": y1, "x2": x2, "y2": y2}
        if self.track_id is not None:
            columns["track_id"] = self.track_id.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_supervision(self) -> Any:
        """The same as a `supervision.Detections`, for that library's zones, counters and annotators."""
        if not find_spec("supervision"):
            require("track", "to_supervision")
        import supervision

        own = self[:]  # a copy of the columns, which supervision may change in place
        data: Any = {"class_name": np.array(own.name, str)}
        return supervision.Detections(own.xyxy, None, own.score, own.class_id, own.track_id, data)

    def crops(self) -> list[Pixels]:
        """A copy of each box's part of `image`."""
        return [region.copy() for region in regions(self.image, self.xyxy)]

    def draw(self, labels: bool = True, thickness: int | None = None, font_size: int | None = None) -> Pixels:
        """A copy of `image` with the best 10,000 boxes on it. Lines and text follow each box's size unless given."""
        for option, pixels in {"thickness": thickness, "font_size": font_size}.items():
            if pixels is not None and not (isinstance(pixels, Integral) and 1 <= pixels <= limits.DRAWN_PIXELS):
                raise DarknetError(f"{option} must be a whole number from 1 to {limits.DRAWN_PIXELS}, not {pixels!r}")
        if len(self) > limits.DRAWN_BOXES:
            warn(f"only the best {limits.DRAWN_BOXES:,} boxes of a picture are drawn; raise the threshold")
        shown = self[np.argsort(-self.score, kind="stable")[: limits.DRAWN_BOXES]].clipped()
        notes = [f"{score:.0%}" for score in shown.score]
        if shown.track_id is not None:
            notes = [note if id_ < 0 else f"{note} #{id_}" for id_, note in zip(shown.track_id, notes, strict=True)]
        names = shown.name if labels else None
        return draw_boxes(self.image, shown.xyxy, shown.class_id.tolist(), names, notes, thickness, font_size)

    def save(self, path: StrPath) -> None:
        """Write the picture that `draw` gives, in the format that the suffix names. The source is never replaced."""
        require_not_input(as_path(path), [self.source], "name")
        write_picture(as_path(path), self.draw())

    def _repr_png_(self) -> bytes:
        """What a notebook shows. A large picture is shrunk before it is drawn on, so that the labels stay legible."""
        size = np.array(self._frame.size)
        shrunk = (size * min(_NOTEBOOK_SIDE / size.max(), 1)).round().clip(min=1).astype(int)
        frame = replace(self._frame, image=averaged_down(self.image, tuple(shrunk)))
        small = replace(self, xyxy=self.xyxy * np.tile(shrunk / size, 2), _frame=frame)
        return encoded(small.draw(), Path("notebook.png"))


def _checked_columns(
    xyxy: ArrayLike, score: ArrayLike, class_id: ArrayLike, count: int
) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """A user's boxes, scores and classes, of which there are `count`, as arrays of their own."""
    try:
        boxes, scores, classes = (np.asarray(column).astype(np.float32) for column in (xyxy, score, class_id))
    except (ValueError, TypeError) as error:
        raise DarknetError(f"xyxy, score and class_id must be arrays of numbers: {error}") from error
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    if scores.ndim != 1 or classes.shape != scores.shape or boxes.shape != (len(scores), 4):
        shapes = f"{boxes.shape}, {scores.shape} and {classes.shape}"
        raise DarknetError(f"xyxy, score and class_id must have the shapes (n, 4), (n,) and (n,), not {shapes}")
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all() and (boxes[:, :2] <= boxes[:, 2:]).all()):
        raise DarknetError("scores and boxes must be finite, and a box is left, top, right and bottom, in that order")
    if not np.isin(classes, range(count)).all():
        raise DarknetError(f"each class_id must be a whole number from 0 to {count - 1}, to match names")
    return boxes, scores, classes.astype(np.int64)


def _checked_ids(track_id: ArrayLike, count: int) -> NDArray[np.int64]:
    ids = np.asarray(track_id)
    if ids.shape != (count,) or (count and ids.dtype.kind not in "iu"):
        raise DarknetError(f"track_id must have a whole number for each of the {count} boxes")
    return ids.astype(np.int64)


# The functions below are for the package itself. They keep the public classes down to what users need.


def detections_from(survivors: Survivors | None, frame: Frame, names: Sequence[str]) -> Detections:
    if survivors is None:
        raise _overflow(frame)
    candidates, rows, classes, xyxy, scores = survivors
    return Detections(
        xyxy=xyxy, score=scores, class_id=classes, _candidate=rows, _candidates=candidates, _names=names, _frame=frame
    )


def classifications_from(probabilities: Floats, frame: Frame, names: Sequence[str]) -> Classifications:
    """Rank one picture's (classes,) probabilities."""
    require_finite(probabilities, frame)
    ranking = np.argsort(-probabilities, kind="stable").astype(np.int64)
    return Classifications(score=probabilities[ranking], class_id=ranking, _names=names, _frame=frame)


def is_shown(name: str) -> bool:
    """C leaves out the classes whose names start with dont_show (get_actual_detections)."""
    return not name.startswith("dont_show")


def with_rows(found: Detections, xyxy: Floats, score: Floats, class_id: NDArray[np.int64]) -> Detections:
    """Other detections in the same picture, which no single pass of the network gave."""
    return replace(found, xyxy=xyxy, score=score, class_id=class_id, _candidate=np.arange(len(score)), _candidates=None)


def with_track_ids(found: Detections, track_id: NDArray[np.int64]) -> Detections:
    return replace(found, track_id=track_id)


def with_image(found: Detections, image: Pixels) -> Detections:
    return replace(found, _frame=replace(found._frame, image=image))


def without_pixels(result: Any) -> Any:
    """A result that is light enough to send to another process. Its picture has a size, and no channels."""
    empty = result.image[..., :0]
    return replace(result, _frame=replace(result._frame, image=empty, pixels=empty))


def frame_of(result: Detections | Classifications) -> Frame:
    return result._frame


def survivors_of(found: Detections) -> Survivors:
    """All of the picture's candidates, with the row and the class of each of these detections among them."""
    assert found._candidates is not None
    return Survivors(found._candidates, found._candidate, found.class_id, found.xyxy, found.score)


def relative_boxes(found: Detections) -> Floats:
    """The boxes as (n, 4) of centre x, centre y, width and height, relative to the picture."""
    if found._candidates is None:
        return from_xyxy(found.xyxy / np.array(found._frame.size * 2, np.float32))
    return found._candidates.boxes[found._candidate]


def in_c_order(found: Detections) -> Detections:
    """The detections in the order that C lists them in after NMS.

    C sorts all the boxes by their score for each class in turn (do_nms_sort). So they end up sorted by the last class's
    score, with ties broken by the class before it, and so on.
    """
    if found._candidates is None:  # they are from tiles, which C does not have
        return found
    boxes, box_of_row = np.unique(found._candidate, return_inverse=True)  # a box has a row for each of its classes
    scores = found._candidates.scores[boxes]
    place_of_box = np.argsort(np.lexsort([boxes, *-scores.T[scores.any(axis=0)]]))
    return found[np.lexsort([found.class_id, place_of_box[box_of_row]])]


class NetworkOverflowError(DarknetError):
    """A result is NaN or infinite."""


def require_finite(values: Floats, frame: Frame | None) -> None:
    if not np.isfinite(values).all():
        raise _overflow(frame)


def _overflow(frame: Frame | None) -> NetworkOverflowError:
    return NetworkOverflowError(
        f"the network overflows on {(frame and frame.source) or 'this picture'}: its weights are damaged, "
        "barely trained or for another cfg, or it needs fp32"
    )
