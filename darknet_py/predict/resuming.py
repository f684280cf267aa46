"""Resuming a run of `detect` from its JSON Lines file, which has the run's settings beside it in `NAME.run.json`.

A row is added only after all else for its picture has been written, and counts only once its newline is there. So
whenever the run is killed, the file tells what is done. A hidden ledger beside it has the stamp of each source, by
which a file that was replaced or moved since is noticed.
"""

import hashlib
import json
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..base.addresses import without_secrets
from ..base.errors import DarknetError, counted, log, option, require_known_version, warn
from ..base.file_kinds import FileKind
from ..base.files import as_path, read_text, seen_from, translating_os_errors
from ..base.ledger import Entry, Ledger, Stamp
from ..base.outputs import atomic, set_aside, write_text
from ..formats.data import as_url
from ..media.pictures import Live
from ..media.sources import Named, frame_count
from ..model.model import Model
from .options import DEFAULT_FOLDER, INTERNAL
from .pipeline import DetectionPipeline
from .rows import JsonLinesSink
from .sinks import Context, Row, parse_row

VERSION = 2

# An option is stored under its keyword, and None means that it was not given.
Settings = dict[str, Any]

# A resumed run may differ in these options, and in no others. They say where it runs, which files get the rows or how
# a camera is read, or else no user can set them. `names` and `no_save` count through `names_digest` and `out`.
_NOT_COMPARED = {
    "engine", "device", "resume", "json", "jsonl", "csv", "latest", "reconnect", "names", "no_save",
    "force", "segment", "show", *INTERNAL,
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


class Journal(JsonLinesSink):
    """The sink for a JSON Lines file that can be resumed. The caller holds the file's lock."""

    path: Path

    def __init__(self, context: Context) -> None:
        self._run = _Run({})
        super().__init__(context)
        self._is_started = False
        self._new_sources: dict[str, str | None] = {}  # rows to rename or, with None, to drop
        self._stamps = Ledger(self.path.with_name(f".{self.path.name}.db"), is_shared=False)
        self.callback(self._stamps.close)

    def _check(self, path: Path, may_set_aside: bool) -> None:
        context = self._context
        context.is_resumed = self._appends = context.options.resume and self.has_content
        if not self._appends:
            super()._check(path, may_set_aside=self._is_unfinished())
            self._sets_aside = self.has_content and self._is_unfinished()

    def earlier_folder(self) -> str | None:
        """The default folder that a resumed run took, under whatever name."""
        out = self._read_run().settings.get("out") if self._appends else None
        return out if re.fullmatch(rf"{DEFAULT_FOLDER}(-\d+)?", str(out)) else None

    def pending(self, items: Sequence[Named], settings: Settings) -> Pending:
        """Check that a resumed run is the same run, and find what is left of it.

        That is the items with no row, after the videos that may be unfinished: one whose rows stop short of its stated
        length, and the one that a killed run was at.
        """
        self._run = _Run(json.loads(json.dumps(settings)))  # as they would be read back, with lists for tuples
        if not self._appends:
            return Pending(items)
        earlier = self._read_run()
        self._require_same_settings(earlier.settings)
        self._run.may_lack_pages = earlier.may_lack_pages

        starts = Counter[str]()  # how often each source was begun, since one may be given twice
        reached: dict[str, int] = {}
        last_source = ""
        for row in self.earlier_rows():
            last_source = row["source"]
            starts[last_source] += 0 if row["frame"] else 1
            if row["frame"] is not None:
                reached[last_source] = row["frame"]
        self._follow_files(starts, items, earlier.folder)

        def path_now(source: str) -> str:
            new = self._new_sources.get(source, source)
            return os.path.abspath(new) if new else ""

        times_done = Counter[str]()
        while starts:
            source, times = starts.popitem()
            times_done[path_now(source)] += times
        last_frames = {path_now(source): frame for source, frame in reached.items()}
        killed_at = None if earlier.is_finished else path_now(last_source)
        every = self._context.options.every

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
        log.info("resuming: %d of %s are done", len(items) - len(unfinished + new), counted(len(items), "source"))
        return Pending(unfinished + new, [last_frames.get(os.path.abspath(str(item)), 0) for item in unfinished])

    def _follow_files(self, sources: Collection[str], items: Sequence[Named], folder: str) -> None:
        """Rows belong to a file, not to its path. They follow one that was moved, and go if it was replaced."""
        changed = self._context.replaced
        missing = defaultdict[str, list[str]](list)  # the sources that are gone, by their files' names
        is_elsewhere = folder != os.getcwd()
        for source in sources:
            stamp = self._stamp_of(source)
            if stamp and stamp.matches(source):
                continue
            original = os.path.join(folder, source)
            is_still_there = is_elsewhere and not os.path.isabs(source) and os.path.isfile(original)
            if is_still_there and (stamp or not Stamp.of(original).matches(source)):
                raise DarknetError(f"{self.path} has rows of other files; its paths are from {folder}, so go there")
            if not os.path.exists(source):
                missing[os.path.basename(source)].append(source)
            elif stamp:
                changed.add(os.path.abspath(source))
                self._new_sources[source] = None
        if changed:  # a file that this run does not read keeps its rows
            changed.intersection_update(os.path.abspath(str(item)) for item in items)
            self._new_sources = {source: None for source in self._new_sources if os.path.abspath(source) in changed}
        if missing:
            done = set(map(os.path.abspath, sources))
            for item in (str(item) for item in items if os.path.abspath(str(item)) not in done):
                self._follow_move(item, missing.get(os.path.basename(item), []))

    def _follow_move(self, item: str, namesakes: list[str]) -> None:
        for source in namesakes:
            stamp = self._stamp_of(source)
            if stamp is None:
                raise DarknetError(
                    f"{self.path} has rows of {source}, which is gone, and may now be {item}; move it back, "
                    f"{_start_again()}"
                )
            if stamp.matches(item):
                self._new_sources[source] = item
                namesakes.remove(source)
                return

    def _stamp_of(self, source: str) -> Stamp | None:
        return next((entry.stamp for entry in self._stamps.entries(source)), None)

    def earlier_rows(self) -> Iterator[Row]:
        """The rows that the run goes on from. One that a kill has torn is left out."""
        if not self._appends:
            return
        with translating_os_errors(self.path), self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                row = parse_row(line)
                if row is None and line.strip() and line.endswith(b"\n"):
                    raise DarknetError(
                        f"{self.path}:{number}: this is not a line as detect writes them, in UTF-8; "
                        "delete it, and its picture is done again"
                    )
                if row and (source := self._new_sources.get(row["source"], row["source"])):
                    # A stored row may have a password, which must not spread to a CSV.
                    yield row | {"source": without_secrets(source) if as_url(source) else source}

    def _start(self) -> None:
        if self._new_sources:
            for old, new in self._new_sources.items():
                if new and (stamp := self._stamp_of(old)):
                    self._note_stamp(new, stamp)
            with atomic(self.path, durable=True) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
                file.writelines(json.dumps(row) + "\n" for row in self.earlier_rows())
            self._new_sources = {}
        super()._start()
        if not self._appends:
            self._stamps.path.unlink(missing_ok=True)
        self._is_started = True
        self._write_run()

    def _write(self, row: Row) -> None:
        if not row["frame"] and os.path.isfile(row["source"]):
            with suppress(DarknetError):  # it may have been taken away since it was read
                self._note_stamp(row["source"], Stamp.of(row["source"]))
        super()._write(row)

    def _note_stamp(self, source: str, stamp: Stamp) -> None:
        self._stamps.add(source, Entry(self.keyword, "", stamp))
        self._stamps.forget(source, but=stamp)

    def mark_finished(self) -> None:
        self._run.is_finished = True
        if self._is_started:
            self._write_run()

    def _is_unfinished(self) -> bool:
        with suppress(DarknetError):
            return not self._read_run().is_finished
        return False

    def _set_aside(self, path: Path) -> None:
        kept = set_aside(path, lambda path: [_run_path_of(path)], as_bak=True, move=True)
        warn(f"{path} was of an unfinished run, and is not resumed; it is kept as {kept}")

    @property
    def _run_path(self) -> Path:
        return _run_path_of(self.path)

    def _write_run(self) -> None:
        write_text(self._run_path, json.dumps({"version": VERSION, **asdict(self._run)}, indent=1) + "\n")

    def _read_run(self) -> _Run:
        if not self._run_path.exists():
            raise DarknetError(f"{self._run_path} is missing, so what made {self.path} is not known; {_start_again()}")
        try:
            stored = json.loads(str(read_text(self._run_path, FileKind.RUN)))
        except (ValueError, RecursionError):
            stored = None
        match stored:
            case {"version": 1, "settings": dict(settings), "folder": str(folder), "is_finished": bool(is_finished)}:
                return _Run(_from_version_1(settings, self._run.settings), folder, is_finished, may_lack_pages=True)
            case {"version": 2, "settings": dict(), "folder": str(), "is_finished": bool(), "may_lack_pages": bool()}:
                return _Run(stored["settings"], stored["folder"], stored["is_finished"], stored["may_lack_pages"])
            case {"version": int(version)}:
                require_known_version(self._run_path, version, VERSION)
        raise DarknetError(f"{self._run_path} is damaged; {_start_again()}")

    def _require_same_settings(self, earlier: Settings) -> None:
        current = self._run.settings
        changed = [key for key in earlier | current if earlier.get(key) != current.get(key)]
        if changed:
            changes = "; ".join(_describe_change(key, earlier.get(key), current.get(key)) for key in changed)
            raise DarknetError(f"{self.path} was made with other settings: {changes}. Use those, {_start_again()}")


def settings_of(model: Model, pipeline: DetectionPipeline, context: Context, out: str | None) -> Settings:
    """All that changes a row or a saved file. The engine and the device do not, so a run may go on elsewhere.

    An option at its default is stored as None, so that a run from before it was added goes on. The keys that are named
    here are stored as they took effect instead, however they were spelt.
    """
    options, items = context.options, context.items
    given = {
        each.name: None if getattr(options, each.name) == each.default else getattr(options, each.name)
        for each in fields(options)
        if each.name not in _NOT_COMPARED
    }
    source = model.graph.source
    nms = pipeline.nms_options
    start = os.path.dirname(os.path.abspath(as_path(str(options.jsonl))))
    return given | {
        "cfg_digest": _digest([str(text).split() for text in (source.text, *source.linked.values())]),
        "weights_sha256": _weights_digest(model),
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
        "every": int(options.every),
        "out": out and os.path.normpath(out),
        "save_crops": options.save_crops and os.path.normpath(options.save_crops),
        "save_labels": options.save_labels and os.path.normpath(options.save_labels),
        "label_format": options.save_labels and (options.label_format or "yolo"),
        "blur": sorted(map(str, options.blur)) or None,
        "shard": options.shard and "{}/{}".format(*options.shard),
        "sources_root": seen_from(start, items.root) if options.saves_pixels and items.root else None,
        # One more file would move all that follow it to another shard. A sum is the same in whatever order.
        "sources_checksum": options.shard and sum(zlib.crc32(bytes(items.name(file))) for file in items.files),
    }


def _run_path_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.run.json")


def _from_version_1(stored: Settings, current: Settings) -> Settings:
    """The settings under today's keys. Where version 1 lacks one that is no option, it was never known."""
    settings = {key: current.get(key) for key in _VERSION_1_KEYS.values()}
    for key, value in stored.items():
        settings[_VERSION_1_KEYS.get(key) or key.removeprefix("--").replace("-", "_")] = value
    settings["calibrate"] = _hiding_secrets(settings.get("calibrate"))
    return settings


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


def _weights_digest(model: Model) -> str:
    """A network in memory has no file to hash."""
    if model.weights.content:
        return model.weights.content.sha256
    digest = hashlib.sha256()
    for arrays in model.weights.complete_layers(model.graph):
        for array in arrays.values():
            digest.update(array.tobytes())
    return digest.hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
