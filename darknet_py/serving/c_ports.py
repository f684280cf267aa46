"""The ports of C's `detector demo -mjpeg_port -json_port` (http_stream.cpp).

C answers any path in HTTP/1.0, whose body has no framing, and its users read that from bare sockets. uvicorn cannot
speak so, and the standard library's server can.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain
from socketserver import ThreadingTCPServer

from ..base.errors import log
from .access import Listener
from .broadcast import MJPEG, MOST_VIEWERS, ROWS_KEPT, Broadcast, as_part


def _frames(broadcast: Broadcast) -> Iterator[bytes]:
    return (b"".join(map(as_part, jpegs)) for jpegs in broadcast.follow())


def _entries(broadcast: Broadcast) -> Iterator[bytes]:
    """One JSON list, which is closed when the run ends (JSON_sender)."""
    yield b"[\n"
    separator = b""
    for entry in chain.from_iterable(broadcast.follow()):
        yield separator + entry
        separator = b", \n"
    yield b"\n]"


_PORTS: dict[str, tuple[str, int, Callable[[Broadcast], Iterator[bytes]]]] = {
    "mjpeg_port": (MJPEG, 1, _frames),
    "json_port": ("application/json", ROWS_KEPT, _entries),
}


@contextmanager
def broadcasting(flag: str, host: str, port: int) -> Iterator[Broadcast]:
    """Open the port of this flag, and give the broadcast whose messages its clients get."""
    content_type, kept, body_of = _PORTS[flag]
    listener = Listener(host, port)
    broadcast = Broadcast(kept)
    places = threading.Semaphore(MOST_VIEWERS)

    class Handler(BaseHTTPRequestHandler):
        timeout = 5  # seconds, after which a client that takes nothing is dropped

        def handle(self) -> None:
            with suppress(OSError):  # the client has gone
                super().handle()

        def do_GET(self) -> None:
            if reason := listener.why_foreign(self.headers["Host"], self.headers["Origin"]):
                self.send_error(HTTPStatus.FORBIDDEN, reason)
            elif not places.acquire(blocking=False):
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, f"the limit is {MOST_VIEWERS} viewers")
            else:
                try:
                    self._stream()
                finally:
                    places.release()

        def _stream(self) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Cache-Control", "no-cache, private")
            self.send_header("Content-Type", content_type)
            self.end_headers()
            for chunk in body_of(broadcast):
                self.wfile.write(chunk)

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingTCPServer((host, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener.socket
    audience = "this machine alone" if listener.address.is_loopback else "anyone who can reach it, with no token"
    log.info("-%s: %s can be watched by %s", flag, listener.url(), audience)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server, closing(broadcast):  # leaving `server` waits for its clients
        try:
            yield broadcast
        finally:
            server.shutdown()
