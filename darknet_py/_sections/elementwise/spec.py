"""[activation], [dropout], [empty] and [cost]: layers that keep each value in its place."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ..._formats.keys import Between, NotTrained, Training
from .. import base
from ..base import Spec


@dataclass(frozen=True, kw_only=True)
class Activation(Spec):
    names = ("activation",)
    example = "[activation]\nactivation=tanh"

    activation: base.Activation = "linear"

    def summary(self) -> str:
        return self.activation


@dataclass(frozen=True, kw_only=True)
class Dropout(Spec):
    names = ("dropout",)
    example = "[dropout]\nprobability=0.5"

    probability: Training[Annotated[float, Between(0, 1)]] = 0.2
    dropblock: NotTrained[bool] = False
    dropblock_size_rel: Training[float] = 0
    dropblock_size_abs: Training[float] = 0


@dataclass(frozen=True, kw_only=True)
class Empty(Spec):
    names = ("empty", "silence")
    example = "[empty]"


@dataclass(frozen=True, kw_only=True)
class Cost(Spec):
    names = ("cost",)
    example = "[softmax]\n[cost]"

    type: Training[Literal["sse", "masked", "smooth"]] = "sse"
    scale: Training[float] = 1
    ratio: Training[float] = 0
