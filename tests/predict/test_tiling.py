"""Large pictures in tiles. The joining is tested with a perfect detector of coloured rectangles."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from draw_shapes import NAMES, draw
from support import DEMO, assert_same, noise, shared, trained, write

import darknet_py as dn
from darknet_py.base.boxes import iou
from darknet_py.media.pictures import as_frame
from darknet_py.predict.tiling import Tiling


def painted(*boxes):
    picture = np.zeros((300, 400, 3), np.uint8)
    for shade, (left, top, right, bottom) in enumerate(boxes, start=1):
        picture[top:bottom, left:right] = shade
    return as_frame(picture, 3)


def rectangles(view, score=0.9):
    """It finds what the view shows of each, but like a network it is blind to the small ones in the whole picture."""
    boxes = []
    for shade in np.unique(view.image[view.image > 0]):
        rows, columns = np.nonzero(view.image[..., 0] == shade)
        if view.size != (400, 300) or len(rows) > 100 * 100:
            boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return dn.Detections(
        xyxy=boxes, score=[score] * len(boxes), class_id=[0] * len(boxes), names=["a"], image=view.image
    )


def by_tiles(frame, detect=rectangles, overlap=0.2):
    found = Tiling.of(100, overlap, (32, 32)).detect(frame, lambda views: list(map(detect, views)), False)
    return sorted(map(tuple, found.xyxy.round().tolist()))


@pytest.mark.parametrize("overlap", [0, 0.2, 0.5])
@pytest.mark.parametrize(
    "boxes",
    [
        [],
        [(0, 0, 10, 10), (390, 290, 400, 300)],
        [(70, 70, 130, 130)],  # across a corner of four tiles
        [(10, 140, 390, 150)],  # longer than any tile
        [(50, 50, 350, 250)],
        [(80, 40, 99, 60), (101, 40, 120, 60), (80, 61, 120, 80)],  # neighbours at a seam
    ],
)
def test_each_object_has_one_box_wherever_the_seams_fall(boxes, overlap):
    assert by_tiles(painted(*boxes), overlap=overlap) == sorted(boxes)


@pytest.mark.parametrize(("score", "kept"), [(0.3, 0), (0.8, 1)])
def test_a_piece_that_a_second_look_does_not_confirm_must_be_sure(score, kept):
    def fooled_by_an_edge(view):
        found = rectangles(view, score)
        return found[found.xyxy[:, 2] == 100]

    assert len(by_tiles(painted((70, 10, 130, 40)), fooled_by_an_edge, overlap=0)) == kept


@pytest.mark.parametrize("overlap", [0, 0.2])
@pytest.mark.parametrize("inner", [(120, 120, 140, 140), (170, 130, 230, 170), (70, 140, 330, 150)])
def test_an_object_inside_a_larger_one_of_its_class_is_kept(inner, overlap):
    boxes = [(50, 50, 350, 250), inner]
    assert by_tiles(painted(*boxes), overlap=overlap) == sorted(boxes)


def test_a_sure_piece_of_a_car_is_not_a_second_car():
    picture = np.full((1080, 1920, 3), 128, np.uint8)
    picture[200:776, 600:1368] = cv2.imread(str(shared("images/dog.jpg")))
    found = dn.Detector(*trained("yolov4-tiny"), tile="auto", classes=["car"])(picture)
    # C finds the car of dog.jpg at about 470, 80, 690, 170. The piece was its lower left quarter.
    assert [(left < 1100, right > 1250) for left, _, right, _ in found.xyxy] == [(True, True)]


def test_small_shapes_in_a_large_picture_are_found(device):
    picture, labels = draw(np.random.default_rng(0), NAMES * 8, (1280, 960), (0.04, 0.06))
    truths = np.array(labels) * (1, 1280, 960, 1280, 960)
    # In the pass over the whole picture, the toy makes guesses with lower scores.
    found = dn.Detector(*DEMO[:2], tile=(256, 192), thresh=0.9, device=device)(picture)
    boxes = np.hstack([(found.xyxy[:, :2] + found.xyxy[:, 2:]) / 2, found.xyxy[:, 2:] - found.xyxy[:, :2]])
    matches = (iou(boxes[:, None], truths[:, 1:]) > 0.5) & (found.class_id[:, None] == truths[:, 0] % 3)
    assert matches.sum(axis=0).tolist() == [1] * 24
    assert len(found) == 24
    assert found.image.shape == picture.shape


def test_a_model_that_was_trained_on_tiles_detects_and_is_scored_in_tiles():
    picture, labels = draw(np.random.default_rng(0), NAMES * 4, (960, 720), (0.05, 0.08))
    cfg = write(Path("tiled.cfg"), DEMO[0].read_text().replace("[net]", "[net]\n#trained_on_tiles_of=192"))
    assert_same(dn.Detector(cfg, DEMO[1], names=NAMES)(picture), dn.Detector(*DEMO[:2], tile=192)(picture))
    assert_same(dn.Detector(cfg, DEMO[1], names=NAMES, pixels="darknet")(picture), dn.Detector(*DEMO[:2])(picture))

    cv2.imwrite("large.png", picture)
    write(Path("large.txt"), "".join(f"{label % 3} {x} {y} {w} {h}\n" for label, x, y, w, h in labels))
    data = write(Path("large.data"), f"classes=3\nvalid={write(Path('list.txt'), 'large.png')}")
    assert dn.evaluate(data, cfg, DEMO[1]).map > 0.9
    assert dn.evaluate(data, *DEMO[:2]).map < 0.5


@pytest.mark.parametrize("tile", ["auto", 256])
def test_a_small_picture_is_taken_whole(tile):
    picture = draw(np.random.default_rng(0), NAMES)[0]
    assert_same(dn.Detector(*DEMO[:2], tile=tile)(picture), dn.Detector(*DEMO[:2])(picture))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": "big"}, "a width and a height"),
        ({"tile": (64, 0)}, "a width and a height"),
        ({"tile": 64, "overlap": 20}, "from 0 to 0.9"),
        ({"tile": 2, "overlap": 0.9}, "the limit is 20,000"),
    ],
)
def test_bad_tiles_are_refused(options, message):
    with pytest.raises(dn.DarknetError, match=message):
        dn.Detector(*DEMO[:2], **options)(noise())


@pytest.mark.parametrize(("width", "tile", "hints"), [(640, None, 0), (768, None, 1), (768, "auto", 0)])
def test_a_picture_that_is_shrunk_over_five_times_gets_one_hint(width, tile, hints, caplog):
    detector = dn.Detector(*DEMO[:2], tile=tile)
    for thresh in (0.3, 0.4, None):
        detector(noise(96, width), thresh=thresh)
    assert caplog.text.count("is shrunk 6 times") == caplog.text.count("shrunk") == hints


def test_the_command_shows_the_hint_and_the_library_prints_nothing(cli):
    """It takes a process of its own, since Python prints a record only if there is no handler, and pytest has one."""
    cv2.imwrite("wide.png", noise(96, 768))
    assert "is shrunk 6 times" in cli("detect", *DEMO[:2], "wide.png", "--no-save").stderr
    script = "import sys, darknet_py; darknet_py.Detector(*sys.argv[1:])('wide.png')"
    result = subprocess.run([sys.executable, "-c", script, *DEMO[:2]], capture_output=True, check=True)
    assert (result.stdout, result.stderr) == (b"", b"")
