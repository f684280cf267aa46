"""Turns what a user names as a source into frames.

A source is a picture, folder, glob, .txt list, video, camera index or stream URL, or an iterable of those. `expand`
opens it up into items, each of which is one picture, video, camera or stream. `frames_of` does that and decodes
them.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import PIL.Image

from ..base.addresses import shown_path
from ..base.errors import DarknetError, Report, warn
from ..base.file_kinds import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from ..base.files import (
    StrPath,
    as_path,
    files_matching,
    files_under,
    is_special,
    natural_order,
    suffix_of,
    with_suffixes,
)
from ..base.machine import allowed_cpus, explaining_a_slim_install
from ..base.types import Fit, Floats
from ..formats.data import URL, as_url, read_list
from ..sections.spec import Shape
from .cameras import Cameras
from .decoding import PictureFile, count_frames
from .pictures import EVERY_FRAME, Frame, Live, Picture, Playback, Reading, as_frame, frame_of_file, is_open_file
from .resize import fitted

T = TypeVar("T")
Source = Picture | int | Live | Iterable["Source"]
Item = Picture | Live  # with any path as a Path
Named = str | Live  # an item as a long run keeps it: a file's path as a string, which takes less memory
OnError = Callable[[DarknetError], object]

_CALIBRATION_PICTURES = 200
_MAY_HAVE_PAGES = {".tif", ".tiff", ".png", ".webp", ".avif"}


@contextmanager
def _handing_errors_to(on_error: OnError | None) -> Iterator[None]:
    """Pass a DarknetError from the block to `on_error` and carry on after it, or raise it if that is None."""
    try:
        yield
    except DarknetError as error:
        if on_error is None:
            raise
        on_error(error)


def is_video(path: str | Path) -> bool:
    return suffix_of(path) in VIDEO_SUFFIXES


def is_at_hand(source: Source) -> bool:
    """Whether reading ahead in a source is free of waiting. A generator may take any time over its next picture."""
    if isinstance(source, list | tuple):
        return all(map(is_at_hand, source))
    return isinstance(source, Sized) or not isinstance(source, Iterable)


def expand(source: Source, on_error: OnError | None) -> Iterator[Item]:
    """The items of a source, lazily: folders, globs, lists and iterables are opened up, and nothing is decoded."""
    if isinstance(source, bytes | bytearray | np.ndarray | PIL.Image.Image | Live) or is_open_file(source):
        yield cast(Item, source)
    elif isinstance(source, Iterable) and not isinstance(source, str) and not hasattr(source, "dtype"):
        for each in source:
            yield from expand(each, on_error)
    else:
        with _handing_errors_to(on_error):
            yield from map(as_item, named_by(source))


def frames_of(
    source: Source, reading: Reading, on_error: OnError | None, ahead: int = 1, playback: Playback = EVERY_FRAME
) -> Iterator[Frame]:
    """Every frame of a source, in order. An unreadable item raises, unless there is an `on_error` to take the error.

    If the source is files or folders, the next `ahead` frames are decoded while the caller works on this one.
    A pipe or a camera is waited for by the caller's own thread, which a signal can interrupt.
    """
    names = source if isinstance(source, list | tuple) else [source]
    are_files = all(
        isinstance(name, str | os.PathLike) and os.path.exists(name) and not is_special(name) for name in names
    )
    items: Iterable[Item | DarknetError] = _items_or_errors(source)
    if are_files and any(suffix_of(as_path(cast(StrPath, name))) == ".txt" for name in names):
        items = list(items)
        are_files = not any(isinstance(item, Live) for item in items)
    yield from frames_of_items(items, reading, on_error, ahead if are_files else 0, playback, is_at_hand(source))


def frames_of_items(
    items: Iterable[Item | DarknetError],
    reading: Reading,
    on_error: OnError | None,
    ahead: int,
    playback: Playback,
    are_at_hand: bool = True,
) -> Iterator[Frame]:
    """The same for a source that is expanded already. With an `ahead` of 0, nothing is read before it is asked for."""
    jobs = _decoding_jobs(items, reading, playback, are_at_hand)
    outcomes = _done_ahead(jobs, ahead) if ahead else (job() for job in jobs)
    with closing(jobs), closing(outcomes):  # an error that the caller keeps would keep the other cameras open
        for outcome in outcomes:
            if isinstance(outcome, Frame):
                yield outcome
            else:
                with _handing_errors_to(on_error):
                    raise outcome


def frames_of_pictures(paths: Iterable[StrPath], reading: Reading, ahead: int = 1) -> Iterator[Frame]:
    """One frame for each file, as a data set needs. An animation gives its first, and a video is an error."""
    return _done_ahead((partial(as_frame, path, *reading) for path in paths), ahead)


def _done_ahead(jobs: Iterator[Callable[[], T]], count: int) -> Generator[T, None, None]:
    """The jobs' results in order, with up to `count` of them in the making.

    One thread takes the jobs from the iterator, which is where a video is decoded. Several others do them.
    """
    process = os.getpid()
    taker = ThreadPoolExecutor(1)
    workers = ThreadPoolExecutor(min(count, allowed_cpus()))

    def start_next() -> Future[T] | None:
        job = next(jobs, None)
        return None if job is None else workers.submit(job)

    try:
        coming = deque(taker.submit(start_next) for _ in range(count))
        while started := coming.popleft().result():
            result = started.result()
            coming.append(taker.submit(start_next))
            yield result
            if os.getpid() != process:  # the threads did not come along
                raise DarknetError("a stream cannot go on in a forked process; start a new one there")
    finally:
        for pool in (taker, workers):
            pool.shutdown(cancel_futures=True)


def _items_or_errors(source: Source) -> Iterator[Item | DarknetError]:
    errors: list[DarknetError] = []
    for item in expand(source, errors.append):
        yield from errors
        errors.clear()
        yield item
    yield from errors


def _decoding_jobs(
    items: Iterable[Item | DarknetError], reading: Reading, playback: Playback, are_at_hand: bool
) -> Generator[Callable[[], Frame | DarknetError], None, None]:
    """A function for each frame. An error is a result too, so that the caller meets it in order and in its own thread.

    Files come in order, and the frames of the cameras that are open by then come between theirs.
    """
    with closing(Cameras(reading, playback)) as cameras:
        for index, item in enumerate(items):
            if isinstance(item, Live):
                yield from map(_giving, cameras.open(item, index))
            else:
                yield from map(_giving, cameras.until_files_end())
                for job in _jobs_of_file(item, index, reading, playback):
                    yield job
                    yield from map(_giving, cameras.one_round(index))
            if not are_at_hand:  # the next item may be long in coming
                yield from map(_giving, cameras.until_all_end())
            if playback.stop.is_set():
                return
        yield from map(_giving, cameras.until_all_end())


def _jobs_of_file(
    item: Picture | DarknetError, index: int, reading: Reading, playback: Playback
) -> Iterator[Callable[[], Frame | DarknetError]]:
    """Pictures can be decoded in any order, so the function does that. A video's frames are decoded here."""
    if isinstance(item, DarknetError):
        yield _giving(item)
    elif isinstance(item, Path) and (is_video(item) or _pages_in(item) > 1):
        try:
            playback.on_state(index, "live", "")
            yield from (_giving(replace(frame, item=index)) for frame in _read_video(item, reading, playback.every))
            playback.on_state(index, "ended", "")
        except DarknetError as error:
            playback.on_state(index, "failed", str(error))
            yield _giving(error)
    else:
        yield partial(_frame_or_error, item, reading, index)


