"""The one reader of picture files. It serves detection, training and `check`, so that they agree on what is readable.

The pixels are OpenCV's, as in C Darknet. Pillow reads the headers, and the formats and frames that OpenCV cannot.
"""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, cast

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

from ..base import limits
from ..base.errors import DarknetError
from ..base.file_kinds import CONVERT_THEM, SNIFF_BYTES, UNREAD_SUFFIXES, FileKind, require_kind
from ..base.files import translating_os_errors
from ..base.machine import explaining_a_slim_install
from ..base.types import Pixels
from . import blank

_IN_MEMORY = Path("the picture's bytes")  # what messages call a file that has no name
_UNREADABLE = "it is empty, damaged, cut short or not a picture"
_ORIENTATION_TAG = 0x0112
_SUBFILE_TAG = 254  # which is 1 on a TIFF's thumbnails and overviews, and 4 on its masks
# What makes each EXIF orientation upright: whether to transpose, and then the code of a cv2.flip.
_UPRIGHT = {2: (False, 1), 3: (False, -1), 4: (False, 0), 5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0)}
# libjpeg reads ahead, so it needs more bytes where a camera has left out the end marker. These end no block of pixels.
_PADDING = b"\xfe" * 16
_CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2BGR,
    (1, 4): cv2.COLOR_GRAY2BGRA,
    (3, 1): cv2.COLOR_BGR2GRAY,
    (3, 4): cv2.COLOR_BGR2BGRA,
    (4, 1): cv2.COLOR_BGRA2GRAY,
    (4, 3): cv2.COLOR_BGRA2BGR,
}


