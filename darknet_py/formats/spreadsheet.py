"""Reads a CSV file of numbers that we wrote, and that a spreadsheet may have saved since."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ..base import limits
from .files import read_text
from .sniff import FileKind

Row = dict[str, float | None]

_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?P<mark>[.,'\s])\d{3}((?P=mark)\d{3})*(?P<decimals>[.,]\d+)?")  # as 1,234.5 is


def read_numbers(
    path: Path, columns: Sequence[str], optional: Sequence[str] = (), counts: Collection[str] = ()
) -> tuple[list[Row], bool]:
    """The rows that have these columns, with None for an empty cell, and whether that is all that the file holds.

    An `optional` column that the file lacks is None in every row. Each line has its own separator, since we
    may have added lines with commas under a spreadsheet's semicolons. The columns of `counts` hold whole numbers, so
    1,000 there is a thousand, and elsewhere it is one.
    """
    lines = read_text(path, FileKind.LOG, limits.LIST_BYTES).lines
    header, rows, is_all = list(columns), [], True
    for number, line in enumerate(lines, start=1):
        try:
            cells = _cells(line)
            if not any(cells) or line.startswith("sep="):
                continue
            if set(columns) <= set(cells):
                header, is_all = cells, is_all and set(cells) <= {*columns, *optional} and len(set(cells)) == len(cells)
                continue
            named = dict(zip(header, cells, strict=True))
            rows.append({column: _number(named.get(column, ""), column in counts) for column in (*columns, *optional)})
        except (ValueError, csv.Error):
            is_all = is_all and number == len(lines)  # a kill may cut the last line short
    return rows, is_all


def _cells(line: str) -> list[str]:
    separator = next((each for each in ";\t" if each in line), ",")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]


def _number(cell: str, is_count: bool) -> float | None:
    grouped = _GROUPED.fullmatch(cell)
    if grouped and (is_count or grouped["decimals"] or grouped["mark"] not in ".,"):
        cell = cell.replace(grouped["mark"], "")
    number = float(cell.replace(",", ".")) if cell else None
    if number is not None and not abs(number) < 1e30:
        raise ValueError(f"{cell} is no number that a run would log")
    return number
