"""Resuming a run of `detect` from its JSON Lines file, which has the run's settings beside it in `NAME.run.json`.

A row is added only after all else for its picture has been written, and counts only once its newline is there. So
whenever the run is killed, the file tells what is done.
"""

import hashlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..base.addresses import without_secrets
from ..base.errors import DarknetError, option, warn
from ..base.file_kinds import FileKind
from ..base.files import as_path, read_text, translating_os_errors
from ..base.outputs import locked, set_aside, write_text
from ..formats.data import as_url
from ..media.pictures import Live
from ..media.sources import Named, frame_count
from ..model.model import Model
from .items import Items
from .options import JobOptions
from .pipeline import DetectionPipeline
from .sinks import JsonLinesSink, Row, Sink

VERSION = 2

# An option is stored under its keyword, and None means that it was not given.
Settings = dict[str, Any]

# A resumed run may differ in these options, and in no others. They say where it runs, which files get the rows or how
# a camera is read, or else no user can set them. `names` and `no_save` count through `names_digest` and `out`.
_NOT_COMPARED = {
    "engine", "device", "resume", "json", "jsonl", "csv", "latest", "reconnect", "names", "no_save",
    "is_size_fixed", "hints_at_tiles", "scored_classes", "nms_in_pixels",
}  # fmt: skip

# The settings that are no options, with what a message calls them.
_DESCRIPTIONS = {
    "cfg_digest": "the cfg",
    "weights_sha256": "the weights",
    "names_digest": "the class names",
    "sources_root": "the folder that holds all the sources, from which saved files take their names,",
    "sources_checksum": "the sources to shard",
}

# Version 1 stored those under these keys, which must never be reworded, and an option under its flag.
_VERSION_1_KEYS = {
    "the cfg": "cfg_digest",
    "the weights": "weights_sha256",
    "the class names": "names_digest",
    "the folder that holds all the sources, from which saved files take their names,": "sources_root",
    "the sources to shard": "sources_checksum",
}


class Pending(NamedTuple):
    """The items that are still to do."""

    items: Sequence[Named]
    last_frames: Sequence[int] = ()  # of the first items, which are videos whose rows reach this far already


@dataclass
class _Run:
    """What `NAME.run.json` holds, besides its version."""

    settings: Settings
    folder: str = field(default_factory=os.getcwd)  # where the run was started, and so where relative sources are from
    is_finished: bool = False
    may_lack_pages: bool = False  # whether a row with no frame number may stand for only the first page of its file


