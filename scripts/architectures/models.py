"""The published models: which parts make up each one, and the values it was trained with."""

from collections.abc import Callable
from typing import Any

from . import backbones, necks
from .blocks import conv_set, csp_conv_set, elan
from .builder import Anchors, Network, Options
from .heads import YoloHead, class_scores, detection_head, pooled_classifier, region_head, yolo_heads
from .settings import (
    LONG_SCHEDULE,
    YOLOV2_SCHEDULE,
    YOLOV4_SCHEDULE,
    batch_and_input,
    classifier_training,
    detector_training,
    yolov1_training,
)

# Anchors are (width, height): in grid cells for [region], in input pixels for [yolo].
# fmt: off
YOLOV2_ANCHORS: Anchors = (
    (0.57273, 0.677385), (1.87446, 2.06253), (3.33843, 5.47434), (7.88282, 3.52778), (9.77052, 9.16828),
)
YOLOV3_ANCHORS: Anchors = (
    (10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326),
)
YOLOV4_ANCHORS: Anchors = (
    (12, 16), (19, 36), (40, 28), (36, 75), (76, 55), (72, 146), (142, 110), (192, 243), (459, 401),
)
# fmt: on
YOLO9000_ANCHORS: Anchors = ((0.77871, 1.14074), (3.00525, 4.31277), (9.22725, 9.61974))
FASTEST_ANCHORS: Anchors = ((12, 18), (37, 49), (52, 132), (115, 73), (119, 199), (242, 238))
TINY_ANCHORS: Anchors = ((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))

# Masks that pick three anchors by size.
SMALL, MEDIUM, LARGE = (0, 1, 2), (3, 4, 5), (6, 7, 8)

YOLOV2_HEAD: Options = {
    "softmax": 1,
    "bias_match": 1,
    "absolute": 1,
    "thresh": 0.6,
    "object_scale": 5,
    "noobject_scale": 1,
    "class_scale": 1,
    "coord_scale": 1,
    "random": 1,
}
YOLO_MATCHING: Options = {"ignore_thresh": 0.7, "truth_thresh": 1}
YOLOV3_HEAD: Options = {**YOLO_MATCHING, "jitter": 0.3, "random": 1}
YOLOV4_HEAD: Options = {
    **YOLO_MATCHING,
    "iou_loss": "ciou",
    "iou_normalizer": 0.07,
    "cls_normalizer": 1.0,
    "nms_kind": "greedynms",
    "beta_nms": 0.6,
    "jitter": 0.3,
}
YOLOV4_TINY_HEAD: Options = {**YOLOV4_HEAD, "random": 0, "resize": 1.5, "scale_x_y": 1.05}
SCALED_YOLOV4_HEAD: Options = {
    "new_coords": 1,
    "scale_x_y": 2.0,
    **YOLO_MATCHING,
    "iou_thresh": 0.2,
    "iou_loss": "ciou",
    "iou_normalizer": 0.05,
    "cls_normalizer": 0.5,
    "obj_normalizer": 1.0,
    "objectness_smooth": 1,
    "max_delta": 2,
    "nms_kind": "diounms",
    "beta_nms": 0.6,
    "jitter": 0.1,
    "resize": 1.5,
}

CROPS: Options = {"min_crop": 128, "max_crop": 448, "angle": 7, "aspect": 0.75}
COLORS: dict[str, Any] = {"saturation": 0.75, "exposure": 0.75, "hue": 0.1}

YOLOV2_TRAINING = detector_training(0.001, YOLOV2_SCHEDULE)  # YOLOv3 kept it.
LONG_TRAINING = detector_training(0.00261, LONG_SCHEDULE)


def darknet19() -> Network:
    net = Network(
        "Darknet-19: the backbone of YOLOv2, as an ImageNet classifier.",
        batch_and_input(224, batch=128) | classifier_training(1_600_000, max_crop=448),
    )
    backbones.darknet19(net)
    net.stage("Classifier")
    class_scores(net)
    net.add("avgpool", {})
    net.add("softmax", {"groups": 1})
    net.add("cost", {"type": "sse"})
    return net


def darknet53() -> Network:
    net = Network(
        "Darknet-53: the residual backbone of YOLOv3, as an ImageNet classifier.",
        batch_and_input(256, batch=1) | classifier_training(800_000, burn_in=1000, **CROPS, **COLORS),
    )
    backbones.darknet53(net)
    pooled_classifier(net)
    return net


def yolov2() -> Network:
    net = Network(
        "YOLOv2 for COCO: Darknet-19, a passthrough layer and one head.",
        batch_and_input(416, batch=1) | YOLOV2_TRAINING,
    )
    necks.passthrough(net, backbones.darknet19(net))
    region_head(net, 1024, YOLOV2_ANCHORS, {**YOLOV2_HEAD, "jitter": 0.3, "rescore": 1})
    return net


