"""What lies between a backbone and the heads. Each neck continues from the network's last layer.

A neck with several outputs is a generator that builds only as far as its next output. Heads attached while
iterating therefore sit between the neck's stages; exhaust the neck first to put them all at the end.
"""

from collections.abc import Callable, Iterator

from .backbones import Pyramid
from .blocks import bottlenecks, conv_set, cross_stage_partial, fork, separable_convs, spp
from .builder import Layer, Network


def passthrough(net: Network, pyramid: Pyramid) -> Layer:
    """YOLOv2's neck, which folds the stride 16 features into the stride 32 grid."""
    net.stage("Neck, stride 32")
    net.conv(1024, 3)
    coarse = net.conv(1024, 3)
    net.stage("Neck: passthrough from stride 16")
    net.resume(pyramid[16])
    net.conv(64, 1)
    return net.route(net.reorg(), coarse)


def plain_top(net: Network, filters: int) -> None:
    net.stage("Neck, stride 32")
    conv_set(net, filters)


def spp_top(net: Network, filters: int) -> None:
    net.stage("Neck, stride 32: spatial pyramid pooling")
    conv_set(net, filters, bottleneck_count=1)
    spp(net)
    conv_set(net, filters, bottleneck_count=1)


def csp_spp_top(net: Network, filters: int) -> None:
    net.stage("Neck, stride 32: CSP around spatial pyramid pooling")
    with cross_stage_partial(net, filters, filters):
        bottlenecks(net, filters, filters)
        net.conv(filters, 1)
        spp(net)
        bottlenecks(net, filters, filters)


def tiny_csp_spp_top(net: Network, filters: int) -> None:
    net.stage("Neck, stride 32: CSP around spatial pyramid pooling")
    bypass = fork(net, filters)
    net.conv(filters, 1)
    spp(net)
    pooled = net.conv(filters, 1)
    net.route(bypass, pooled)  # The opposite order to `cross_stage_partial`.
    net.conv(filters, 1)


def top_down(net: Network, coarse: Layer, filters: int) -> Layer:
    """Start a stage by bringing `coarse` to twice its resolution."""
    net.stage(f"Neck, top-down to stride {coarse.stride // 2}")
    net.resume(coarse)
    net.conv(filters, 1)
    return net.upsample()


def fpn(net: Network, pyramid: Pyramid) -> Iterator[Layer]:
    """Feature pyramid network, with outputs at strides 32, 16 and 8."""
    output = net.last
    yield output
    for stride, filters in ((16, 256), (8, 128)):
        net.route(top_down(net, output, filters), pyramid[stride])
        output = conv_set(net, filters)
        yield output


def tiny_fpn(net: Network, pyramid: Pyramid, heads: int = 2) -> Iterator[Layer]:
    """Feature pyramid network, with outputs at strides 32 and 16, and at 8 for a third head."""
    net.stage("Neck, stride 32")
    coarse = net.conv(256, 1)
    yield coarse
    yield (middle := net.route(top_down(net, coarse, 128), pyramid[16]))
    if heads == 3:  # which branches off after the second head's own convolution
        yield net.route(top_down(net, Layer(middle.index + 1, middle.stride), 64), pyramid[8])


def separable_fpn(net: Network, pyramid: Pyramid) -> Iterator[Layer]:
    """Yolo-Fastest's neck, with outputs at strides 32 and 16."""
    net.stage("Neck, stride 32: spatial pyramid pooling")
    spp(net, (3, 5, 9))
    coarse = net.conv(96, 1, pad=0)
    yield separable_convs(net, 96)
    net.stage("Neck, top-down to stride 16")
    net.resume(coarse)
    net.route(net.upsample(), pyramid[16])
    yield separable_convs(net, 120)


def pan(
    net: Network, pyramid: Pyramid, filters: dict[int, int], fuse: Callable[[Network, int], Layer]
) -> Iterator[Layer]:
    """Path aggregation network, with outputs at strides 8, 16 and 32.

    `filters` gives the width at each stride, and `fuse` is the block that follows each concatenation.
    """
    descent = {32: net.last}
    for stride in (16, 8):
        upsampled = top_down(net, net.last, filters[stride])
        net.resume(pyramid[stride])
        lateral = net.conv(filters[stride], 1)
        net.route(lateral, upsampled)
        descent[stride] = fuse(net, filters[stride])

    output = descent[8]
    yield output
    for stride in (16, 32):
        net.stage(f"Neck, bottom-up to stride {stride}")
        net.resume(output)
        downsampled = net.conv(filters[stride], 3, stride=2)
        net.route(downsampled, descent[stride])
        output = fuse(net, filters[stride])
        yield output