class Journal(Sink[Row]):
    """The sink for a JSON Lines file. Entering it keeps other runs away, and nothing changes until `start`."""

    def __init__(self, path: Path, settings: Settings, *, resume: bool) -> None:
        super().__init__()
        self._path = path
        self._run_path = _run_path_of(path)
        self._run = _Run(json.loads(json.dumps(settings)))  # as they would be read back, with lists for tuples
        self.is_resumed = resume

    def __enter__(self) -> Self:
        self.enter_context(locked(self._path, f"another run is writing {self._path}; stop it or choose another name"))
        self.is_resumed = self.is_resumed and self._has_content()
        return self

    def pending(self, items: Sequence[Named], every: int) -> Pending:
        """Check that a resumed run is the same run, and find what is left of it.

        That is the items with no row, after the videos that may be unfinished: one whose rows stop short of its stated
        length, and the one that a killed run was at.
        """
        earlier = self._read_run()
        self._require_same_settings(earlier.settings)
        self._run.folder = earlier.folder
        self._run.may_lack_pages = earlier.may_lack_pages

        times_done = Counter[str]()  # a source may be given twice
        last_frames: dict[str, int] = {}
        last_path = None
        for row in self.earlier_rows():
            last_path = os.path.abspath(row["source"])
            if not row["frame"]:
                times_done[last_path] += 1
            if row["frame"] is not None:
                last_frames[last_path] = row["frame"]
        killed_at = None if earlier.is_finished else last_path

        def is_unfinished(path: str) -> bool:
            if path not in last_frames:
                return earlier.may_lack_pages and every < frame_count(Path(path))
            return path == killed_at or last_frames[path] + every < frame_count(Path(path))

        unfinished: list[Named] = []
        new: list[Named] = []
        for item in items:
            path = os.path.abspath(str(item))
            if not times_done[path]:
                new.append(item)
                continue
            times_done[path] -= 1
            if not times_done[path] and is_unfinished(path):
                unfinished.append(item)
        if last_path and len(new) == len(items) and earlier.folder != os.getcwd():
            raise DarknetError(
                f"{self._path} has none of these sources; its paths are from {earlier.folder}, so go there"
            )
        return Pending(unfinished + new, [last_frames.get(os.path.abspath(str(item)), 0) for item in unfinished])

    def earlier_rows(self) -> Iterator[Row]:
        """The rows that the run goes on from."""
        for number, line in enumerate(self._whole_lines(), start=1):
            if not line.strip():
                continue
            row = _parse_row(line)
            if row is None:
                raise DarknetError(
                    f"{self._path}:{number}: this is not a line as detect writes them, in UTF-8; "
                    "delete it, and its picture is done again"
                )
            if as_url(row["source"]):  # a stored row may have a password, which must not spread to a CSV
                row["source"] = without_secrets(row["source"])
            yield row

    def start(self) -> None:
        """Cut off a line that a kill has torn, or else empty the file."""
        if not self.is_resumed and self._has_content():
            self._keep_if_unfinished()
        self._lines = self.enter_context(JsonLinesSink(self._path))
        with translating_os_errors(self._path, "write"):
            os.truncate(self._path, sum(map(len, self._whole_lines())))
        self._write_run()

    def add(self, row: Row) -> None:
        self._lines.add(row)

    def mark_finished(self) -> None:
        self._run.is_finished = True
        self._write_run()

    def _has_content(self) -> bool:
        return self._path.is_file() and self._path.stat().st_size > 0

    def _whole_lines(self) -> Iterator[bytes]:
        if self.is_resumed:
            with translating_os_errors(self._path), self._path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))

    def _keep_if_unfinished(self) -> None:
        """A forgotten --resume must not cost days of work, nor a restart the rows of a camera, which never finishes."""
        try:
            if self._read_run().is_finished:
                return
        except DarknetError:
            return
        kept = set_aside(self._path, lambda path: [_run_path_of(path)], as_bak=True, move=True)
        warn(f"{self._path} was of an unfinished run, and is not resumed; it is kept as {kept}")

    def _write_run(self) -> None:
        write_text(self._run_path, json.dumps({"version": VERSION, **asdict(self._run)}, indent=1) + "\n")

    def _read_run(self) -> _Run:
        if not self._run_path.exists():
            raise DarknetError(f"{self._run_path} is missing, so what made {self._path} is not known; {_start_again()}")
        try:
            stored = json.loads(str(read_text(self._run_path, FileKind.RUN)))
        except (ValueError, RecursionError):
            stored = None
        match stored:
            case {"version": int(version)} if version > VERSION:
                raise DarknetError(f"{self._run_path} is of version {version}, from a later darknet-py; upgrade")
            case {"version": 1, "settings": dict(settings), "folder": str(folder), "is_finished": bool(is_finished)}:
                return _Run(_from_version_1(settings, self._run.settings), folder, is_finished, may_lack_pages=True)
            case {"version": 2, "settings": dict(), "folder": str(), "is_finished": bool(), "may_lack_pages": bool()}:
                return _Run(stored["settings"], stored["folder"], stored["is_finished"], stored["may_lack_pages"])
        raise DarknetError(f"{self._run_path} is damaged; {_start_again()}")

    def _require_same_settings(self, earlier: Settings) -> None:
        current = self._run.settings
        changed = [key for key in earlier | current if earlier.get(key) != current.get(key)]
        if changed:
            changes = "; ".join(_describe_change(key, earlier.get(key), current.get(key)) for key in changed)
            raise DarknetError(f"{self._path} was made with other settings: {changes}. Use those, {_start_again()}")


