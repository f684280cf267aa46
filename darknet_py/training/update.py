"""One update: forward and backward over the mini-batches of a batch, and then the optimiser (train_network).

The forward passes also move batch norm's running statistics, so here too those are shared among processes, and
measured afresh.
"""

import copy
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..base.errors import DarknetError
from ..base.process_group import ProcessGroup
from ..layers.backends import DTYPES, computing_in, layout_for, safely_laid_out, tuning_cudnn
from ..layers.batch_norm import BATCH_NORM_MOMENTUM
from ..network.network import Network, head_layers, summed_loss
from .augmentation import WindowSamples
from .checkpoints import SavedState, TrainerState
from .frozen import FrozenLayers
from .loader import MiniBatch, MiniBatches
from .optimizer import Optimizer
from .schedule import RandomStream, SizeSchedule, learning_rate, random_for

YOUNG_UNDER = 500  # mini-batches, after which less than 1% is left of the statistics that a run started with
_PICTURES_TO_MEASURE = 256
_WINDOWS_TO_MEASURE = 64
_FIRST_FP16_SCALE = 1024.0
_FP16_GROWTH_EVERY = 2000
_NEVER = 2**31 - 1
_MAX_PICTURES_NAMED = 64
_STATISTICS = "statistics/"  # what their names start with in a state


