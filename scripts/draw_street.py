"""Draw the README's street, and let the published yolov4-tiny find what is in it."""

import math
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import darknet_py as dn

SIZE = (900, 400)
ZOOM = 3  # it is drawn larger and then shrunk, which smooths its edges


class Pen:
    def __init__(self, picture: Image.Image) -> None:
        self._draw = ImageDraw.Draw(picture)

    def box(self, colour: str, left: float, top: float, right: float, bottom: float, radius: float = 0) -> None:
        self._draw.rounded_rectangle([ZOOM * each for each in (left, top, right, bottom)], ZOOM * radius, colour)

    def disc(self, colour: str, x: float, y: float, radius: float) -> None:
        self._draw.circle((ZOOM * x, ZOOM * y), ZOOM * radius, colour)

    def shape(self, colour: str, *points: tuple[float, float]) -> None:
        self._draw.polygon([(ZOOM * x, ZOOM * y) for x, y in points], colour)

    def line(self, colour: str, width: float, *points: tuple[float, float]) -> None:
        self._draw.line([(ZOOM * x, ZOOM * y) for x, y in points], colour, round(ZOOM * width), "curve")

    def ring(self, colour: str, width: float, x: float, y: float, radius: float) -> None:
        self._draw.circle((ZOOM * x, ZOOM * y), ZOOM * radius, None, colour, round(ZOOM * width))

    def text(self, colour: str, size: int, x: float, y: float, text: str) -> None:
        font = ImageFont.load_default(ZOOM * size)
        self._draw.text((ZOOM * x, ZOOM * y), text, colour, font, "mm", stroke_width=size // 10)


def around(x: float, y: float, radius: float, turns: float) -> tuple[float, float]:
    """The point at so many clockwise turns from the top of a circle."""
    return x + radius * math.sin(math.tau * turns), y - radius * math.cos(math.tau * turns)


def background(pen: Pen) -> None:
    for colour, left, top, right in [("#d9c3a5", 0, 150, 190), ("#c4ced9", 520, 170, 700), ("#e3cfb8", 700, 130, 900)]:
        pen.box(colour, left, top, right, 330)
        for x in range(left + 22, right - 30, 54):
            for y in range(top + 22, 290, 54):
                pen.box("#eef3f7", x, y, x + 28, y + 32)
    pen.box("#b5836b", 330, 50, 480, 330)
    pen.shape("#6d5a55", (318, 52), (405, 0), (492, 52))
    pen.box("#bfc2c4", 0, 325, 900, 360)
    pen.box("#70757c", 0, 360, 900, 400)
    for x in range(10, 900, 110):
        pen.box("#e8e8e8", x, 388, x + 60, 392)


def clock(pen: Pen, x: float, y: float) -> None:
    pen.disc("#2c2c30", x, y, 54)
    pen.disc("#faf8f0", x, y, 48)
    for hour in range(1, 13):
        pen.text("#222", 12, *around(x, y, 38, hour / 12), str(hour))
    pen.line("#222", 4, around(x, y, 23, 10 / 12), (x, y), around(x, y, 34, 2 / 12))


def stop_sign(pen: Pen, x: float, y: float) -> None:
    pen.box("#777", x - 4, y, x + 4, 350)
    for colour, radius in [("#fff", 62), ("#c8202a", 57)]:
        pen.shape(colour, *(around(x, y, radius, (corner + 0.5) / 8) for corner in range(8)))
    pen.text("#fff", 36, x, y, "STOP")


def traffic_light(pen: Pen, x: float, y: float) -> None:
    pen.box("#444", x - 4, y, x + 4, 350)
    pen.box("#1e2024", x - 24, y - 62, x + 24, y + 62, 8)
    for colour, shift in [("#ff3b30", -38), ("#4a4020", 0), ("#1f4430", 38)]:
        pen.disc(colour, x, y + shift, 15)


def bicycle(pen: Pen, x: float, y: float) -> None:
    for hub in (x - 55, x + 55):
        pen.ring("#1c1c1c", 5, hub, y, 38)
        for spoke in range(16):
            pen.line("#999", 0.7, (hub, y), around(hub, y, 34, spoke / 16))
    crank, seat, head = (x - 8, y + 2), (x - 24, y - 54), (x + 38, y - 56)
    pen.line("#15688f", 5, crank, (x - 55, y), seat, crank, head, seat)
    pen.line("#15688f", 5, (x + 55, y), (x + 34, y - 72))
    pen.line("#222", 4, (x + 22, y - 78), (x + 34, y - 72), (x + 48, y - 78))
    pen.line("#222", 4, seat, (x - 27, y - 66))
    pen.box("#222", x - 42, y - 72, x - 12, y - 64, 4)
    pen.disc("#333", *crank, 9)


def street() -> Image.Image:
    picture = Image.new("RGB", (ZOOM * SIZE[0], ZOOM * SIZE[1]), "#cfe6f7")
    pen = Pen(picture)
    background(pen)
    clock(pen, 405, 125)
    stop_sign(pen, 100, 120)
    traffic_light(pen, 800, 100)
    bicycle(pen, 610, 330)
    return picture.resize(SIZE, Image.Resampling.LANCZOS)


if __name__ == "__main__":
    found = dn.Detector(*sys.argv[1:] or ["yolov4-tiny"])(street())
    print(found)
    annotated = Image.fromarray(found.draw(thickness=3, font_size=18)[..., ::-1])
    annotated.quantize(256).save(Path(__file__).resolve().parent.parent / "docs/figures/result.png", optimize=True)
