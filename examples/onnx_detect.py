"""Detect with an ONNX file from `darknet-py convert`, using only NumPy, OpenCV and ONNX Runtime.

Usage: python onnx_detect.py MODEL.onnx PICTURE [THRESH]
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime


def resize(picture, width, height):
    """Darknet's bilinear resize. Unlike cv2.resize, it aligns the corners."""

    def taps(old, new):
        places = np.arange(new, dtype=np.float32) * np.float32((old - 1) / (new - 1))
        before = places.astype(int)
        return before, np.minimum(before + 1, old - 1), (places - before).astype(np.float32)

    left, right, share = taps(picture.shape[1], width)
    wide = picture[:, left] * (1 - share[:, None]) + picture[:, right] * share[:, None]
    wide[:, -1] = picture[:, -1]
    above, below, share = taps(picture.shape[0], height)
    lower = wide[below] * share[:, None, None]
    lower[-1] = 0  # as in Darknet, where it sometimes darkens the last row
    return wide[above] * (1 - share[:, None, None]) + lower


def overlaps(box, others, exponent):
    """The IoU, less a penalty for distance if the model's nms_kind asks for one."""
    lows, highs = (np.broadcast_arrays(box[:2] + s * box[2:], others[:, :2] + s * others[:, 2:]) for s in (-0.5, 0.5))
    shared = (np.minimum(*highs) - np.maximum(*lows)).clip(min=0).prod(1)
    iou = shared / (box[2:].prod() + others[:, 2:].prod(1) - shared)
    distance = ((box[:2] - others[:, :2]) ** 2).sum(1) / ((np.maximum(*highs) - np.minimum(*lows)) ** 2).sum(1)
    return iou if exponent is None else iou - distance**exponent


def detect(session, bgr, thresh=0.25, nms=0.45):
    """Yields class, name, score, and centre x, y, width and height relative to the picture."""
    about = json.loads(session.get_modelmeta().custom_metadata_map["darknet_py"])
    height, width = session.get_inputs()[0].shape[2:]
    if not isinstance(width, int):  # the size is dynamic, so take the cfg's. Any that the network allows would do
        width, height = about.get("size", (416, 416))
    w, h = width, height
    if about["letterbox"]:
        w, h = min(width, bgr.shape[1] * height // bgr.shape[0]), min(height, bgr.shape[0] * width // bgr.shape[1])
    x, left, top = np.full((height, width, 3), 0.5, np.float32), (width - w) // 2, (height - h) // 2
    x[top : top + h, left : left + w] = resize(bgr[..., ::-1] / np.float32(255), w, h)

    [boxes], [scores] = session.run(["boxes", "scores"], {"images": x.transpose(2, 0, 1)[None]})
    share = np.array([w / width, h / height])
    boxes = np.hstack([(boxes[:, :2] - (1 - share) / 2) / share, boxes[:, 2:] / share])

    exponent = {"greedynms": 0.6, "diounms": about["beta_nms"]}.get(about["nms_kind"])
    for label, name in enumerate(about["names"]):
        waiting = np.flatnonzero(scores[:, label] > thresh)
        waiting = waiting[np.argsort(-scores[waiting, label])]
        while len(waiting):
            best, waiting = waiting[0], waiting[1:]
            yield label, name, float(scores[best, label]), *boxes[best].tolist()
            waiting = waiting[overlaps(boxes[best], boxes[waiting], exponent) <= nms]


if __name__ == "__main__":
    model, picture, *thresh = sys.argv[1:]
    for found in detect(onnxruntime.InferenceSession(model), cv2.imread(picture), *map(float, thresh)):
        print(json.dumps(found))
