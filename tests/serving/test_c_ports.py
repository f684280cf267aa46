"""`detector demo -mjpeg_port -json_port`. The formats are those of MJPG_sender and JSON_sender in http_stream.cpp."""

import json
import re
import signal
import socket
import struct
from itertools import repeat

import cv2
import numpy as np
from support import DEMO, free_port, start, write
from videos import network_camera


def asked(port, host="localhost"):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(f"GET /anything HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        return connection.makefile("rb")


def test_both_ports_speak_as_cs_do(tmp_path):
    picture = cv2.imread(str(DEMO[2]))
    data = write(tmp_path / "a.data", f"classes=3\nnames={DEMO[0].with_suffix('.names')}\n")
    ports = free_port(), free_port()
    with (
        network_camera(repeat(cv2.imencode(".jpg", picture)[1].tobytes()), pause=0.02) as url,
        start("detector", "demo", data, *DEMO[:2], url, "-mjpeg_port", ports[0], "-json_port", ports[1]) as demo,
    ):
        try:
            assert demo.stdout.readline() == "Objects:\n"
            assert asked(ports[0], "example.com").readline().startswith(b"HTTP/1.0 403")
            with socket.create_connection(("127.0.0.1", ports[0])) as reset:  # as a load balancer's check ends
                reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            video, entries = map(asked, ports)
            first_frames = video.read(200_000)
            first_entries = entries.read(2000)
            demo.send_signal(signal.SIGINT)
            head, _, body = (first_entries + entries.read()).partition(b"\r\n\r\n")
            video.read()
            messages = demo.communicate(timeout=30)[1]
            assert messages.count("can be watched by this machine alone") == 2
            assert "Traceback" not in messages
        finally:
            demo.kill()

    assert re.fullmatch(rb"(?s)HTTP/1.0 200 OK\r\n.*Content-Type: application/json", head)
    assert body.startswith(b'[\n{\n "frame_id":')
    assert b"\n}, \n{\n" in body
    numbers = [entry["frame_id"] for entry in json.loads(body)]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert {len(entry["objects"]) for entry in json.loads(body)} == {3}

    head, _, body = first_frames.partition(b"\r\n\r\n")
    assert head.endswith(b"Content-Type: multipart/x-mixed-replace; boundary=mjpegstream")
    part = re.match(rb"--mjpegstream\r\nContent-Type: image/jpeg\r\nContent-Length: (\d+)\r\n\r\n", body)
    end = part.end() + int(part[1])
    assert cv2.imdecode(np.frombuffer(body[part.end() : end], np.uint8), cv2.IMREAD_COLOR).shape == picture.shape
    assert body[end:].startswith(b"--mjpegstream")
