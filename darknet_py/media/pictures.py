"""A picture or a frame of video: where it comes from, how it is to be read, and converting and writing its pixels."""

import hmac
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from numbers import Integral
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ..base.addresses import HIDDEN, shown_address
from ..base.cache import fetch, store
from ..base.errors import DarknetError, warn
from ..base.files import StrPath, as_path
from ..base.limits import explaining_lack_of_memory
from ..base.outputs import atomic
from ..base.types import Pixels
from .decoding import PictureFile, from_array, from_pil

Picture = StrPath | bytes | bytearray | IO[bytes] | PIL.Image.Image | Pixels

CHANNEL_COUNTS = (1, 3, 4)

USUAL_RATE = 30.0  # frames a second, for sources that state none


@dataclass(frozen=True)
class Frame:
    """One picture, or one frame of a video, with where it came from."""

    image: Pixels  # (H, W, 3): BGR, to draw on
    pixels: Pixels  # (H, W, C): grey, BGR or BGRA, as the network wants
    source: str | None = None  # the file, camera or stream; None for an array or a PIL image
    number: int | None = None  # its place in a video, from 0
    time: float | None = None  # seconds into a video
    rate: float | None = None  # a video's frames a second
    is_live: bool = False  # whether it is from a camera or a stream
    timestamp: str | None = None  # when a camera's frame arrived, in ISO 8601
    item: int = 0  # which of a run's pictures, videos and streams it is from, counting from 0
    open_items: tuple[int, ...] = ()  # for a camera's frame, the items that have not ended yet

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.image.shape[1], self.image.shape[0]

    @property
    def is_still(self) -> bool:
        """Whether it is a picture, even one behind a URL, and no frame of a video."""
        return self.time is None or (self.timestamp is not None and not self.is_live)

    @property
    def lane(self) -> int | None:
        """Cameras' frames come mixed, so whatever has a state keeps one for each lane. Files share the lane None."""
        return self.item if self.is_live else None


class Reading(NamedTuple):
    """How pictures are to be read. These are the last arguments of `as_frame`."""

    channels: int
    as_darknet: bool = False


def as_frame(picture: Picture, channels: int, as_darknet: bool = False) -> Frame:
    """A path, an open file, bytes, a PIL image or an array as a Frame, for a network with this many channels.

    With `as_darknet`, even a picture that C Darknet leaves nearly blank is read as in C.
    """
    if isinstance(picture, str | os.PathLike):
        with explaining_lack_of_memory(str(picture), "scale the picture down"):
            path = as_path(picture)
            return frame_of_file(PictureFile(path, as_darknet), channels, str(path))
    if isinstance(picture, bytes | bytearray) or is_open_file(picture):
        with explaining_lack_of_memory("this picture", "scale it down"):
            return frame_of_file(PictureFile(_content_of(picture), as_darknet), channels, None)
    if isinstance(picture, PIL.Image.Image):
        picture = from_pil(picture, 4, as_darknet)
    if not isinstance(picture, np.ndarray):
        raise DarknetError(
            f"a picture must be a path, bytes, an open file, a PIL image or a uint8 array, not {type(picture).__name__}"
        )
    is_picture = picture.ndim == 2 or (picture.ndim == 3 and picture.shape[2] in CHANNEL_COUNTS)
    if picture.dtype != np.uint8 or not is_picture or not picture.size:
        raise DarknetError(
            "a picture's array must be uint8 and grey (H, W), BGR (H, W, 3) or BGRA (H, W, 4), as OpenCV "
            f"gives it, not {picture.dtype} of shape {picture.shape}"
        )
    image = from_array(picture, 3, as_darknet)
    return Frame(image, image if channels == 3 else from_array(picture, channels, as_darknet))


def is_open_file(source: object) -> bool:
    return hasattr(source, "read") and not isinstance(source, os.PathLike)


def _content_of(source: Any) -> bytes:
    """A file is read from its start, since a `BytesIO` that was just written stands at its end."""
    if not is_open_file(source):
        return bytes(source)
    try:
        with suppress(AttributeError, OSError):  # a pipe or a download cannot go back
            source.seek(0)
        return bytes(memoryview(source.read()))
    except (OSError, ValueError, TypeError) as error:
        raise DarknetError(f'a picture\'s file must be open for reading bytes, as with "rb": {error}') from error


