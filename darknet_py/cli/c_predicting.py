"""C's commands `detector test`, `detector demo`, `yolo test` and `classifier predict`.

They give their results in the exact words of C, which scripts parse.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DarknetError, Report, counted
from ..base.files import as_path, translating_os_errors
from ..base.outputs import report_path, require_not_input, set_aside, write_text
from ..base.types import Pixels
from ..data.dataset import open_dataset
from ..formats.data import as_url
from ..formats.labels import c_label_path
from ..media.pictures import USUAL_RATE, Live, Playback, as_frame, resized_by_opencv, write_picture
from ..media.sources import frames_of, named_by
from ..media.window import Windows, show_until_a_key
from ..model.classes import VOC_NAMES
from ..model.model import open_trained_model
from ..predict.options import DetectionOptions
from ..predict.pipeline import ClassificationPipeline, DetectionPipeline, Pipeline
from ..predict.results import Detections, frame_of, in_c_order, is_shown, relative_boxes, survivors_of
from ..predict.rows import json_list
from ..serving.broadcast import Broadcast, as_jpeg
from . import console
from .c_commands import Flags

_PREDICTIONS = Path("predictions.jpg")
_MJPEG_QUALITY = 40


def test(flags: Flags, data: str, cfg: str, weights: str, picture: str | None = None) -> None:
    """Run `detector test`: print each picture's detections, and draw them in predictions.jpg (test_detector)."""
    detector = _detector(flags, data, cfg, weights)
    if "out" in flags:
        report_path(flags["out"], [data, cfg, weights, picture, "/dev/stdin"], "-out")
    with _c_json_file(flags.get("out")) as add_entry:
        for path, found, seconds in _predictions(detector, picture):
            lines = _picture_lines(found, "ext_output" in flags)
            console.say("\n".join([f"{path}: Predicted in {1000 * seconds:f} milli-seconds.", *lines]))
            add_entry(found, path)
            if "save_labels" in flags:
                _save_labels(as_path(path), found)
            _save_and_show(found, path, flags)


def yolo_test(flags: Flags, cfg: str, weights: str, picture: str | None = None) -> None:
    """Run YOLOv1's `yolo test`, for which C has VOC's names built in, and other thresholds (test_yolo)."""
    model = open_trained_model(cfg, weights, like_c=True)
    names = VOC_NAMES if model.graph.classes == len(VOC_NAMES) else None
    detection = DetectionOptions(thresh=flags.get("thresh", 0.2), nms=0.4)
    detector = DetectionPipeline(model, names, flags.inference, detection)
    for path, found, seconds in _predictions(detector, picture):
        lines = [line for box in _boxes_of(found) for line in _picture_lines(box[int(box.score.argmax())], False)]
        console.say("\n".join([f"{path}: Predicted in {seconds:f} seconds.", *lines]))
        _save_and_show(found, path, flags)


def predict(flags: Flags, data: str, cfg: str, weights: str, picture: str | None = None) -> None:
    """Run `classifier predict`: print each picture's likeliest classes (predict_classifier)."""
    top = flags.get("t") or open_dataset(data, Report()).settings.number("top", 1)
    classifier = ClassificationPipeline(open_trained_model(cfg, weights, like_c=True), data, flags.inference)
    for path, ranked, seconds in _predictions(classifier, picture):
        lines = (f"{name}: {score:f}" for name, score in zip(ranked[:top].name, ranked.score, strict=False))
        console.say("\n".join([f"{path}: Predicted in {1000 * seconds:f} milli-seconds.", *lines]))


