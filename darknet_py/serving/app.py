"""The web application of `darknet-py serve`. docs/cameras.md has its routes and limits.

Three kinds of thread share the model. The caller's runs the job over the sources, uvicorn's answers requests, and a few
workers detect in the pictures that are posted.
"""

import asyncio
import html
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from ..base.errors import DarknetError
from ..base.limits import LackOfMemoryError, TooLargeError, checked_fraction
from ..base.types import Pixels
from ..media.decoding import PictureFile
from ..media.pictures import Frame
from ..media.sources import OnError, is_video
from ..predict.job import DetectJob
from ..predict.results import Detections, frame_of
from ..predict.resuming import Pending
from ..predict.sinks import Row, as_row
from .access import TOKEN_VARIABLE, Listener
from .broadcast import MJPEG, MOST_VIEWERS, ROWS_KEPT, Broadcast, as_part
from .sources import WatchedSource

MOST_BYTES = 20_000_000  # of one request
MOST_PIXELS = 50_000_000  # since a small file can unpack to gigabytes
MOST_WAITING = 128
MOST_WAITING_BYTES = 500_000_000
UPLOAD_SECONDS = 30
_WORKERS = 2  # so that one decodes while the other has the network
_FRIGATES_ROWS = 20
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",  # another site's <img> sends no Origin
    "X-Content-Type-Options": "nosniff",
}


def serve(job: DetectJob, listener: Listener, on_ready: Callable[[], object], on_error: OnError) -> None:
    """Answer requests and watch the job's sources, until Ctrl-C or `job.stop`. Files and requests are finished."""
    for error in job.items.errors:
        raise error
    for file in job.items.files:
        if not is_video(file):
            raise DarknetError(
                f"{file} is a picture, and serve watches cameras and videos; drop it on the page instead"
            )
    app = Application(job, listener)
    with ExitStack() as stack:

        def start(_: object = None) -> None:
            stack.enter_context(_running(app, listener))
            on_ready()

        if job.items.all:
            job.run(on_start=start, on_result=lambda _: None, on_error=on_error)
        else:
            start()
        while not job.playback.stop.wait(1):  # on Windows, Ctrl-C would not end a wait with no limit
            pass


@contextmanager
def _running(app: "Application", listener: Listener) -> Iterator[None]:
    """uvicorn gets a thread, so that signals reach the job."""
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, log_level="error", proxy_headers=False)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener.socket],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        app.end_streams()
        thread.join(1)
        while app.uploads:  # a viewer that has stopped reading is not waited for
            thread.join(0.1)
        thread.join(0.5)


