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
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import DarknetError
from ..formats.weights import Param
from ..network.network import Network
from ..sections.net import NetOptions
from ..sections.spec import Deformation, Spec

_EMA_ENDS_BEFORE = 1000


class _Trainable:
    """A tensor that the optimiser updates, with what its section declares about it.

    `state` is what torch's optimiser keeps for it. It is made now, and not at the first step, so that `restore` has
    tensors to copy into. While steps are put off, it also has their summed gradients as "unapplied".
    """

    def __init__(self, tensor: nn.Parameter, param: Param, spec: Spec, net: NetOptions) -> None:
        self.tensor = tensor
        self.param = param
        self.spec = spec
        self.rule = spec.update_rule
        self.is_adam = net.adam and self.rule.takes_adam
        moments = ("exp_avg", "exp_avg_sq") if self.is_adam else ("momentum_buffer",)
        self.state = {kind: torch.zeros_like(tensor) for kind in moments}
        if self.is_adam:
            self.state["step"] = tensor.new_zeros(())
        deformation = self.rule.deformation if param.is_weight else None
        self.tied_filters = TiedFilters(deformation, tensor) if deformation else None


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
        self._trainables: dict[str, _Trainable] = {}  # by names such as "3.weight"
        self._ema_sources: dict[str, Tensor] = {}
        for node, layer in zip(graph.nodes, network.layers, strict=True):
            for param in node.params:
                if param.is_statistic:
                    continue
                name = f"{node.index}.{param.name}"
                tensor = layer.get_parameter(param.name)
                if node.index >= first_to_learn and tensor.requires_grad:  # a user may have frozen it
                    self._trainables[name] = _Trainable(tensor, param, node.spec, graph.net)
                if node.spec.update_rule.takes_ema:
                    self._ema_sources[name] = tensor
        self._batch = self._net.batch_size
        self._optimizers = list(self._make_optimizers())
        self.tensors = [trainable.tensor for trainable in self._trainables.values()]
        self.param_groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self.ema: dict[str, Tensor] = {}

    @torch.no_grad()
    def step(self, n: int, rate: float) -> None:
        """Do update `n`, counted from 1, at the learning rate `rate`. As in C, `clip` bounds weights, not gradients."""
        trainables = self._trainables.values()
        ties_filters = n <= self._net.max_batches // 2
        for trainable in trainables:
            trainable.tensor.grad = self._gradient(trainable, n, ties_filters)
        for group in self.param_groups:
            group["lr"] = rate * group["multiplier"]
        # C's bias correction uses n, even if Adam's moments are new.
        if steps := [trainable.state["step"] for trainable in trainables if trainable.is_adam]:
            torch._foreach_zero_(steps)
            torch._foreach_add_(steps, n - 1)
        for optimizer in self._optimizers:
            optimizer.step()
        for trainable in trainables:
            if trainable.tensor.grad is None:
                continue
            if ties_filters and trainable.tied_filters:
                trainable.tensor.copy_(trainable.tied_filters.spread(trainable.tensor))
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
        state = {f"ema/{name}": tensor for name, tensor in self.ema.items()}
        for name, trainable in self._trainables.items():
            state |= {f"{kind}/{name}": tensor for kind, tensor in trainable.state.items() if kind != "step"}
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        """Copy in what `state` gave. A tensor that is missing from it keeps its starting value."""
        self.ema = {name: torch.empty_like(like) for name, like in self._ema_sources.items() if f"ema/{name}" in state}
        for name, trainable in self._trainables.items():
            if f"unapplied/{name}" in state:
                trainable.state["unapplied"] = torch.empty_like(trainable.tensor)
        for name, tensor in self.state().items():
            if name in state:
                if state[name].shape != tensor.shape:
                    raise DarknetError(
                        f"the .state file beside the weights does not fit this cfg, as its {name} has another shape; "
                        "delete it to go on from the weights alone"
                    )
                tensor.copy_(state[name])

    def _make_optimizers(self) -> Iterator[torch.optim.Optimizer]:
        """Make an SGD or an Adam for each pair of rate multiplier and weight decay."""
        net = self._net
        alike: dict[tuple[bool, float, float], list[_Trainable]] = defaultdict(list)
        for trainable in self._trainables.values():
            decays = trainable.is_adam or trainable.param.decays  # C's Adam decays all params (adam_update_gpu)
            alike[trainable.is_adam, trainable.spec.learning_rate, net.decay if decays else 0].append(trainable)
        for (is_adam, multiplier, decay), members in alike.items():
            states = {member.tensor: member.state for member in members}
            group = {"params": list(states), "multiplier": multiplier, "weight_decay": decay}
            optimizer: torch.optim.Optimizer
            if is_adam:  # C's epsilon goes with the gradient's sum over the batch, and ours with its mean
                optimizer = torch.optim.Adam([group], betas=(net.B1, net.B2), eps=net.eps / net.batch_size, fused=True)
            else:
                optimizer = torch.optim.SGD([group], momentum=net.momentum, fused=True)
            optimizer.state.update(states.items())
            yield optimizer

    def _gradient(self, trainable: _Trainable, n: int, ties_filters: bool) -> Tensor | None:
        """The gradient that the step will use, or None while `dont_update` or `burnin_update` puts the step off."""
        tensor = trainable.tensor
        spec = trainable.spec
        gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad  # zeros, so that it still decays
        if self._sparsity and trainable.param.name == "scale":
            gradient.add_(tensor.sign(), alpha=self._sparsity)
        if "unapplied" in trainable.state:
            gradient += trainable.state.pop("unapplied")
        if n <= spec.dont_update or n < spec.burnin_update * self._net.burn_in:  # C lets the gradients pile up
            trainable.state["unapplied"] = gradient.clone()
            return None
        if trainable.rule.step_limit:
            limit = trainable.rule.step_limit / self._batch
            self._change_step(trainable, gradient, lambda step: step.clamp(-limit, limit))
        if ties_filters and trainable.tied_filters:
            self._change_step(trainable, gradient, trainable.tied_filters.tie_steps)
        if trainable.param.is_weight and trainable.rule.centralises_gradients:
            self._change_step(trainable, gradient, lambda step: step - step.mean((1, 2, 3), keepdim=True))
        return gradient

    def _change_step(self, trainable: _Trainable, gradient: Tensor, change: Callable[[Tensor], Tensor]) -> None:
        """Rewrite `gradient` in place so that the step, which is gradient plus momentum, becomes `change(step)`.

        C keeps the gradient and the momentum in one buffer, so whatever it does to a gradient it does to their sum.
        """
        carried = self._net.momentum * trainable.state.get("momentum_buffer", 0)
        gradient.copy_(change(gradient + carried) - carried)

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
    """For the keys rotate, sway, stretch and stretch_sway, in the first half of a run (update_convolutional_layer_gpu).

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
