"""The processes that load mini-batches while the network trains: their start, their hand-over and their end."""

import multiprocessing
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from multiprocessing.connection import wait
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, get_worker_info

from ..base.errors import DarknetError
from ..base.ranks import world_size
from .loader import MiniBatch, MiniBatches
from .signals import STOP_SIGNALS

_NEEDS_GUARD = (
    "on this system a new process runs the script again from its top, so call darknet_py.train under "
    '`if __name__ == "__main__":`, or pass workers=0'
)


def refuse_to_train_while_starting() -> None:
    """End a new process that has reached `train` only because it imports a script that has no `__main__` guard."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        sys.exit(_NEEDS_GUARD)


def require_workers_to_start() -> None:
    """Try an empty process first. DataLoader would hang while it sends a large data set to one that has ended."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":
        trial = multiprocessing.Process(target=int)
        trial.start()
        trial.join()
        if trial.exitcode:
            raise DarknetError(f"the processes that load pictures cannot start: {_NEEDS_GUARD}")


def load(
    mini_batches: MiniBatches, numbers: Iterator[int], workers: int, device: torch.device
) -> Generator[MiniBatch, None, None]:
    """Yield the mini-batches with these numbers in order, while `workers` processes make the next ones."""
    loader = DataLoader(
        mini_batches, batch_size=None, sampler=numbers, num_workers=workers, pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker, collate_fn=_handed_over, generator=torch.Generator(),
    )  # fmt: skip
    others = set(multiprocessing.active_children())
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)  # OpenCV's threads would not survive the fork
    try:
        loaded = iter(loader)
    finally:
        cv2.setNumThreads(threads)
    processes = set(multiprocessing.active_children()) - others
    with _not_interrupted_by_a_death():
        try:
            for mini_batch in loaded:
                if isinstance(mini_batch, DarknetError):
                    raise mini_batch
                yield mini_batch
        except (RuntimeError, OSError, EOFError) as error:
            if not (processes and wait([process.sentinel for process in processes], timeout=1)):  # it may be dying
                raise
            raise DarknetError(
                "a process that loads pictures has died, perhaps for lack of memory; fewer --workers need less"
            ) from error
        finally:
            del loaded  # which asks the workers to end, unless a traceback still holds it
            for process in processes:  # they ignore SIGTERM, so Python would wait for them for ever as it exits
                process.kill()
                process.join()


@contextmanager
def _not_interrupted_by_a_death() -> Iterator[None]:
    """Switch off torch's SIGCHLD handler, which would raise anywhere, even half way through a step of the optimiser.

    DataLoader still notices a dead worker, within seconds of waiting for it.
    """
    is_ours_to_set = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if is_ours_to_set else None
    if not getattr(handler, "__module__", "").startswith("torch."):
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)


def _start_worker(_: int) -> None:
    """Keep a worker to one core, and make it ignore the signals to stop, so that the trainer can finish and save."""
    cv2.setNumThreads(0)  # a spawned process does not inherit this
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _handed_over(mini_batch: Any) -> Any:
    """Put a worker's mini-batch into shared memory or, where Linux's /dev/shm is too small, into a temporary file.

    DataLoader would leave this to its queue's thread, where a failure drops the mini-batch and the trainer waits for
    ever. The queue's own pipe is no substitute: a worker that dies half way through a long message hangs the reader.
    """
    worker = get_worker_info()
    if worker is None or sys.platform != "linux" or isinstance(mini_batch, DarknetError):
        return mini_batch
    # All workers may ask at once, and other users of /dev/shm need some of it too.
    wanted = 2 * worker.num_workers * world_size() * (mini_batch.pixels.nbytes + mini_batch.truth.nbytes)
    with suppress(RuntimeError):  # something else may take the room first
        if shutil.disk_usage("/dev/shm").free > wanted:
            return mini_batch._replace(pixels=mini_batch.pixels.share_memory_(), truth=mini_batch.truth.share_memory_())
    try:
        return _InFile(mini_batch)
    except OSError as error:
        return DarknetError(
            f"neither /dev/shm nor the temporary folder can hold a mini-batch ({error.strerror}); use --workers 0"
        )


class _InFile:
    """A mini-batch in a file with no name. Only the descriptor is pickled, and it unpickles as the mini-batch."""

    def __init__(self, mini_batch: MiniBatch) -> None:
        number, pixels, truth, pictures = mini_batch
        with tempfile.TemporaryFile() as file:
            pickle.dump((number, pixels.numpy(), truth.numpy(), pictures), file, protocol=5)
            file.flush()
            self._descriptor = reduction.DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return self._read, (self._descriptor,)

    @staticmethod
    def _read(descriptor: Any) -> MiniBatch:
        with open(descriptor.detach(), "rb") as file:
            file.seek(0)
            number, pixels, truth, pictures = pickle.load(file)
        return MiniBatch(number, torch.from_numpy(pixels), torch.from_numpy(truth), pictures)