class Application:
    """An ASGI application. Every request passes `__call__` before it reaches its route."""

    def __init__(self, job: DetectJob, listener: Listener) -> None:
        self.uploads: dict[Request, int] = {}  # the bytes so far of each picture that has no answer yet
        self._job = job
        self._listener = listener
        self._sources = [WatchedSource(str(item)) for item in job.pending.items]
        # A camera would not be opened until the videos before it had ended, so the job gets the cameras first.
        pairs = sorted(zip(job.pending.items, self._sources, strict=True), key=lambda pair: isinstance(pair[0], str))
        job.pending = Pending([item for item, _ in pairs])
        self._by_item = [source for _, source in pairs]
        self._rows = Broadcast(ROWS_KEPT)
        self._viewers = 0
        self._workers = ThreadPoolExecutor(_WORKERS)
        self._turns = asyncio.Semaphore(_WORKERS)
        job.viewers.append(self._publish)
        job.playback = replace(job.playback, on_state=lambda item, *state: self._by_item[item].set_state(*state))
        routes = [
            Route("/", self._page),
            Route("/detect", self._detect, methods=["POST"]),
            Route("/v1/vision/detection", self._detect_as_deepstack, methods=["POST"]),
            Route("/sources", self._statuses),
            Route("/sources/{number:int}/video", self._video),
            Route("/events", self._events),
            Route("/health", self._health),
        ]
        self._routes = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            if reason := self._listener.why_foreign(request.headers.get("host"), request.headers.get("origin")):
                raise HTTPException(403, reason)
            if scope["path"] != "/health" and not _has_a_form(request):  # `_upload` checks a form, by its api_key
                self._require_token(request)
            is_stream = scope["path"].endswith(("/video", "/events"))
            with self._as_a_viewer() if is_stream else nullcontext():
                await self._routes(scope, receive, send)
        except HTTPException as error:
            await _refusal(request, error)(scope, receive, send)

    def end_streams(self) -> None:
        for broadcast in [self._rows, *(source.video for source in self._sources)]:
            broadcast.close()

    def _publish(self, found: Detections, draw: Callable[[], Pixels]) -> None:
        self._by_item[frame_of(found).item].add(found, draw)
        row = as_row(found)
        self._rows.publish(lambda: f"data: {json.dumps(row)}\n\n".encode())

    def _require_token(self, request: Request, api_key: object = "") -> None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        tokens = [request.query_params.get("token"), api_key]
        if scheme.lower() == "bearer":  # Python's clients send it in Latin-1, and curl in UTF-8
            tokens += [bearer.strip(), bearer.encode("latin-1").decode(errors="replace").strip()]
        cookie = request.cookies.get(self._listener.cookie[0], "")
        if not any(self._listener.admits(token or "", cookie) for token in tokens):
            advice = f"open the link that the server printed, or send `Authorization: Bearer ${TOKEN_VARIABLE}`"
            raise HTTPException(401, f"this needs the token; {advice}", {"WWW-Authenticate": "Bearer"})

    @contextmanager
    def _as_a_viewer(self) -> Iterator[None]:
        if self._viewers >= MOST_VIEWERS:
            raise HTTPException(503, f"the limit is {MOST_VIEWERS} open streams")
        self._viewers += 1
        try:
            yield
        finally:
            self._viewers -= 1

    async def _page(self, request: Request) -> Response:
        if "token" in request.query_params:  # which is to leave the address bar
            redirect = RedirectResponse("./", 303, _HEADERS)
            redirect.set_cookie(*self._listener.cookie, httponly=True, samesite="lax")
            return redirect
        pipeline = self._job.pipeline
        settings = {
            "model": Path(pipeline.graph.file).stem,
            "thresh": pipeline.nms_options.thresh,
            "needsToken": bool(self._listener.token),
        }
        page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        return HTMLResponse(page.replace("{{settings}}", html.escape(json.dumps(settings))), headers=_HEADERS)

    async def _health(self, _: Request) -> Response:
        return _json({"status": "ok"})

    async def _statuses(self, _: Request) -> Response:
        return _json([source.status() for source in self._sources])

    async def _events(self, request: Request) -> Response:
        events = (b"".join(rows) or b":\n\n" for rows in self._rows.follow())  # a colon begins a comment
        return _stream(request, events, "text/event-stream")

    def _video(self, request: Request) -> Response:
        """It is no coroutine, so Starlette runs it on a thread, where it may draw."""
        number = request.path_params["number"]
        if number >= len(self._sources):
            raise HTTPException(404, f"there is no source {number}; /sources lists them, from 0")
        video = self._sources[number].video
        if "still" not in request.query_params:
            # A browser shows a frame only once the next begins, so a source that stands still has its last repeated.
            jpegs = (new[-1] if new else video.newest() for new in video.follow())
            parts = (as_part(jpeg) + b"\r\n" if jpeg else b"" for jpeg in jpegs)
            return _stream(request, parts, MJPEG)
        if jpeg := video.newest():
            return Response(jpeg, headers=_HEADERS, media_type="image/jpeg")
        raise HTTPException(503, "this source has given no frame yet")

    async def _detect(self, request: Request) -> Response:
        def answer(picture: bytes, fields: Mapping[str, str]) -> Row:
            for name in fields.keys() - {"thresh", "classes", "token", "api_key"}:
                raise DarknetError(f"there is no setting {name!r}; there are thresh and classes")
            classes = ",".join(request.query_params.getlist("classes")) or fields.get("classes")
            return as_row(self._found(picture, _fraction(fields, "thresh"), classes))

        return await self._answer(request, answer)

    async def _detect_as_deepstack(self, request: Request) -> Response:
        def answer(picture: bytes, fields: Mapping[str, str]) -> Row:
            objects = self._found(picture, _fraction(fields, "min_confidence")).to_dicts()
            if "api_key" in fields and "min_confidence" not in fields:  # as Frigate asks, which crashes on more
                objects = objects[:_FRIGATES_ROWS]
            return {"success": True, "predictions": list(map(_as_prediction, objects))}

        return await self._answer(request, answer)

    async def _answer(self, request: Request, answer: Callable[[bytes, Mapping[str, str]], Row]) -> Response:
        """Receive a picture, wait for a worker, and let that call `answer` with the picture and the other fields."""
        if len(self.uploads) >= MOST_WAITING:
            raise HTTPException(503, f"the limit is {MOST_WAITING} waiting requests", {"Retry-After": "1"})
        self.uploads[request] = 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                picture, fields = await self._upload(self._counted(request))
            async with self._turns:
                if await request.is_disconnected():  # a client that has timed out must not delay those that have not
                    raise ClientDisconnect
                return _json(await asyncio.wrap_future(self._workers.submit(answer, picture, fields)))
        except (ClientDisconnect, TimeoutError):
            raise HTTPException(408, f"a picture must arrive within {UPLOAD_SECONDS} seconds") from None
        except DarknetError as error:
            status = 413 if isinstance(error, TooLargeError | LackOfMemoryError) else 400
            raise HTTPException(status, str(error)) from None
        finally:
            del self.uploads[request]

    def _counted(self, request: Request) -> Request:
        """The same request, whose bytes count against the limits as they come."""
        too_large = HTTPException(413, f"the limit is {MOST_BYTES:,} bytes")
        if int(request.headers.get("content-length", 0)) > MOST_BYTES:
            raise too_large

        async def receive() -> Message:
            message = await request.receive()
            self.uploads[request] += len(message.get("body", b""))
            if self.uploads[request] > MOST_BYTES:
                raise too_large
            if sum(self.uploads.values()) > MOST_WAITING_BYTES:
                raise HTTPException(503, f"the limit is {MOST_WAITING_BYTES:,} waiting bytes", {"Retry-After": "1"})
            return message

        return Request(request.scope, receive)

    async def _upload(self, request: Request) -> tuple[bytes, dict[str, str]]:
        """The picture's bytes, and the fields of the query and of any form."""
        if not _has_a_form(request):
            return await request.body(), dict(request.query_params)
        async with request.form(max_files=1, max_fields=16) as form:
            self._require_token(request, form.get("api_key"))
            image = form.get("image")
            if not isinstance(image, UploadFile):
                raise HTTPException(400, "a form needs a picture's file in its field `image`")
            texts = {name: value for name, value in form.items() if isinstance(value, str)}
            return await image.read(), {**request.query_params, **texts}

    def _found(self, picture: bytes, thresh: float | None, classes: str | None = None) -> Detections:
        """A client would not see a warning, so a damaged picture is an error here."""
        channels, as_darknet = self._job.pipeline.reading
        file = PictureFile(picture, as_darknet, MOST_PIXELS)
        image = file.decode()
        if file.is_damaged:
            raise DarknetError(file.damage)
        frame = Frame(image, image if channels == 3 else file.decode(channels))
        return self._job.detect_one(frame, thresh, [classes] if classes else None)


def _has_a_form(request: Request) -> bool:
    return request.method == "POST" and request.headers.get("content-type", "").startswith("multipart/form-data")


def _fraction(fields: Mapping[str, str], name: str) -> float | None:
    if name not in fields:
        return None
    with suppress(ValueError):
        return checked_fraction(name, float(fields[name]))
    raise DarknetError(f"{name} must be a number from 0 to 1, not {fields[name]!r}")


def _as_prediction(found: Row) -> Row:
    corners = {"x_min": "x1", "y_min": "y1", "x_max": "x2", "y_max": "y2"}
    box = {theirs: round(found[ours]) for theirs, ours in corners.items()}
    return {"label": found["name"], "confidence": found["score"], **box}


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, {**_HEADERS, **(headers or {})}, "application/json")


def _stream(request: Request, chunks: Iterator[bytes], media_type: str) -> Response:
    return StreamingResponse(() if request.method == "HEAD" else chunks, 200, _HEADERS, media_type)


def _refusal(_: Request, error: Any) -> Response:
    """DeepStack's shape of an error serves every route."""
    return _json({"success": False, "error": error.detail}, error.status_code, error.headers)
