"""The engine native as users meet it: when `auto` takes it, its cache, its self-test and its manners."""

import copy
import json
import logging
import sys
from pathlib import Path
from unittest.mock import DEFAULT, Mock, patch

import numpy as np
import pytest
from support import DEMO, assert_same, noise, python, write

import darknet_py as dn
from darknet_py.base import cache
from darknet_py.base.machine import may_have_gpu
from darknet_py.native import program, self_test, targets

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals or file modes")


def test_auto_takes_it_for_files_and_for_a_network_in_memory(model):
    from_files, in_memory = dn.Detector(*model, device="cpu"), dn.Detector(dn.load(*model, device="cpu"))
    assert from_files.engine == in_memory.engine == "native"
    assert len(from_files(noise()))
    np.testing.assert_array_equal(from_files(noise()).xyxy, in_memory(noise()).xyxy)


def test_later_changes_to_a_network_do_not_reach_it(model):
    net = dn.load(*model, device="cpu")
    detector = dn.Detector(net)
    before = detector(noise()).score
    net.layers[1].bias.data += 1
    np.testing.assert_array_equal(detector(noise()).score, before)
    assert dn.Detector(net)(noise()).score.max() > before.max()


def test_a_network_that_its_cfg_no_longer_describes_goes_to_torch(model):
    net = dn.load(*model, device="cpu")
    before = dn.Detector(net, nms=0)(noise()).xyxy
    net.layers[2].anchors /= 2
    detector = dn.Detector(net, nms=0)
    assert detector.engine == "torch"
    assert np.abs(detector(noise()).xyxy - before).max() > 1
    for engine in ("native", "onnxruntime"):
        with pytest.raises(dn.DarknetError, match=r"layer 2 .* was changed"):
            dn.Detector(net, engine=engine)


def test_auto_says_why_it_takes_another_engine(model, caplog):
    write(model[0], model[0].read_text().replace("[yolo]", "[lrn]\n[yolo]"))
    with caplog.at_level(logging.INFO, "darknet_py"):
        assert dn.Detector(*model, device="cpu").engine != "native"
    assert "native lacks [lrn]" in caplog.text
    with pytest.raises(dn.DarknetError, match=r"native lacks \[lrn\]"):
        dn.Detector(*model, engine="native")


@pytest.mark.parametrize("step", ["native.plan.lower", "native.program.write_module", "native.targets.machine_code"])
def test_auto_takes_another_engine_after_any_failure_to_compile(step, model, monkeypatch):
    expected = dn.Detector(*model, engine="native")(noise())
    monkeypatch.setattr(cache, "fetch", lambda key: None)
    monkeypatch.setattr(f"darknet_py.{step}", Mock(side_effect=ValueError("a mistake")))
    with pytest.warns(dn.DarknetWarning, match="slower engine .* cannot compile .*a mistake"):
        detector = dn.Detector(dn.load(*model, device="cpu"))
    assert detector.engine == "torch"
    assert_same(detector(noise()), expected)
    with pytest.raises(dn.DarknetError, match="cannot compile"):
        dn.Detector(*model, engine="native")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_it_detects_where_executable_memory_is_denied_after_a_passed_self_test():
    dn.Detector(*DEMO[:2], engine="native")
    code = """
import ctypes, sys
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit(77)
import darknet_py as dn
detector = dn.Detector(dn.load(*sys.argv[1:3], device="cpu"))
print(detector.engine, len(detector(sys.argv[3])))
"""
    result = python(code, *DEMO)
    if result.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert result.stdout == "torch 3\n", result.stderr
    assert "needs executable memory" in result.stderr


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_copy_of_a_detector_outlives_it(engine, model):
    detector = dn.Detector(*model, engine=engine, device="cpu")
    expected = detector(noise()).xyxy
    detector = copy.deepcopy(detector)
    np.testing.assert_array_equal(detector(noise()).xyxy, expected)


@pytest.mark.parametrize("options", [{"thresh": 0}, {"nms": 0}, {"letterbox": True}, {"class_thresh": {1: 0.01}}])
def test_the_compiled_decoding_and_nms_are_numpys(options):
    detector = dn.Detector(*DEMO[:2], engine="native", size=(512, 384), **{"thresh": 0.005, **options})
    engine = detector._pipeline.engine
    engine._finder._find = Mock(wraps=engine._finder._find)
    with patch.object(engine, "_survivors", None):
        compiled = detector(DEMO[2])
    engine._finder._find.assert_called_once()
    engine._finder = None
    expected = detector(DEMO[2])
    assert len(expected) > (1000 if options.get("thresh") == 0 else 3)
    ours, theirs = (found[np.lexsort([found.class_id, found._candidate])] for found in (compiled, expected))
    assert (np.diff(compiled.score) <= 0).all()
    np.testing.assert_array_equal(ours.class_id, theirs.class_id)
    np.testing.assert_allclose(ours.score, theirs.score, atol=1e-6)
    np.testing.assert_allclose(ours.xyxy, theirs.xyxy, atol=1e-3)


