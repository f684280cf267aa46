"""A sink is one output of a job. It has one way to take a result, and one to finish.

The sinks of text are in rows.py, those of pixels in saving.py, and those of labels in prelabels.py. Most text is made
from a row, which is one picture's result as plain data. So a resumed run can make it again from the rows that it reads
back.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..base.errors import DarknetError
from ..base.files import DiskError
from ..base.ledger import Outputs
from ..media.sources import Named, OnError
from .items import Items
from .options import JobOptions
from .results import Detections, frame_of

T = TypeVar("T")
Row = dict[str, Any]


@dataclass
class Context:
    """What a job tells its sinks."""

    options: JobOptions
    items: Items
    on_error: OnError
    on_written: Callable[[Path], object]
    names: Sequence[str] = ()  # of the classes
    reported: Sequence[int] = ()  # the numbers of the classes that results have
    blurred: Sequence[int] = ()
    pending: Sequence[Named] = ()  # the items that are to do
    has_camera_results: bool = False
    is_resumed: bool = False
    earlier_rows: Callable[[], Iterable[Row]] = tuple  # those that a resumed run goes on from
    replaced: set[str] = field(default_factory=set)  # the absolute paths of the sources that have changed since then
    failed: set[str] = field(default_factory=set)  # the sources of which an output could not be saved

    def outputs(self, keyword: str, folder: Path | None = None) -> Outputs:
        return Outputs(keyword, self.options.force, folder, self.items.is_input, self.on_written)

    @contextmanager
    def saving(self, source: str) -> Iterator[None]:
        """An output that cannot be saved is an error of its source, and the job goes on. A full disk ends it."""
        try:
            yield
        except DiskError:
            raise
        except DarknetError as error:
            if source not in self.failed:
                self.failed.add(source)
                self.on_error(DarknetError(f"{source}: {error}"))


class Sink(ExitStack, Generic[T]):
    """Making a sink changes no file, and raises if one is in its way. It then takes results within a `with` block.

    Leaving the block by an error discards an unfinished file.
    """

    def start(self) -> None:
        """Begin the output. This runs when the block begins."""

    def add(self, result: T, /) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Complete the output. This runs when the block ends without an error."""

    def __enter__(self) -> Any:
        self.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> bool | None:
        if error_type is None:
            self.callback(self.finish)
        return super().__exit__(error_type, *details)


def as_row(found: Detections) -> Row:
    width, height = frame_of(found).size
    return {
        "source": found.source,
        "frame": found.frame,
        "time": None if found.time is None else round(found.time, 6),
        **({"timestamp": found.timestamp} if found.timestamp else {}),
        "width": width,
        "height": height,
        "objects": found.to_dicts(),
    }


def parse_row(line: str | bytes) -> Row | None:
    """The row on this line of JSON, or None if it is not one of ours."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match row:
        case {"source": str(), "frame": int() | None, "time": _, "width": int(), "height": int(), "objects": list()}:
            return dict(row) if all(map(_is_object, row["objects"])) else None
    return None


def _is_object(found: object) -> bool:
    match found:
        case {"class_id": int(), "name": str(), "score": score, "x1": x1, "y1": y1, "x2": x2, "y2": y2}:
            return {type(score), type(x1), type(y1), type(x2), type(y2)} <= {float, int}
    return False
