"""What AlexeyAB's darknet.py from before mid-2020 and pjreddie's have in common, and the work of `performDetect`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.errors import DarknetError, warn
from ..media import drawing, pictures
from ..media.window import Window
from . import structures
from .c_calls import CPath
from .handle import Handle
from .structures import IMAGE, METADATA

Box = tuple[float, float, float, float]  # centre x, y, width and height
Found = tuple[Any, Any, Box]  # the class's name, its score and the box


class BadPathError(DarknetError, ValueError):
    """Scripts catch the ValueError that `performDetect` gave for a missing file."""


def c_array(ctype: Any, values: Sequence[Any]) -> Any:
    return (ctype * len(values))(*values)


def array_to_image(arr: Any) -> tuple[IMAGE, Any]:
    """Turn RGB values from 0 to 255, as (H, W, C), into an IMAGE. Its flat floats come with it."""
    if np.ndim(arr) != 3:
        raise DarknetError("expected an array (H, W, C); cv2.imread gives None for a file that it cannot read")
    planes = np.ascontiguousarray(np.transpose(arr, (2, 0, 1)), np.float32) / np.float32(255)
    return structures.image_of(planes), planes.ravel()


def names_of(meta: METADATA, net: Handle, instead: Sequence[str] | None = None) -> Sequence[Any]:
    names = instead or meta.names[: meta.classes]
    if len(names) < net.graph.classes:
        raise DarknetError(f"there are only {len(names)} names for {net.graph.classes} classes")
    return names[: net.graph.classes]


def ranked(probabilities: Any, names: Sequence[Any]) -> list[tuple[Any, float]]:
    """Each name with its probability, likeliest first, from what `predict_image` gave."""
    if not probabilities:
        raise DarknetError("this network is a detector; call detect, and not classify")
    return sorted(zip(names, probabilities[: len(names)], strict=True), key=lambda pair: -pair[1])


def require_files(*paths: CPath) -> None:
    for path in paths:
        if not isinstance(path, str | bytes | os.PathLike):
            raise BadPathError(f"expected a path, not {type(path).__name__}; for an array, call array_to_image")
        if not os.path.isfile(path):
            raise BadPathError(f"{os.fsdecode(path)}: no such file")


def warn_if_another(net: Handle, weights: CPath) -> None:
    if not os.path.samefile(str(net.model.weights.path), weights):
        warn(
            f"{os.fsdecode(weights)} is not loaded, since performDetect keeps its first network, as it always did. "
            "To change it, set netMain, metaMain and altNames to None"
        )


def illustrated(path: CPath, found: Sequence[Found], is_shown: bool) -> dict[str, Any]:
    """Print the detections, and draw them on the RGB picture: red where they are doubtful and green where sure."""
    image = pictures.as_frame(os.fsdecode(path), 3, as_darknet=True).pixels.copy()
    captions = [f"{name}: {np.rint(100 * score)}%" for name, score, _ in found]
    print(f"*** {len(found)} Results, color coded by confidence ***", *captions, sep="\n")
    for _, score, (x, y, w, h) in found:
        green = int(255 * score**2)
        drawing.draw_plain_box(
            image, [int(x - w / 2), int(y - h / 2), int(x + w / 2), int(y + h / 2)], "", (0, green, 255 - green)
        )
    if is_shown and (window := Window.open("darknet")):
        window.show_until_a_key(image)
    return {"detections": found, "image": pictures.as_rgb(image), "caption": "\n<br/>".join(captions)}
