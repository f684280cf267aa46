"""The programs in examples/, run as a user runs them."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import cv2
import PIL.Image
import pytest
from draw_shapes import NAMES
from support import DEMO, ROOT, shapes, shared, trained


@pytest.mark.long
def test_four_cars_cross_the_line():
    script = ROOT / "examples" / "count_cars.py"
    command = [sys.executable, script, *trained("yolov4-tiny"), shared("data/car-detection.mp4")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "4\n"


def test_the_service_answers_four_clients_as_it_does_one_and_refuses_what_is_too_large():
    def post(body, **headers):
        with closing(HTTPConnection(address, timeout=60)) as connection:
            connection.request("POST", "/", body, headers)
            response = connection.getresponse()
            return response.status, json.load(response)

    command = [sys.executable, ROOT / "examples" / "serve.py", *DEMO[:2], "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            address = server.stdout.readline().strip().removeprefix("listening on http://")
            assert address.startswith("127.0.0.1:")
            pictures = [cv2.imencode(".png", picture)[1].tobytes() for picture in shapes(8)]
            alone = list(map(post, pictures))
            assert sorted(found["name"] for found in post(DEMO[2].read_bytes())[1]["objects"]) == list(NAMES)
            with ThreadPoolExecutor(4) as clients:
                assert list(clients.map(post, pictures * 5)) == alone * 5

            assert [post(body)[0] for body in (b"", b"no picture", pictures[0][:200])] == [400] * 3
            assert post(b"", **{"Content-Length": "20000001"})[0] == 413
            PIL.Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
            assert post(huge.getvalue()) == (413, {"error": "the limit is 50,000,000 pixels"})
        finally:
            server.kill()