@pytest.mark.parametrize("letterbox", [False, True])
def test_a_crowd_of_boxes_is_left_to_numpys_nms_after_one_pass(letterbox):
    detector = dn.Detector(*DEMO[:2], engine="native", size=(1024, 640), thresh=0, letterbox=letterbox)
    engine = detector._pipeline.engine
    engine._survivors, engine._program.run = Mock(wraps=engine._survivors), Mock(wraps=engine._program.run)
    crowd = detector(DEMO[2])
    assert engine._survivors.call_count == engine._program.run.call_count == 1
    engine._finder = None
    expected = detector(DEMO[2])
    assert len(crowd) == len(expected) > 1000
    np.testing.assert_allclose(crowd.xyxy[:3], expected.xyxy[:3], atol=1e-3)


def test_a_program_keeps_its_helpers_so_that_no_two_share_a_number(model, monkeypatch):
    detector = dn.Detector(*model, engine="native")
    monkeypatch.setattr(program, "_helpers", asked := Mock(wraps=program._helpers))
    detector(noise())
    asked.reset_mock()
    detector(noise())
    asked.assert_not_called()


def test_a_lack_of_memory_in_nms_that_was_put_off_loses_no_picture_silently(model):
    detector = dn.Detector(*model, engine="native", agnostic_nms=True)
    engine = detector._pipeline.engine
    engine.batch = 2
    engine._survivors = Mock(wraps=engine._survivors, side_effect=[MemoryError, *[DEFAULT] * 3])
    with pytest.raises(dn.DarknetError, match="too little memory for NMS"):
        list(detector.stream([noise()] * 4))


def test_overflow_is_reported(model):
    net = dn.load(*model, device="cpu")
    net.layers[0].scale.data.fill_(3e38)
    net.layers[0].weight.data *= 100
    with pytest.raises(dn.DarknetError, match="overflows"):
        dn.Detector(net, engine="native")(noise())


@pytest.mark.skipif(may_have_gpu(), reason="torch is imported to look for a GPU")
def test_detect_never_imports_torch():
    code = """
import sys
from darknet_py.cli.main import main
main(["demo"], standalone_mode=False)
print("torch" in sys.modules)
"""
    result = python(code)
    assert "circle" in result.stdout
    assert result.stdout.endswith("False\n")


def test_a_target_that_the_processor_lacks_is_refused(model, monkeypatch):
    monkeypatch.setenv("DARKNET_PY_TARGET", "sse2")
    with pytest.raises(dn.DarknetError, match="DARKNET_PY_TARGET is sse2, but this processor runs"):
        dn.Detector(*model, engine="native")


def test_bench_per_layer(model, cli):
    lines = cli("bench", *model, "--per-layer", "--seconds", 0, "--json", "out.json").stdout.splitlines()
    stages = json.loads(Path("out.json").read_text())
    assert [(stage["layers"], stage["kernels"], stage["tasks"]) for stage in stages[1:]] == [
        ([0], ["direct"], 16),
        ([1], ["direct"], 4),
    ]
    assert all(stage["ms"] > 0 and stage["share_of_peak"] > 0 for stage in stages[1:])
    assert [line.split()[0] for line in lines] == ["layers", "input", "0", "1", "all"]
    assert "cannot time its layers" in cli("bench", *model, "--per-layer", "--engine", "torch", status=1).stderr


