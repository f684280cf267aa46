"""A model's class names, and the choice of classes by name or by number."""

import os
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path

from ..base.errors import DarknetError, Report, log, option
from ..base.files import StrPath, as_path
from ..formats.names import names_file, read_names
from .catalogue import Published, files_in
from .graph import Graph
from .weights import Weights

Names = StrPath | Iterable[str]  # a .names or .data file, or the names themselves
ClassKey = str | int  # a class as a user gives it: by name or by number

_GIVEN = "the given list"  # the origin of names that come from no file


# The classes of the two data sets, in the order and spelling that Darknet's models were trained with.
_BUILT_IN = {
"COCO": (
    "person", "bicycle", "car", "motorbike", "aeroplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow",
    "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee",
    "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple",
    "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "sofa",
    "pottedplant", "bed", "diningtable", "toilet", "tvmonitor", "laptop", "mouse", "remote", "keyboard",
    "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase",
    "scissors", "teddy bear", "hair drier", "toothbrush",
),
"VOC": (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
),
}  # fmt: skip
VOC_NAMES = _BUILT_IN["VOC"]


def class_names(given: Names | None, graph: Graph, weights: Weights | None) -> list[str]:
    """One name for each class.

    They are the `given` names, or else those of a .names file beside the cfg, or else the built-in ones if the weights
    are a published file, or else the class numbers.
    """
    report = Report()
    if given is None:
        names, origin = _discover(graph, weights, report)
    else:
        names, origin = read_given_names(given, report)
    check_names(names, origin, graph, report)
    report.raise_or_warn()
    if origin != _GIVEN:
        log.info("class names: %s", origin)
    return names[: graph.classes]


def built_in_names(published: Published) -> Sequence[str]:
    return _BUILT_IN[published.classes] if published.classes else ()


def are_numbers(names: Sequence[str]) -> bool:
    """Whether the names are just "0", "1" and so on, which stand in when the real ones are unknown."""
    return all(name == str(number) for number, name in enumerate(names))


def read_given_names(given: Names, report: Report) -> tuple[list[str], str]:
    """Read the names from a list, a .names or .data file, "coco" or "voc". Also returns their origin, for messages."""
    if isinstance(given, str) and given.upper() in _BUILT_IN and not os.path.isfile(given):
        return list(_BUILT_IN[given.upper()]), f"built-in {given.upper()}"
    if isinstance(given, str | os.PathLike):
        path = names_file(as_path(given), report)
        return read_names(path, report), str(path)
    if isinstance(given, Iterable) and not isinstance(given, dict | set):
        return [str(name) for name in given], _GIVEN
    raise DarknetError(f"names must be a list, a .names file or a .data file, not {type(given).__name__}")


def check_names(names: list[str], origin: str, graph: Graph, report: Report) -> None:
    """Report blank names, and a count that differs from the graph's number of classes."""
    count = f"{len(names)} names for the {graph.classes} classes of {graph.file}"
    if "" in names[: graph.classes]:
        message = "C Darknet counts a blank line as a class with no name; delete it, or name that class"
        report.add(message, origin, names.index("") + 1, "nothing" if len(names) == graph.classes else "loading")
    if len(names) < graph.classes:
        report.add(f"only {count}; give one name a line for each class", origin)
    elif len(names) > graph.classes:
        report.warn(f"{count}, so the first {graph.classes} are used; check that it is the right file", origin)


def _discover(graph: Graph, weights: Weights | None, report: Report) -> tuple[list[str], str]:
    """Find names when none are given, in the order that `class_names` describes. Also returns their origin."""
    fitting = _fitting_beside(graph)
    if len(fitting) == 1:
        [path] = fitting.values()
        return read_names(path, report), f"{path}, found beside the cfg"
    built_in = next((title for title, names in _BUILT_IN.items() if len(names) == graph.classes), None)
    published = weights.published if weights and built_in else None  # which takes hashing the file
    if published and published.classes:
        origin = f"built-in {published.classes}, as the weights are the published {published.name}"
        return list(_BUILT_IN[published.classes]), origin
    found = " and ".join(path.name for path in fitting.values())
    reason = f"{found} would each fit" if found else "no .names file beside the cfg fits"
    numbers = [str(number) for number in range(graph.classes)]
    hint = f", or if they are {built_in}'s classes, give {option('names', built_in.lower())}" if built_in else ""
    return numbers, f"numbers, as {reason}; choose one with {option('names')}{hint}"


def _fitting_beside(graph: Graph) -> dict[tuple[str, ...], Path]:
    """The distinct lists with one name for each class among the .names files in the cfg's folder.

    If one of them has the same stem as the cfg, it alone is returned. The NAME_used.names that a training writes
    serve only their own cfg. Those that are named as another cfg is count only if no others fit.
    """
    fitting: dict[tuple[str, ...], Path] = {}
    anothers: dict[tuple[str, ...], Path] = {}
    ignored = Report()
    for path in files_in(Path(graph.file).parent, ".names"):
        if path.stem.endswith("_used") and path.stem != Path(graph.file).stem:
            continue
        with ignored.catching():
            names = read_names(path, ignored)
            if len(names) == graph.classes:
                if path.stem == Path(graph.file).stem:
                    return {tuple(names): path}
                group = anothers if path.with_suffix(".cfg").exists() else fitting
                group.setdefault(tuple(names), path)
    return fitting or anothers


def class_numbers(chosen: ClassKey | Iterable[ClassKey], names: Sequence[str]) -> tuple[int, ...]:
    """The number of each chosen class, once and in the order given.

    A text such as "cat, dog" lists several, unless it is itself a name.
    """
    keys: list[ClassKey] = []
    for key in [chosen] if isinstance(chosen, str) or not isinstance(chosen, Iterable) else chosen:
        is_list = isinstance(key, str) and key not in names
        keys += filter(None, map(str.strip, str(key).split(","))) if is_list else [key]
    if not keys:
        raise DarknetError("the list of classes is empty; leave it out to have them all")
    return tuple(dict.fromkeys(number for key in keys for number in _numbers_of(key, names)))


def _numbers_of(key: object, names: Sequence[str]) -> list[int]:
    """Several classes may share a name. In a string a name wins over a number, since some models detect digits."""
    if isinstance(key, str):
        if named := [number for number, name in enumerate(names) if name == key]:
            return named
        if not re.fullmatch(r"-?[0-9]{1,9}", key):
            raise DarknetError(f"there is no class {key!r}; {_advice(key, names)}")
    elif isinstance(key, bool) or not isinstance(key, Integral):
        raise DarknetError(f"a class is a name or a number, not {key!r}")
    if not 0 <= int(key) < len(names):
        raise DarknetError(f"there is no class {key}; the numbers run from 0 to {len(names) - 1}")
    return [int(key)]


def _advice(typed: str, names: Sequence[str]) -> str:
    if all(name.isdecimal() for name in names):
        return f"this model's classes have only numbers, so give their names with {option('names')}"
    by_lower_case = {name.lower(): name for name in names}
    [nearest] = get_close_matches(typed.lower(), by_lower_case, n=1, cutoff=0)
    return f"the nearest name is {by_lower_case[nearest]!r}"
