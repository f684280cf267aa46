"""Sharing out pictures among the processes that torchrun starts. A run on its own is a team of one.

They are dealt like cards, and after each round every process learns all of its results. So the results come in the
order that one process would give. Only the commands join a team: in a user's own program under torchrun, one process
may well score a model while the others do something else.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

from ..base import process_group as ranks
from ..base.errors import DarknetError
from ..base.types import Device
from ..engines.registry import registered_engines
from ..engines.spec import AUTO

T = TypeVar("T")

_TO_MEET = timedelta(minutes=5)
_FOR_A_ROUND = timedelta(days=7)  # in which a process may have a long video. One that dies is noticed at once


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    _group: Any = None

    @property
    def is_first(self) -> bool:
        """The first process prints, and writes the files that are one for the whole run."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's items."""
        return items if self.size == 1 else items[self.rank :: self.size]

    def in_turn(self, own: Iterable[T]) -> Iterator[T]:
        """Every process's values, in the order of the items. `own` has one for each item of this one's share."""
        own = iter(own)
        while dealt := [value for values in self.gather(list(islice(own, 1))) for value in values]:
            yield from dealt

    def gather(self, value: T) -> list[T]:
        """The value that each process gives. All of them must call this together."""
        values = [value] * self.size
        if self.size > 1:
            import torch.distributed as dist

            try:
                dist.all_gather_object(values, value, self._group)
            except RuntimeError as error:
                raise DarknetError(f"process {self.rank} stops, as another has") from error
        return values

    def device(self, named: Device | None, engine: str) -> Device | None:
        """The device for this process: on a machine with several GPUs, each takes its own."""
        spec = registered_engines().get(engine)
        if self.size == 1 or not (engine == AUTO or (spec and "cuda" in spec.devices)):
            return named
        from ..network.devices import device_of_this_rank

        return str(device_of_this_rank(named))


_joined = ContextVar("team", default=Team())  # noqa: B039  (it is frozen)


def current_team() -> Team:
    return _joined.get()


@contextmanager
def joining_a_team() -> Iterator[Team]:
    """Meet the other processes, if there are any. They exchange only results, which gloo does on any device."""
    if ranks.world_size() == 1 or "MASTER_ADDR" not in os.environ:
        yield Team()
        return
    import torch.distributed as dist

    try:
        dist.init_process_group("gloo", timeout=_TO_MEET)
        team = Team(dist.get_rank(), dist.get_world_size(), dist.new_group(timeout=_FOR_A_ROUND))
    except (RuntimeError, ValueError) as error:
        raise DarknetError(f"torchrun's other processes cannot be met; WORLD_SIZE=1 runs alone: {error}") from error
    token = _joined.set(team)
    try:
        yield team
    finally:
        _joined.reset(token)
    dist.destroy_process_group()  # not after an error, when it would wait for processes that wait for this one
