"""The files that a cfg names: a WordTree, and a map from a data set's classes to the network's."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Self

from ..base import limits
from ..base.files import Text


@dataclass(frozen=True)
class Tree:
    """YOLO9000's hierarchy of classes. Its file has a line for each class: a name, and its parent's number or -1."""

    parents: tuple[int, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: Text) -> Self:
        parents: list[int] = []
        depths = {-1: 0}
        for index, line in enumerate(_stripped_lines(text)):
            if not (match := re.fullmatch(r"\S+\s+(-?[0-9]{1,9})", line)):
                raise ValueError(
                    f"its line {index + 1} is {line[:40]!r}; write a name with no spaces, then the parent's number"
                )
            if not -1 <= int(match[1]) < index:
                raise ValueError(
                    f"its line {index + 1} gives the parent {match[1]}; use -1 or an earlier class, counted from 0"
                )
            parents.append(int(match[1]))
            depths[index] = depths[parents[index]] + 1
            if depths[index] > limits.TREE_DEPTH:
                raise ValueError(f"its line {index + 1} takes the tree past the limit of {limits.TREE_DEPTH} levels")
        return cls(tuple(parents))

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def groups(self) -> list[list[int]]:
        """The classes that share a softmax: each run of lines with one parent (read_tree)."""
        return [list(run) for _, run in groupby(range(len(self)), key=self.parents.__getitem__)]

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """Each class followed by its ancestors."""
        paths: list[tuple[int, ...]] = []
        for index, parent in enumerate(self.parents):
            paths.append((index, *(paths[parent] if parent >= 0 else ())))
        return paths


@dataclass(frozen=True)
class ClassMap:
    """A renumbering of classes. Line i of its file holds the network's class for class i of the labels."""

    classes: tuple[int, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: Text) -> Self:
        lines = _stripped_lines(text)
        for number, line in enumerate(lines, start=1):
            if not re.fullmatch(r"[0-9]{1,9}", line):
                raise ValueError(f"its line {number} is {line[:40]!r}; write one class number a line")
        return cls(tuple(map(int, lines)))


def _stripped_lines(text: Text) -> list[str]:
    """The lines up to the last one that is not blank. Raises ValueError if there is none."""
    if not (content := str(text).rstrip()):
        raise ValueError("the file is empty")
    return [line.strip() for line in content.split("\n")]
