"""Pictures that C Darknet reads as nearly blank. Each holds RAMP, whose values run from 0 to 255, in its own way."""

from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from support import noise

from darknet_py.media.pictures import as_frame, read_pixels

RAMP = np.tile(np.arange(256, dtype=np.uint8), (40, 1))
WIDE = RAMP.astype(np.int64)
DEEP = {
    "10-bit.png": np.uint16(WIDE * 4),
    "12-bit.png": np.uint16(WIDE * 16),
    "14-bit.tif": np.uint16(WIDE * 64),
    "12-bit.pgm": np.uint16(WIDE * 16),
    "centikelvin.tif": np.uint16(WIDE * 3 + 29400),
    "signed.tif": np.int16(WIDE * 6 - 800),
    "celsius.tif": np.float32(WIDE / 10 - 5),
    "counts.tif": np.int32(WIDE * 1000),
}


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("name", DEEP)
def test_a_narrow_range_is_stretched_alike_for_detection_and_training(name, channels):
    cv2.imwrite(name, DEEP[name])
    np.testing.assert_array_equal(as_frame(name, channels).pixels[..., 0], RAMP)
    np.testing.assert_array_equal(read_pixels(name, channels)[..., 0], RAMP)


@pytest.mark.parametrize("name", ["12-bit.png", "centikelvin.tif", "celsius.tif"])
def test_a_pil_image_is_read_as_its_file_is(name):
    cv2.imwrite(name, DEEP[name])
    with PIL.Image.open(name) as image:
        np.testing.assert_array_equal(as_frame(image, 1).pixels[..., 0], RAMP)


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("14-bit.tif", 65535),
        ("centikelvin.tif", 0),
        ("signed.tif", -32768),
        ("signed.tif", -9999),
        ("celsius.tif", np.nan),
    ],
)
def test_a_border_of_no_data_takes_no_part_in_the_range(name, mark):
    cv2.imwrite(name, np.pad(DEEP[name], 8, constant_values=mark))
    np.testing.assert_array_equal(as_frame(name, 1).pixels[8:-8, 8:-8, 0], RAMP)


def test_a_hot_pixel_takes_no_part_in_the_range_and_stays_white():
    stored = DEEP["12-bit.png"].copy()
    stored[5, 5:7] = 40000, 65535
    cv2.imwrite("a.png", stored)
    pixels = as_frame("a.png", 1).pixels[..., 0]
    np.testing.assert_array_equal(pixels[6:], RAMP[6:])
    assert pixels[5, 5:7].tolist() == [255, 255]


@pytest.mark.parametrize(
    "values", [WIDE * 250 + 7, WIDE * 100 + 9000, WIDE // 16 * 257], ids=["full", "hazy", "widened"]
)
def test_a_picture_that_c_reads_well_keeps_its_pixels(values):
    cv2.imwrite("a.png", np.uint16(values))
    np.testing.assert_array_equal(as_frame("a.png", 3).pixels, cv2.imread("a.png"))


def test_a_10_bit_avif_keeps_the_pixels_that_opencv_gives_c():
    cv2.imwrite("a.avif", np.dstack([DEEP["10-bit.png"] // 2 + 200] * 3), [cv2.IMWRITE_AVIF_DEPTH, 10])
    np.testing.assert_array_equal(as_frame("a.avif", 3).pixels, cv2.imread("a.avif"))


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - RAMP), (255, RAMP)], ids=["black", "white"])
def test_a_shape_in_the_alpha_channel_is_laid_on_a_plain_ground(ink, expected):
    drawing = np.dstack([np.full_like(RAMP, ink)] * 3 + [RAMP])
    cv2.imwrite("a.png", drawing)
    for picture in ("a.png", Path("a.png").read_bytes(), drawing, PIL.Image.fromarray(drawing)):
        np.testing.assert_array_equal(as_frame(picture, 3).pixels[..., 1], expected)
        np.testing.assert_array_equal(as_frame(picture, 4).pixels, drawing)
        assert np.all(as_frame(picture, 3, as_darknet=True).pixels == ink)


def test_the_alpha_of_a_usable_picture_is_dropped_as_in_c():
    cv2.imwrite("a.png", np.dstack([noise(), noise(seed=1)[..., 0]]))
    np.testing.assert_array_equal(as_frame("a.png", 3).pixels, noise())


@pytest.mark.parametrize("name", ["12-bit.png", "centikelvin.tif", "signed.tif"])
def test_as_darknet_keeps_the_pixels_that_opencv_gives_c(name):
    cv2.imwrite(name, DEEP[name])
    np.testing.assert_array_equal(as_frame(name, 3, as_darknet=True).pixels, cv2.imread(name))
