"""The known bugs and differences of C's builds, each imitated so that `verify` can see if it explains a mismatch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.types import Fit
from ..formats.cfg import Section
from ..formats.weights import BATCH_NORM_EPSILON
from ..layers.convolutional import Convolutional
from ..layers.elementwise import make_activation
from ..layers.layer import Layer
from ..layers.merging import Shortcut
from ..layers.region import Region
from ..layers.resampling import Maxpool

_AVX_LANES = 8
_PJREDDIES_ACTIVATIONS = "linear leaky logistic relu elu selu tanh loggy relie ramp plse hardtan lhtan stair"

AnyLayer = Layer[Any]


@dataclass(frozen=True)
class Quirk:
    """A way in which some builds of C compute something else.

    `rewrite` gives a layer that imitates it, and is tried on the named `sections`, or on all if none is named. A quirk
    in how the picture is resized has a `fit` instead.
    """

    name: str
    forks: tuple[str, ...]
    rewrite: Callable[[Any], AnyLayer | None] = lambda _: None
    sections: tuple[str, ...] = ()
    fit: Fit | None = None
    if_written: Callable[[Section], bool] = lambda _: True  # for a quirk in how C reads the cfg's text

    def layer(self, layer: AnyLayer, section: Section) -> AnyLayer | None:
        """The layer as those builds compute it, or None if the quirk does not touch it."""
        is_of_its_kind = not self.sections or layer.spec.names[0] in self.sections
        return self.rewrite(layer) if is_of_its_kind and self.if_written(section) else None


def _with_keys(layer: AnyLayer, **keys: object) -> AnyLayer | None:
    """A copy of the layer with other values for these keys, or None if that changes nothing."""
    if (spec := replace(layer.spec, **keys)) == layer.spec:
        return None
    changed = copy.copy(layer)
    changed.spec = spec
    changed._modules = dict(layer._modules)
    if "activation" in keys and hasattr(layer, "activation"):
        changed.activation = make_activation(spec.activation_name)
    return changed


def _with_forward(layer: AnyLayer, forward: Callable[..., Tensor]) -> AnyLayer:
    """A copy of the layer that computes `forward` instead."""
    changed = copy.copy(layer)
    changed.forward = forward
    return changed


def _avx_maxpool(layer: Maxpool) -> AnyLayer | None:
    """The AVX build pools the first eight columns at once (forward_maxpool_layer_avx).

    Where the first column's window overhangs the left edge, that part of the window is skipped for all eight.
    """
    if layer.spec.strides != (1, 1) or not layer.spec.borders[0]:
        return None

    def forward(x: Tensor) -> Tensor:
        size = layer.spec.window
        before, after = layer.spec.borders
        pooled = layer(x)
        if pooled.shape[3] > _AVX_LANES + size - 1:
            padded = F.pad(x, (0, after, before, after), value=-torch.inf)
            pooled[..., :_AVX_LANES] = F.max_pool2d(padded, (size, size - before), 1)[..., :_AVX_LANES]
        return pooled

    return _with_forward(layer, forward)


def _dead_relu6(layer: AnyLayer) -> AnyLayer | None:
    return _with_forward(layer, lambda *x: layer(*x) * 0) if layer.spec.activation_name == "relu6" else None


def _flat_shortcut(layer: Shortcut) -> AnyLayer | None:
    """C adds a larger source in the order of its memory, as if it had the output's shape."""

    def flat(source: Tensor, like: Tensor) -> Tensor:
        return F.pad(source.flatten(), (0, like.numel() - source.numel())).view(like.shape)

    if not any(layer.is_source_larger):
        return None
    plain = copy.copy(layer)
    plain.is_source_larger = [False] * len(layer.is_source_larger)
    plain.surplus_channels = [0] * len(layer.is_source_larger)
    return _with_forward(layer, lambda x, *others: plain(x, *(flat(other, x) for other in others)))


def _epsilon_outside_the_root(layer: AnyLayer) -> AnyLayer | None:
    """pjreddie's batch norm divides by sqrt(variance) + 1e-6 (normalize_cpu). A changed variance gives the same."""
    if getattr(layer, "bn", None) is None:
        return None
    changed = copy.deepcopy(layer)
    changed.bn.running_var = (layer.bn.running_var.sqrt() + 1e-6) ** 2 - BATCH_NORM_EPSILON
    return changed


def _newer_activation(layer: AnyLayer) -> AnyLayer | None:
    """pjreddie's fork takes an activation that it does not know for relu (get_activation)."""
    is_known = layer.spec.activation_name in _PJREDDIES_ACTIVATIONS.split()
    return None if is_known else _with_keys(layer, activation="relu")


def _has_activation_unknown_to_c(section: Section) -> bool:
    """Whether it is silu, or is written with capitals or a comment. C takes each of those for relu (get_activation)."""
    entry = section.entries.get("activation")
    return entry is not None and (entry.value == "silu" or not entry.value.islower() or bool(entry.comment))


def _unstrided_pointwise(layer: Convolutional) -> AnyLayer | None:
    """pjreddie's 1x1 convolution ignores its stride: it reads its input's start as a map of the output's size."""
    if layer.spec.size != 1 or layer.spec.stride == 1:
        return None
    stride = layer.spec.stride
    unstrided = copy.deepcopy(layer)
    unstrided.conv.stride = (1, 1)

    def forward(x: Tensor) -> Tensor:
        like = x[..., ::stride, ::stride]
        return unstrided(x.flatten()[: like.numel()].view(like.shape))

    return _with_forward(layer, forward)


def _planar_region(layer: Region) -> AnyLayer:
    """pjreddie's [region] leaves its output in the order of its input, and has applied the sigmoid to x and y."""

    def forward(x: Tensor) -> Tensor:
        activated = layer.activated(layer.predictions(x))
        return layer.as_map(torch.cat([activated[..., :2].sigmoid(), activated[..., 2:]], dim=-1), x)

    return _with_forward(layer, forward)


QUIRKS = (
    Quirk("the AVX build's wrong stride-1 maxpool", ("AlexeyAB", "hank-ai"), _avx_maxpool, ("maxpool",)),
    Quirk("relu6 gives zeros on the CPU", ("AlexeyAB",), _dead_relu6),
    Quirk("a shortcut from a larger map adds the wrong pixels", ("AlexeyAB", "hank-ai"), _flat_shortcut, ("shortcut",)),
    Quirk(
        "C uses relu for silu, and for any activation that it does not recognise",
        ("AlexeyAB", "hank-ai"),
        lambda layer: _with_keys(layer, activation="relu") if hasattr(layer.spec, "activation") else None,
        if_written=_has_activation_unknown_to_c,
    ),
    Quirk("pjreddie's letterbox", ("pjreddie",), fit="letterbox"),
    Quirk("pjreddie's batch norm epsilon", ("pjreddie",), _epsilon_outside_the_root),
    Quirk("pjreddie's relu in place of newer activations", ("pjreddie",), _newer_activation),
    Quirk("pjreddie's 1x1 convolutions ignore their stride", ("pjreddie",), _unstrided_pointwise, ("convolutional",)),
    Quirk(
        "pjreddie's heads ignore scale_x_y and new_coords",
        ("pjreddie",),
        lambda layer: _with_keys(layer, scale_x_y=1, new_coords=False),
        ("yolo",),
    ),
    Quirk("pjreddie's [region] stores its output in another order", ("pjreddie",), _planar_region, ("region",)),
    Quirk(
        "pjreddie's NMS ignores nms_kind", ("pjreddie",), lambda layer: _with_keys(layer, nms_kind="default"), ("yolo",)
    ),
)