class Updater:
    """Does the updates of a run, with gradient accumulation, mixed precision and DistributedDataParallel.

    A cost is C's word for a loss summed over pictures. An update keeps its costs on the device, and waits for the
    device only once, to read the loss and the gradient's norm.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        group: ProcessGroup,
        seed: int,
        precision: str,
        sparsity: float = 0,
    ) -> None:
        self.layout = layout_for(device, precision)
        network.to(device, memory_format=self.layout).train()  # type: ignore[call-overload]
        self.network = network
        self.optimizer = Optimizer(network, sparsity)
        self._device = device
        self._group = group
        self._seed = seed
        self._precision = precision
        self._net = network.graph.net
        self._sizes = SizeSchedule(network.graph, seed)
        self._tunes = device.type == "cuda" and self._sizes.is_fixed
        # In fp16 the loss is scaled up, so that small gradients do not become 0. try_fix_nan hides the overflows that
        # would bring the scale down again, so with it the scale never grows.
        self._scaler = torch.amp.GradScaler(
            device.type,
            init_scale=_FIRST_FP16_SCALE,
            growth_interval=_NEVER if self._net.try_fix_nan else _FP16_GROWTH_EVERY,
            enabled=precision == "fp16",
        )
        self._statistics = list(statistics_of(network).values())
        self._per_process = self._net.subdivisions // group.world_size  # mini-batches in an update
        self._batch = self._net.batch_size  # the pictures of the update at hand
        self._model: nn.Module = network
        self._blocked: set[int] | None = None
        self._frozen = FrozenLayers(network)
        self.loss_parts: list[float] = []  # of the last update, as `summed_loss` gives them
        self.is_sound = True  # whether the network is as a finished update left it, and so worth saving

    def __call__(self, iteration: int, mini_batches: Iterator[MiniBatch]) -> float:
        """Do the update that follows `iteration`, and give the loss that C would print."""
        self._batch = self._batch_after(iteration)
        with self._undone_on_failure():
            loss, norm, scale, pictures = self._accumulate(iteration, mini_batches)
        self.is_sound = False  # the weights are half stepped from here, or else about to diverge
        if not math.isfinite(loss):
            raise DarknetError(_diverged(iteration + 1, "loss", pictures))
        if math.isfinite(norm):
            self.optimizer.change_batch(self._batch_after(max(iteration - 1, 0)), self._batch)
            self.optimizer.step(iteration + 1, learning_rate(self.network.graph.net, iteration + 1, self._seed))
        elif scale < 1.5:  # with a larger loss scale, the update is skipped and the scaler halves the scale
            raise DarknetError(_diverged(iteration + 1, "gradient", pictures))
        if any(tensor.grad is not None for tensor in self.optimizer.tensors):
            self._scaler.update()
        self.network.seen = (iteration + 1) * self._net.batch_size
        self.is_sound = True
        return loss

    def state(self, trainer: TrainerState, with_statistics: bool = False) -> SavedState:
        """What a checkpoint must hold for the run to continue exactly. Refreshed weights lack the statistics."""
        scaler = self._scaler.state_dict()  # which is empty unless it is enabled
        trainer = replace(trainer, fp16_scale=scaler.get("scale"), fp16_good_updates=scaler.get("_growth_tracker"))
        statistics = statistics_of(self.network) if with_statistics else {}
        arrays = self.optimizer.state() | {_STATISTICS + name: tensor for name, tensor in statistics.items()}
        return SavedState(trainer, arrays)

    def restore(self, state: SavedState) -> None:
        self.optimizer.restore(state.arrays)
        _set_statistics(self.network, {name.removeprefix(_STATISTICS): each for name, each in state.arrays.items()})
        if scale := state.trainer.fp16_scale:
            saved = {"scale": scale, "_growth_tracker": state.trainer.fp16_good_updates or 0}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)

    def _batch_after(self, iteration: int) -> int:
        """It changes only with dynamic_minibatch. As in C, `seen` counts the cfg's batch all the same."""
        return self._sizes.mini_batch(iteration) * self._net.subdivisions

    @property
    def _cost_factor(self) -> float:
        """From a summed cost to the mean over the batch. DistributedDataParallel divides by the number of processes."""
        return self._group.world_size / self._batch

    def _accumulate(self, iteration: int, mini_batches: Iterator[MiniBatch]) -> tuple[float, float, float, list[str]]:
        """Sum an update's gradients. Give the loss, the gradient's norm, fp16's loss scale and the pictures."""
        self._freeze_layers(iteration)
        self.network.zero_grad()
        costs = []
        pictures = []
        with (
            computing_in(self._precision, self._device),
            tuning_cudnn(self._tunes),
            _merging_statistics(self._statistics, self._group, self._per_process),
            self._fixing_nan(),
        ):
            for mini_batch in islice(mini_batches, self._per_process):
                costs.append(self._forward_and_backward(mini_batch))
                pictures += mini_batch.pictures

        parts = torch.stack(costs).sum(0) / self._batch
        gradients = self._unscaled_gradients()
        norm = torch.nn.utils.get_total_norm(gradients).to(parts.device)
        scale = self._scaler.scale(torch.ones_like(norm)) / self._group.world_size
        totals = self._group.all_reduce(torch.cat([torch.stack([parts.sum(), norm, scale]), parts]))
        loss, norm_value, scale_value, *self.loss_parts = totals.tolist()
        return loss, norm_value, scale_value, pictures

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Take back what forward passes change, which is `seen` and batch norm's statistics, if the block fails."""
        seen = self.network.seen
        statistics = torch.cat(self._statistics) if self._statistics else None
        try:
            yield
        except BaseException:
            self.is_sound = False  # in case the device itself has failed
            self.network.seen = seen
            if statistics is not None:
                torch._foreach_copy_(self._statistics, statistics.split([len(tensor) for tensor in self._statistics]))
            self.is_sound = True
            raise

    def _forward_and_backward(self, mini_batch: MiniBatch) -> Tensor:
        """Add one mini-batch's gradients to the network's, and give the parts of its summed cost."""
        network = self.network
        dtype = DTYPES[self._precision]
        network.seen = (mini_batch.number + 1) * self._net.mini_batch
        torch.manual_seed(random_for(self._seed, RandomStream.LAYERS, mini_batch.number).integers(2**63))
        x = mini_batch.input(self._device).contiguous(memory_format=self.layout)
        if rate := self._attack_rate(mini_batch.number):
            x = attacked(network, x, rate)
        network.mini_batch_index = mini_batch.number % self._per_process
        with self._sharing_gradients(network.mini_batch_index == self._per_process - 1):
            with self._frozen.computed_for(x), torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
                outputs = self._model(x)
            cost, parts = summed_loss(network, outputs, mini_batch.truth, (x.shape[3], x.shape[2]))
            if cost.requires_grad:
                self._scaler.scale(cost * self._cost_factor).backward()
        return parts

    def _sharing_gradients(self, is_last: bool) -> AbstractContextManager[object]:
        """The processes exchange their gradients only after an update's last mini-batch."""
        if isinstance(self._model, DistributedDataParallel) and not is_last:
            return self._model.no_sync()
        return nullcontext()

    def _unscaled_gradients(self) -> list[Tensor]:
        """Divide fp16's loss scale out of the gradients in place, and list them."""
        gradients = [tensor.grad for tensor in self.optimizer.tensors if tensor.grad is not None]
        if self._net.try_fix_nan:
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
        if gradients:
            self._scaler.unscale_(cast(torch.optim.Optimizer, self.optimizer))  # it reads `param_groups` alone
        return gradients

    def _attack_rate(self, number: int) -> float:
        """The step size of self-adversarial training for mini-batch `number`, or 0 if it is not attacked.

        Half of the mini-batches after burn-in are attacked, and the step grows with the iteration.
        """
        net = self._net
        iteration = number // net.subdivisions
        if not net.adversarial_lr or iteration <= net.burn_in:
            return 0
        is_chosen = random_for(self._seed, RandomStream.ATTACK, number).random() < 0.5
        return net.adversarial_lr * iteration / net.max_batches if is_chosen else 0

    def _fixing_nan(self) -> ExitStack:
        """Hook the convolutions for try_fix_nan, until the result is closed.

        NaN and infinity become 0 in an output and in the delta that comes back to it, and that delta is kept within 1.
        """

        def fix(layer: nn.Module, _: object, output: Tensor) -> Tensor:
            output = output.nan_to_num(0, 0, 0)
            if layer.training and output.requires_grad:
                most = self._scaler.scale(torch.full((), self._cost_factor, device=output.device))
                output.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0).clamp(-most, most))
            return output

        hooks = ExitStack()
        for layer in self.network.layers:
            if self._net.try_fix_nan and layer.spec.update_rule.fixes_nan:
                hooks.enter_context(layer.register_forward_hook(fix))
        return hooks

    def _freeze_layers(self, iteration: int) -> None:
        """Mark the parameters that get gradients at this iteration. DistributedDataParallel must know in advance."""
        graph = self.network.graph
        blocked = graph.layers_without_backward(iteration)
        if blocked == self._blocked:
            return
        self._blocked = blocked
        reached = set(graph.outputs) - blocked  # the layers that a gradient gets to, with -1 for the input
        for step in reversed(graph.steps):
            if step.layer in reached:
                reached |= set(step.sources) - blocked
        learning = {tensor for index in reached - {-1} for tensor in self.network.layers[index].parameters()}
        learning &= set(self.optimizer.tensors)
        for tensor in self.network.parameters():
            tensor.requires_grad_(tensor in learning)
        if self._group.world_size > 1 and learning:
            self._model = self.network  # drop the old wrapper first, which removes its hooks
            self._model = _with_shared_gradients(self.network)


