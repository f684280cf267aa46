"""Pictures that C Darknet reads as nearly blank. Each holds RAMP, whose values run from 0 to 255, in its own way."""

from pathlib import Path

import av
import cv2
import numpy as np
import PIL.Image
import PIL.TiffImagePlugin
import pytest
from support import ROOT, noise, write
from videos import read_by_opencv

import darknet_py as dn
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
        ("centikelvin.tif", 32767),
        ("celsius.tif", -3.4e38),
        ("celsius.tif", np.nan),
    ],
)
def test_a_border_of_no_data_takes_no_part_in_the_range(name, mark):
    cv2.imwrite(name, np.pad(DEEP[name], 8, constant_values=mark))
    np.testing.assert_array_equal(as_frame(name, 1).pixels[8:-8, 8:-8, 0], RAMP)


def test_a_small_hole_of_zeros_takes_no_part_in_the_range():
    stored = DEEP["centikelvin.tif"].copy()
    stored[10:18, 100:108] = 0
    cv2.imwrite("a.tif", stored)
    np.testing.assert_array_equal(as_frame("a.tif", 1).pixels[20:, :, 0], RAMP[20:])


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


def write_deep_video(path, pixels, pixel_format):
    with av.open(path, "w") as output:
        stream = output.add_stream("ffv1", 10, width=256, height=40, pix_fmt=pixel_format)
        stored = "gray16le" if pixels.ndim == 2 else "rgb48le"
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, stored)), *stream.encode()])


@pytest.mark.parametrize(
    ("pixels", "pixel_format"), [(DEEP["12-bit.png"], "gray16le"), (np.dstack([DEEP["12-bit.png"]] * 3), "gbrp16le")]
)
def test_a_video_is_stretched_as_a_picture_is(model, pixels, pixel_format):
    write_deep_video("a.mkv", pixels, pixel_format)
    [found] = dn.Detector(*model).stream("a.mkv")
    np.testing.assert_array_equal(found.image[..., 1], RAMP)
    [found] = dn.Detector(*model, pixels="darknet").stream("a.mkv")
    np.testing.assert_allclose(found.image[..., 1], RAMP / 16, atol=1)


def twelve_bit_copy(picture, copy):
    cv2.imwrite(str(copy), cv2.imread(str(picture)).astype(np.uint16) * 16)


def test_detect_sees_a_deep_picture_and_the_stand_ins_for_c_do_not(cli):
    demo = [ROOT / f"darknet_py/_demo/shapes.{suffix}" for suffix in ("cfg", "weights")]
    twelve_bit_copy(demo[0].with_suffix(".png"), "deep.png")
    shapes = {"circle", "square", "triangle"}
    assert shapes <= set(cli("detect", *demo, "deep.png").stdout.split())
    assert "0 objects" in cli("detect", *demo, "deep.png", "--pixels", "darknet").stdout
    write(Path("a.data"), f"names={demo[0].with_suffix('.names')}\n")
    assert "%" not in cli("detector", "test", "a.data", *demo, "deep.png", "-dont_show").stdout
    image = dn.darknet.load_image(b"deep.png", 0, 0)
    assert max(image.data[: image.w * image.h]) < 16 / 255
    with pytest.raises(dn.DarknetError, match="pixels must be auto or darknet, not 'C'"):
        dn.Detector(*demo, pixels="C")


def test_training_says_that_c_would_need_converted_pictures(data, recipe):
    for picture in (data.parent / "train.txt").read_text().split():
        twelve_bit_copy(picture, "copy.png")
        Path("copy.png").replace(picture)

    with pytest.warns(dn.DarknetWarning, match="C Darknet reads 16 of 16 pictures as nearly blank"):
        dn.train(data, recipe(), max_batches=1)
    with pytest.warns(dn.DarknetWarning, match="convert them to an ordinary JPEG or PNG"):
        assert dn.Dataset(data, recipe())[0][0].max() > 0.5
    dn.train(data, recipe(), max_batches=1, backup="as-in-c", pixels="darknet")  # where a warning would be an error
    assert dn.Dataset(data, recipe(), pixels="darknet")[0][0].max() < 0.1


@pytest.mark.parametrize(("suffix", "seconds"), [("tif", 1), ("png", 0.1), ("webp", 0.1), ("avif", 0.1)])
def test_every_page_and_every_frame_is_read(cli, model, suffix, seconds):
    first, *others = (PIL.Image.new("RGB", (64, 48), (shade,) * 3) for shade in (50, 120, 200))
    first.save(f"a.{suffix}", save_all=True, append_images=others, duration=100)
    results = list(dn.Detector(*model).stream(f"a.{suffix}"))
    assert [found.frame for found in results] == [0, 1, 2]
    np.testing.assert_allclose([found.time for found in results], [0, seconds, 2 * seconds])
    np.testing.assert_allclose([found.image.mean() for found in results], [50, 120, 200], atol=2)
    cli("detect", *model, f"a.{suffix}", "--every", "2")
    assert len(read_by_opencv(f"predictions/a.{suffix}.mp4")) == 2


def test_a_tiffs_thumbnail_is_no_page(model):
    with PIL.TiffImagePlugin.AppendingTiffWriter("a.tif", new=True) as file:
        for size, subfile in (((64, 48), 0), ((16, 12), 1)):
            PIL.Image.new("RGB", size).save(file, "TIFF", tiffinfo={254: subfile})
            file.newFrame()
    assert [found.frame for found in dn.Detector(*model).stream("a.tif")] == [None]


def objects_on(ground, shade):
    """Three noisy squares of about this shade, of which one touches the edge. A value past 65535 is overexposed."""
    is_object = np.zeros((90, 120), bool)
    is_object[0:20, 10:30] = is_object[40:60, 50:70] = is_object[60:80, 90:110] = True
    grain = np.random.default_rng(0).integers(0, 200, is_object.shape)
    return np.where(is_object, shade + grain, ground + grain if 0 < ground < 65535 else ground).clip(0, 65535)


@pytest.mark.parametrize(("ground", "shade"), [(3000, 70000), (65535, 9000), (0, 50000)])
def test_a_plain_ground_or_an_overexposed_object_is_no_border(ground, shade):
    cv2.imwrite("a.png", np.uint16(objects_on(ground, shade)))
    np.testing.assert_array_equal(as_frame("a.png", 3).pixels, cv2.imread("a.png"))


def test_a_small_bright_object_on_a_dark_field_keeps_cs_pixels():
    stored = np.uint16(np.random.default_rng(0).integers(500, 900, (300, 400)))
    stored[100:108, 100:108] = 50000
    cv2.imwrite("a.png", stored)
    np.testing.assert_array_equal(as_frame("a.png", 3).pixels, cv2.imread("a.png"))


def test_a_few_hidden_pixels_of_another_colour_do_not_hide_a_shape():
    drawing = np.tile(np.dstack([np.zeros_like(RAMP)] * 3 + [RAMP]), (4, 1, 1))
    drawing[:3, 0, :3] = 255  # where it is wholly transparent
    cv2.imwrite("a.png", drawing)
    PIL.Image.fromarray(np.ascontiguousarray(drawing[..., 2:])).save("grey.tif")
    for name in ("a.png", "grey.tif"):
        np.testing.assert_array_equal(as_frame(name, 3).pixels[:40, :, 1], 255 - RAMP)