def _read_video(path: Path, reading: Reading, every: int) -> Iterator[Frame]:
    if not is_video(path):
        return _read_pages(path, reading, every)
    with explaining_a_slim_install():
        from .video import read_file
    return read_file(path, reading, every)


def _read_pages(path: Path, reading: Reading, every: int) -> Iterator[Frame]:
    """The frames of an animated picture, or the pages of a TIFF, which are shown for a second each."""
    file = PictureFile(path, reading.as_darknet)
    time = 0.0
    for number, stated_seconds in enumerate(file.frames()):
        seconds = stated_seconds or 1
        if number % every == 0:
            frame = frame_of_file(file, reading.channels, str(path))
            yield replace(frame, number=number, time=time, rate=1 / (seconds * every))
        time += seconds


def _pages_in(path: Path) -> int:
    """A pipe can be read only once, so it counts as one picture."""
    return count_frames(path) if suffix_of(path) in _MAY_HAVE_PAGES and os.path.isfile(path) else 1


def frame_count(path: Path) -> int:
    """About how many frames a file has, or 0 if it does not say."""
    if not is_video(path):
        return _pages_in(path)
    from .video import stated_frames

    return stated_frames(path)


def _giving(value: T) -> Callable[[], T]:
    return lambda: value


def _frame_or_error(picture: Picture, reading: Reading, item: int) -> Frame | DarknetError:
    try:
        return replace(as_frame(picture, *reading), item=item)
    except DarknetError as error:
        return error


