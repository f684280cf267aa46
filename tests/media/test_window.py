"""Windows, on a virtual screen."""

import os
import subprocess
import sys
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ImageGrab
from support import DEMO, eventually, program, start, write
from videos import grey_jpeg, network_camera, serving

import darknet_py as dn


@pytest.fixture
def screen(monkeypatch):
    """Gives a function that runs xdotool on a new display."""
    if "QT" not in cv2.getBuildInformation().partition("GUI:")[2].partition("\n")[0]:
        pytest.skip("needs an OpenCV that is not headless")
    command = [program("Xvfb"), "-displayfd", "1", "-screen", "0", "1280x720x24", "-nolisten", "tcp", "-noreset"]
    xdotool = program("xdotool")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as xvfb:
        try:
            monkeypatch.setenv("DISPLAY", f":{xvfb.stdout.readline().strip()}")
            yield lambda *words: subprocess.run([xdotool, *words], capture_output=True, text=True).stdout.split()
        finally:
            xvfb.terminate()


def press(screen, title, key):
    [window] = eventually(lambda: screen("search", "--onlyvisible", "--name", title))
    screen("windowfocus", "--sync", window, "key", key)


@pytest.mark.long
def test_each_camera_gets_a_window_even_after_pyav_and_escape_ends_a_run_that_waits(screen):
    code = "import av, sys, darknet_py as dn; dn.detect(*sys.argv[1:3], source=sys.argv[3:], show=True, reconnect=True)"
    with network_camera(repeat(200, 60)) as light, network_camera(repeat(50, 60)) as dark:
        command = [sys.executable, "-c", code, *DEMO[:2], light, dark]
        with subprocess.Popen(command) as run:
            try:
                eventually(lambda: len(screen("search", "--onlyvisible", "--name", "^http")) == 2)
                eventually(
                    lambda: np.isin(np.array(ImageGrab.grab(xdisplay=os.environ["DISPLAY"])), [50, 200]).mean() > 0.3
                )
                press(screen, dark, "Escape")
                assert run.wait(30) == 0
            finally:
                run.kill()


@pytest.mark.long
def test_a_picture_waits_for_a_key(screen):
    def send(request):
        request.send_response(200), request.send_header("Content-Length", len(grey_jpeg(0))), request.end_headers()
        request.wfile.write(grey_jpeg(0))

    for name in ("a.png", "c.png"):
        os.symlink(DEMO[2], name)
    with serving(send) as url, start("detect", *DEMO[:2], "a.png", url, "c.png", "--show", "--no-save") as run:
        try:
            press(screen, "^a.png", "space")
            press(screen, "^http", "q")
            output = run.communicate(timeout=30)[0]
        finally:
            run.kill()
    assert run.returncode == 0
    assert [line[:5] for line in output.splitlines() if "objects" in line] == ["a.png", "http:"]


@pytest.mark.long
def test_cs_test_command_shows_its_picture_until_a_key(screen):
    data = write(Path("a.data"), f"names={DEMO[0].with_suffix('.names')}")
    with start("detector", "test", data, *DEMO) as run:
        try:
            press(screen, "^predictions", "space")
            errors = run.communicate(timeout=30)[1]
        finally:
            run.kill()
    assert (run.returncode, "no display" in errors) == (0, False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has DISPLAY")
@pytest.mark.parametrize("display", ["", ":987"])
def test_without_a_display_it_says_so_and_saves_nothing(display, monkeypatch):
    monkeypatch.setenv("DISPLAY", display)
    with pytest.raises(dn.DarknetError, match="show needs a display"):
        dn.detect(*DEMO[:2], source=DEMO[2], show=True)
    assert not os.listdir()
