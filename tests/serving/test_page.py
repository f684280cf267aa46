"""The page of `darknet-py serve`, in Chromium. Its screenshots stay in the test's folder."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from itertools import repeat

import cv2
import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from support import DEMO, eventually, program, write
from videos import network_camera

pytestmark = pytest.mark.long

JPEG = cv2.imencode(".jpg", cv2.imread(str(DEMO[2])))[1].tobytes()
NAMES = ["<img src=x onerror=alert(1)>", "constructor", "三角"]
DROP = """
const transfer = new DataTransfer();
transfer.items.add(new File([new Uint8Array(arguments[0])], arguments[1]));
document.body.dispatchEvent(new DragEvent("drop", {dataTransfer: transfer, bubbles: true}));
"""


@pytest.fixture
def browser(monkeypatch):
    monkeypatch.setenv("SE_OFFLINE", "true")
    monkeypatch.setenv("SE_AVOID_STATS", "true")
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update no-proxy-server"
    for flag in flags.split() + (["no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.page_load_strategy = "eager"  # a stream never ends loading
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        driver.set_window_size(1280, 1100)
        yield driver


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def shown_cameras(browser):
    return browser.execute_script(
        "return [...document.querySelectorAll('figure img')].filter(e => e.naturalWidth).length"
    )


def test_a_user_watches_cameras_drops_a_picture_and_copies_the_curl_line(serve, browser, tmp_path):
    names = write(tmp_path / "odd.names", "\n".join(NAMES))
    with network_camera(repeat(JPEG), pause=0.05) as door, network_camera() as down:
        server = serve(door, down, "--names", names, token="mine")
        browser.get(f"{server.url}/?token=mine")
        assert browser.current_url == f"{server.url}/"
        eventually(lambda: texts(browser, ".state") == ["live", "reconnecting"] and shown_cameras(browser) == 1)
        eventually(lambda: f"{NAMES[0]} 1" in texts(browser, ".details")[0])

        browser.execute_script(DROP, list(b"no picture"), "a.txt")
        eventually(lambda: "not a picture" in texts(browser, "#found")[0])
        picture = shutil.copy(DEMO[2], tmp_path / "it's $(mine).png")
        browser.find_element("id", "file").send_keys(str(picture))
        labels = eventually(lambda: texts(browser, ".box"))
        assert sorted(label.rpartition(" ")[0] for label in labels) == NAMES

        browser.find_element("id", "copy").click()
        line = browser.execute_script("return getSelection().toString()")
        environment = os.environ | {"DARKNET_PY_TOKEN": "mine", "no_proxy": "*"}
        program("curl")
        row = json.loads(subprocess.run(line, shell=True, env=environment, capture_output=True).stdout)
        stage, box = (browser.find_element("css selector", each).rect for each in ("#stage", ".box:last-child"))
        best, scale = row["objects"][0], stage["width"] / row["width"]
        place = box["x"] - stage["x"], box["y"] - stage["y"], box["width"]
        assert place == pytest.approx(
            [scale * each for each in (best["x1"], best["y1"], best["x2"] - best["x1"])], abs=2
        )

        browser.save_screenshot("wide.png")
        phone = {"width": 375, "height": 1400, "deviceScaleFactor": 1, "mobile": True}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        browser.save_screenshot("narrow.png")
        assert browser.execute_script("return document.documentElement.scrollWidth") == 375

        browser.find_element("id", "thresh").send_keys(Keys.END)
        eventually(lambda: texts(browser, "#found") == ["no objects"])
        assert texts(browser, "#curl")[0].endswith("/detect?thresh=1'")

        browser.delete_all_cookies()  # as when the server has started again with another token
        eventually(lambda: "needs the token" in texts(browser, "#offline")[0])


def test_more_cameras_than_a_browser_has_connections_all_show(serve, browser):
    with ExitStack() as cameras:
        server = serve(*(cameras.enter_context(network_camera(repeat(JPEG), pause=0.1)) for _ in range(7)))
        browser.get(server.url)
        eventually(lambda: shown_cameras(browser) == 7 and texts(browser, ".state") == ["live"] * 7)
        browser.execute_script(DROP, list(JPEG), "a.jpg")
        assert len(eventually(lambda: texts(browser, ".box"))) == 3