class PictureFile:
    """A picture file's bytes. With `as_darknet`, even a picture that C Darknet leaves nearly blank is read as in C.

    After `decode`, `is_damaged` says that part of the picture is lost, and `differs_from_c` that C would give other
    pixels, or none.
    """

    def __init__(self, source: Path | bytes, as_darknet: bool = False, most_pixels: int | None = None) -> None:
        self._most_pixels = most_pixels or limits.PICTURE_PIXELS
        self.path = source if isinstance(source, Path) else _IN_MEMORY
        self.as_darknet = as_darknet
        self.is_damaged = False
        self.differs_from_c = False
        with (
            translating_os_errors(self.path),
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
        ):
            self._data = _read(file, self.path)
        self._header = _header(io.BytesIO(self._data)) or PIL.Image.Image()
        self._is_jpeg = self._header.format in ("JPEG", "MPO")
        self._page = 0
        self._read_header()
        if most_pixels and not self._header.format:  # only decoding would tell its size
            raise DarknetError(f"{self.path}: cannot decode it: {_UNREADABLE}")

    @property
    def is_turned(self) -> bool:
        """Whether the file asks to be shown rotated or mirrored, which `decode` obeys."""
        return self.orientation in _UPRIGHT

    @property
    def damage(self) -> str:
        return f"{self.path}: this JPEG is damaged, so part of the picture may be wrong"

    def frames(self) -> Iterator[float]:
        """Make `decode` give each page or frame in turn. Yield the seconds for which it is shown, or 0 for a page."""
        for page in _pages(self._header):
            self._page = page
            try:
                self._header.seek(self._page)
                self._read_header()
                if self._header.format != "TIFF":
                    self._header.load()  # which tells the duration
            except (OSError, EOFError, ValueError, SyntaxError) as error:
                raise DarknetError(f"{self.path}: its frame {self._page} is damaged or cut short") from error
            yield self._header.info.get("duration", 0) / 1000

    def decode(self, channels: int = 3) -> Pixels:
        """The upright picture as (H, W, channels): grey, BGR or BGRA.

        C decodes straight to the network's channels (load_image_mat). A JPEG that is decoded as grey differs slightly
        from one that is decoded in colour and then converted.
        """
        mode = cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR
        stored = self._by_opencv(mode if self.as_darknet else mode | cv2.IMREAD_ANYDEPTH)
        if stored is None:
            self.differs_from_c = True
            return self._beyond_c(channels)
        pixels = stored if stored.dtype == np.uint8 else self._to_8_bits(stored, self._by_opencv(mode))
        if self._is_jpeg and np.all(pixels[-1, -1] == 128):  # libjpeg's filling, unless the picture itself is grey
            self.is_damaged = self.is_corrupt_jpeg()
        if channels == 4:
            alpha = self._alpha()
            pixels = with_channels(pixels, 4) if alpha is None else np.dstack([pixels, alpha])
        elif not self.as_darknet and self._header.mode and self._header.has_transparency_data:
            pixels = self._showing_its_alpha(pixels)
        return self._upright(pixels)

    def is_corrupt_jpeg(self) -> bool:
        """Ask FFmpeg's decoder, which can be strict. OpenCV fills in what is lost, and returns as if all were well."""
        if not self._is_jpeg or not find_spec("av"):
            return False
        import av

        decoder = av.CodecContext.create("mjpeg", "r")
        decoder.options = {"err_detect": "explode+bitstream+buffer", "lowres": "3"}  # an eighth of the size is quickest
        try:
            decoder.decode(av.Packet(self._data))
        except av.FFmpegError as error:
            return isinstance(error, av.InvalidDataError)  # the others are for kinds of JPEG that it does not know
        return False

    def _read_header(self) -> None:
        width, height = self._header.size
        if width * height > (most := self._most_pixels):
            raise limits.TooLargeError(f"{self.path}: {width}x{height} is over the limit of {most:,} pixels")
        self.orientation = _orientation(self._header)

    @property
    def _needs_pillow(self) -> bool:
        if self._header.format == "TIFF":
            return self._header.info.get("compression") in ("zstd", "lzma", "webp")
        return self._header.format == "HEIF" or self._page > 0

    def _by_opencv(self, mode: int) -> NDArray[Any] | None:
        """The pixels as they are stored, but for a TIFF's, which always come upright."""
        data = np.frombuffer(self._data + _PADDING if self._is_jpeg else self._data, np.uint8)
        if not data.size or self._needs_pillow:
            return None
        if mode != cv2.IMREAD_UNCHANGED:
            mode |= cv2.IMREAD_IGNORE_ORIENTATION  # OpenCV would leave an AVIF as it is stored
        try:
            if self._page:
                _, pages = cv2.imdecodemulti(data, mode, range=(self._page, self._page + 1))
                pixels = pages[0] if pages else None
            else:
                pixels = cv2.imdecode(data, mode)
        except cv2.error as error:
            raise DarknetError(f"{self.path}: OpenCV refuses this picture: {error.err}") from error
        return None if pixels is None else np.atleast_3d(pixels)

    def _beyond_c(self, channels: int) -> Pixels:
        """What C cannot read: floats, HEIC, a TIFF's newer compressions and the later frames of an animation."""
        if self._header.format == "TIFF" and (stored := self._by_opencv(cv2.IMREAD_UNCHANGED)) is not None:
            if self.as_darknet:
                raise DarknetError(f"{self.path}: C Darknet cannot read it, as its pixels are {stored.dtype}")
            return with_channels(blank.to_8_bits(stored[..., :3], None), channels)
        if self._needs_pillow or self._header.format == "AVIF":  # which OpenCV 4.11 does not read
            with suppress(DarknetError):
                return from_pil(self._header, channels, self.as_darknet)
        if self.path.suffix.lower() in UNREAD_SUFFIXES:
            why = f"OpenCV does not read {self.path.suffix} files; {CONVERT_THEM}"
        else:
            why = _UNREADABLE
        raise DarknetError(f"{self.path}: cannot decode it: {why}")

    def _to_8_bits(self, stored: NDArray[Any], as_in_c: Pixels | None) -> Pixels:
        pixels = blank.to_8_bits(stored, as_in_c)
        self.differs_from_c = pixels is not as_in_c
        return pixels

    def _alpha(self) -> Pixels | None:
        stored = self._by_opencv(cv2.IMREAD_UNCHANGED)
        if stored is None or stored.shape[2] != 4 or stored.dtype.kind != "u":
            return None
        lower_bits = 8 * (stored.itemsize - 1)
        return cast(Pixels, (stored[..., 3:] >> lower_bits).astype(np.uint8))

    def _showing_its_alpha(self, pixels: Pixels) -> Pixels:
        """Pillow gives the alpha channel here, since it also knows that of a grey TIFF and of a palette."""
        if not blank.is_flat(pixels):
            return pixels
        alpha = np.asarray(self._header.convert("RGBA"))[..., 3:]
        shown = blank.on_a_plain_ground(pixels, alpha)
        self.differs_from_c |= shown is not pixels
        return shown

    def _upright(self, pixels: Pixels) -> Pixels:
        if self._header.format == "TIFF" or not self.is_turned:
            return pixels
        transposes, flip = _UPRIGHT[self.orientation]
        turned = cv2.transpose(pixels) if transposes else pixels
        return cast(Pixels, np.atleast_3d(turned if flip is None else cv2.flip(turned, flip)))