def demo(flags: Flags, data: str, cfg: str, weights: str, video: str | None = None) -> None:
    """Run `detector demo` on a video or a camera, until it ends, Escape is pressed or -time_limit_sec is over."""
    detector = _detector(flags, data, cfg, weights)
    saved = flags.get("out_filename")
    prefix = flags.get("prefix")
    json_file = flags.get("json_file_output")
    if any(as_url(output or "") for output in (saved, prefix, json_file)):
        raise DarknetError("an output is a file, and cannot be a URL")
    if saved:
        require_not_input(as_path(saved), [data, cfg, weights, video], "-out_filename")
    if json_file is not None:
        report_path(json_file, [data, cfg, weights, video], "-json_file_output")
    playback = Playback()
    frames = frames_of(flags.get("c", 0) if video is None else video, detector.reading, None, playback=playback)
    if detector.fit != "letterbox":  # unlike `test`, it stretches with OpenCV (get_image_from_stream_resize)
        frames = (replace(frame, pixels=resized_by_opencv(frame.pixels, detector.graph.size)) for frame in frames)
    # C's names stay, but what a camera gave cannot be made again.
    is_live = video is None or isinstance(next(iter(named_by(video)), None), Live)
    for name in (saved, json_file) if is_live else ():
        if name and as_path(name).is_file():
            console.note(f"the earlier {name} is kept as {set_aside(as_path(name), move=True)}")
    # `closing` hides an error from the writer. Without it Ctrl-C, which is how a camera is stopped, discards the video.
    with _c_json_file(json_file) as add_entry, closing(ExitStack()) as outputs:
        mjpeg_port, json_port = (_port(flags, name, outputs) for name in ("mjpeg_port", "json_port"))
        windows = None if prefix or "dont_show" in flags else _demo_windows(saved, playback.stop.set, outputs)
        started = last = time.perf_counter()
        for number, found in enumerate(detector.stream_frames(frames), start=1):
            now = time.perf_counter()
            rates = f"\nFPS:{1 / (now - last):.1f} \t AVG_FPS:{number / (now - started):.1f}"
            console.say("\n".join(["Objects:\n", *_frame_lines(found, "ext_output" in flags), rates]))
            add_entry(found, None)
            last = now
            draw = cache(partial(_demo_picture, found, flags))
            if json_port:
                json_port.publish(_json_entry(found, number, None).encode)
            if mjpeg_port:
                mjpeg_port.publish(partial(as_jpeg, draw, _MJPEG_QUALITY))
            if saved:
                if number == 1:
                    from ..media.video_writing import writing_video

                    add_frame = outputs.enter_context(writing_video(as_path(saved), frame_of(found)))
                add_frame(draw(), (number - 1) / USUAL_RATE if found.time is None else found.time)
            if prefix:
                write_picture(as_path(f"{prefix}_{number:08}.jpg"), draw())
            if windows:
                windows.show(draw(), "Demo")
            if playback.stop.is_set() or 0 < flags.get("time_limit_sec", 0) < now - started:
                break
            if console.is_stdout_lost() and frame_of(found).is_live:
                break


def _port(flags: Flags, name: str, outputs: ExitStack) -> Broadcast | None:
    if flags.get(name, 0) <= 0:
        return None
    from ..serving.c_ports import broadcasting

    return outputs.enter_context(broadcasting(name, flags.get("host", "127.0.0.1"), flags[name]))


def _demo_windows(saved: str | None, on_close: Callable[[], None], outputs: ExitStack) -> Windows | None:
    if windows := Windows.open(on_close):
        return outputs.enter_context(closing(windows))
    advice = f"the video goes to {saved}" if saved else "-out_filename would save the video"
    console.note(f"there is no display; {advice}")
    return None


def _demo_picture(found: Detections, flags: Flags) -> Pixels:
    return found.image if "dontdraw_bbox" in flags else _shown(found).draw()


def _detector(flags: Flags, data: str, cfg: str, weights: str) -> DetectionPipeline:
    detection = DetectionOptions(thresh=flags.get("thresh", DetectionOptions.thresh), hier=flags.get("hier"))
    return DetectionPipeline(open_trained_model(cfg, weights, like_c=True), data, flags.inference, detection)


def _predictions(pipeline: Pipeline[Any], picture: str | None) -> Iterator[tuple[str, Any, float]]:
    """Yield the path, the result and the seconds taken for the given picture, or else for each path on standard input.

    Each path is answered before the next is read, so that another program can drive this through a pipe.
    """
    failures = 0
    for path in [picture] if picture else _prompted_paths():
        try:
            frame = as_frame(path, *pipeline.reading)
        except DarknetError as error:
            if picture:
                raise
            failures += 1
            console.note(f"error: {error}")
            continue
        started = time.perf_counter()
        yield path, pipeline.predict([frame])[0], time.perf_counter() - started
    if failures:
        raise DarknetError(f"{counted(failures, 'picture')} failed")


def _prompted_paths() -> Iterator[str]:
    """Ask for paths with C's prompt until standard input ends."""
    while True:
        print("Enter Image Path: ", end="", flush=True)
        line = sys.stdin.readline() if sys.stdin else ""  # there is no stdin after `<&-`
        if not line:
            return
        if path := line.removeprefix("\ufeff").strip():
            yield path


def _save_and_show(found: Detections, source: str, flags: Flags) -> None:
    require_not_input(_PREDICTIONS, [source], "name for it")
    image = _shown(found).draw()
    write_picture(_PREDICTIONS, image)
    if "dont_show" not in flags and not show_until_a_key(image, "predictions"):
        console.note(f"there is no display; the picture is in {_PREDICTIONS}")


