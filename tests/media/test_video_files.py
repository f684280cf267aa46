"""Reading and writing video files."""

import gc
import os
import struct
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from support import FAULTS, noise, python, write
from videos import read_by_opencv, write_patches, write_video

import darknet_py as dn
from darknet_py.media.pictures import Reading
from darknet_py.media.sources import frames_of


def frames(source, on_error=None):
    return list(frames_of(source, Reading(3), on_error))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.m2ts"])
def test_the_frames_are_those_that_opencv_gives_c(name):
    read = frames(write_video(name, 12))
    assert [frame.number for frame in read] == list(range(12))
    assert [frame.time for frame in read] == pytest.approx(np.arange(12) / 10)
    np.testing.assert_allclose([frame.image for frame in read], np.array(read_by_opencv(name), int), atol=3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_damaged_spot_is_passed_over_and_then_reported(name):
    content, errors = bytearray(write_video(name, 60).read_bytes()), []
    content[len(content) // 3 : len(content) // 3 + 4000] = bytes(4000)
    read = frames(write(Path(name), content), errors.append)
    assert 45 <= len(read) < 60
    assert read[-1].time > 5
    [error] = errors
    assert f"{name}: it is damaged" in str(error)
    assert f"the {len(read)} frames that could be read" in str(error)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_file_that_is_cut_short_is_an_error(name):
    content = write_video(name, 60, options={"movflags": "faststart"} if name == "a.mp4" else {}).read_bytes()
    with pytest.raises(dn.DarknetError, match=r"it ends after \d.\d of 6.0 s"):
        frames(write(Path(name), content[: len(content) // 2]))


def test_neither_longer_sound_nor_a_pause_is_damage():
    assert len(frames(write_video("a.mkv", 4, sound=5))) == 4
    assert len(frames(write_video("b.mkv", 4, times=[0, 0.1, 3, 3.1]))) == 4


def test_a_phones_rotation_is_applied():
    picture = np.zeros((48, 64, 3), np.uint8)
    picture[:16, :16] = 255
    content = write_video("a.mp4", [picture]).read_bytes()
    upright, clockwise = (struct.pack(">5i", a, b, 0, -b, a) for a, b in [(65536, 0), (0, 65536)])
    at = content.index(upright, content.index(b"tkhd"))  # the track's matrix
    [frame] = frames(write(Path("a.mp4"), content[:at] + clockwise + content[at + 20 :]))
    assert frame.size == (48, 64)
    assert frame.image[:12, -12:].min() > 200


def test_a_name_that_is_not_utf8(model, cli):
    name = os.fsdecode(b"caf\xe9.mp4")
    cli("detect", *model, write_video("a.mp4", 2).rename(name))
    assert len(frames(Path("predictions", name))) == 2


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_metadata_that_is_not_utf8(name):
    content = write_video(name, 2).read_bytes()
    assert b"Lavf" in content  # the name of the program that wrote it
    assert len(frames(write(Path(name), content.replace(b"Lavf", b"caf\xe9")))) == 2


@pytest.mark.parametrize("content", ["", "no video", "#EXTM3U\n"])
def test_what_is_no_video_is_named(content):
    with pytest.raises(dn.DarknetError, match=r"a\.mp4: cannot open it: it is damaged or not a video"):
        frames(write(Path("a.mp4"), content))


def saved_by_detect(model, cli, source):
    cli("detect", *model, source, "--thresh", 1)
    [path] = Path("predictions").glob("[!.]*")
    return path


def test_a_saved_video_is_what_browsers_play(model, cli):
    picture = cv2.resize(noise(3, 4), (64, 48))
    path = saved_by_detect(model, cli, write_video("a.avi", [picture] * 2, codec="mpeg4"))
    with av.open(str(path)) as saved:
        [video] = saved.streams
        assert (video.codec_context.name, video.codec_context.pix_fmt) == ("h264", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")  # so it starts before it is all there
    assert np.abs(read_by_opencv(path)[0] - picture.astype(int)).mean() < 8


@pytest.mark.parametrize(
    ("rate", "times"), [(Fraction(119937, 1000), np.arange(9) / 119.937), (10, [0, 0.1, 0.2, 1.5, 1.6])]
)
def test_a_saved_video_keeps_the_timing(rate, times, model, cli):
    with av.open(str(saved_by_detect(model, cli, write_video("a.mp4", len(times), rate, times=times)))) as saved:
        assert [frame.time for frame in saved.decode(video=0)] == pytest.approx(times, abs=2e-5)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.mkv", "pcm_s16le"), ("a.ts", "ac3")])
def test_a_saved_video_keeps_the_sound_in_step(name, codec, model, cli):
    with av.open(str(saved_by_detect(model, cli, write_video(name, 20, sound=3, sound_codec=codec)))) as saved:
        assert saved.streams.audio[0].codec_context.name == "aac"
        wave = np.hstack([frame.to_ndarray()[0] for frame in saved.decode(audio=0)])
    assert np.argmax(wave > 0.2) / 48000 == pytest.approx(1, abs=0.03)
    assert len(wave) / 48000 == pytest.approx(3, abs=0.1)


def test_videos_leave_no_converter_behind_as_garbage(model):
    videos = [write_video("a.mp4", 2)] * 5
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is av.filter.Graph for each in gc.get_objects())
        assert len(list(dn.Detector(*model).stream(videos))) == 10
        assert sum(type(each) is av.filter.Graph for each in gc.get_objects()) <= before + 1
    finally:
        gc.enable()


def test_opencv_is_loaded_before_pyav_or_imshow_would_hang():
    code = "import sys, darknet_py.media.video; print([name for name in sys.modules if name in ('av', 'cv2')])"
    assert python(code).stdout == "['cv2', 'av']\n"


def test_a_saved_video_keeps_the_shape_of_its_pixels(model, cli):
    cli("detect", *model, write_video("a.mp4", 2, pixel="4/3"))
    with av.open("predictions/a.mp4") as saved:
        assert str(saved.streams.video[0].sample_aspect_ratio) == "4/3"


def test_joined_clips_are_whole_and_their_time_runs_on():
    assert [frame.time for frame in frames(FAULTS / "joined-video" / "joined.ts")] == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize("codec", ["h264", "mpeg2video"])
@pytest.mark.parametrize("start", [1, 2, 100], ids=["starts again", "runs on", "leaps"])
def test_clips_are_whole_whatever_their_clock_does(codec, start):
    clips = [write_video("a.ts", 10, codec=codec, times=at + np.arange(10) / 10).read_bytes() for at in (1, start)]
    assert len(frames(write(Path("b.ts"), b"".join(clips)))) == 20


@pytest.mark.parametrize("lost", ["the end of a frame", "a whole frame"])
def test_a_loss_just_before_a_key_frame_is_not_taken_for_a_join(lost):
    with av.open(write_video("a.ts", 20)) as video:
        packets = [(packet.pos, packet.is_keyframe) for packet in video.demux() if packet.size]
    last, key = next((one[0], other[0]) for one, other in pairwise(packets[5:]) if other[1])
    content, start = Path("a.ts").read_bytes(), last if lost == "a whole frame" else last + 188
    with pytest.raises(dn.DarknetError, match="it is damaged"):
        frames(write(Path("b.ts"), content[:start] + content[key:]))


def test_a_saved_copy_of_joined_clips_has_the_sound_of_each(model, cli):
    joined = write(Path("b.ts"), write_video("a.ts", 20, sound=2, sound_codec="ac3").read_bytes() * 2)
    with av.open(saved_by_detect(model, cli, joined)) as saved:
        wave = np.hstack([frame.to_ndarray()[0] for frame in saved.decode(audio=0)])
    assert np.argmax(wave[120_000:] > 0.2) / 48000 == pytest.approx(0.5, abs=0.03)  # from 2.5 s to the second tone


COLOURS = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200], [20, 20, 20], [128, 128, 128]])


def patches_of(name):
    return frames(name)[0].image[16, 16::32, ::-1].astype(int)


def test_bt709_video_has_its_true_colours():
    read = patches_of(write_patches("a.mkv", COLOURS / 255, (0.2126, 0.0722), (1, 1, 1)))
    np.testing.assert_allclose(read, COLOURS, atol=2)


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 + 32 * 2413 * power) / (4096 + 32 * 2392 * power)) ** (2523 / 32)


def hlg(nits):
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[:, None] ** (-1 / 6)
    bright = 0.17883277 * np.log(12 * np.maximum(scene, 1 / 12) - 0.28466892) + 0.55991073
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.long
@pytest.mark.parametrize(("curve", "transfer"), [(pq, 16), (hlg, 18)])
def test_hdr_video_keeps_its_saturation_and_its_highlights(curve, transfer):
    """The curves are BT.2100's, with white at 203 nits. Read as ordinary video, green's saturation is under 0.65."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = np.vstack([(COLOURS / 255) ** 2.4, [[1] * 3, [2] * 3, [4] * 3]])
    read = patches_of(write_patches("a.mkv", curve(203 * light @ to_bt2020.T), (0.2627, 0.0593), (9, 9, transfer)))
    assert read[:3].argmax(1).tolist() == [0, 1, 2]
    assert 1 - read[:3].min(1) / read[:3].max(1) == pytest.approx([0.8] * 3, abs=0.1)
    assert np.ptp(read[3:], axis=1).max() <= 2  # grey stays grey
    assert np.diff(read[3:, 0]).min() > 15