def count_frames(path: Path) -> int:
    """How many pages a TIFF has, or how many frames an animated WebP, PNG or AVIF has. Only the headers are read."""
    with suppress(OSError), path.open("rb") as file:
        if header := _header(file):
            return len(_pages(header))
    return 1


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """Convert grey, BGR or BGRA pixels to (H, W, channels). The result may share their memory."""
    pixels = np.atleast_3d(np.ascontiguousarray(pixels))
    if pixels.shape[2] == channels:
        return pixels
    return np.atleast_3d(np.asarray(cv2.cvtColor(pixels, _CONVERSIONS[pixels.shape[2], channels]), np.uint8))


def from_array(pixels: Pixels, channels: int, as_darknet: bool) -> Pixels:
    """Grey, BGR or BGRA pixels as (H, W, channels), with a shape that lies only in their alpha channel shown."""
    converted = with_channels(pixels, channels)
    loses_alpha = pixels.shape[2:] == (4,) and channels != 4
    if loses_alpha and not as_darknet and blank.is_flat(converted):
        return blank.on_a_plain_ground(converted, pixels[..., 3:])
    return converted


def from_pil(image: PIL.Image.Image, channels: int, as_darknet: bool) -> Pixels:
    """A PIL image as (H, W, channels), turned upright as its EXIF data says."""
    try:
        upright = PIL.ImageOps.exif_transpose(image)
    except (OSError, ValueError, EOFError, AssertionError, AttributeError) as error:  # three of these say "closed"
        name = getattr(image, "filename", "") or "the PIL image"
        why = error if isinstance(error, OSError) else "it has been closed; use it inside its `with` block"
        raise DarknetError(f"{name}: cannot read it: {why}") from error
    if not upright.mode.startswith(("I", "F")):
        rgba = np.asarray(upright.convert("RGBA"))
        return from_array(cast(Pixels, cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGRA)), channels, as_darknet)
    stored = np.atleast_3d(np.asarray(upright))
    as_in_c = (stored >> 8).astype(np.uint8) if stored.itemsize == 2 else None
    if as_darknet and as_in_c is not None:
        return with_channels(as_in_c, channels)
    return with_channels(blank.to_8_bits(stored, as_in_c), channels)


def _read(file: IO[bytes], path: Path) -> bytes:
    require_kind(path, file.read(SNIFF_BYTES), FileKind.PICTURE)
    size = file.seek(0, os.SEEK_END)
    if size > limits.PICTURE_BYTES:
        raise DarknetError(f"{path}: too large for a picture; the limit is {limits.PICTURE_BYTES:,} bytes")
    file.seek(0)
    return file.read(size)


def _header(file: IO[bytes]) -> PIL.Image.Image | None:
    """The file as Pillow opens it, which decodes no pixels. PIL.Image.open refuses sizes far below our limit."""
    start = file.read(16)
    for load_plugins in (PIL.Image.preinit, PIL.Image.init):
        load_plugins()
        for opener, recognises in list(PIL.Image.OPEN.values()):
            with suppress(Exception):  # Pillow raises many kinds, and OpenCV has the last word on a strange file
                if recognises and recognises(start) is True:
                    file.seek(0)
                    return opener(file, "")
    if start[4:11] in (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf"):
        with explaining_a_slim_install():
            from pillow_heif import HeifImageFile
        with suppress(Exception):
            file.seek(0)
            return HeifImageFile(file)  # type: ignore[no-untyped-call]
    return None


def _orientation(header: PIL.Image.Image) -> int:
    if header.format == "HEIF":
        return int(header.info.get("original_orientation") or 1)
    with suppress(Exception):  # EXIF data is often malformed
        exif = header.getexif() if header.format == "TIFF" else PIL.Image.Exif()
        if "exif" in header.info:  # `getexif` would also read XMP, which OpenCV ignores
            exif.load(header.info["exif"])
        return int(exif.get(_ORIENTATION_TAG, 1))
    return 1


def _pages(header: PIL.Image.Image) -> list[int]:
    """The indices of a file's pages or frames. A phone's JPEG or HEIC holds further images, but it is one picture."""
    if header.format in ("PNG", "WEBP", "AVIF"):
        return list(range(getattr(header, "n_frames", 1)))
    pages = [0]
    with suppress(Exception):  # the pages before a damaged one are still read
        while header.format == "TIFF":
            header.seek(header.tell() + 1)
            if header.getexif().get(_SUBFILE_TAG, 0) not in (1, 4, 5):
                pages.append(header.tell())
    return pages