def as_item(named: Named) -> Path | Live:
    return Path(named) if isinstance(named, str) else named


def named_by(source: object) -> Iterable[Named]:
    """The files, camera or streams that a path, a glob, a camera's index or a URL stands for."""
    if type(source) is int:
        return [Live(source)]
    if isinstance(source, str) and (url := as_url(source)):
        return [Live(url)]
    if not isinstance(source, str | os.PathLike):
        raise DarknetError(
            "a source must be a picture, folder, glob, .txt list, video, camera index or stream URL, "
            f"or an iterable of those, not {type(source).__name__}"
        )
    if source == "":
        raise DarknetError("a source is an empty string; give a picture, a folder or a video")
    path = as_path(source)
    if os.path.isdir(path):
        return _media_among(files_under(path), path, "this folder has no pictures or videos")
    if os.path.exists(path):
        return _items_in_list(path) if path.suffix.lower() == ".txt" else [str(path)]
    if isinstance(source, str) and re.fullmatch(r"[0-9]{1,3}", source):
        return [Live(int(source))]
    shown = shown_path(source)
    hint = "" if shown == os.fspath(source) else "; a stream's URL starts with its scheme, such as rtsp:// or http://"
    if re.search(r"[*?[]", str(path)):
        return _media_among(files_matching(path), Path(shown), f"no picture or video matches{hint}")
    raise DarknetError(f"{shown}: no such file or folder{hint}")


def _media_among(files: Iterable[str], origin: Path, if_none: str) -> list[str]:
    """The pictures and videos among the files, in natural order. If there are none, `if_none` is the error."""
    if found := with_suffixes(files, PICTURE_SUFFIXES | VIDEO_SUFFIXES, origin):
        return sorted(found, key=natural_order)
    raise DarknetError(f"{origin}: {if_none}")


def _items_in_list(path: Path) -> Iterator[Named]:
    """The paths and URLs in a .txt list, which has one on each line."""
    report = Report()
    listed = read_list(path, report)
    for problem in report.problems:  # the missing picture has its own error, which need not stop the others
        warn(str(problem))
    return (Live(item) if URL.match(item) else item for item in listed)


def calibration_inputs(source: Source, shape: Shape, fit: Fit, as_darknet: bool) -> list[Floats]:
    """The first pictures of `source`, as inputs on which to calibrate int8: RGB in [0, 1], as (1, H, W, C)."""
    frames = islice(frames_of(source, Reading(shape.channels, as_darknet), None), _CALIBRATION_PICTURES)
    if inputs := [fitted(frame.pixels, (shape.width, shape.height), fit)[None] for frame in frames]:
        return inputs
    raise DarknetError("there are no pictures to calibrate int8 on")
