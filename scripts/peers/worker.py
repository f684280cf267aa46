"""One contender of compare_peers.py. It reads a burst's length, and answers with its median seconds a picture."""

import ctypes
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2

THRESH, NMS = 0.25, 0.45
Job = Callable[[], object]


class CImage(ctypes.Structure):
    _fields_ = [("w", ctypes.c_int), ("h", ctypes.c_int), ("c", ctypes.c_int), ("data", ctypes.c_void_p)]


def cfg_number(cfg: str, key: str) -> int:
    return int(re.findall(rf"(?m)^{key} *= *(\d+)", Path(cfg).read_text())[0])


def darknet_py(path: str, cfg: str, weights: str, bgr: Any) -> Job:
    import darknet_py as dn

    engine, precision = path.split(":")
    detector = dn.Detector(cfg, weights, engine=engine, precision=precision, device="cpu")
    return lambda: detector(bgr)


def c_darknet(library: str, cfg: str, weights: str, bgr: Any) -> Job:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    lib = ctypes.CDLL(library)
    lib.load_network_custom.restype = lib.get_network_boxes.restype = ctypes.c_void_p
    lib.make_image.restype = CImage
    net = ctypes.c_void_p(lib.load_network_custom(cfg.encode(), weights.encode(), 0, 1))
    image, classes = lib.make_image(bgr.shape[1], bgr.shape[0], 3), cfg_number(cfg, "classes")
    thresh, nms, count = ctypes.c_float(THRESH), ctypes.c_float(NMS), ctypes.c_int()

    def detect() -> None:
        lib.copy_image_from_bytes(image, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB).tobytes())
        lib.network_predict_image(net, image)
        found = lib.get_network_boxes(net, image.w, image.h, thresh, thresh, None, 1, ctypes.byref(count), 0)
        lib.do_nms_sort(ctypes.c_void_p(found), count, classes, nms)
        lib.free_detections(ctypes.c_void_p(found), count)

    return detect


def opencv(_: str, cfg: str, weights: str, bgr: Any) -> Job:
    model: Any = cv2.dnn.DetectionModel(weights, cfg)
    model.setInputParams(1 / 255, (cfg_number(cfg, "width"), cfg_number(cfg, "height")), swapRB=True)
    return lambda: model.detect(bgr, THRESH, NMS)


def burst(job: Job, seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 2:
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    kind, argument, cfg, weights, picture = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # C prints as it loads
    job = globals()[kind](argument, cfg, weights, cv2.imread(picture))
    for line in sys.stdin:
        print(burst(job, float(line)), file=answers, flush=True)


if __name__ == "__main__":
    main()
