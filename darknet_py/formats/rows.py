"""Detections as plain data: a row for each picture or frame, written as JSON Lines or as CSV."""

import csv
import json
from collections.abc import Iterator
from typing import Any, TextIO

Row = dict[str, Any]  # source, frame, time, width, height and objects

_ABOUT = ("source", "frame", "time")
_OF_AN_OBJECT = ("class_id", "name", "score", "x1", "y1", "x2", "y2")
_STARTS_A_FORMULA = tuple("=+-@\t\r")


def write_json_line(file: TextIO, row: Row) -> None:
    file.write(json.dumps(row) + "\n")
    file.flush()


def read_json_line(line: bytes) -> Row:
    """The row on this line. It raises ValueError if that is not one of ours."""
    match row := json.loads(line):
        case {"source": str(), "frame": int() | None, "time": _, "width": int(), "height": int(), "objects": list()}:
            if all(map(_is_object, row["objects"])):
                return dict(row)
    raise ValueError("it is not a row")


def _is_object(found: object) -> bool:
    match found:
        case {"class_id": int(), "name": str(), "score": score, "x1": x1, "y1": y1, "x2": x2, "y2": y2}:
            return {type(score), type(x1), type(y1), type(x2), type(y2)} <= {float, int}
    return False


class CsvRows:
    """Writes a line for each object, so a picture with none has no line."""

    def __init__(self, file: TextIO, has_tracks: bool) -> None:
        self._file, self._writer = file, csv.writer(file)
        self._keys = (*_OF_AN_OBJECT, *["track_id"] * has_tracks)

    def write_header(self) -> None:
        self._writer.writerow([*_ABOUT, *self._keys])
        self._file.flush()

    def write(self, row: Row) -> None:
        self._writer.writerows(self._lines(row))
        self._file.flush()

    def _lines(self, row: Row) -> Iterator[list[object]]:
        about = [_inert(row[key]) for key in _ABOUT]
        for found in row["objects"]:
            yield about + [_inert(found[key]) for key in self._keys]


def _inert(cell: object) -> object:
    """A spreadsheet would run text such as =SUM(A1), even in quotes. An apostrophe in front keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell
