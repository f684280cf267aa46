"""Exporting and quantising print nothing, and take nothing from the program that calls them."""

import logging
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEMO, python

from darknet_py.base.errors import muting

# It runs in a process of its own, because pytest has handlers and filters of its own, and imports chatter only once.
# Each time that an exporter or a quantiser is called, another thread speaks in every way, and is waited for.
PROGRAM = """
import logging, sys, threading, warnings
import torch
import darknet_py as dn
from darknet_py.base.machine import quietly_import
from darknet_py.base.errors import muting

def speak(name):
    logging.getLogger("host").error(f"record in {name}")
    warnings.warn(f"warning in {name}")
    print(f"stdout in {name}")
    print(f"stderr in {name}", file=sys.stderr)

def interrupt(module, name):
    real = getattr(module, name)
    def interrupted(*arguments, **options):
        setattr(module, name, real)
        thread = threading.Thread(target=speak, args=[name])
        thread.start()
        thread.join()
        return real(*arguments, **options)
    setattr(module, name, interrupted)

def configuration():
    root = logging.root
    handlers = [(handler, handler.level, handler.filters[:]) for handler in [*root.handlers, logging.lastResort]]
    return root.level, root.manager.disable, handlers, logging.getLoggerClass(), sys.stdout, sys.stderr

warnings.simplefilter("default")
warnings.formatwarning = lambda message, *_: f"{message}\\n"
*model, picture = sys.argv[1:]
int8 = {"precision": "int8", "calibrate": picture}
SETUP
before = configuration()
WORK
assert configuration() == before, configuration()
"""
ENGINES = """
interrupt(torch.onnx, "export")
dn.Detector(*model, engine="onnxruntime")
dn.Detector(*model, engine="openvino")
interrupt(quietly_import("onnxruntime.quantization"), "quantize_static")
dn.Detector(*model, engine="onnxruntime", **int8)
with muting():  # as the package imports it
    interrupt(quietly_import("nncf"), "quantize")
dn.Detector(*model, engine="openvino", **int8)
assert logging.getLogger("nncf").level == logging.INFO  # as NNCF sets it
"""
CONVERSIONS = """
logging.getLogger("darknet_py").setLevel("WARNING")
interrupt(torch.onnx, "export")
dn.convert(*model, out="a.onnx", **int8)
interrupt(torch.export, "save")
dn.convert(*model, out="a.pt2")
"""


@pytest.mark.parametrize(
    ("setup", "work", "calls"),
    [
        ("", ENGINES, ["export", "quantize_static", "quantize"]),
        ("logging.basicConfig(level='INFO', format='%(message)s')", CONVERSIONS, ["export", "save"]),
    ],
    ids=["engines", "conversions"],
)
def test_the_program_is_heard_and_the_libraries_are_not(setup, work, calls, monkeypatch, tmp_path):
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path))  # an engine from the cache would export nothing
    result = python(PROGRAM.replace("SETUP", setup).replace("WORK", work), *DEMO)
    assert result.stderr.splitlines() == [
        f"{way} in {name}" for name in calls for way in ("record", "warning", "stderr")
    ]
    assert result.stdout.splitlines() == [f"stdout in {name}" for name in calls]


def speak(text):
    logging.getLogger("host").error(text)
    warnings.warn(text, stacklevel=1)


def test_blocks_in_two_threads_may_overlap(caplog, recwarn):
    filters, block = warnings.filters[:], muting()
    with ThreadPoolExecutor(1) as other:
        with muting():
            other.submit(block.__enter__).result()
            speak("dropped")
        speak("first")
        other.submit(speak, "dropped").result()
        other.submit(block.__exit__, None, None, None).result()
        other.submit(speak, "second").result()
    assert caplog.messages == [str(warning.message) for warning in recwarn] == ["first", "second"]
    assert (warnings.filters, caplog.handler.filters) == (filters, [])


def test_a_filter_that_another_thread_adds_meanwhile_stays():
    with muting():
        thread = threading.Thread(target=warnings.filterwarnings, args=["error", "mine"])
        thread.start()
        thread.join()
    with pytest.raises(UserWarning):
        warnings.warn("mine", stacklevel=1)
