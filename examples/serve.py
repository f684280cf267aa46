"""Detect in pictures that are sent over HTTP, and answer with their objects as JSON.

    python serve.py CFG WEIGHTS
    curl --data-binary @dog.jpg http://127.0.0.1:8000

It has neither passwords nor encryption, so it listens on loopback. Put a proxy in front of it before you open it up.
"""

import argparse
import io
import json
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import PIL.Image

import darknet_py as dn

MOST_BYTES = 20_000_000
MOST_PIXELS = 50_000_000  # a small file can unpack to gigabytes


class Handler(BaseHTTPRequestHandler):
    detector: dn.Detector  # threads may share one
    timeout = 30  # seconds, for a client that stops sending

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            self.answer(HTTPStatus.LENGTH_REQUIRED, {"error": "send a Content-Length"})
        elif float(length) > MOST_BYTES:
            self.answer(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, {"error": f"the limit is {MOST_BYTES:,} bytes"})
        else:
            self.answer(*self.detect(self.rfile.read(int(length))))

    def detect(self, picture: bytes) -> tuple[HTTPStatus, dict[str, object]]:
        try:
            width, height = PIL.Image.open(io.BytesIO(picture)).size  # which reads only the header
            if width * height > MOST_PIXELS:
                return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, {"error": f"the limit is {MOST_PIXELS:,} pixels"}
            return HTTPStatus.OK, {"objects": self.detector(picture).to_dicts()}
        except (OSError, ValueError):
            return HTTPStatus.BAD_REQUEST, {"error": "send the bytes of a picture file, such as a JPEG"}
        except dn.DarknetError as error:
            return HTTPStatus.BAD_REQUEST, {"error": str(error)}

    def answer(self, status: HTTPStatus, content: dict[str, object]) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cfg")
    parser.add_argument("weights")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    given = parser.parse_args()
    PIL.Image.MAX_IMAGE_PIXELS = None  # MOST_PIXELS takes the place of Pillow's own limit
    Handler.detector = dn.Detector(given.cfg, given.weights)
    with ThreadingHTTPServer((given.host, given.port), Handler) as server, suppress(KeyboardInterrupt):
        print(f"listening on http://{given.host}:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
