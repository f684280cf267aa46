"""Reading picture files: the right pixels, or a word about why not."""

import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pillow_heif
import pytest
from support import noise, write

import darknet_py as dn
from darknet_py.base.errors import Report
from darknet_py.data.pictures import examine_pictures
from darknet_py.media.decoding import PictureFile
from darknet_py.media.pictures import as_frame

BLOCKS = noise(2, 3).repeat(16, 0).repeat(16, 1)  # which survive lossy formats


def save_turned(path, bgr, orientation, mode="RGB"):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    PIL.Image.fromarray(bgr[..., ::-1]).convert(mode).save(path, exif=exif)


def damaged_jpeg(put_in=bytes(3000)):
    """A JPEG with 3,000 bytes replaced. Zeros decode to more blocks than the noise did, so its picture ends early."""
    encoded = bytearray(cv2.imencode(".jpg", noise(200, 200))[1])
    encoded[5000:8000] = put_in
    return bytes(encoded)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "channels"), [("jpg", 3), ("jpg", 1), ("avif", 3), ("webp", 3), ("png", 4), ("tif", 4)]
)
def test_a_picture_is_turned_as_opencv_turns_a_png(suffix, channels, orientation):
    save_turned("expected.png", BLOCKS, orientation)
    expected = cv2.imread("expected.png", cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR)
    save_turned(f"a.{suffix}", BLOCKS, orientation, "RGBA" if channels == 4 else "RGB")
    pixels = as_frame(f"a.{suffix}", channels).pixels
    assert pixels.shape == (*expected.shape[:2], channels)
    np.testing.assert_allclose(pixels[8::16, 8::16, :3], np.atleast_3d(expected)[8::16, 8::16], atol=20)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {"subsampling": 0}), ("RGB", {"subsampling": 1}), ("RGB", {"progressive": True}), ("L", {}), ("CMYK", {})],
)
def test_a_jpeg_gives_the_very_pixels_that_opencv_gives_c(mode, options):
    PIL.Image.fromarray(noise(45, 67)).convert(mode).save("a.jpg", **options)
    np.testing.assert_array_equal(as_frame("a.jpg", 3).pixels, cv2.imread("a.jpg"))
    np.testing.assert_array_equal(as_frame("a.jpg", 1).pixels[..., 0], cv2.imread("a.jpg", cv2.IMREAD_GRAYSCALE))


@pytest.mark.parametrize("put_in", [b"", b"\xff\x37" * 300], ids=["lost bytes", "rubbish"])
def test_a_jpeg_that_has_lost_part_of_its_picture_is_named(model, put_in):
    write(Path("torn.jpg"), damaged_jpeg(put_in))
    with pytest.warns(dn.DarknetWarning, match="torn.jpg: this JPEG is damaged"):
        found = dn.Detector(*model)("torn.jpg")
    np.testing.assert_array_equal(found.image, cv2.imread("torn.jpg"))


@pytest.mark.parametrize(("old", "new"), [(b"\xff\xd9", b""), (b"\xff\xdb", b"\0\0\xff\xdb")], ids=["no end", "gap"])
def test_a_jpeg_with_all_of_its_pixels_opens_in_silence(old, new):
    cv2.imwrite("whole.jpg", noise())
    flawed = write(Path("flawed.jpg"), Path("whole.jpg").read_bytes().replace(old, new, 1))
    np.testing.assert_array_equal(as_frame(flawed, 3).pixels, cv2.imread("whole.jpg"))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True}])
@pytest.mark.parametrize("trailer", [b"", b"a phone's video" * 9], ids=["plain", "with a trailer"])
def test_a_jpeg_that_ends_in_grey_of_its_own_opens_in_silence(options, trailer):
    PIL.Image.fromarray(np.vstack([noise(), np.full((32, 64, 3), 128, np.uint8)])).save("a.jpg", **options)
    np.testing.assert_array_equal(as_frame(Path("a.jpg").read_bytes() + trailer, 3).pixels, cv2.imread("a.jpg"))


def test_a_jpeg_that_is_cut_short_is_refused():
    with pytest.raises(dn.DarknetError, match="cut short"):
        as_frame(write(Path("cut.jpg"), cv2.imencode(".jpg", noise())[1][:-100].tobytes()), 3)


