"""The processes that torchrun starts. A run on its own is a process group of one, which needs no torch.

`train` shares out the mini-batches of each update among them, and the commands `detect` and `map` share out pictures.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

from .errors import DarknetError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

_TO_MEET = timedelta(minutes=5)
_FOR_A_ROUND = timedelta(days=7)  # in which a process may have a long video. One that dies is noticed at once
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe")  # gloo's errors have no class of their own


def world_size() -> int:
    """How many processes there are, which is 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    """This one's number among them, from 0."""
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def local_rank() -> int:
    """Its number among those on this machine, which picks its GPU."""
    return int(os.environ.get("LOCAL_RANK", 0))


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place in a group. Every process must call the methods that exchange values, in the same order."""

    rank: int = 0
    world_size: int = 1
    handle: Any = None  # torch's own group, if it is not the default one

    @property
    def is_main(self) -> bool:
        """The main process prints, and writes the files that are one for the whole run."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's items. They are dealt like cards."""
        return items if self.world_size == 1 else items[self.rank :: self.world_size]

    def in_order(self, own: Iterable[T]) -> Iterator[T]:
        """Every process's values, in the order of the items. `own` has one for each item of this one's share."""
        own = iter(own)
        while this_round := list(chain.from_iterable(self.all_gather(list(islice(own, 1))))):
            yield from this_round

    def all_gather(self, value: T) -> list[T]:
        """The value that each process gives, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            import torch.distributed as dist

            try:
                dist.all_gather_object(values, value, self.handle)
            except RuntimeError as error:
                raise DarknetError(f"process {self.rank} stops, as another has") from error
        return values

    def all_reduce(self, values: "Tensor") -> "Tensor":
        """Sum `values` over the processes, in place."""
        if self.world_size > 1:
            import torch.distributed as dist

            dist.all_reduce(values, group=self.handle)
        return values


@contextmanager
def joining(timeout: timedelta, on_cuda: bool = False) -> Iterator[ProcessGroup]:
    """Meet the other processes, if there are any. A group that the caller has opened is used, and is left open."""
    if world_size() == 1:
        yield ProcessGroup()
        return
    import torch.distributed as dist

    if not dist.is_available():
        raise DarknetError("this torch was built without torch.distributed; run without torchrun")
    is_ours = not dist.is_initialized()
    if is_ours:
        backend = "nccl" if on_cuda and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
        try:
            dist.init_process_group(backend, timeout=timeout)
        except (RuntimeError, ValueError) as error:
            raise DarknetError(f"torchrun's other processes cannot be met; WORLD_SIZE=1 runs alone: {error}") from error
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _LOST_PEER.search(str(error)):
            reason = str(error).strip().partition("\n")[0]
            raise DarknetError(f"process {dist.get_rank()} stops, as another has: {reason}") from error
        raise
    # Not after an error: this waits for the others, who wait for this process, and the message would never be printed.
    if is_ours:
        dist.destroy_process_group()


_sharing = ContextVar("process_group", default=ProcessGroup())  # noqa: B039  (it is frozen)


def current_group() -> ProcessGroup:
    """The group of the enclosing `sharing_pictures` block, or else this process alone."""
    return _sharing.get()


@contextmanager
def sharing_pictures() -> Iterator[ProcessGroup]:
    """Within the block, detecting and scoring share out their pictures among torchrun's processes.

    Only the commands do this. In training, or in a user's own program, one process may well score a model while the
    others do something else. The processes exchange only results, which gloo does on any device.
    """
    if world_size() == 1 or "MASTER_ADDR" not in os.environ:
        yield ProcessGroup()
        return
    import torch.distributed as dist

    with joining(_TO_MEET) as group:
        token = _sharing.set(replace(group, handle=dist.new_group(timeout=_FOR_A_ROUND)))
        try:
            yield current_group()
        finally:
            _sharing.reset(token)
