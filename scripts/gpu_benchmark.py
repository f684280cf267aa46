"""Times inference and training on a device, against the same network as an ordinary PyTorch model.

That model is what `convert` writes as a .py file: unfused Conv2d and BatchNorm2d modules, run eagerly at torch's
defaults, so with TF32 where the card has it. check_gpu.py calls this, and each function yields lines of its report.
"""

import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path

import torch
from torch import nn

import darknet_py as dn
from darknet_py.base.limits import LackOfMemoryError, explaining_lack_of_memory
from darknet_py.base.process_group import ProcessGroup
from darknet_py.model.model import open_model
from darknet_py.predict.bench import BenchOptions, bench, table
from darknet_py.training.device_check import check_training
from darknet_py.training.loader import MiniBatch
from darknet_py.training.update import Updater

WARM_UPS = 2
SUBDIVISIONS = 2


@dataclass(frozen=True)
class Benchmark:
    device: torch.device
    model: str
    side: int
    batch: int
    seconds: float  # for each figure

    def inference(self, engine: str = "torch", precision: str | None = None) -> Iterator[str]:
        plain, x = self._plain_model(), torch.rand(1, 3, self.side, self.side, device=self.device)
        with torch.inference_mode():
            plain_ms = self._milliseconds(partial(plain, x))
        yield f"plain PyTorch, forward pass at batch 1: {plain_ms:.2f} ms"
        for batch in (1, self.batch):
            options = BenchOptions(engine=engine, batch=batch, seconds=self.seconds, device=self.device)
            model = open_model(self.model, None, (self.side,) * 2)
            # One at a time, so that a failed proof is an error and the card holds only one engine.
            precisions = [precision] if precision else self._precisions
            timings = [row for each in precisions for row in bench(model, replace(options, precision=each))]
            yield from ["", f"batch {batch}", *table(timings)]
            if batch == 1:
                yield from (
                    f"{row.precision}: {plain_ms / row.forward_ms:.2f} times the plain forward pass"
                    for row in timings
                    if row.forward_ms
                )

    def training(self, pictures: int = 8) -> Iterator[str]:
        """Updates of two mini-batches of that many pictures, or of half as many if the plain model lacks the memory."""
        pixels = torch.randint(256, (pictures, self.side, self.side, 3), dtype=torch.uint8)
        truth = torch.tensor([[image, 0, 0.5, 0.5, 0.1 * k, 0.3] for image in range(pictures) for k in range(1, 8)])
        mini_batch, plain_ms = MiniBatch(0, pixels, truth, []), None
        try:
            with explaining_lack_of_memory("the plain model's update", "use a smaller --side"):
                plain_ms = self._plain_update_ms(mini_batch)
        except LackOfMemoryError:
            if pictures == 1:
                raise
        if plain_ms is None:
            yield from self.training(pictures // 2)
            return
        yield f"plain PyTorch, an update of {SUBDIVISIONS} x {pictures} pictures: {plain_ms:.0f} ms"
        for precision in self._precisions:
            ms = self._our_update_ms(mini_batch, precision)
            yield f"{precision}: {ms:.0f} ms, {plain_ms / ms:.2f} times the plain update"

    @property
    def _precisions(self) -> tuple[str, ...]:
        is_ampere = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
        return ("fp32", "tf32", "fp16", "bf16") if is_ampere else ("fp32", "fp16")

    def _plain_update_ms(self, mini_batch: MiniBatch) -> float:
        """The loss is ours, since PyTorch has none for YOLO."""
        plain, loss = self._plain_model().train(), self._network().to(self.device).loss
        optimizer = torch.optim.SGD(plain.parameters(), lr=0, momentum=0.9)

        def update() -> None:
            optimizer.zero_grad()
            for _ in range(SUBDIVISIONS):
                x = mini_batch.pixels.to(self.device).permute(0, 3, 1, 2).contiguous() / 255
                loss(plain(x), mini_batch.truth).backward()
            optimizer.step()

        return self._milliseconds(update)

    def _our_update_ms(self, mini_batch: MiniBatch, precision: str) -> float:
        """The rate is 0, so that random weights cannot diverge. fp16 warms up until its loss scale has settled."""
        network = self._network()
        check_training(network.graph, self.device, precision)
        batch = {"batch": SUBDIVISIONS * len(mini_batch.pixels), "subdivisions": SUBDIVISIONS}
        network.graph = replace(network.graph, net=replace(network.graph.net, learning_rate=0, **batch))  # type: ignore[arg-type]
        updater = Updater(network, self.device, ProcessGroup(), 0, precision)
        update = partial(updater, 0, repeat(mini_batch))
        update()
        while not all(tensor.grad is None or tensor.grad.isfinite().all() for tensor in network.parameters()):
            update()
        return self._milliseconds(update)

    def _network(self) -> dn.Network:
        return dn.load(self.model, device="cpu", size=(self.side,) * 2)

    def _plain_model(self) -> nn.Module:
        with tempfile.TemporaryDirectory() as folder:
            network = self._network()
            names = [str(number) for number in range(network.graph.classes)]
            dn.convert(network, out=(path := Path(folder, "plain.py")), raw=True, names=names)
            return runpy.run_path(str(path))["load"]().to(self.device)

    def _milliseconds(self, job: Callable[[], object]) -> float:
        laps: list[float] = []
        while len(laps) <= WARM_UPS or sum(laps[WARM_UPS:]) < self.seconds:
            started = time.perf_counter()
            job()
            torch.accelerator.synchronize(self.device)
            laps.append(time.perf_counter() - started)
        return 1000 * statistics.median(laps[WARM_UPS:])
