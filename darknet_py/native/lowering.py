"""From a graph's layers to operations. This is where each layer's kernels are chosen.

The table `_LOWERINGS`, at the end, names the function for each section. That function adds the layer's operations, and
gives the tensor of its output. For a convolution, it asks kernels/choice.py which kernel is fastest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..base.errors import UnsuitedError
from ..base.types import Floats
from ..formats.weights import BATCH_NORM_EPSILON
from ..model.graph import Graph
from ..model.weights import Arrays
from ..sections.convolutional import Antialiased, Connected, Convolutional, Local
from ..sections.elementwise import Activation
from ..sections.heads import Softmax
from ..sections.merging import Gate, Route, Shortcut
from ..sections.resampling import Crop, LocalAvgpool, Maxpool, Reorg3d, Upsample
from ..sections.spec import Node, Shape, Spec
from .kernels.choice import best_kernel
from .kernels.convolution import Direct
from .kernels.depthwise import Depthwise
from .kernels.fitting import Fitting
from .kernels.kernel import ACTIVATIONS, LINE, Kernel
from .kernels.maps import DepthPool, Elementwise, Normalize, Permute, Pool, Resample
from .operations import Lowered, Operation, Packing, Tensor
from .targets import Target

_NORMALIZE_EPSILON = 1e-4
_WIDEST_BORDER = 64  # past this, the zeros around a map could take far more memory than the map


def lower(graph: Graph, target: Target, threads: int, outputs: Sequence[int]) -> Lowered:
    """Raises UnsuitedError for a layer that has no kernel. `outputs` are layers, where -1 is the fitted picture."""
    source = Tensor(Shape(LINE, 1, 1))  # the words that tell where the picture is
    tensors = {-1: Tensor(graph.input_shape)}
    operations = [Operation(Fitting(shape=graph.input_shape), (source,), tensors[-1], layers=())]
    for step in graph.steps:
        if step.layer > max(outputs):
            break
        layer = _Layer(graph, graph.nodes[step.layer], target, threads)
        spec = layer.node.spec
        section = spec.names[0]
        if section not in _LOWERINGS:
            raise layer.lacking(f"[{section}] in front of the heads")
        tensors[step.layer] = _LOWERINGS[section](layer, spec, *(tensors[source] for source in step.sources))
        operations += layer.operations
    return Lowered(operations, source, tensors[-1], [tensors[index] for index in outputs])


@dataclass
class _Layer:
    """Collects the operations of one layer."""

    graph: Graph
    node: Node[Spec]
    target: Target
    threads: int
    operations: list[Operation] = field(default_factory=list)

    def add(
        self,
        kernel: Kernel,
        *inputs: Tensor,
        into: Tensor | None = None,
        values: Callable[[Arrays], Sequence[Floats]] | None = None,
        owner: int | None = None,
    ) -> Tensor:
        """`values` takes the arrays of this layer, or of the `owner` whose weights it shares."""
        if max(kernel.border) > _WIDEST_BORDER:
            raise self.lacking(f"padding past {_WIDEST_BORDER}")
        output = into or Tensor(kernel.shape)
        index = self.node.index
        packings = (Packing(index if owner is None else owner, kernel, values),) if values else ()
        self.operations.append(Operation(kernel, inputs, output, (index,), packings))
        return output

    def lacking(self, what: str) -> UnsuitedError:
        return UnsuitedError(f"the engine native lacks {what}, which {self.node} needs")


def _convolutional(layer: _Layer, spec: Convolutional, x: Tensor) -> Tensor:
    if spec.xnor:
        raise layer.lacking("xnor")
    owner: Any = layer.node
    while owner.spec.share_index is not None:
        owner = layer.graph.nodes[owner.spec.share_index]
    plain = Direct(
        target=layer.target,
        source=x.shape,
        shape=spec.convolved(x.shape),
        window=(spec.size, spec.size),
        strides=spec.window_strides,
        padding=spec.effective_padding * spec.effective_dilation,
        dilation=spec.effective_dilation,
        groups=spec.group_count,
        activation=spec.activation if spec.activation in ACTIVATIONS else "linear",
    )
    x = layer.add(best_kernel(plain, layer.threads), x, values=_folded, owner=owner.index)
    if spec.activation not in ACTIVATIONS:  # one of the three normalize_channels
        kernel = Normalize(
            shape=x.shape,
            is_softmax="softmax" in spec.activation,
            subtracts_maximum="maxval" in spec.activation,
            epsilon=_NORMALIZE_EPSILON,
        )
        x = layer.add(kernel, x)
    return _blurred(layer, spec, x)


def _folded(arrays: Arrays) -> tuple[Floats, Floats]:
    """The weights and biases, with any batch norm folded in (fuse_conv_batchnorm)."""
    weights, biases = arrays["weight"], arrays["bias"]
    if "scale" not in arrays:
        return weights, biases
    gain = arrays["scale"] / np.sqrt(arrays["variance"] + np.float32(BATCH_NORM_EPSILON))
    return weights.reshape(len(gain), -1) * gain[:, None], biases - arrays["mean"] * gain


def _blurred(layer: _Layer, spec: Antialiased, x: Tensor) -> Tensor:
    if not spec.has_blur:
        return x
    taps = np.outer(spec.blur_taps, spec.blur_taps).astype(np.float32)
    channels = x.shape.channels
    kernel = Depthwise(
        target=layer.target,
        source=x.shape,
        shape=layer.node.shape,
        window=(len(taps), len(taps)),
        strides=spec.strides,
        padding=spec.blur_padding,
    )
    return layer.add(kernel, x, values=lambda _: (np.tile(taps.ravel(), channels), np.zeros(channels, np.float32)))


def _connected(layer: _Layer, spec: Connected, x: Tensor) -> Tensor:
    """A convolution whose window is the whole map."""
    kernel = Direct(
        target=layer.target, source=x.shape, shape=layer.node.shape, window=x.shape.grid, activation=spec.activation
    )
    return layer.add(kernel, x, values=_folded)


def _local(layer: _Layer, spec: Local, x: Tensor) -> Tensor:
    kernel = Direct(
        target=layer.target,
        source=x.shape,
        shape=layer.node.shape,
        window=(spec.size, spec.size),
        strides=(spec.stride, spec.stride),
        padding=spec.pad,
        activation=spec.activation,
        is_local=True,
    )
    return layer.add(kernel, x, values=lambda arrays: (arrays["weight"], arrays["bias"].transpose(1, 2, 0)))


def _batchnorm(layer: _Layer, spec: Spec, x: Tensor) -> Tensor:
    ones = {"weight": np.ones(x.shape.channels, np.float32)}
    kernel = Depthwise(target=layer.target, source=x.shape, shape=x.shape, window=(1, 1))
    return layer.add(kernel, x, values=lambda arrays: _folded({**ones, **arrays}))


def _maxpool(layer: _Layer, spec: Maxpool, x: Tensor) -> Tensor:
    if spec.maxpool_depth:
        return layer.add(DepthPool(shape=layer.node.shape, source_channels=x.shape.channels), x)
    pool = Pool(
        source=x.shape,
        shape=spec.pooled(x.shape),
        window=(spec.window, spec.window),
        strides=spec.window_strides,
        padding=(spec.borders[0], spec.borders[0]),
    )
    return _blurred(layer, spec, _pooled(layer, pool, x))


def _local_avgpool(layer: _Layer, spec: LocalAvgpool, x: Tensor) -> Tensor:
    return _averaged(layer, x, (spec.window, spec.window), spec.strides, spec.borders[0])


def _avgpool(layer: _Layer, spec: Spec, x: Tensor) -> Tensor:
    return _averaged(layer, x, window=x.shape.grid, strides=(1, 1))


def _averaged(layer: _Layer, x: Tensor, window: tuple[int, int], strides: tuple[int, int], padding: int = 0) -> Tensor:
    shape = layer.node.shape
    pool = Pool(source=x.shape, shape=shape, window=window, strides=strides, padding=(padding, padding), is_mean=True)
    return _pooled(layer, pool, x)


def _pooled(layer: _Layer, pool: Pool, x: Tensor) -> Tensor:
    """A large window is pooled along the rows and then along the columns: 26 taps in place of 169, in an SPP block."""
    window, strides, padding = pool.window, pool.strides, pool.padding
    if max(window) <= 3:
        return layer.add(pool, x)
    between = x.shape._replace(width=pool.shape.width)
    across = replace(pool, shape=between, window=(1, window[1]), strides=(1, strides[1]), padding=(0, padding[1]))
    down = replace(pool, source=between, window=(window[0], 1), strides=(strides[0], 1), padding=(padding[0], 0))
    return layer.add(down, layer.add(across, x))


def _route(layer: _Layer, spec: Route, *inputs: Tensor) -> Tensor:
    """Most of these copies go again, when operations.py lets the sources be computed in place."""
    counts = [x.shape.channels // spec.groups for x in inputs]
    parts = [x.channels(spec.group_id * count, count) for x, count in zip(inputs, counts, strict=True)]
    if len(parts) == 1:
        return parts[0]
    joined = Tensor(layer.node.shape)
    first = 0
    for part in parts:
        layer.add(Resample(shape=part.shape), part, into=joined.channels(first, part.shape.channels))
        first += part.shape.channels
    return joined


def _shortcut(layer: _Layer, spec: Shortcut, *inputs: Tensor) -> Tensor:
    """An input with fewer channels adds to the leading ones alone, so each stretch of channels is its own sum."""
    output = Tensor(layer.node.shape)
    terms = []
    for x in inputs:
        x = x.channels(0, min(x.shape.channels, output.shape.channels))
        if x.shape.grid != output.shape.grid:
            sampled = output.shape._replace(channels=x.shape.channels)
            x = layer.add(Resample(shape=sampled, step=x.shape.width // sampled.width), x)
        terms.append(x)
    first = 0
    for end in sorted({x.shape.channels for x in terms}):
        present = [number for number, x in enumerate(terms) if x.shape.channels >= end]
        part = output.channels(first, end - first)
        kernel = Elementwise(
            shape=part.shape,
            sources=(part.shape,) * len(present),
            is_weighted=spec.is_weighted,
            activation=spec.activation,
        )
        values = partial(_shares, spec, present, slice(first, end)) if spec.is_weighted else None
        layer.add(kernel, *(terms[number].channels(first, end - first) for number in present), into=part, values=values)
        first = end
    return output


def _shares(spec: Shortcut, inputs: list[int], channels: slice, arrays: Arrays) -> list[Floats]:
    """Each input's share of a weighted shortcut, as in layers/merging.py."""
    weights = arrays["weight"]
    shares = weights.clip(min=0.001) if spec.weights_normalization == "relu" else np.exp(weights - weights.max(0))
    shares = (shares / (shares.sum(0) + np.float32(0.0001)))[inputs]
    return [shares[:, channels] if spec.weights_type == "per_channel" else shares]


