"""Lasting ids, and the other options of `Detector.stream`."""

import cv2
import numpy as np
import pytest
from support import DEMO, fixed_boxes, noise
from videos import write_video

import darknet_py as dn


def passing(count=12):
    """A circle that goes right, and a square that goes left below it."""
    pictures = [np.full((192, 256, 3), 40, np.uint8) for _ in range(count)]
    for step, picture in enumerate(pictures):
        cv2.circle(picture, (50 + 10 * step, 50), 28, (60, 60, 255), -1)
        cv2.rectangle(picture, (180 - 10 * step, 110), (236 - 10 * step, 166), (255, 200, 60), -1)
    return pictures


def ids_by_name(results):
    return [dict(zip(found.name, found.track_id.tolist(), strict=True)) for found in results]


@pytest.mark.parametrize("as_source", [iter, lambda pictures: write_video("a.mp4", pictures)])
def test_an_object_keeps_its_id_once_it_is_confirmed(as_source):
    first, second, *rest = ids_by_name(dn.Detector(*DEMO[:2]).stream(as_source(passing()), track=True))
    assert first == {"circle": -1, "square": -1}
    assert sorted(second.values()) == [0, 1]
    assert rest == [second] * 10


def test_an_id_outlasts_frames_that_miss_its_object():
    pictures = passing()
    pictures[6][:] = pictures[7][:] = 40
    ids = ids_by_name(dn.Detector(*DEMO[:2]).stream(pictures, track=True))
    assert (ids[6], ids[-1]) == ({}, ids[5])


def test_each_video_starts_afresh_and_a_weak_box_has_one_id_for_all_its_classes():
    detector = dn.Detector(*fixed_boxes((0.5, 0.2, 0.15, 0.01)), thresh=0.1)
    results = detector.stream([write_video("a.mp4", 2)] * 2, track=True)
    assert [found.track_id.tolist() for found in results] == [[-1, -1], [0, 0]] * 2


def test_every_takes_one_in_so_many_frames_and_still_tracks():
    results = list(
        dn.Detector(*fixed_boxes((0.5, 0.9, 0.1, 0.1))).stream(write_video("a.mp4", 41), every=20, track=True)
    )
    assert [(found.frame, found.time, *found.track_id) for found in results] == [(0, 0, -1), (20, 2, 0), (40, 4, 0)]


@pytest.mark.parametrize(("steps", "cause"), [([0], "two frames in a row"), ([0, 11], "move too far")])
def test_a_run_in_which_no_object_gets_an_id_says_why(steps, cause, cli):
    for step in steps:
        cv2.imwrite(f"{step}.png", passing()[step])
    notes = cli("detect", *DEMO[:2], *(f"{step}.png" for step in steps), "--track", "--no-save").stderr
    assert "no object got an id" in notes and cause in notes


def test_ids_go_wherever_the_rows_go():
    boxes = {"xyxy": [[0, 20, 30, 40], [30, 20, 60, 40]], "score": [0.9, 0.8], "class_id": [0, 0], "names": ["a"]}
    plain, found = (dn.Detections(**boxes, image=noise(), track_id=ids) for ids in (None, [7, -1]))
    assert (plain.track_id, plain[:1].track_id, plain.time) == (None, None, None)
    assert "track_id" not in plain.to_dicts()[0]
    assert [row["track_id"] for row in found[::-1].to_dicts()] == [-1, 7]
    assert found.to_supervision().tracker_id.tolist() == [7, -1]
    assert not np.array_equal(found[0].draw(), plain[0].draw())
    np.testing.assert_array_equal(found[1].draw(), plain[1].draw())


@pytest.mark.parametrize("every", [0, 1.5, "2"])
def test_every_must_be_a_count(every):
    with pytest.raises(dn.DarknetError, match="every must be a whole number"):
        dn.Detector(*DEMO[:2]).stream("a.mp4", every=every)
