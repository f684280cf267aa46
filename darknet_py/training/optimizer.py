"""Darknet's optimiser (update_network_gpu): SGD with momentum and weight decay, or Adam.

C works with the delta, which is the negative gradient, summed over the B pictures of a batch:

    v = momentum * v + delta - decay * B * w
    w = w + rate * v / B

Divide v by -B, and this is torch's SGD on the gradient's mean over the batch, so torch's fused optimisers do the work.
Under SGD, biases and batch norm's scales do not decay. A section's own `learning_rate` multiplies the rate. The rest of
this module serves rarer keys, which put a step off, change it, or change the weights after it.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import DarknetError
from ..formats.weights import Param
from ..network.network import Network
from ..sections.spec import Deformation, Spec, UpdateRule

_EMA_ENDS_BEFORE = 1000


@dataclass(frozen=True)
class _Trainable:
    """A tensor that the optimiser updates, with what its section declares about it."""

    name: str  # as in "3.weight"
    tensor: nn.Parameter
    param: Param
    spec: Spec
    rule: UpdateRule


class Optimizer:
    """Updates a network from the gradients that its tensors hold, which are means over the batch.

    Each section declares how its params train, in its `Param`s and its `update_rule`.

    `sparsity` is ours and not C's. It adds sparsity * |scale| to the loss for each of batch norm's scales, which drives
    those of the channels that can be spared toward 0, so that they can be pruned (Network Slimming, arXiv 1708.06519).
    """

    def __init__(self, network: Network, sparsity: float = 0) -> None:
        graph = network.graph
        self._net = graph.net
        self._sparsity = sparsity
        statistics_only = max((node.index + 1 for node in graph.nodes if node.spec.train_only_bn), default=0)
        first_to_learn = max(graph.frozen_layer_count, statistics_only)
        self._trainables: list[_Trainable] = []
        self._ema_sources: dict[str, Tensor] = {}
        for node, layer in zip(graph.nodes, network.layers, strict=True):
            rule = node.spec.update_rule
            for param in node.params:
                if param.is_statistic:
                    continue
                name = f"{node.index}.{param.name}"
                tensor = layer.get_parameter(param.name)
                if node.index >= first_to_learn and tensor.requires_grad:  # a user may have frozen it
                    self._trainables.append(_Trainable(name, tensor, param, node.spec, rule))
                if rule.takes_ema:
                    self._ema_sources[name] = tensor
        self._deformations = {
            trainable.name: TiedFilters(trainable.rule.deformation, trainable.tensor)
            for trainable in self._trainables
            if trainable.param.is_weight and trainable.rule.deformation
        }
        self._batch = self._net.batch_size
        self._optimizers = self._make_optimizers()
        self._unapplied: dict[str, Tensor] = {}  # the summed gradients of steps that were put off
        self.ema: dict[str, Tensor] = {}

    @property
    def tensors(self) -> list[nn.Parameter]:
        return [trainable.tensor for trainable in self._trainables]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @torch.no_grad()
    def step(self, n: int, rate: float) -> None:
        """Do update `n`, counted from 1, at the learning rate `rate`. As in C, `clip` bounds weights, not gradients."""
        for trainable in self._trainables:
            self._prepare_gradient(trainable, n)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["multiplier"]
            if isinstance(optimizer, torch.optim.Adam):  # C's bias correction uses n, even if the moments are new
                steps = [state["step"] for state in optimizer.state.values()]
                torch._foreach_zero_(steps)
                torch._foreach_add_(steps, n - 1)
            optimizer.step()
        for trainable in self._trainables:
            if trainable.tensor.grad is None:
                continue
            if deformation := self._deformation(trainable, n):
                trainable.tensor.copy_(deformation.spread(trainable.tensor))
            if trainable.param.is_weight and trainable.spec.clip:
                trainable.tensor.clamp_(-trainable.spec.clip, trainable.spec.clip)
        self._update_ema(n)

    @torch.no_grad()
    def change_batch(self, before: int, now: int) -> None:
        """Go on with another batch size. C's momentum is a sum over pictures, which the new size then divides."""
        if before != now:
            for name, tensor in self.state().items():
                if not name.startswith("ema/"):
                    tensor *= (before / now) ** (2 if name.startswith("exp_avg_sq/") else 1)
        self._batch = now
        for group in self.param_groups:
            if "eps" in group:
                group["eps"] = self._net.eps / now

    def state(self) -> dict[str, Tensor]:
        """The optimiser's own tensors, not copies, under names such as "momentum_buffer/3.weight"."""
        moments = {
            f"{kind}/{trainable.name}": tensor
            for optimizer in self._optimizers
            for trainable in self._trainables
            for kind, tensor in optimizer.state.get(trainable.tensor, {}).items()
            if kind != "step"
        }
        others = {"unapplied": self._unapplied, "ema": self.ema}
        return moments | {f"{kind}/{name}": tensor for kind, found in others.items() for name, tensor in found.items()}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        """Copy in what `state` gave. A tensor that is missing from it keeps its starting value."""
        tensors = self._ema_sources | {trainable.name: trainable.tensor for trainable in self._trainables}
        for kind, kept in (("unapplied", self._unapplied), ("ema", self.ema)):
            kept.update({name: torch.empty_like(like) for name, like in tensors.items() if f"{kind}/{name}" in state})
        for name, tensor in self.state().items():
            if name in state:
                if state[name].shape != tensor.shape:
                    raise DarknetError(
                        f"the .state file beside the weights does not fit this cfg, as its {name} has another shape; "
                        "delete it to go on from the weights alone"
                    )
                tensor.copy_(state[name])

    def _make_optimizers(self) -> list[torch.optim.Optimizer]:
        """Make an SGD, an Adam or both, with a param group for each pair of rate multiplier and weight decay.

        Their state is made now, and not at the first step, so that `restore` has tensors to copy into.
        """
        net = self._net
        groups: dict[bool, dict[tuple[float, float], list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for trainable in self._trainables:
            is_adam = net.adam and trainable.rule.takes_adam
            decays = is_adam or trainable.param.decays  # C's Adam decays biases and scales too (adam_update_gpu)
            groups[is_adam][trainable.spec.learning_rate, net.decay if decays else 0].append(trainable.tensor)
        optimizers: list[torch.optim.Optimizer] = []
        for is_adam, members in groups.items():
            options: list[dict[str, Any]] = [
                {"params": tensors, "multiplier": multiplier, "weight_decay": decay}
                for (multiplier, decay), tensors in members.items()
            ]
            optimizer: torch.optim.Optimizer
            if is_adam:  # C's epsilon goes with the gradient's sum over the batch, and ours with its mean
                optimizer = torch.optim.Adam(options, betas=(net.B1, net.B2), eps=net.eps / net.batch_size, fused=True)
            else:
                optimizer = torch.optim.SGD(options, momentum=net.momentum, fused=True)
            for tensor in (tensor for tensors in members.values() for tensor in tensors):
                kinds = ("exp_avg", "exp_avg_sq") if is_adam else ("momentum_buffer",)
                optimizer.state[tensor] = {kind: torch.zeros_like(tensor) for kind in kinds}
                if is_adam:
                    optimizer.state[tensor]["step"] = tensor.new_zeros(())
            optimizers.append(optimizer)
        return optimizers

    def _prepare_gradient(self, trainable: _Trainable, n: int) -> None:
        """Set the gradient that the step will use, or None while `dont_update` or `burnin_update` puts the step off."""
        tensor = trainable.tensor
        spec = trainable.spec
        gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad  # zeros, so that it still decays
        if self._sparsity and trainable.param.name == "scale":
            gradient.add_(tensor.sign(), alpha=self._sparsity)
        if trainable.name in self._unapplied:
            gradient += self._unapplied.pop(trainable.name)
        if n <= spec.dont_update or n < spec.burnin_update * self._net.burn_in:  # C lets the gradients pile up
            self._unapplied[trainable.name] = gradient.clone()
            tensor.grad = None
            return
        if trainable.rule.step_limit:
            limit = trainable.rule.step_limit / self._batch
            self._change_step(tensor, gradient, lambda step: step.clamp(-limit, limit))
        if deformation := self._deformation(trainable, n):
            self._change_step(tensor, gradient, deformation.tie_steps)
        if trainable.param.is_weight and trainable.rule.centralises_gradients:
            self._change_step(tensor, gradient, lambda step: step - step.mean((1, 2, 3), keepdim=True))
        tensor.grad = gradient

    def _change_step(self, tensor: Tensor, gradient: Tensor, change: Callable[[Tensor], Tensor]) -> None:
        """Rewrite `gradient` in place so that the step, which is gradient plus momentum, becomes `change(step)`.

        C keeps the gradient and the momentum in one buffer, so whatever it does to a gradient it does to their sum.
        """
        state = next(optimizer.state[tensor] for optimizer in self._optimizers if tensor in optimizer.state)
        carried = self._net.momentum * state.get("momentum_buffer", 0)
        gradient.copy_(change(gradient + carried) - carried)

    def _deformation(self, trainable: _Trainable, n: int) -> "TiedFilters | None":
        """What ties this tensor's filters at update `n`, if anything. They are tied for the first half of training."""
        return self._deformations.get(trainable.name) if n <= self._net.max_batches // 2 else None

    def _update_ema(self, n: int) -> None:
        """Keep an exponential moving average (EMA) of the weights, which smooths out the noise of single steps.

            ema = ema_alpha * ema + (1 - ema_alpha) * w

        It starts half way through the run. 1000 updates before the end it replaces the network's weights, and stops
        (train_network_waitkey).
        """
        net = self._net
        tensors = list(self._ema_sources.values())
        if not net.ema_alpha or n < net.max_batches // 2 or not tensors:
            return
        if not self.ema:
            self.ema = {name: tensor.clone() for name, tensor in self._ema_sources.items()}
        if n < net.max_batches - _EMA_ENDS_BEFORE:
            torch._foreach_lerp_(list(self.ema.values()), tensors, 1 - net.ema_alpha)
        elif n == net.max_batches - _EMA_ENDS_BEFORE:
            torch._foreach_copy_(tensors, list(self.ema.values()))


class TiedFilters:
    """For the keys rotate, sway, stretch and stretch_sway (update_convolutional_layer_gpu).

    The filters of a weight (filters, channels, size, size) form four equal groups. All are made from the first, by
    turning, mirroring or scaling its kernels, so that one pattern is learnt in several poses. Each deformation is
    linear, so it is a matrix that multiplies a flattened kernel. `like` gives the device and dtype.
    """

    def __init__(self, deformation: Deformation, like: Tensor) -> None:
        self._deform = like.new_tensor(np.stack(_matrices(deformation, 1)))
        self._undo = like.new_tensor(np.stack(_matrices(deformation, -1)))

    def tie_steps(self, steps: Tensor) -> Tensor:
        """Undo each group's deformation on its step, and give every group the mean of the four."""
        return _deformed(self._undo, steps).view(4, -1).mean(0).repeat(4).view(steps.shape)

    def spread(self, weight: Tensor) -> Tensor:
        """Rebuild all the weight's filters from its first group."""
        return _deformed(self._deform, weight.reshape(4, -1)[0].repeat(4)).view(weight.shape)


def _deformed(matrices: Tensor, weight: Tensor) -> Tensor:
    """Split the kernels into as many equal runs as there are matrices, and multiply each run by its matrix."""
    return torch.bmm(weight.reshape(len(matrices), -1, matrices.shape[1]), matrices.mT)


def _matrices(deformation: Deformation, direction: int) -> list[np.ndarray]:
    """One matrix (size * size, size * size) for each run of kernels: eight for stretch_sway, and otherwise four.

    `direction` is 1 to deform and -1 to undo that.
    """
    size = deformation.size
    identity = np.eye(size**2)
    places = np.arange(size**2).reshape(size, size)
    if deformation.kind == "rotate":
        return [identity[np.rot90(places, -direction * turns).ravel()] for turns in range(4)]
    if deformation.kind == "stretch":
        scales = [scale**direction for scale in (0.65, 0.8, 1.3)]
        return [identity, *(_resampled(size, np.eye(2) / scale) / scale for scale in scales)]
    angle = direction * int(deformation.angle)
    mirror = identity[places[:, ::-1].ravel()]
    swayed = [_turned(size, angle), _turned(size, -angle), mirror]
    if deformation.kind == "sway":
        return [identity, *swayed]
    scales = [scale**direction for scale in (0.65, 0.8, 1.2, 1.4)]
    return [identity, *(_resampled(size, np.eye(2) / scale) / max(scale, 1) for scale in scales), *swayed]


def _turned(size: int, degrees: float) -> np.ndarray:
    """The matrix that rotates a kernel, scaled up to make good the share that falls outside it."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = _resampled(size, np.array([[cos, sin], [-sin, cos]]))
    return matrix * size**2 / matrix.sum()


def _resampled(size: int, to_source: np.ndarray) -> np.ndarray:
    """The matrix that resamples a kernel bilinearly, with zeros outside it.

    `to_source` (2, 2) maps a point to the place that it is read from, both measured from the kernel's centre.
    """
    points = np.array([(x, y) for y in range(size) for x in range(size)]) - size // 2
    return (1 - np.abs((points @ to_source.T)[:, None] - points)).clip(min=0).prod(-1)
