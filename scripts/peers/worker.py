"""One contender of compare_peers.py. It reads a burst's length, and answers with its median seconds a picture."""

import ctypes
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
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

    engine, precision, pictures = path.split(":", 2)
    calibrate = pictures if precision == "int8" else None
    detector = dn.Detector(cfg, weights, engine=engine, precision=precision, device="cpu", calibrate=calibrate)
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


def our_forward(_: str, cfg: str, weights: str, bgr: Any) -> Job:
    from darknet_py.engines.choice import start_engine  # the public interface has no stages
    from darknet_py.engines.spec import InferenceOptions
    from darknet_py.model.model import open_model

    engine = start_engine(open_model(cfg, weights), InferenceOptions(device="cpu"))
    x = engine.prepare([bgr], "stretch")
    return lambda: engine.forward(x)


def onnxruntime_forward(onnx: str, cfg: str, _: str, bgr: Any) -> Job:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    session, x = import_module("onnxruntime").InferenceSession(onnx), blob(cfg, bgr)
    return lambda: session.run(None, {"images": x})


def openvino_forward(onnx: str, cfg: str, _: str, bgr: Any) -> Job:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    model = import_module("openvino").Core().compile_model(onnx, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    x = blob(cfg, bgr)
    return lambda: model(x)


def ncnn_forward(param: str, cfg: str, _: str, bgr: Any) -> Job:
    ncnn = import_module("ncnn")
    net, x = ncnn.Net(), blob(cfg, bgr)[0]
    net.opt.num_threads = len(os.sched_getaffinity(0))
    net.opt.use_vulkan_compute = net.opt.use_bf16_storage = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(param) or net.load_model(str(Path(param).with_suffix(".bin"))):
        sys.exit(f"ncnn cannot load {param}")

    def forward() -> None:
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(x))
            if any(extractor.extract(name)[0] for name in net.output_names()):
                sys.exit(f"ncnn cannot run {param}")

    return forward


def blob(cfg: str, bgr: Any) -> Any:
    return cv2.dnn.blobFromImage(bgr, 1 / 255, (cfg_number(cfg, "width"), cfg_number(cfg, "height")), swapRB=True)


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
