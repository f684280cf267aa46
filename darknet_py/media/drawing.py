"""Pictures for people to look at: drawing boxes, and cutting them out or blurring them."""

import colorsys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ..base.errors import warn
from ..base.types import Floats, Pixels

Colour = tuple[int, int, int]

# Pillow looks for these in the system's font folders, for names that its own font cannot show.
_SYSTEM_FONTS = (
    "DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc",
    "DroidSansFallbackFull.ttf", "NotoSansArabic-Regular.ttf", "NotoSansHebrew-Regular.ttf",
    "NotoSansThai-Regular.ttf", "NotoSansDevanagari-Regular.ttf", "FreeSerif.ttf", "unifont.otf",  # Linux
    "Arial Unicode.ttf", "PingFang.ttc", "AppleSDGothicNeo.ttc",  # macOS
    "segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf",  # Windows
)  # fmt: skip
_NO_SUCH_CHARACTER = "\U0010fffd"
_LONGEST_NAME = 60
_SMALLEST_TEXT = 11  # pixels
_BLURRED_CELLS = 6  # along a box's longer side, which is too few to show a face or a number plate


def draw_boxes(
    image: Pixels,
    xyxy: NDArray[np.float32],
    class_ids: Sequence[int],
    names: Sequence[str] | None,
    notes: Sequence[str] | None = None,
    thickness: int | None = None,
    font_size: int | None = None,
) -> Pixels:
    """A copy of the BGR `image` with the boxes on it. Each label is a name and a note, such as the score.

    `xyxy` is (n, 4) of left, top, right and bottom in pixels. The boxes must come best first and lie within the
    picture. The best are drawn on top, and their labels get the first choice of a place.
    """
    canvas = image.copy()
    sizes = _text_sizes(xyxy, image).tolist()
    corners = xyxy.round().astype(int).tolist()
    for (left, top, right, bottom), class_id, size in zip(corners[::-1], class_ids[::-1], sizes[::-1], strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), _colour(class_id), thickness or round(size / 8))
    if names is None:
        return canvas
    taken = np.zeros(canvas.shape[:2], bool)
    for row, (class_id, name) in enumerate(zip(class_ids, names, strict=True)):
        name = _drawable_name(name[:_LONGEST_NAME], class_id)
        note = notes[row] if notes else ""
        label = _render_label(name, note, _colour(class_id), font_size or sizes[row])
        _paste_label(label, canvas, taken, *corners[row][:2])
    return canvas


def _text_sizes(xyxy: NDArray[np.float32], image: Pixels) -> NDArray[np.int64]:
    """The height of each label's text: it grows with the root of its box's side, so a large box buries no small one.

    The sizes go up in steps of a quarter, so that a label does not tremble with its box in a video.
    """
    widths, heights = (xyxy[:, 2:] - xyxy[:, :2]).T
    largest = max(_SMALLEST_TEXT, sum(image.shape[:2]) / 80)
    sizes = (1.3 * (widths * heights) ** 0.25).clip(_SMALLEST_TEXT, largest)
    return (_SMALLEST_TEXT * 1.25 ** np.floor(np.emath.logn(1.25, sizes / _SMALLEST_TEXT))).round().astype(np.int64)


def draw_plain_box(image: Pixels, corners: Sequence[int], label: str, colour: Sequence[int]) -> None:
    """Draw one box on `image` itself, in the thin style of C's darknet.py. `corners` is left, top, right, bottom."""
    cv2.rectangle(image, corners[:2], corners[2:], colour, 1)
    cv2.putText(image, label, (corners[0], corners[1] - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, 2)


def _paste_label(label: Pixels, canvas: Pixels, taken: NDArray[np.bool_], left: int, top: int) -> None:
    """Paste a label above its box, or a little lower if another label is there. It is left out if no place is free.

    `taken` is an (H, W) mask of the pixels that labels cover so far.
    """
    label = label[: canvas.shape[0], : canvas.shape[1]]
    height, width = label.shape[:2]
    left = min(left, canvas.shape[1] - width)
    for shift in range(-1, 4):
        row = min(max(top + shift * height, 0), canvas.shape[0] - height)
        area = np.s_[row : row + height, left : left + width]
        if not taken[area].any():
            canvas[area] = label
            taken[area] = True
            return


def _colour(class_id: int) -> Colour:
    """A class's BGR colour. Hues a golden ratio apart keep neighbours distinct.

    Classes 5, 8 or 13 apart, such as COCO's car and truck, come near in hue, so they take turns among three shades.
    """
    saturation, value = ((0.75, 1), (0.3, 1), (0.7, 0.75))[class_id % 3]
    red, green, blue = colorsys.hsv_to_rgb(class_id * 0.618034 % 1, saturation, value)
    return round(255 * blue), round(255 * green), round(255 * red)


@lru_cache(maxsize=512)
def _render_label(name: str, note: str, colour: Colour, size: int) -> Pixels:
    """A small picture of the name and the note on `colour`."""
    font = _font(_font_for(name) or "", size)
    margin = size // 4
    text = f"{name} {note}".strip()
    ascent, descent = font.getmetrics()
    label = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, ascent + descent), colour)
    is_dark = np.dot(colour, (0.114, 0.587, 0.299)) < 120  # its luma
    ImageDraw.Draw(label).text((margin, 0), text, fill="white" if is_dark else "black", font=font)
    return np.asarray(label)


@cache
def _drawable_name(name: str, class_id: int) -> str:
    """The name on one line, or the class's number if no installed font has all of its characters."""
    name = " ".join(name.split())
    if _font_for(name) is not None:
        return name
    warn("no installed font can show some class names, so their numbers are drawn; install Noto (fonts-noto)")
    return f"class {class_id}"


@cache
def _font_for(name: str) -> str | None:
    """The file of a font with every character of `name`: "" for Pillow's own, and None if there is none."""
    for file in ("", *_SYSTEM_FONTS):
        with suppress(OSError):
            font = _font(file, 16)
            missing = bytes(font.getmask(_NO_SUCH_CHARACTER))  # the glyph that stands in for any absent character
            if all(bytes(font.getmask(character)) != missing for character in name.replace(" ", "") + "#0%"):
                return file
    return None


@lru_cache(maxsize=32)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    font = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font


def regions(image: Pixels, xyxy: Floats) -> list[Pixels]:
    """For each box, a view of every pixel that it touches. A box outside the picture gets the nearest pixel."""
    size = np.array(image.shape[1::-1])
    starts = np.floor(xyxy[:, :2]).clip(0, size - 1).astype(int)
    ends = np.ceil(xyxy[:, 2:]).clip(starts + 1, size).astype(int)
    return [image[top:bottom, left:right] for (left, top), (right, bottom) in zip(starts, ends, strict=True)]


def blurred(image: Pixels, xyxy: Floats) -> Pixels:
    """A copy in which each box is reduced to a few averages. A Gaussian blur would keep detail that can be restored."""
    image = image.copy()
    for region in regions(image, xyxy):
        height, width = region.shape[:2]
        cell = max(width / _BLURRED_CELLS, height / _BLURRED_CELLS, 4)
        cells = max(round(width / cell), 1), max(round(height / cell), 1)
        region[:] = cv2.resize(cv2.resize(region, cells, interpolation=cv2.INTER_AREA), (width, height))
    return image