@pytest.mark.parametrize("channels", [3, 4])
def test_a_full_16_bit_picture_and_a_dark_8_bit_one_pass_in_silence(channels):
    pixels = np.dstack([noise(), noise()[..., 0]])[..., :channels]
    cv2.imwrite("p16.png", pixels.astype(np.uint16) * 257)
    cv2.imwrite("dark.png", pixels // 16)
    np.testing.assert_array_equal(as_frame("p16.png", channels).pixels, pixels)
    np.testing.assert_array_equal(as_frame("dark.png", channels).pixels, pixels // 16)


def test_check_and_detect_refuse_the_same_pictures_for_the_same_cause(cli, data, recipe, model):
    write(Path("cut.png"), cv2.imencode(".png", noise())[1][:-500].tobytes())
    PIL.Image.fromarray(noise()).save("old.tga")
    write(Path("list.txt"), "cut.png\nold.tga\n")
    write(Path("odd.data"), "classes=3\ntrain=list.txt\n")
    checked = cli("check", recipe(), "odd.data", status=1).output
    for said in (checked, cli("detect", *model, "list.txt", status=1).stderr):
        assert "cut.png: cannot decode it: it is empty, damaged, cut short" in said
        assert "old.tga: cannot decode it: OpenCV does not read .tga files" in said


def test_check_counts_turned_pictures_and_names_damaged_ones(cli, data, recipe):
    first, second, third, *_ = map(Path, (data.parent / "train.txt").read_text().split())
    save_turned(first, BLOCKS, 6)
    save_turned(second, BLOCKS, 3)
    third.write_bytes(damaged_jpeg())
    said = cli("check", recipe(), data).output
    assert "2 of 16 pictures carry an EXIF rotation" in said
    assert f"{third.name}: this JPEG is damaged" in said


def test_a_picture_over_the_limit_is_refused_from_its_header():
    encoded = bytearray(cv2.imencode(".png", noise())[1])
    encoded[16:24] = struct.pack(">II", 40_000, 30_000)
    encoded[29:33] = struct.pack(">I", zlib.crc32(encoded[12:29]))
    with pytest.raises(dn.DarknetError, match="40000x30000 is over the limit of 1,073,741,824 pixels"):
        as_frame(write(Path("vast.png"), bytes(encoded)), 3)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "gif"])
def test_a_closed_pil_image_is_a_clear_error(suffix):
    PIL.Image.fromarray(noise()).save(f"a.{suffix}")
    with PIL.Image.open(f"a.{suffix}") as left_its_block:
        pass
    closed = PIL.Image.fromarray(noise())
    closed.close()
    for image in (left_its_block, closed):
        with pytest.raises(dn.DarknetError, match="has been closed"):
            as_frame(image, 3)


def test_a_tiff_that_opencv_cannot_unpack_is_read(capfd):
    PIL.Image.fromarray(noise()[..., ::-1]).save("a.tif", compression="zstd")
    np.testing.assert_array_equal(as_frame("a.tif", 3).pixels, noise())
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_phones_heic_is_read_upright(orientation):
    save_turned("expected.png", BLOCKS, orientation)
    with PIL.Image.open("expected.png") as image:
        heif = pillow_heif.from_bytes("RGB", image.size, image.tobytes())
        heif.save("a.heic", quality=95, exif=image.getexif().tobytes())
    pixels, expected = as_frame("a.heic", 3).pixels, cv2.imread("expected.png")
    assert pixels.shape == expected.shape
    [info] = examine_pictures([Path("a.heic")], Path("list.txt"), Report()).values()
    assert (info.orientation, info.stored_size) == (orientation, (48, 32))
    np.testing.assert_allclose(pixels[8::16, 8::16], expected[8::16, 8::16], atol=20)
    with pytest.raises(dn.DarknetError, match="cut short"):
        as_frame(Path("a.heic").read_bytes()[:-60], 3)


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {"progressive": True}), ("L", {}), ("CMYK", {}), ("RGB", {"restart_marker_rows": 1})]
)
def test_a_corrupt_jpeg_is_told_from_a_whole_one(mode, options):
    PIL.Image.fromarray(noise(200, 200)).convert(mode).save("a.jpg", **options)
    whole = Path("a.jpg").read_bytes()
    assert not PictureFile(whole).is_corrupt_jpeg()
    assert not PictureFile(whole[:-2]).is_corrupt_jpeg()  # as from a camera that leaves out the end marker
    assert PictureFile(whole[:5000] + b"\xff\0" * 200 + whole[5400:]).is_corrupt_jpeg()
