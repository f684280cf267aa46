"""Blocks of a few layers, shared by backbones and necks. Each continues from the network's last layer."""

from collections.abc import Iterator
from contextlib import contextmanager

from .builder import Layer, Network


def bottlenecks(net: Network, narrow: int, wide: int, count: int = 1) -> Layer:
    """Pairs of a 1x1 convolution that narrows and a 3x3 that widens."""
    for _ in range(count):
        net.conv(narrow, 1)
        net.conv(wide, 3)
    return net.last


def residual_blocks(net: Network, narrow: int, wide: int, count: int) -> Layer:
    for _ in range(count):
        block_input = net.last
        bottlenecks(net, narrow, wide)
        net.shortcut(block_input)
    return net.last


def conv_set(net: Network, filters: int, bottleneck_count: int = 2) -> Layer:
    """Alternating 1x1 and 3x3 convolutions that start and end narrow."""
    bottlenecks(net, filters, 2 * filters, bottleneck_count)
    return net.conv(filters, 1)


def fork(net: Network, filters: int) -> Layer:
    """Start a bypass with a 1x1 convolution and return it, leaving the network back at its input."""
    block_input = net.last
    bypass = net.conv(filters, 1)
    net.resume(block_input)
    return bypass


@contextmanager
def cross_stage_partial(net: Network, bypass_filters: int, filters: int) -> Iterator[None]:
    """CSP: run a bypass around the layers added inside the `with`, then merge the two paths."""
    bypass = fork(net, bypass_filters)
    yield
    net.route(net.last, bypass)
    net.conv(filters, 1)


def csp_conv_set(net: Network, filters: int) -> Layer:
    """The counterpart of `conv_set` in a CSP neck."""
    net.conv(filters, 1)
    with cross_stage_partial(net, filters, filters):
        bottlenecks(net, filters, filters, count=2)
    return net.last


def tiny_csp(net: Network, filters: int) -> Layer:
    """A CSP block that works on half of its channels. It outputs 2 * `filters`; returns the worked path."""
    bypass = net.conv(filters, 3)
    net.route(bypass, groups=2, group_id=1)
    first = net.conv(filters // 2, 3)
    second = net.conv(filters // 2, 3)
    net.route(second, first)
    worked = net.conv(filters, 1)
    net.route(bypass, worked)
    return worked


def elan(net: Network, filters: int) -> Layer:
    """Efficient layer aggregation: merge a bypass with every step of a chain of convolutions."""
    bypass = fork(net, filters // 2)
    chain = [net.conv(filters // 2, size) for size in (1, 3, 3)]
    net.route(bypass, *chain)
    return net.conv(filters, 1)


def spp(net: Network, sizes: tuple[int, ...] = (5, 9, 13)) -> Layer:
    """Spatial pyramid pooling: the input beside three max-pooled copies of it, the widest window first."""
    block_input = net.last
    pooled = []
    for size in sizes:
        net.resume(block_input)
        pooled.append(net.maxpool(size, stride=1))
    return net.route(*reversed(pooled), block_input)


def inverted_bottleneck(net: Network, wide: int, narrow: int, stride: int = 1) -> Layer:
    """MobileNetV2's block: widen, filter each channel on its own, and narrow again with no activation."""
    net.conv(wide, 1, pad=0)
    net.conv(wide, 3, stride, groups=wide)
    return net.conv(narrow, 1, pad=0, activation="linear")


def inverted_residuals(net: Network, wide: int, narrow: int, count: int) -> Layer:
    for _ in range(count):
        block_input = net.last
        inverted_bottleneck(net, wide, narrow)
        net.add("dropout", {"probability": 0.15})
        net.shortcut(block_input)
    return net.last


def separable_convs(net: Network, filters: int) -> Layer:
    """Twice a 5x5 convolution of each channel on its own, and a 1x1 that mixes the channels."""
    for _ in range(2):
        net.conv(filters, 5, groups=filters)
        net.conv(filters, 1, activation="linear")
    return net.last
