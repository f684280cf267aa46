"""What a run of `detect` says at its end."""

import time
from collections import Counter
from typing import Self

from ..predict.rows import Row
from . import console


class Summary:
    """The objects of each class, and the speed. They are said at the end, also after Ctrl-C."""

    def __init__(self, is_said: bool) -> None:
        self._is_said, self._pictures, self._objects = is_said, 0, Counter[str]()

    def __enter__(self) -> Self:
        return self

    def start_the_clock(self) -> None:
        self._started = time.perf_counter()

    def add(self, row: Row) -> None:
        self._pictures += 1
        self._objects.update(found["name"] for found in row["objects"])

    def __exit__(self, *_: object) -> None:
        if self._is_said and self._pictures:
            seconds = time.perf_counter() - self._started
            rate = f"{self._pictures / seconds:.1f} pictures a second"
            counts = ", ".join(f"{name} {count}" for name, count in self._objects.most_common())
            console.note(
                f"{console.counted(self._pictures, 'picture')} in {seconds:.1f} s, {rate}: {counts or 'no objects'}"
            )