def settings_of(model: Model, pipeline: DetectionPipeline, options: JobOptions, items: Items) -> Settings:
    """All that changes a row or a saved file. The engine and the device do not, so a run may go on elsewhere.

    An option at its default is stored as None, so that a run from before it was added goes on. The keys that are named
    here are stored as they took effect instead, however they were spelt.
    """
    given = {
        each.name: None if getattr(options, each.name) == each.default else getattr(options, each.name)
        for each in fields(options)
        if each.name not in _NOT_COMPARED
    }
    source = model.graph.source
    nms = pipeline.nms_options
    assert model.weights.content
    return given | {
        "cfg_digest": _digest([str(text).split() for text in (source.text, *source.linked.values())]),
        "weights_sha256": model.weights.content.sha256,
        "names_digest": _digest(pipeline.names),
        "size": "{}x{}".format(*pipeline.graph.size),
        "letterbox": nms.letterbox,
        "precision": options.precision,
        "calibrate": _hiding_secrets(options.calibrate),
        "thresh": nms.thresh,
        "nms": nms.nms,
        "classes": nms.classes and sorted(nms.classes),
        "class_thresh": nms.class_thresh or None,
        "overlap": options.tile and options.overlap,
        "every": options.every,
        "out": options.folder and os.path.normpath(options.folder),
        "save_crops": options.save_crops and os.path.normpath(options.save_crops),
        "save_labels": options.save_labels and os.path.normpath(options.save_labels),
        "label_format": options.save_labels and (options.label_format or "yolo"),
        "blur": sorted(options.blur) or None,
        "shard": options.shard and "{}/{}".format(*options.shard),
        "sources_root": _seen_from(items.root, str(options.jsonl)) if options.saves_pixels and items.root else None,
        # One more file would move all that follow it to another shard. A sum is the same in whatever order.
        "sources_checksum": options.shard and sum(zlib.crc32(bytes(items.name(file))) for file in items.files),
    }


def _run_path_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.run.json")


def _from_version_1(stored: Settings, current: Settings) -> Settings:
    """The settings under today's keys. Where version 1 lacks one that is no option, it was never known."""
    settings = {key: current[key] for key in _VERSION_1_KEYS.values()}
    for key, value in stored.items():
        settings[_VERSION_1_KEYS.get(key) or key.removeprefix("--").replace("-", "_")] = value
    settings["calibrate"] = _hiding_secrets(settings.get("calibrate"))
    return settings


def _parse_row(line: bytes) -> Row | None:
    """The row on this line, or None if it is not one of ours."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match row:
        case {"source": str(), "frame": int() | None, "time": _, "width": int(), "height": int(), "objects": list()}:
            return dict(row) if all(map(_is_object, row["objects"])) else None
    return None


def _is_object(found: object) -> bool:
    match found:
        case {"class_id": int(), "name": str(), "score": score, "x1": x1, "y1": y1, "x2": x2, "y2": y2}:
            return {type(score), type(x1), type(y1), type(x2), type(y2)} <= {float, int}
    return False


def _describe_change(key: str, was: object, now: object) -> str:
    """Only an option's values are given. The others are hashes, which tell a person nothing."""

    def in_words(value: object) -> object:
        if isinstance(value, bool):
            return "on" if value else "off"
        return "not given" if value is None else value

    if key in _DESCRIPTIONS:
        return f"{_DESCRIPTIONS[key]} changed"
    return f"{option(key)} was {in_words(was)}, and is now {in_words(now)}"


def _start_again() -> str:
    return f"choose another {option('jsonl')}, or leave out {option('resume')} to start again"


def _hiding_secrets(source: object) -> object:
    """The pictures to calibrate on may come from a camera."""
    url = as_url(source) if isinstance(source, str) else None
    return Live(url).name if url else source


def _seen_from(folder: str, file: str) -> str:
    """A path that stays the same when both are moved. Windows has none from one drive to another."""
    start = os.path.dirname(os.path.abspath(as_path(file)))
    return os.path.relpath(folder, start) if Path(folder).anchor == Path(start).anchor else folder


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