def yolov2_tiny() -> Network:
    net = Network(
        "YOLOv2-tiny for COCO: seven convolutions and one head.", batch_and_input(416, batch=1) | YOLOV2_TRAINING
    )
    backbones.tiny_darknet(net)
    region_head(net, 512, YOLOV2_ANCHORS, {**YOLOV2_HEAD, "jitter": 0.2, "rescore": 0})
    return net


def full_size_yolov3(summary: str, size: int, top: Callable[[Network, int], None]) -> Network:
    net = Network(summary, batch_and_input(size, batch=1) | YOLOV2_TRAINING)
    pyramid = backbones.darknet53(net)
    top(net, 512)
    heads = [YoloHead(1024, LARGE), YoloHead(512, MEDIUM), YoloHead(256, SMALL)]
    yolo_heads(net, necks.fpn(net, pyramid), YOLOV3_ANCHORS, YOLOV3_HEAD, heads)
    return net


def yolov3() -> Network:
    summary = "YOLOv3 for COCO: Darknet-53, a feature pyramid and three heads."
    return full_size_yolov3(summary, 416, necks.plain_top)


def yolov3_spp() -> Network:
    summary = "YOLOv3-SPP for COCO: Darknet-53, spatial pyramid pooling, a feature pyramid and three heads."
    return full_size_yolov3(summary, 608, necks.spp_top)


def yolov3_tiny() -> Network:
    net = Network(
        "YOLOv3-tiny for COCO: seven convolutions, a small feature pyramid and two heads.",
        batch_and_input(416, batch=1) | YOLOV2_TRAINING,
    )
    pyramid = backbones.tiny_darknet(net)
    heads = [YoloHead(512, MEDIUM), YoloHead(256, SMALL)]
    yolo_heads(net, necks.tiny_fpn(net, pyramid), TINY_ANCHORS, YOLOV3_HEAD, heads)
    return net


def yolov4() -> Network:
    net = Network(
        "YOLOv4 for COCO: CSPDarknet-53, spatial pyramid pooling, path aggregation and three heads.",
        batch_and_input(608, batch=64, subdivisions=8)
        | detector_training(0.0013, YOLOV4_SCHEDULE, momentum=0.949, mosaic=1),
        activation="mish",
    )
    pyramid = backbones.csp_darknet53(net)
    net.activation = "leaky"
    necks.spp_top(net, 512)
    outputs = necks.pan(net, pyramid, {8: 128, 16: 256, 32: 512}, fuse=conv_set)
    heads = [
        YoloHead(256, SMALL, {"scale_x_y": 1.2}),
        YoloHead(512, MEDIUM, {"scale_x_y": 1.1}),
        YoloHead(1024, LARGE, {"scale_x_y": 1.05, "random": 1}),  # Training reads random from the last layer.
    ]
    yolo_heads(net, outputs, YOLOV4_ANCHORS, {**YOLOV4_HEAD, "iou_thresh": 0.213, "max_delta": 5}, heads)
    return net


def yolov4_tiny() -> Network:
    net = Network(
        "YOLOv4-tiny for COCO: three CSP blocks, a small feature pyramid and two heads.",
        batch_and_input(416, batch=64) | LONG_TRAINING,
    )
    pyramid = backbones.tiny_csp_darknet(net)
    # As published, anchor 3 serves both heads and anchor 0 neither.
    heads = [YoloHead(512, MEDIUM), YoloHead(256, mask=(1, 2, 3))]
    yolo_heads(net, necks.tiny_fpn(net, pyramid), TINY_ANCHORS, YOLOV4_TINY_HEAD, heads)
    return net


def yolov4_tiny_3l() -> Network:
    net = Network(
        "YOLOv4-tiny with a third head, at stride 8, for small objects.",
        batch_and_input(608, batch=64) | detector_training(0.00261, YOLOV2_SCHEDULE),
    )
    pyramid = backbones.tiny_csp_darknet(net)
    heads = [YoloHead(512, LARGE), YoloHead(256, MEDIUM), YoloHead(128, SMALL)]
    yolo_heads(net, necks.tiny_fpn(net, pyramid, heads=3), YOLOV4_ANCHORS, YOLOV4_TINY_HEAD, heads)
    return net


def yolo_fastest() -> Network:
    schedule: Options = {**YOLOV2_SCHEDULE, "max_batches": 500_000}
    net = Network(
        "Yolo-Fastest 1.1 for COCO, by dog-qiuqiu: inverted residuals, a separable feature pyramid and two heads.",
        batch_and_input(320, batch=32) | detector_training(0.001, schedule, momentum=0.949, burn_in=4000),
    )
    pyramid = backbones.inverted_residual_net(net)
    options = {**YOLOV4_HEAD, "jitter": 0.15, "ignore_thresh": 0.5, "iou_thresh": 0.213}
    heads = [YoloHead(None, MEDIUM), YoloHead(None, SMALL)]
    yolo_heads(net, necks.separable_fpn(net, pyramid), FASTEST_ANCHORS, options, heads)
    return net