def attacked(network: Network, x: Tensor, rate: float) -> Tensor:
    """Move the input `x`, (N, C, H, W) in [0, 1], one step toward showing no objects (train_network_datum_gpu).

    This is YOLOv4's self-adversarial training: the network then trains on the changed pictures with their true labels.
    The step is gradient descent on the pixels in place of the weights. It takes one pass with no labels, in which batch
    norm uses its running statistics. A delta is the negative of a gradient, so it is added.
    """
    x = x.detach().requires_grad_()
    size = (x.shape[3], x.shape[2])
    try:
        outputs = network.eval()(x)
    finally:
        network.train()
    with torch.no_grad():
        pairs = zip(head_layers(network), outputs, strict=True)
        deltas = [safely_laid_out(head.adversarial_delta(output, size, network.seen)) for head, output in pairs]
    [delta] = torch.autograd.grad(outputs, x, deltas)
    return (x.detach() + rate * delta.nan_to_num(0, 0, 0)).clamp(0, 1)


def _with_shared_gradients(network: nn.Module) -> DistributedDataParallel:
    """Wrap the network, and leave its statistics to `_merging_statistics`. torch 2.13 renamed the option for that."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(network, **options)


def statistics_of(network: Network) -> dict[str, Tensor]:
    """The running means and variances themselves, under names such as "3.mean"."""
    return {
        f"{node.index}.{param.name}": layer.get_buffer(param.name)
        for node, layer in zip(network.graph.nodes, network.layers, strict=True)
        for param in node.params
        if param.is_statistic
    }


def _set_statistics(network: Network, values: Mapping[str, Tensor]) -> None:
    """Copy in what `statistics_of` gave. One that is missing keeps its value."""
    for name, tensor in statistics_of(network).items():
        if name in values:
            if values[name].shape != tensor.shape:
                raise DarknetError("the .state file does not fit this cfg; delete it to go on from the weights alone")
            tensor.copy_(values[name])


@contextmanager
def _merging_statistics(statistics: list[Tensor], group: ProcessGroup, per_process: int) -> Iterator[None]:
    """On leaving, set the statistics as if one process had taken all the mini-batches in order.

    A running average shrinks its old value by a fixed factor with each mini-batch. So the change that a process made to
    it counts for less by that factor for each mini-batch of the processes after it.
    """
    if group.world_size == 1 or not statistics:
        yield
        return
    before = torch.cat(statistics)
    yield
    kept = (1 - BATCH_NORM_MOMENTUM) ** per_process
    merged = before + group.all_reduce((torch.cat(statistics) - before) * kept ** (group.world_size - 1 - group.rank))
    torch._foreach_copy_(statistics, merged.split([len(tensor) for tensor in statistics]))


@torch.no_grad()
def refreshed(network: Network, mini_batches: MiniBatches, age: int, layout: torch.memory_format) -> Network:
    """A copy whose statistics are the plain mean over some mini-batches, or the network itself if it needs none.

    Each mini-batch of training moves the statistics by only 1%. After 130, over a quarter of each is still what the run
    started with: another data set's values, or zeros. The rest trails behind weights that change fast. Training does
    not notice, since it normalises with each mini-batch's own statistics, but detection does. Measuring them again with
    the weights as they are now can take a model from useless to good.

    `age` counts the mini-batches that the run has trained on. Frozen layers stay in eval mode, and so keep theirs.
    """
    graph = network.graph
    learns = any(param.is_statistic for node in graph.nodes[graph.frozen_layer_count :] for param in node.params)
    if not (learns and 0 < age < YOUNG_UNDER):
        return network
    fresh = copy.deepcopy(network).train()
    device = next(fresh.buffers()).device
    is_windowed = isinstance(mini_batches.samples, WindowSamples)  # whose runs are short of time
    pictures = _WINDOWS_TO_MEASURE if is_windowed else min(len(mini_batches.samples.dataset), _PICTURES_TO_MEASURE)
    numbers = range(min(math.ceil(pictures / graph.net.mini_batch), age))
    inputs = (mini_batches.at_the_cfgs_size(number).input(device) for number in numbers)
    measure_statistics(fresh, (x.contiguous(memory_format=layout) for x in inputs))
    return fresh


@torch.no_grad()
def measure_statistics(network: Network, inputs: Iterable[Tensor]) -> None:
    """Give each layer that is in training mode the plain mean of its statistics over these inputs."""
    network.mini_batch_index = 0
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for number, x in enumerate(inputs):
        for norm in norms:
            norm.momentum = 1 / (number + 1)
        torch.manual_seed(number)  # for dropout. Each of a run's own mini-batches seeds it again
        network(x)
    for norm in norms:
        norm.momentum = BATCH_NORM_MOMENTUM


def _diverged(iteration: int, what: str, pictures: list[str]) -> str:
    """The message for a run that has diverged. It lists the update's pictures, as one of them may be the cause."""
    named = list(dict.fromkeys(pictures))
    rest = [f"and {len(named) - _MAX_PICTURES_NAMED} more"] if len(named) > _MAX_PICTURES_NAMED else []
    return (
        f"the {what} is no longer finite at iteration {iteration}. Earlier checkpoints are whole: continue from one "
        "with a lower learning_rate, a longer burn_in or a max_delta. The pictures of this iteration:\n  "
    ) + "\n  ".join(named[:_MAX_PICTURES_NAMED] + rest)
