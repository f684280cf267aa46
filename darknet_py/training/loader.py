"""Mini-batches of augmented pictures, and the processes that load them while the network trains."""

import multiprocessing
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing import reduction
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..base.boxes import as_xyxy
from ..base.errors import DarknetError, log, option
from ..base.machine import allowed_cpus
from ..base.outputs import require_not_input
from ..base.process_group import ProcessGroup, world_size
from ..base.types import Floats, Pixels, Size
from ..layers.backends import upload
from ..media.decoding import with_channels
from ..media.drawing import draw_boxes
from ..media.pictures import as_rgb, write_picture
from .augmentation import ClassificationSamples, DetectionSamples, Sample, turned
from .schedule import RandomStream, SizeSchedule, random_for

T = TypeVar("T")
Samples = DetectionSamples | ClassificationSamples

# Ctrl-C, a scheduler's request, and a closed terminal, which Windows has no signal for.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

_REPORTS_AFTER = (100, 1000, 10_000)  # mini-batches
_NEEDS_GUARD = (
    "on this system a new process runs the script again from its top, so call darknet_py.train under "
    '`if __name__ == "__main__":`, or pass workers=0'
)
_MOST_PICTURES = 2**32  # in a dynamic mini-batch, so that no two share a picture's number


class MiniBatch(NamedTuple):
    """The pictures of one forward pass. `number` counts mini-batches from iteration 0, and `pictures` are the files.

    A detector's `truth` is (boxes, 6): the picture's index in the mini-batch, the class, and the centre x, centre y,
    width and height relative to the input. A classifier's is (N, classes), with each class's share of the picture.
    """

    number: int
    pixels: Tensor  # uint8 (N, H, W, C)
    truth: Tensor
    pictures: list[str]

    @classmethod
    def of(cls, number: int, samples: Sequence[Sample]) -> "MiniBatch":
        pixels = np.stack([sample.pixels for sample in samples])
        if samples[0].truth.ndim == 2:  # a detector's boxes, each of which gets its picture's index
            truth = np.concatenate([np.insert(sample.truth, 0, at, axis=1) for at, sample in enumerate(samples)])
        else:
            truth = np.stack([sample.truth for sample in samples])
        pictures = [picture for sample in samples for picture in sample.pictures]
        return cls(number, torch.from_numpy(pixels), torch.from_numpy(truth), pictures)

    def by_picture(self, has_boxes: bool) -> Iterator[tuple[Pixels, Floats]]:
        """Each picture's pixels and truth, as its `Sample` had them."""
        truth = self.truth.numpy()
        for index, pixels in enumerate(self.pixels.numpy()):
            yield pixels, truth[truth[:, 0] == index, 1:] if has_boxes else truth[index]

    def input(self, device: torch.device) -> Tensor:
        """The network's input: RGB in [0, 1], as (N, C, H, W)."""
        return upload(self.pixels, device).permute(0, 3, 1, 2).float().div_(255)


