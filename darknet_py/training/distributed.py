"""Data-parallel training on the processes that torchrun starts. A run on its own is a group of one.

The processes share out the mini-batches of each update, so the batch and the learning rate stay those of the cfg.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..base import process_group as ranks
from ..base.errors import DarknetError, warn
from ..base.types import Device
from ..layers.layer import BATCH_NORM_MOMENTUM
from ..network.devices import device_of_this_rank, first_line, pick_device
from ..sections.net import NetOptions

_TIMEOUT = timedelta(hours=2)  # the others wait while the main process scores the validation set
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe")  # gloo's errors have no class of their own


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those of a run, and the ways in which it exchanges values with them."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def with_shared_batch(self, net: NetOptions) -> NetOptions:
        """Keep the batch, and raise `subdivisions` if need be until every process has equally many mini-batches."""
        divisors = (count for count in range(net.subdivisions, net.batch_size + 1) if net.batch_size % count == 0)
        subdivisions = next((count for count in divisors if count % self.world_size == 0), None)
        if subdivisions is None:
            raise DarknetError(
                f"batch={net.batch_size} cannot be shared by {self.world_size} processes; make it a multiple"
            )
        if subdivisions != net.subdivisions:
            warn(f"subdivisions={subdivisions} is used, so that each of the {self.world_size} processes has a share")
        return replace(net, batch=net.batch_size, subdivisions=subdivisions)

    def mini_batch_numbers(self, iteration: int, subdivisions: int) -> range:
        """The numbers of this process's mini-batches in the update that follows `iteration`."""
        each = subdivisions // self.world_size
        first = iteration * subdivisions + self.rank * each
        return range(first, first + each)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum `values` over the processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def broadcast(self, number: int) -> int:
        """Give every process the main process's number."""
        return int(self.all_reduce(torch.tensor(number if self.is_main else 0, device=self.device)))

    @contextmanager
    def merging_statistics(self, statistics: list[Tensor], per_process: int) -> Iterator[None]:
        """On leaving, set batch norm's running statistics as if one process had taken all the mini-batches in order.

        A running average shrinks its old value by a fixed factor with each mini-batch. So the change that a process
        made to it counts for less by that factor for each mini-batch of the processes after it.
        """
        if self.world_size == 1 or not statistics:
            yield
            return
        before = torch.cat(statistics)
        yield
        kept = (1 - BATCH_NORM_MOMENTUM) ** per_process
        merged = before + self.all_reduce((torch.cat(statistics) - before) * kept ** (self.world_size - 1 - self.rank))
        torch._foreach_copy_(statistics, merged.split([len(tensor) for tensor in statistics]))


@contextmanager
def process_group(device: Device | None) -> Iterator[ProcessGroup]:
    """Pick a device, and join the processes that torchrun started, if any. A group of the caller's is left open."""
    if ranks.world_size() == 1:
        yield ProcessGroup(pick_device(device))
        return
    if not dist.is_available():
        raise DarknetError(f"torch {torch.__version__} was built without torch.distributed; train without torchrun")
    own = device_of_this_rank(device)
    if own.type == "cuda":
        torch.cuda.set_device(own)
    if is_ours := not dist.is_initialized():
        backend = "nccl" if own.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
        dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield ProcessGroup(own, dist.get_rank(), dist.get_world_size())
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _LOST_PEER.search(str(error)):
            raise DarknetError(f"process {dist.get_rank()} stops, as another has: {first_line(error)}") from error
        raise
    # Not after an error: this waits for the others, who wait for this process, and the message would never be printed.
    if is_ours:
        dist.destroy_process_group()


def with_shared_gradients(network: nn.Module) -> DistributedDataParallel:
    """Wrap the network, and leave its statistics to `merging_statistics`. torch 2.13 renamed the option for that."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(network, **options)
