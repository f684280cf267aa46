"""The keys and shapes of [route]."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...formats.keys import Count, Inert, LayerIndex
from ..channels import Channels, Ties
from ..spec import Fault, Shape, Spec
from ..window import Antialiased


@dataclass(frozen=True, kw_only=True)
class Route(Spec):
    """Joins the outputs of `layers` along the channels. They must have the same width and height."""

    names = ("route",)
    example = "[convolutional]\nfilters=4\n[convolutional]\nfilters=6\n[route]\nlayers=-1,0\ngroups=2\ngroup_id=1"
    is_route = True

    layers: tuple[LayerIndex, ...]
    groups: Count = 1
    group_id: int = 0

    stream: Inert[int] = -1
    wait_stream: Inert[int] = -1

    def sources(self, index: int) -> tuple[int, ...]:
        return self.layers

    def output_shape(self, *inputs: Shape) -> Shape:
        if len({shape.grid for shape in inputs}) > 1:
            raise Fault(
                f"[route] needs equal widths and heights, but {self._listing(inputs)}; check the indices, "
                "and that the input size is a multiple of the network's stride (usually 32)",
                "layers",
            )
        if any(shape.channels % self.groups for shape in inputs):
            raise Fault(f"groups={self.groups} must divide the channels, but {self._listing(inputs)}", "groups")
        return inputs[0]._replace(channels=sum(shape.channels for shape in inputs) // self.groups)

    def ties(self, output: Channels, *inputs: Channels) -> Ties:
        taken = np.concatenate([np.split(x, self.groups)[self.group_id] for x in inputs])
        return Ties(together=[(output, taken)], equal_parts=[(x, self.groups) for x in inputs])

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        if not 0 <= self.group_id < self.groups:
            yield Fault(f"with groups={self.groups}, group_id must be 0 to {self.groups - 1}", "group_id")
        for index in self.layers:
            if isinstance(source := earlier[index], Antialiased) and source.blur_shrinks:
                yield Fault(
                    f"layer {index} has antialiasing, and C Darknet would read its blurred output in the "
                    "shape from before the blur; route from another layer",
                    "layers",
                )

    def summary(self) -> str:
        group = f" group {self.group_id} of {self.groups}" if self.groups > 1 else ""
        return ", ".join(map(str, self.layers)) + group

    def _listing(self, inputs: Sequence[Shape]) -> str:
        return " and ".join(f"layer {index} is {shape}" for index, shape in zip(self.layers, inputs, strict=True))
