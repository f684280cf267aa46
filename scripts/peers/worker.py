"""One contender of compare_peers.py. Its arguments are one of the functions here, and that function's arguments.

It reads a burst's length in seconds, and answers with the median seconds of a picture, a frame or an update.
"""

import ctypes
import os
import re
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import cv2

THRESH, NMS = 0.25, 0.45
FRAMES_TO_ENCODE = 60
Job = Callable[[], object]  # if it gives an int, that is how many frames it did


class CImage(ctypes.Structure):
    _fields_ = [("w", ctypes.c_int), ("h", ctypes.c_int), ("c", ctypes.c_int), ("data", ctypes.c_void_p)]


def cfg_number(cfg: str, key: str) -> int:
    return int(re.findall(rf"(?m)^{key} *= *(\d+)", Path(cfg).read_text())[0])


def at_the_networks_size(cfg: str, picture: str) -> Any:
    bgr: Any = cv2.imread(picture)
    return cv2.resize(bgr, (cfg_number(cfg, "width"), cfg_number(cfg, "height")))


def blob(cfg: str, picture: str) -> Any:
    return cv2.dnn.blobFromImage(at_the_networks_size(cfg, picture), 1 / 255, swapRB=True)


# From a decoded picture to its boxes


def detector(cfg: str, weights: str, picture: str) -> Job:
    detect, bgr = import_module("darknet_py").Detector(cfg, weights, device="cpu"), at_the_networks_size(cfg, picture)
    return lambda: detect(bgr)


def c_darknet(library: str, cfg: str, weights: str, picture: str) -> Job:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    lib, bgr = ctypes.CDLL(library), at_the_networks_size(cfg, picture)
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


def opencv(cfg: str, weights: str, picture: str) -> Job:
    model: Any = cv2.dnn.DetectionModel(weights, cfg)
    bgr = at_the_networks_size(cfg, picture)
    model.setInputParams(1 / 255, bgr.shape[1::-1], swapRB=True)
    return lambda: model.detect(bgr, THRESH, NMS)


# The bare pass, from the input to what the heads receive


def our_pass(cfg: str, weights: str, picture: str) -> Job:
    engine = import_module("darknet_py").Detector(cfg, weights, device="cpu")._pipeline.engine
    x = engine.as_input(blob(cfg, picture).transpose(0, 2, 3, 1).copy())
    return lambda: engine.forward(x)


def onnxruntime_pass(onnx: str, cfg: str, picture: str) -> Job:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    session, x = import_module("onnxruntime").InferenceSession(onnx), blob(cfg, picture)
    return lambda: session.run(None, {"images": x})


def openvino_pass(onnx: str, cfg: str, picture: str) -> Job:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    model = import_module("openvino").Core().compile_model(onnx, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    x = blob(cfg, picture)
    return lambda: model(x)


def ncnn_pass(param: str, cfg: str, picture: str) -> Job:
    ncnn = import_module("ncnn")
    net, x = ncnn.Net(), blob(cfg, picture)[0]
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


# A whole process


def process(folder: str, *command: str) -> Job:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
    return lambda: subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)


def peak_memory(folder: str, *command: str) -> None:
    """Print it in MB. This process is smaller than either contender, or its own size would count."""
    process(folder, *command)()
    print(round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024), file=ANSWERS, flush=True)
    sys.exit()


# Video


def decoded(video: str) -> Any:
    with import_module("av").open(video) as container:
        container.streams.video[0].thread_type = "AUTO"
        yield from container.decode(video=0)


def decoding(video: str) -> Job:
    return lambda: sum(1 for _ in decoded(video))


def encoding(video: str, folder: str) -> Job:
    """The frames are in the encoder's own colours already, and its settings are those of `detect`."""
    frames = list(islice(decoded(video), FRAMES_TO_ENCODE))

    def encode() -> int:
        with import_module("av").open(f"{folder}/encoded.mp4", "w") as output:
            stream = output.add_stream("h264", 30, {"preset": "superfast", "crf": "23"})
            stream.width, stream.height, stream.thread_type = frames[0].width, frames[0].height, "FRAME"
            for frame in frames:
                frame.pict_type = 0
                output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
        return len(frames)

    return encode


def detecting(cfg: str, weights: str, video: str, out: str) -> Job:
    options = {"out": out} if out else {"no_save": True}
    return lambda: import_module("darknet_py").detect(cfg, weights, source=video, device="cpu", **options).pictures


# Training


def update(data: str, cfg: str) -> Job:
    """`train` runs on a thread, and waits after each update until the next is wanted."""
    wanted: SimpleQueue[None] = SimpleQueue()
    done: SimpleQueue[None] = SimpleQueue()

    def between(_: object) -> None:
        done.put(None)
        wanted.get()

    import_module("darknet_py.base.machine").keep_freed_memory()  # as the command does
    options = {"workers": 0, "device": "cpu", "seed": 0, "backup": tempfile.mkdtemp(), "on_update": between}
    threading.Thread(target=import_module("darknet_py").train, args=(data, cfg), kwargs=options, daemon=True).start()
    done.get()

    def one_more() -> None:
        wanted.put(None)
        done.get()

    return warmed_up(one_more)


def plain_update(cfg: str) -> Job:
    """A forward and a backward pass of the .py export, with no pictures to load, no loss and no optimiser."""
    dn, torch = import_module("darknet_py"), import_module("torch")
    network = dn.load(cfg, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        dn.convert(network, out=f"{folder}/plain.py", raw=True)
        model = runpy.run_path(f"{folder}/plain.py")["load"]().train().requires_grad_()
    x = torch.rand(cfg_number(cfg, "batch"), *network.graph.input_shape)
    return warmed_up(lambda: torch.stack([output.sum() for output in model(x)]).sum().backward())


def warmed_up(job: Job) -> Job:
    """The first few updates are slower, while their memory grows."""
    for _ in range(4):
        job()
    return job


def burst(job: Job, seconds: float) -> float:
    end = time.perf_counter() + seconds
    times: list[float] = []
    while not times or time.perf_counter() < end:
        started = time.perf_counter()
        result = job()
        times.append((time.perf_counter() - started) / (result if type(result) is int else 1))
    return statistics.median(times)


if __name__ == "__main__":
    ANSWERS = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # C prints as it loads
    contender = globals()[sys.argv[1]](*sys.argv[2:])
    for line in sys.stdin:
        print(burst(contender, float(line)), file=ANSWERS, flush=True)
    os._exit(0)  # training's thread is still waiting
