"""The layers that turn features into predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .builder import Anchors, Layer, Network, Options

COCO_CLASSES = 80
IMAGENET_CLASSES = 1000
VALUES_PER_BOX = 5  # Besides its class scores: x, y, width, height and objectness.


@dataclass(frozen=True)
class YoloHead:
    """What sets one [yolo] head apart from the others in its network."""

    filters: int
    mask: tuple[int, ...]  # The anchors that it predicts.
    options: Options = field(default_factory=dict)


def class_scores(net: Network, classes: int = IMAGENET_CLASSES) -> Layer:
    return net.output_conv(classes, note="One filter per class")


def region_head(net: Network, filters: int, anchors: Anchors, options: Options, classes: int = COCO_CLASSES) -> None:
    net.stage(f"Head, stride {net.last.stride}")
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
        net.conv(head.filters, 3)
        net.output_conv(
            (classes + VALUES_PER_BOX) * len(head.mask),
            note=f"filters must be (classes + {VALUES_PER_BOX}) * the number of entries in mask",
            # With new_coords, [yolo] leaves the logistic function to the convolution before it.
            activation="logistic" if options.get("new_coords") else "linear",
        )
        net.add("yolo", {"mask": head.mask, "anchors": anchors, "classes": classes, "num": len(anchors), **options})
