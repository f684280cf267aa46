"""The recurrent layers, one frame at a time.

In the formulas, x is the input, h the hidden state from the frame before, and h' the new one. A gate such as f(x, h) is
the sum of one inner layer for each argument: input_f(x) + state_f(h).
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..sections import recurrent as specs
from ..sections.spec import Node
from .convolutional import Connected, Convolutional
from .elementwise import make_activation
from .layer import Layer

_PARTS: dict[str, Any] = {"connected": Connected, "convolutional": Convolutional}

RecurrentT_co = TypeVar("RecurrentT_co", bound=specs.Recurrent, covariant=True)


class Recurrent(Layer[RecurrentT_co]):
    """A layer with a state, which it carries from one frame to the next."""

    def __init__(self, node: Node[RecurrentT_co], values: Mapping[str, Tensor]) -> None:
        super().__init__(replace(node, params=()), values)
        for name, (part, shape) in node.spec.parts(node.input_shapes[0]).items():
            inner = Node(node.index, part, node.section, (shape,), part.output_shape(shape), tuple(part.params(shape)))
            tensors = {param.name: values[f"{name}.{param.name}"] for param in inner.params}
            self.add_module(name, _PARTS[part.names[0]](inner, tensors))
        self._state_channels = [shape.channels for shape in node.state_shapes]

    def forward(self, x: Tensor, state: list[Tensor] | None = None) -> Tensor:
        """Take one frame, and replace what `state` holds by the next state. An empty one starts a sequence."""
        output, *following = self.step(x, *(state or self.blank_state(x)))
        if state is not None:
            state[:] = following
        return output

    def blank_state(self, x: Tensor) -> list[Tensor]:
        """The state before the first frame, which is all zeros."""
        grid = (1, 1) if isinstance(self.spec, specs.Dense) else (x.shape[2], x.shape[3])
        return [x.new_zeros((x.shape[0], channels, *grid)) for channels in self._state_channels]

    def step(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Take one frame and the state, and return the output followed by the tensors of the next state."""
        raise NotImplementedError

    def _gate(self, letter: str, **sources: Tensor) -> Any:
        """A gate before its activation: the sum of the inner layer `SOURCE_LETTER` on each source that has one."""
        named = {f"{source}_{letter}": x for source, x in sources.items()}
        first, *others = (getattr(self, name)(x) for name, x in named.items() if hasattr(self, name))
        return sum(others, start=first)


class Rnn(Recurrent[specs.Rnn | specs.Crnn]):
    """A plain recurrent layer, with convolutions in a [crnn]. Each of its three inner layers has its own activation.

    h' = inward(x) + inner(h), plus h with shortcut=1
    y = outward(h')
    """

    def step(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        [previous] = state
        hidden = self.inward(x) + self.inner(previous)
        if self.spec.shortcut:
            hidden = hidden + previous
        return self.outward(hidden), hidden


class Gru(Recurrent[specs.Gru]):
    """A gated recurrent unit. C's candidate goes through a sigmoid, where the usual one has tanh (forward_gru_layer).

    update = sigmoid(z(x, h))
    reset = sigmoid(r(x, h))
    y = h' = update * h + (1 - update) * sigmoid(candidate(x, reset * h))
    """

    def step(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        [previous] = state
        update = self._gate("z", input=x, state=previous).sigmoid()
        reset = self._gate("r", input=x, state=previous).sigmoid()
        candidate = self._gate("h", input=x, state=reset * previous).sigmoid()
        hidden = update * previous + (1 - update) * candidate
        return hidden, hidden


class Lstm(Recurrent[specs.Lstm]):
    """A long short-term memory, whose state is h and the cell c.

    c' = sigmoid(f(x, h)) * c + sigmoid(i(x, h)) * tanh(g(x, h))
    y = h' = sigmoid(o(x, h)) * tanh(c')
    """

    def step(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        previous, cell = state
        forget_gate = self._gate("f", input=x, state=previous).sigmoid()
        input_gate = self._gate("i", input=x, state=previous).sigmoid()
        output_gate = self._gate("o", input=x, state=previous).sigmoid()
        cell = forget_gate * cell + input_gate * self._gate("g", input=x, state=previous).tanh()
        hidden = output_gate * cell.tanh()
        return hidden, hidden, cell


class ConvLstm(Recurrent[specs.ConvLstm]):
    """Computes the same as `Lstm` with convolutions, and with `lstm_activation` in place of tanh.

    With `peephole`, the gates also read the cell. With `bottleneck`, one convolution first merges h into x, and the
    gates read that in place of both. The cell that is carried on is clamped to +-`state_constrain`.
    """

    def __init__(self, node: Node[specs.ConvLstm], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.lstm_activation = make_activation(self.spec.lstm_activation)

    def step(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        spec = self.spec
        previous, cell = state
        if spec.bottleneck:
            x = self.lstm_activation(self.squeeze(torch.cat([previous, x], dim=1)))
        forget_gate = self._gate("f", input=x, state=previous, cell=cell).sigmoid()
        input_gate = self._gate("i", input=x, state=previous, cell=cell).sigmoid()
        candidate = self.lstm_activation(self._gate("g", input=x, state=previous))
        cell = forget_gate * cell + input_gate * candidate
        output_gate = self._gate("o", input=x, state=previous, cell=cell).sigmoid()
        output = hidden = output_gate * self.lstm_activation(cell)
        if spec.bottleneck and spec.shortcut:  # for half of the channels
            output = hidden + F.pad(x[:, : spec.output // 2], (0, 0, 0, 0, 0, spec.output // 2))
        if spec.state_constrain:
            return output, hidden, cell.clamp(-spec.state_constrain, spec.state_constrain)
        return output, hidden, cell


class History(Recurrent[specs.History]):
    """Maps (N, C, H, W) to (N, C * history_size, H, W): the latest frames, with the newest first.

    That is what C computes in training. At inference it leaves the older frames at 0 (forward_history_layer).
    """

    def step(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        kept = self._state_channels[0] - self._state_channels[0] // self.spec.history_size
        recent = torch.cat([x, state[0][:, :kept]], dim=1)
        return recent, recent