def yolov4_csp() -> Network:
    net = Network(
        "YOLOv4-CSP (Scaled-YOLOv4) for COCO: YOLOv4 with CSP blocks and Mish in its neck too.",
        batch_and_input(512, batch=64, subdivisions=8)
        | detector_training(0.001, YOLOV4_SCHEDULE, momentum=0.949, ema_alpha=0.9998, mosaic=1, letter_box=1),
        activation="mish",
    )
    pyramid = backbones.csp_darknet53(net, plain_first_stage=True)
    necks.csp_spp_top(net, 512)
    outputs = necks.pan(net, pyramid, {8: 128, 16: 256, 32: 512}, fuse=csp_conv_set)
    heads = [
        YoloHead(256, SMALL, {"obj_normalizer": 4.0, "max_delta": 5, "objectness_smooth": 0}),
        YoloHead(512, MEDIUM, {"obj_normalizer": 1.0, "max_delta": 5}),
        YoloHead(1024, LARGE, {"obj_normalizer": 0.4, "max_delta": 2}),
    ]
    yolo_heads(net, outputs, YOLOV4_ANCHORS, SCALED_YOLOV4_HEAD, heads)
    return net


def yolov7_tiny() -> Network:
    net = Network(
        "YOLOv7-tiny for COCO: ELAN blocks, spatial pyramid pooling, path aggregation and three heads.",
        batch_and_input(416, batch=64) | LONG_TRAINING,
    )
    pyramid = backbones.tiny_elan(net)
    necks.tiny_csp_spp_top(net, 256)
    # The whole neck comes before the first head.
    outputs = list(necks.pan(net, pyramid, {8: 64, 16: 128, 32: 256}, fuse=elan))
    heads = [YoloHead(128, SMALL), YoloHead(256, MEDIUM), YoloHead(512, LARGE)]
    yolo_heads(net, outputs, YOLOV3_ANCHORS, SCALED_YOLOV4_HEAD, heads)
    return net


def csdarknet53_omega() -> Network:
    tricks = {"label_smooth_eps": 0.1, "mosaic": 1, "cutmix": 1}
    net = Network(
        "CSPDarknet-53 with Mish: the backbone of YOLOv4, as an ImageNet classifier.",
        batch_and_input(256, batch=128, subdivisions=4)
        | classifier_training(1_200_000, burn_in=1000, **CROPS, **COLORS, **tricks),
        activation="mish",
    )
    backbones.csp_darknet53(net)
    pooled_classifier(net)
    return net


def yolov1() -> Network:
    warm_up = ((200, 2.5), (400, 2), (600, 2))
    net = Network(
        "YOLOv1 for Pascal VOC: 24 convolutions, a locally connected layer and one head.",
        batch_and_input(448, batch=1) | yolov1_training(warm_up, 1.5),
    )
    backbones.extraction(net)
    net.stage("Detection layers")
    for stride in (1, 2, 1, 1):
        net.conv(1024, 3, stride)
    net.add("local", {"filters": 256, "size": 3, "stride": 1, "pad": 1, "activation": "leaky"})
    net.add("dropout", {"probability": 0.5})
    detection_head(net, boxes=3)
    return net


def yolov1_tiny() -> Network:
    warm_up = ((200, 2.5), (400, 2), (600, 2), (800, 2))
    net = Network(
        "Fast YOLO for Pascal VOC: eight convolutions and one head.",
        batch_and_input(448, batch=1) | yolov1_training(warm_up, 0.75),
    )
    backbones.tiny_darknet(net, last_stride=2)
    net.conv(256, 3)
    detection_head(net, boxes=2)
    return net


def yolo9000() -> Network:
    net = Network(
        "YOLO9000: Darknet-19 and one head over the 9,418 classes of a WordTree.\n"
        "# The tree and the map, and the names (9k.names), are in data/ of https://github.com/AlexeyAB/darknet.\n"
        "# Put that folder in the working directory, or those files beside a copy of this one.",
        batch_and_input(544, batch=1) | detector_training(0.001, YOLOV2_SCHEDULE, **COLORS),
    )
    backbones.darknet19(net)
    options = {**YOLOV2_HEAD, "jitter": 0.2, "rescore": 1, "tree": "data/9k.tree", "map": "data/coco9k.map"}
    region_head(net, None, YOLO9000_ANCHORS, options, classes=9418)
    return net


MODELS: dict[str, Callable[[], Network]] = {
    "csdarknet53-omega": csdarknet53_omega,
    "darknet19": darknet19,
    "darknet53": darknet53,
    "yolo-fastest-1.1": yolo_fastest,
    "yolo9000": yolo9000,
    "yolov1": yolov1,
    "yolov1-tiny": yolov1_tiny,
    "yolov2": yolov2,
    "yolov2-tiny": yolov2_tiny,
    "yolov3": yolov3,
    "yolov3-spp": yolov3_spp,
    "yolov3-tiny": yolov3_tiny,
    "yolov4": yolov4,
    "yolov4-csp": yolov4_csp,
    "yolov4-tiny": yolov4_tiny,
    "yolov4-tiny-3l": yolov4_tiny_3l,
    "yolov7-tiny": yolov7_tiny,
}
