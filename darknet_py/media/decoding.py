"""The one reader of picture files. It serves detection, training and `check`, so that they agree on what is readable.

The pixels are OpenCV's, as in C Darknet. This module adds what OpenCV keeps quiet about.
"""

import io
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

import cv2
import numpy as np
import PIL.Image
import simplejpeg

from ..base import limits
from ..base.errors import DarknetError
from ..base.types import Pixels
from ..formats.files import translating_os_errors
from ..formats.sniff import CONVERT_THEM, SNIFF_BYTES, UNREAD_SUFFIXES, FileKind, require_kind

_IN_MEMORY = Path("the picture's bytes")  # what messages call a file that has no name
_ORIENTATION_TAG = 0x0112
# What makes each EXIF orientation upright: whether to transpose, and then the code of a cv2.flip.
_UPRIGHT = {2: (False, 1), 3: (False, -1), 4: (False, 0), 5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0)}
_DARK = 64  # 14-bit values in a 16-bit file stay below this once they are cut to their top 8 bits
_HOT_SHARE = 0.001  # of the pixels, which a sensor may give at full scale whatever it sees
_END_OF_JPEG = b"\xff\xd9"  # which some cameras leave out
# libjpeg's words for damage, apart from stray bytes before a marker that only the headers have.
_DAMAGE = re.compile(r"Corrupt JPEG data(?!.*before marker 0x(c[0-2]|db|e.|fe))")


class PictureFile:
    """A picture file's bytes. After `decode`, `doubts` says why its pixels may not be the ones that were meant."""

    def __init__(self, source: Path | bytes) -> None:
        self.path = source if isinstance(source, Path) else _IN_MEMORY
        self.doubts: set[str] = set()
        with (
            translating_os_errors(self.path),
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
        ):
            self._data = _read(file, self.path)
        self._format, self.stored_size, self.orientation = _header(self._data)
        width, height = self.stored_size
        if width * height > limits.PICTURE_PIXELS:
            raise DarknetError(f"{self.path}: {width}x{height} is over the limit of {limits.PICTURE_PIXELS:,} pixels")

    @property
    def is_turned(self) -> bool:
        """Whether the file asks to be shown rotated or mirrored, which `decode` obeys."""
        return self.orientation in _UPRIGHT

    def decode(self, grey: bool = False) -> Pixels:
        """The upright picture as (H, W, 3) BGR, or as (H, W, 1) grey.

        C decodes straight to the network's channels (load_image_mat). A JPEG that is decoded as grey differs slightly
        from one that is decoded in colour and then converted.
        """
        if self._format in ("JPEG", "MPO") and (pixels := self._sound_jpeg(grey)) is not None:
            return self._upright(pixels)
        mode = cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR
        is_avif = self._format == "AVIF"  # OpenCV turns the other formats itself
        pixels = self._by_opencv(mode | cv2.IMREAD_IGNORE_ORIENTATION if is_avif else mode)
        if pixels is None:
            raise DarknetError(f"{self.path}: cannot decode it: {self._why_undecodable()}")
        if np.count_nonzero(pixels >= _DARK) <= _HOT_SHARE * pixels.size:
            self._doubt_its_depth()
        return self._upright(pixels) if is_avif else pixels

    def decode_with_alpha(self) -> Pixels | None:
        """The upright picture as BGRA, or None if it has no alpha channel."""
        pixels = self._by_opencv(cv2.IMREAD_UNCHANGED)
        if pixels is None or pixels.shape[2] != 4:
            return None
        pixels = (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8) if pixels.dtype.kind == "u" else None
        return pixels if pixels is None or self._format == "TIFF" else self._upright(pixels)  # a TIFF comes turned

    def _sound_jpeg(self, grey: bool) -> Pixels | None:
        """Decode with the libjpeg-turbo that OpenCV also uses, through a binding that reports damage.

        OpenCV fills in what follows a damaged block and returns as if all were well. None leaves the file to OpenCV.
        """
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self._data + _END_OF_JPEG, "GRAY" if grey else "BGR", strict=True)
            is_as_in_opencv = simplejpeg.decode_jpeg_header(self._data)[2] in ("Gray", "YCbCr")  # CMYK is not
        except (ValueError, KeyError) as error:  # the KeyError is for a rare kind of chroma subsampling
            if _DAMAGE.search(str(error)):
                self.doubts.add(f"{self.path}: this JPEG is damaged, so part of the picture may be wrong ({error})")
            return None
        return pixels if is_as_in_opencv else None

    def _by_opencv(self, mode: int) -> Pixels | None:
        try:
            pixels = cv2.imdecode(np.frombuffer(self._data, np.uint8), mode) if self._data else None
        except cv2.error as error:
            raise DarknetError(f"{self.path}: OpenCV refuses this picture: {error.err}") from error
        return None if pixels is None else cast(Pixels, np.atleast_3d(pixels))

    def _upright(self, pixels: Pixels) -> Pixels:
        transposes, flip = _UPRIGHT.get(self.orientation, (False, None))
        turned = cv2.transpose(pixels) if transposes else pixels
        return cast(Pixels, np.atleast_3d(turned if flip is None else cv2.flip(turned, flip)))

    def _doubt_its_depth(self) -> None:
        stored = self._by_opencv(cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
        if stored is None or stored.dtype not in (np.uint16, np.int16):
            return
        if 0 < (bits := int(np.quantile(stored, 1 - _HOT_SHARE, method="lower")).bit_length()) <= 14:
            self.doubts.add(
                f"{self.path}: it holds {bits}-bit values in a 16-bit file. As in C Darknet, only the top 8 bits are "
                "used, so the picture is nearly black. Scale it to 8 bits, as the training pictures were"
            )

    def _why_undecodable(self) -> str:
        stored = self._by_opencv(cv2.IMREAD_UNCHANGED)
        if stored is not None:
            return f"its pixels are {stored.dtype}, which have no fixed range; scale it to 8 bits"
        if self.path.suffix.lower() in UNREAD_SUFFIXES:
            return f"OpenCV does not read {self.path.suffix} files; {CONVERT_THEM}"
        return "it is empty, damaged, cut short or not a picture"


def _read(file: IO[bytes], path: Path) -> bytes:
    require_kind(path, file.read(SNIFF_BYTES), FileKind.PICTURE)
    size = file.seek(0, os.SEEK_END)
    if size > limits.PICTURE_BYTES:
        raise DarknetError(f"{path}: too large for a picture; the limit is {limits.PICTURE_BYTES:,} bytes")
    file.seek(0)
    return file.read(size)


def _header(data: bytes) -> tuple[str | None, tuple[int, int], int]:
    """The format, the size and the EXIF orientation, as Pillow reads them without decoding the pixels."""
    # PIL.Image.open would do, but it refuses pictures that are far below our limit.
    for load_plugins in (PIL.Image.preinit, PIL.Image.init):
        load_plugins()
        for opener, recognises in list(PIL.Image.OPEN.values()):
            with suppress(Exception):  # Pillow raises many kinds, and OpenCV has the last word on a strange file
                if recognises and recognises(data[:16]) is True:
                    image = opener(io.BytesIO(data), "")
                    exif = image.getexif() if image.format == "TIFF" else PIL.Image.Exif()
                    if "exif" in image.info:  # `getexif` would also read XMP, which OpenCV ignores
                        exif.load(image.info["exif"])
                    return image.format, image.size, int(exif.get(_ORIENTATION_TAG, 1))
    return None, (0, 0), 1