def frame_of_file(file: PictureFile, channels: int, source: str | None) -> Frame:
    image = file.decode()
    pixels = image if channels == 3 else file.decode(channels)
    if file.is_damaged:
        warn(file.damage)
    return Frame(image, pixels, source)


def as_rgb(pixels: Pixels) -> Pixels:
    """Reorder BGR or BGRA to RGB or RGBA, which networks take. Grey stays as it is."""
    swap = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}.get(pixels.shape[2])
    return pixels if swap is None else cast(Pixels, cv2.cvtColor(pixels, swap))


def encoded(image: Pixels, path: Path, quality: int | None = None) -> bytes:
    """A BGR picture as a file in the format that the path's suffix names. `quality` is a JPEG's."""
    options = [] if quality is None else [cv2.IMWRITE_JPEG_QUALITY, quality]
    with suppress(cv2.error):  # which it raises for a suffix that it does not know
        is_encoded, content = cv2.imencode(path.suffix.encode(errors="replace").decode(), image, options)
        if is_encoded:
            return content.tobytes()
    raise DarknetError(f"{path}: cannot write it: OpenCV cannot encode this picture as {path.suffix!r}; use .png")


def write_picture(path: Path, image: Pixels) -> None:
    content = encoded(image, path)
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def read_pixels(path: StrPath, channels: int, as_darknet: bool = False) -> Pixels:
    """A file's pixels with no warnings, for training, which reports every damaged picture at the start."""
    return PictureFile(as_path(path), as_darknet).decode(channels)


def seeded_picture(size: tuple[int, int], channels: int, seed: int) -> Pixels:
    """Reproducible noise with detail at several scales. It stands in when the user gives no picture."""
    random = np.random.default_rng(seed)
    width, height = size
    scales = [
        random.integers(0, 64, (height // block + 1, width // block + 1, channels), np.uint8)
        .repeat(block, 0)
        .repeat(block, 1)[:height, :width]
        for block in (1, 4, 16, 64)
    ]
    return np.sum(scales, axis=0, dtype=np.uint8)


def resized_by_opencv(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Stretch to `size` with OpenCV's bilinear resize, which samples other places than Darknet's in resize.py."""
    return cast(Pixels, np.atleast_3d(cv2.resize(pixels, size)))


def averaged_down(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Shrink to `size` for people to look at. Every pixel counts, so fine patterns give no moiré."""
    return cast(Pixels, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))


def planes(pixels: Pixels) -> Pixels:
    """Rearrange (H, W, C) to (C, H, W). OpenCV does this several times faster than NumPy."""
    return cast(Pixels, np.stack(cv2.split(pixels)))


def interleave(planar: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rearrange (C, H, W) to (H, W, C), the reverse of `planes`."""
    return cast(NDArray[np.float32], np.atleast_3d(cv2.merge(list(planar))))


@dataclass(frozen=True, repr=False)
class Live:
    """A camera's index or a stream's URL. As text it is its `name`, so only `address` has any secret."""

    address: int | str

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def name(self) -> str:
        """For messages and rows. Where a part is hidden, a tag tells this camera from others that differ only there."""
        if isinstance(self.address, int):
            return f"camera {self.address}"
        shown = shown_address(self.address)
        if HIDDEN not in shown:
            return shown
        tag = hmac.digest(_tag_key(), self.address.encode(errors="backslashreplace"), "sha256")
        return f"{shown} #{tag[:4].hex()}"


@cache
def _tag_key() -> bytes:
    """Random bytes that stay in the user's cache. Against a plain hash, anyone could try out passwords."""
    entry = b"the key for the tags of cameras.".hex()
    if not (parts := fetch(entry)):
        parts = [os.urandom(32)]
        store(entry, parts)
    return parts[0]


@dataclass(frozen=True)
class Playback:
    """How a run's videos and cameras are read. The first three are the arguments of `Detector.stream`."""

    every: int = 1
    latest: bool = False
    reconnect: bool = False
    stop: threading.Event = field(default_factory=threading.Event)  # any thread may set it, which ends the run
    # Told an item's number, its new state ("live", "reconnecting", "ended" or "failed"), and any cause.
    on_state: Callable[[int, str, str], object] = lambda *_: None

    def __post_init__(self) -> None:
        if not isinstance(self.every, Integral) or self.every < 1:
            raise DarknetError(f"every must be a whole number from 1 up, not {self.every!r}")


EVERY_FRAME: Playback = Playback()


def plausible_rate(stated: float | None) -> float:
    return stated if stated and 0 < stated <= 1000 else USUAL_RATE