def _gate(layer: _Layer, spec: Gate, gate: Tensor, x: Tensor) -> Tensor:
    kernel = Elementwise(shape=x.shape, sources=(gate.shape, x.shape), is_product=True, activation=spec.activation)
    return layer.add(kernel, gate, x)


def _activation(layer: _Layer, spec: Activation, x: Tensor) -> Tensor:
    return layer.add(Elementwise(shape=x.shape, sources=(x.shape,), activation=spec.activation), x)


def _upsample(layer: _Layer, spec: Upsample, x: Tensor) -> Tensor:
    if spec.stride > 0:
        return layer.add(Resample(shape=layer.node.shape, zoom=spec.stride, scale=spec.scale), x)
    block = -spec.stride, -spec.stride
    means = _averaged(layer, x, window=block, strides=block)
    return layer.add(Resample(shape=means.shape, scale=spec.scale * spec.stride**2), means)


def _reorg(layer: _Layer, spec: Reorg3d, x: Tensor) -> Tensor:
    """layers/resampling.py explains the scrambling."""
    channels, height, width = x.shape
    stride = spec.stride
    if spec.scrambles:
        channels, height, width = channels // stride**2, height * stride, width * stride
    if spec.reverse:
        dimensions = (stride, stride, channels // stride**2, height, width)
        order = (2, 3, 0, 4, 1)
    else:
        dimensions = (channels, height // stride, stride, width // stride, stride)
        order = (2, 4, 0, 1, 3)
    return layer.add(Permute(shape=layer.node.shape, source=x.shape, dimensions=dimensions, order=order), x)


def _crop(layer: _Layer, spec: Crop, x: Tensor) -> Tensor:
    corner = (x.shape.height - spec.crop_height) // 2, (x.shape.width - spec.crop_width) // 2
    scale, shift = (1, 0) if spec.noadjust else (2, -1)
    return layer.add(Resample(shape=layer.node.shape, corner=corner, scale=scale, shift=shift), x)


def _softmax(layer: _Layer, spec: Softmax, x: Tensor) -> Tensor:
    """One that other layers read. A classifier's last [softmax] is a head, and is decoded like any other."""
    if spec.tree or x.shape.grid != (1, 1):
        raise layer.lacking("a [softmax] with a tree, or over a whole map, in front of the heads")
    output = Tensor(x.shape)
    count = x.shape.channels // spec.groups
    for first in range(0, x.shape.channels, count):
        part = output.channels(first, count)
        kernel = Normalize(shape=part.shape, is_softmax=True, subtracts_maximum=True, factor=1 / spec.temperature)
        layer.add(kernel, x.channels(first, count), into=part)
    return output


def _unchanged(layer: _Layer, spec: Spec, x: Tensor) -> Tensor:
    return x


_LOWERINGS: dict[str, Callable[..., Tensor]] = {
    "activation": _activation,
    "avgpool": _avgpool,
    "batchnorm": _batchnorm,
    "connected": _connected,
    "contrastive": _unchanged,
    "convolutional": _convolutional,
    "cost": _unchanged,
    "crop": _crop,
    "dropout": _unchanged,
    "empty": _unchanged,
    "local": _local,
    "local_avgpool": _local_avgpool,
    "maxpool": _maxpool,
    "reorg": _reorg,
    "reorg3d": _reorg,
    "route": _route,
    "sam": _gate,
    "scale_channels": _gate,
    "shortcut": _shortcut,
    "softmax": _softmax,
    "upsample": _upsample,
}