def _save_labels(picture: Path, found: Detections) -> None:
    """Write each box with its best class as the picture's labels. A different file is first copied to a .bak."""
    path = c_label_path(picture)
    rows = ((box.class_id[box.score.argmax()], *relative_boxes(box)[0]) for box in _boxes_of(found))
    text = "".join("{} {:.4f} {:.4f} {:.4f} {:.4f}\n".format(*row) for row in rows)
    with translating_os_errors(path):
        if path.exists() and path.read_bytes() != text.encode():
            console.note(f"{path} is replaced; what it held is kept as {set_aside(path, as_bak=True)}")
    write_text(path, text)


@contextmanager
def _c_json_file(path: str | None) -> Iterator[Callable[[Detections, str | None], None]]:
    """Gives a function that adds a picture to C's JSON file. Whatever ends the run, the entries so far are kept."""
    if path is None:
        yield lambda *_: None
        return
    numbers = count(1)
    with json_list(as_path(path), keeps_partial=True, separator=", ", end="\n]") as add:
        yield lambda found, filename: add(_json_entry(found, next(numbers), filename))


def _shown(found: Detections) -> Detections:
    return found[np.array(list(map(is_shown, found.name)), bool)]


def _boxes_of(found: Detections) -> Iterator[Detections]:
    """Group the detections by box, since one box may pass for several classes. The order is that of C's list."""
    listed = in_c_order(found)
    candidate_of_row = survivors_of(listed).rows.tolist()
    for _, rows in groupby(range(len(listed)), key=candidate_of_row.__getitem__):
        yield listed[list(rows)]


def _picture_lines(found: Detections, with_boxes: bool) -> Iterator[str]:
    """The lines of `detector test`: left to right, each box's best class, then its others (draw_detections_v3)."""
    size = np.array(frame_of(found).size, np.float32)
    boxes = [(relative_boxes(box)[0], box) for box in _boxes_of(found) if len(_shown(box))]
    for relative, box in sorted(boxes, key=lambda pair: pair[0][0] - pair[0][2] / 2):
        corner = (relative[:2] - relative[2:] / 2) * size
        place = _place(*map(_rounded, (*corner, *relative[2:] * size))) if with_boxes else ""
        best = _shown(box).class_id[_shown(box).score.argmax()]
        for row in sorted(range(len(box)), key=lambda row: box.class_id[row] != best):
            yield f"{box.name[row]}: {box.score[row] * 100:.0f}%{place}"


def _frame_lines(found: Detections, with_boxes: bool) -> Iterator[str]:
    """The lines of `detector demo`: one for each box, with all its classes (draw_detections_cv_v3)."""
    width, height = frame_of(found).size
    for box in _boxes_of(_shown(found)):
        x, y, w, h = relative_boxes(box)[0].clip(max=1).tolist()
        place = _place(max(int((x - w / 2) * width), 0), max(int((y - h / 2) * height), 0), w * width, h * height)
        classes = ", ".join(f"{name}: {score * 100:.0f}% " for name, score in zip(box.name, box.score, strict=True))
        yield classes + place if with_boxes else classes


def _json_entry(found: Detections, number: int, filename: str | None) -> str:
    """A picture's JSON entry as detection_to_json writes it, but with its strings escaped."""
    listed = in_c_order(_shown(found))
    listed = listed[listed.score > 0.005]
    objects = [
        f'  {{"class_id":{label}, "name":{_quoted(name)}, "relative_coordinates":{{"center_x":{x:f}, "center_y":{y:f}, '
        f'"width":{w:f}, "height":{h:f}}}, "confidence":{score:f}}}'
        for label, name, (x, y, w, h), score in zip(
            listed.class_id, listed.name, relative_boxes(listed), listed.score, strict=True
        )
    ]
    named = "" if filename is None else f' "filename":{_quoted(filename)}, \n'
    return f'{{\n "frame_id":{number}, \n{named} "objects": [ \n' + ", \n".join(objects) + "\n ] \n}"


def _place(left: float, top: float, width: float, height: float) -> str:
    return f"\t(left_x: {left:4.0f}   top_y: {top:4.0f}   width: {width:4.0f}   height: {height:4.0f})"


def _rounded(value: float) -> float:
    """Round a half away from zero, as C's `round` does and Python's does not."""
    return math.copysign(math.floor(abs(value) + 0.5), value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
