"""The layers that turn features into predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .builder import Anchors, Layer, Network, Options

COCO_CLASSES = 80
VOC_CLASSES = 20
IMAGENET_CLASSES = 1000
VALUES_PER_BOX = 5  # Besides its class scores: x, y, width, height and objectness.


@dataclass(frozen=True)
class YoloHead:
    """What sets one [yolo] head apart from the others in its network."""

    filters: int | None  # Of the 3x3 convolution before the predictions, if there is one.
    mask: tuple[int, ...]  # The anchors that it predicts.
    options: Options = field(default_factory=dict)


def class_scores(net: Network, classes: int = IMAGENET_CLASSES) -> Layer:
    return net.output_conv(classes, note="One filter per class")


def pooled_classifier(net: Network) -> None:
    net.stage("Classifier")
    net.add("avgpool", {})
    class_scores(net)
    net.add("softmax", {"groups": 1})


def detection_head(net: Network, boxes: int, side: int = 7, classes: int = VOC_CLASSES) -> None:
    net.stage("Head")
    outputs = side**2 * (classes + boxes * VALUES_PER_BOX)
    net.add("connected", {"output": outputs, "activation": "linear"}, note="side x side x (classes + num x 5)")
    scales = {"object_scale": 1, "noobject_scale": 0.5, "class_scale": 1, "coord_scale": 5}
    grid = {"classes": classes, "coords": 4, "side": side, "num": boxes}
    net.add("detection", {**grid, "softmax": 0, "sqrt": 1, "rescore": 1, "jitter": 0.2, **scales})


def region_head(
    net: Network, filters: int | None, anchors: Anchors, options: Options, classes: int = COCO_CLASSES
) -> None:
    net.stage(f"Head, stride {net.last.stride}")
    if filters:
        net.conv(filters, 3)
    net.output_conv(
        (classes + VALUES_PER_BOX) * len(anchors), note=f"filters must be (classes + {VALUES_PER_BOX}) * num"
    )
    net.add("region", {"anchors": anchors, "classes": classes, "num": len(anchors), "coords": 4, **options})


def yolo_heads(
    net: Network,
    sources: Iterable[Layer],
    anchors: Anchors,
    shared_options: Options,
    heads: Sequence[YoloHead],
    classes: int = COCO_CLASSES,
) -> None:
    """Attach one of `heads` to each of `sources`."""
    for source, head in zip(sources, heads, strict=True):
        options = {**shared_options, **head.options}
        net.stage(f"Head, stride {source.stride}")
        net.resume(source)
        if head.filters:
            net.conv(head.filters, 3)
        net.output_conv(
            (classes + VALUES_PER_BOX) * len(head.mask),
            note=f"filters must be (classes + {VALUES_PER_BOX}) * the number of entries in mask",
            # With new_coords, [yolo] leaves the logistic function to the convolution before it.
            activation="logistic" if options.get("new_coords") else "linear",
        )
        net.add("yolo", {"mask": head.mask, "anchors": anchors, "classes": classes, "num": len(anchors), **options})
