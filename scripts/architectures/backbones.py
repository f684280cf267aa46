"""Feature extractors. Each returns the features that it offers to a neck, keyed by their stride."""

from typing import TypeAlias

from .blocks import (
    bottlenecks,
    cross_stage_partial,
    elan,
    inverted_bottleneck,
    inverted_residuals,
    residual_blocks,
    tiny_csp,
)
from .builder import Layer, Network

Pyramid: TypeAlias = dict[int, Layer]

# Filters and residual blocks in each stage of Darknet-53 and its CSP variants.
DARKNET53_STAGES = ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4))
# Yolo-Fastest's stages: the first block's stride, the output's width, the other blocks' inner width, and their count.
FASTEST_STAGES = ((1, 4, 8, 1), (2, 8, 32, 2), (2, 8, 48, 2), (1, 16, 96, 4), (2, 24, 136, 4), (2, 48, 224, 5))


def by_stride(features: list[Layer]) -> Pyramid:
    return {layer.stride: layer for layer in features}


def start_halving_stage(net: Network, contents: str) -> None:
    net.stage(f"Backbone, stride {2 * net.last.stride}: {contents}")


def darknet19(net: Network) -> Pyramid:
    net.stage("Backbone stem")
    features = [net.conv(32, 3)]
    for filters, bottleneck_count in ((64, 0), (128, 1), (256, 1), (512, 2), (1024, 2)):
        start_halving_stage(net, f"{filters} filters")
        net.maxpool()
        net.conv(filters, 3)
        features.append(bottlenecks(net, filters // 2, filters, bottleneck_count))
    return by_stride(features)


def tiny_darknet(net: Network, last_stride: int = 1) -> Pyramid:
    """Seven 3x3 convolutions with a max pool between each two."""
    net.stage("Backbone stem")
    features = [net.conv(16, 3)]
    for filters in (32, 64, 128, 256, 512):
        start_halving_stage(net, f"{filters} filters")
        net.maxpool()
        features.append(net.conv(filters, 3))
    net.stage(f"Backbone, {'still ' * (last_stride == 1)}stride {32 * last_stride}: 1024 filters")
    net.maxpool(stride=last_stride)
    features.append(net.conv(1024, 3))
    return by_stride(features)


def extraction(net: Network) -> None:
    """The twenty convolutions that YOLOv1 took over from its GoogLeNet-like classifier."""
    net.stage("Backbone stem")
    net.conv(64, 7, stride=2)
    net.maxpool()
    net.conv(192, 3)
    for reductions in ((128, 256), (256, 256, 256, 256, 512), (512, 512)):
        start_halving_stage(net, f"1x1 reduction and 3x3 convolution x{len(reductions)}")
        net.maxpool()
        for filters in reductions:
            bottlenecks(net, filters, 2 * filters, 1)


def residual_stage(net: Network, filters: int, block_count: int) -> Layer:
    start_halving_stage(net, f"residual block x{block_count}")
    net.conv(filters, 3, stride=2)
    return residual_blocks(net, filters // 2, filters, block_count)


def csp_stage(net: Network, filters: int, block_count: int, *, full_width: bool = False) -> Layer:
    """A residual stage in CSP form. Its two paths have half the filters each, unless `full_width`."""
    path_filters = filters if full_width else filters // 2
    start_halving_stage(net, f"CSP around residual block x{block_count}")
    net.conv(filters, 3, stride=2)
    with cross_stage_partial(net, path_filters, filters):
        net.conv(path_filters, 1)
        residual_blocks(net, filters // 2, path_filters, block_count)
        net.conv(path_filters, 1)
    return net.last


def darknet53(net: Network) -> Pyramid:
    net.stage("Backbone stem")
    net.conv(32, 3)
    return by_stride([residual_stage(net, *stage) for stage in DARKNET53_STAGES])


def csp_darknet53(net: Network, *, plain_first_stage: bool = False) -> Pyramid:
    net.stage("Backbone stem")
    net.conv(32, 3)
    first_stage, *later_stages = DARKNET53_STAGES
    if plain_first_stage:
        residual_stage(net, *first_stage)
    else:
        csp_stage(net, *first_stage, full_width=True)
    return by_stride([csp_stage(net, *stage) for stage in later_stages])


def strided_stem(net: Network) -> None:
    net.stage("Backbone stem, down to stride 4")
    net.conv(32, 3, stride=2)
    net.conv(64, 3, stride=2)


def tiny_csp_darknet(net: Network) -> Pyramid:
    strided_stem(net)
    features = []
    for filters in (64, 128, 256):
        net.stage(f"Backbone, stride {net.last.stride}: CSP block, then pooling")
        features.append(tiny_csp(net, filters))
        net.maxpool()
    net.stage("Backbone, stride 32: 512 filters")
    features.append(net.conv(512, 3))
    return by_stride(features)


def tiny_elan(net: Network) -> Pyramid:
    strided_stem(net)
    net.stage("Backbone, stride 4: ELAN block")
    features = [elan(net, 64)]
    for filters in (128, 256, 512):
        start_halving_stage(net, "ELAN block")
        net.maxpool()
        features.append(elan(net, filters))
    return by_stride(features)


def inverted_residual_net(net: Network) -> Pyramid:
    """Yolo-Fastest's backbone. A stage starts with a block that has no shortcut, and an inner width of its own."""
    net.stage("Backbone, stride 2: stem")
    net.conv(8, 3, stride=2)
    features = []
    for first_wide, (stride, narrow, wide, count) in zip((8, 24, 32, 48, 96, 136), FASTEST_STAGES, strict=True):
        net.stage(f"Backbone, stride {stride * net.last.stride}: inverted residuals of {narrow} channels")
        inverted_bottleneck(net, first_wide, narrow, stride)
        features.append(inverted_residuals(net, wide, narrow, count))
    return by_stride(features)