class TestCache:
    @pytest.fixture
    def compiled(self, model, monkeypatch):
        """A list that grows whenever code is compiled, starting with the model's code alone in the cache."""
        dn.Detector(*model, engine="native")
        monkeypatch.setenv("DARKNET_PY_CACHE", "cache")
        dn.Detector(*model, engine="native")
        modules, compile_ = [], targets.machine_code
        monkeypatch.setattr(targets, "machine_code", lambda *given: modules.append(given) or compile_(*given))
        return modules

    def test_code_serves_any_weights_but_no_other_size(self, model, compiled):
        dn.Detector(dn.load(model[0], device="cpu"), engine="native")
        assert not compiled
        dn.Detector(*model, engine="native", size=(64, 32))
        assert len(compiled) == 2  # the pass, and the decoding

    def test_a_damaged_entry_is_never_run(self, model, compiled):
        expected = dn.Detector(*model, engine="native")(noise()).xyxy
        entry, _ = Path("cache/built").iterdir()
        content = entry.read_bytes()
        for count, damaged in enumerate([b"", content[:300], content[:500] + b"\xcc" + content[501:] + b"1"], 1):
            entry.write_bytes(damaged)
            np.testing.assert_array_equal(dn.Detector(*model, engine="native")(noise()).xyxy, expected)
            assert len(compiled) == count

    @posix_only
    @pytest.mark.parametrize("pattern", ["built", "built/*"])
    def test_an_entry_that_others_could_have_written_is_never_run(self, pattern, model, compiled):
        for path in Path("cache").glob(pattern):
            assert path.stat().st_mode & 0o077 == 0
            path.chmod(0o777)
        dn.Detector(*model, engine="native")
        assert len(compiled) == 2

    def test_an_entry_under_another_name_is_not_served(self, monkeypatch):
        monkeypatch.setenv("DARKNET_PY_CACHE", "cache")
        first, second = cache.cache_key(1), cache.cache_key(2)
        cache.store(first, [b"one", b"", b"two"])
        assert cache.fetch(first) == [b"one", b"", b"two"]
        Path(f"cache/built/{first}.engine").rename(f"cache/built/{second}.engine")
        assert cache.fetch(second) is None


class TestSelfTest:
    @pytest.fixture
    def child_runs(self, monkeypatch):
        monkeypatch.setenv("DARKNET_PY_CACHE", "cache")
        monkeypatch.setattr(self_test, "_verdicts", {})
        return lambda code: monkeypatch.setattr(self_test, "_command", lambda target: [sys.executable, "-c", code])

    @pytest.mark.parametrize(
        ("code", "reason"), [("import os; os._exit(139)", "status 139"), ("print('off by 3')", "off by 3")]
    )
    def test_after_a_failure_no_generated_code_runs(self, code, reason, child_runs, model, monkeypatch):
        child_runs(code)
        monkeypatch.setattr(program.Program, "run", None)
        with pytest.warns(dn.DarknetWarning, match=f"slower engine .* failed its self-test .*{reason}"):
            detector = dn.Detector(dn.load(*model, device="cpu"))
        assert detector.engine == "torch"
        assert len(detector(noise()))
        with pytest.raises(dn.DarknetError, match="failed its self-test"):
            dn.Detector(*model, engine="native")

    def test_a_pass_is_remembered(self, child_runs, model, monkeypatch):
        monkeypatch.setattr(sys, "path", [*sys.path, Path("not a string")])
        child_runs("print('passed')")
        dn.Detector(*model, engine="native")
        self_test._verdicts.clear()
        child_runs("print('it ran again')")
        assert dn.Detector(*model, device="cpu").engine == "native"


def with_three_threads(code):
    """Run the code in a process that has a `detector` whose threads are at work, and what it `expected`."""
    start = """
import os, signal, sys, threading, time
import cv2, darknet_py, darknet_py.engines.native as engine
engine.allowed_threads = lambda: 3
detector = darknet_py.Detector(*sys.argv[1:3], engine="native")
def found():
    return detector(sys.argv[3]).xyxy.tobytes()
expected = found()
"""
    result = python(start + code, *DEMO)
    assert result.returncode == 0, result.stderr
    return result.stdout


@posix_only
def test_it_survives_a_fork_in_the_middle_of_another_threads_pass():
    code = """
picture = cv2.imread(sys.argv[3])
def keep_busy():
    while True:
        detector(picture)
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(10):
    time.sleep(0.003)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(detector(picture).xyxy.tobytes() != expected or threading.active_count() != 3)
    print(os.waitpid(child, 0)[1], end="", flush=True)
os._exit(0)
"""
    assert with_three_threads(code) == "0" * 10


@posix_only
def test_ctrl_c_at_any_moment_leaves_it_working():
    code = """
x = detector._pipeline.engine.prepare([255 - cv2.imread(sys.argv[3])], "stretch")
signal.signal(signal.SIGALRM, signal.default_int_handler)
for step in range(1, 60):
    try:
        signal.setitimer(signal.ITIMER_REAL, step * 3e-5)
        while True:
            detector._pipeline.engine.forward(x)
    except KeyboardInterrupt:
        assert found() == expected
print(step)
"""
    assert with_three_threads(code) == "59\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_idle_threads_sleep():
    code = """
time.sleep(0.3)
for thread in threading.enumerate()[1:]:
    print(open(f"/proc/self/task/{thread.native_id}/stat").read().rpartition(")")[2].split()[0], end="")
"""
    assert with_three_threads(code) == "SS"