@dataclass(frozen=True)
class MiniBatches(Dataset[MiniBatch | DarknetError]):
    """All the mini-batches of a run, by number. Each is the same whichever process makes it.

    Pictures are drawn with replacement, as in C.
    """

    samples: Samples
    sizes: SizeSchedule
    any_orientation: bool = False

    def __getitem__(self, number: int) -> MiniBatch | DarknetError:
        try:
            return self.at(number)
        except DarknetError as error:  # raised here, it would reach the user wrapped in a traceback
            return error

    def at(self, number: int) -> MiniBatch:
        return MiniBatch.of(number, self._samples(number))

    def at_the_cfgs_size(self, number: int) -> MiniBatch:
        """A mini-batch at the size that the model will detect at, whichever one multi-scale training would take."""
        return MiniBatch.of(number, self._samples(number, self.sizes.graph.size))

    def numbers_from(self, first: int, group: ProcessGroup, has_an_end: bool = True) -> Iterator[int]:
        """The numbers of this process's mini-batches, in all the updates after the `first` so many."""
        net = self.sizes.graph.net
        share = net.subdivisions // group.world_size
        for iteration in range(first, net.max_batches) if has_an_end else count(first):
            start = iteration * net.subdivisions + group.rank * share
            yield from range(start, start + share)

    def draw(self, mini_batches: Iterable[MiniBatch], names: Sequence[str], folder: Path) -> None:
        """Write the augmented pictures of these mini-batches into `folder`, with their labels drawn on them."""
        heads = self.sizes.graph.box_heads
        class_map = heads[-1].spec.map if heads else None
        pictures = (pair for each in mini_batches for pair in each.by_picture(has_boxes=bool(heads)))
        for index, (pixels, rows) in enumerate(pictures):
            image = as_rgb(with_channels(pixels, 3))
            if rows.ndim == 1:  # a classifier's classes are drawn as empty boxes, which show only the name
                rows = np.array([(label, 0, 0, 0, 0) for label in np.flatnonzero(rows)], np.float32)
            classes, _, sizes = np.hsplit(rows, [1, 3])
            xyxy = as_xyxy(rows[:, 1:]) * (image.shape[1::-1] * 2)
            ids = [
                class_map.classes[int(label)] if class_map and size.any() else int(label)
                for [label], size in zip(classes, sizes, strict=True)
            ]
            drawn = draw_boxes(image, xyxy.clip(min=0), ids, [names[class_id] for class_id in ids])
            path = folder / f"aug_{index:03}.jpg"
            require_not_input(path, [], option("show_images"))
            write_picture(path, drawn)

    def _samples(self, number: int, size: Size | None = None) -> list[Sample]:
        net = self.sizes.graph.net
        iteration = number // net.subdivisions
        count = net.mini_batch if size else self.sizes.mini_batch(iteration)
        size = size or self.sizes.at(iteration)
        first = number * (_MOST_PICTURES if net.dynamic_minibatch else net.mini_batch)
        pictures = range(first, first + count)
        make = partial(turned, self.samples) if self.any_orientation else self.samples
        return [make(size, random_for(self.sizes.seed, RandomStream.PICTURE, picture)) for picture in pictures]


def refuse_to_train_while_starting() -> None:
    """End a new process that has reached `train` only because it imports a script that has no `__main__` guard."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        sys.exit(_NEEDS_GUARD)


def count_workers(wanted: int | None, device: torch.device, group: ProcessGroup) -> int:
    """How many processes load pictures. Training on a CPU gets few, since they take cores from the network."""
    cpus = allowed_cpus() // group.world_size
    usual = cpus // 4 if device.type == "cpu" else max(cpus - 1, 1)
    return usual if wanted is None else wanted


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
            for mini_batch in _reporting_the_wait(loaded, workers):
                if isinstance(mini_batch, DarknetError):
                    raise mini_batch
                yield mini_batch
        except (RuntimeError, OSError, EOFError) as error:
            if not (processes and wait([process.sentinel for process in processes], timeout=1)):  # it may be dying
                raise
            advice = f"perhaps for lack of memory; fewer {option('workers')} need less"
            raise DarknetError(f"a process that loads pictures has died, {advice}") from error
        finally:
            del loaded  # which asks the workers to end, unless a traceback still holds it
            for process in processes:  # they ignore SIGTERM, so Python would wait for them for ever as it exits
                process.kill()
                process.join()


def _reporting_the_wait(loaded: Iterator[T], workers: int) -> Iterator[T]:
    """Pass the mini-batches on, and say a few times what share of the run has gone on waiting for them."""
    started = asked = time.perf_counter()
    waited = 0.0
    for number, mini_batch in enumerate(loaded, start=1):
        now = time.perf_counter()
        waited += now - asked
        if number in _REPORTS_AFTER:
            share = 100 * waited / (now - started)
            log.info("%.0f%% of the time has gone on waiting for pictures, with %s", share, option("workers", workers))
        yield mini_batch
        asked = time.perf_counter()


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
        problem = f"neither /dev/shm nor the temporary folder can hold a mini-batch ({error.strerror})"
        return DarknetError(f"{problem}; use {option('workers', 0)}")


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
