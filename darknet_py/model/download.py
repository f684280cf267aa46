"""Downloading published weights, with retries, resuming and a check of what arrived."""

import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import filelock
import requests

from ..base.errors import DarknetError, log, warn
from ..base.files import translating_os_errors
from ..formats.keys import suggest
from .catalogue import PUBLISHED, Published, hashes_of
from .weights import WeightsFile

# It is called with the bytes on disk so far, and with the total if the server gave one.
Progress = Callable[[int, int | None], None]

_CONNECT_SECONDS = 5
_TIMEOUT_SECONDS = 30
_RETRY_WAITS_SECONDS = (1, 2, 4, 8)
_CHUNK_BYTES = 1 << 16


def find_published(name: str) -> Published:
    """The catalogue's entry for a file name, with or without .weights. Raises with the known names if none matches."""
    if entry := PUBLISHED.get(name) or PUBLISHED.get(f"{name}.weights"):
        return entry
    known = [name.removesuffix(".weights") for name in PUBLISHED]
    hint = suggest(name.removesuffix(".weights"), known) or "."
    raise DarknetError(f"no published weights are called {name}{hint} There are {', '.join(known)}")


def download(entry: Published, folder: Path, progress: Progress) -> Path:
    """Download a published file into `folder`, unless it is there already, and return its path.

    Until it is whole and checked, the file is called NAME.part, and a later call resumes from that. If one
    address fails, the next is tried.
    """
    target = folder / entry.name
    with translating_os_errors(target, "write"):
        if target.exists():
            if mismatch := _mismatch(entry, target):
                raise DarknetError(f"{target} exists, but {mismatch}; move it away, or use --to")
            log.info("%s is already there", target)
            return target
        folder.mkdir(parents=True, exist_ok=True)
        part = folder / f"{entry.name}.part"
        failures = []
        for url in entry.urls:
            try:
                _fetch_with_retries(url, part, progress)
                if mismatch := _mismatch(entry, part):
                    part.unlink()
                    raise DarknetError(f"{url} was downloaded and deleted again, because {mismatch}")
                return part.replace(target)
            except DarknetError as error:
                failures.append(str(error))
        resume = "; run the command again to resume" if part.exists() else ""
        raise DarknetError("\n".join(failures) + resume)


def download_to_cache(entry: Published, target: Path) -> Path:
    """Download a file that the cache lacks, or has damaged. Of several processes one does, and the others wait."""
    log.warning("fetching %s into %s", entry.url, target.parent)
    try:
        with translating_os_errors(target, "write"), filelock.FileLock(f"{target}.lock"):
            if target.exists() and _mismatch(entry, target):
                target.unlink()
            return download(entry, target.parent, lambda *_: None)
    except DarknetError as error:
        place = f"{entry.name} in the working folder or in weights/, or as {target}" if entry.hashes else target
        raise DarknetError(f"{error}\nTo work offline, get that file in another way, and save it as {place}") from None


def _mismatch(entry: Published, path: Path) -> str | None:
    """How the file differs from the published one, as a clause for a message, or None if it is accepted."""
    try:
        content = WeightsFile(path).content
    except DarknetError as error:
        return f"it is not weights ({error})"
    if not entry.hashes:
        if entry.size not in (None, content.size):
            return f"it has {content.size:,} bytes where {entry.size:,} were published"
        warn(f"no checksum is published for {entry.name}, so its content is not verified")
    elif not entry.hashes.isdisjoint(hashes_of(content)):
        log.info("the checksum of %s matches", entry.name)
    elif entry.seen_on_mirror_only:
        warn(f"{entry.name} does not match its only known checksum, which is that of a mirror's copy")
    else:
        return "its checksum is not the published one"
    return None


def _fetch_with_retries(url: str, part: Path, progress: Progress) -> None:
    """Fetch, and try again after ever longer waits for as long as the failure may be temporary.

    A connection that fails before anything has arrived means that the machine is offline, so that is final.
    """
    size_at_first = _size_of(part)
    for wait in (*_RETRY_WAITS_SECONDS, None):
        try:
            _fetch(url, part, progress)
            return
        except requests.RequestException as error:
            status = error.response.status_code if isinstance(error, requests.HTTPError) else None
            reason = f"the server answered {status}" if status else type(error).__name__
            is_final = status is not None and status < 500 and status not in (408, 416, 429)
            is_offline = isinstance(error, requests.ConnectionError) and _size_of(part) == size_at_first
            if is_final or is_offline or wait is None:
                raise DarknetError(f"cannot download {url}: {reason}") from error
            log.info("%s; trying again in %s s", reason, wait)
            time.sleep(wait)


def _size_of(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _fetch(url: str, part: Path, progress: Progress) -> None:
    """Make one request, which appends to `part` if the server can resume and starts it afresh if not."""
    done = _size_of(part)
    headers = {"Accept-Encoding": "identity"}
    if done:
        headers["Range"] = f"bytes={done}-"
    with requests.get(url, headers=headers, stream=True, timeout=(_CONNECT_SECONDS, _TIMEOUT_SECONDS)) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            if response.headers.get("Content-Range") == f"bytes */{done}":
                return
            part.unlink(missing_ok=True)
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):  # before it can replace a good part
            raise DarknetError(f"cannot download {url}: the server answered with a web page")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            done = 0
        length = response.headers.get("Content-Length", "")
        total = done + int(length) if length.isdigit() else None
        with part.open("ab" if done else "wb") as file:
            for chunk in response.iter_content(_CHUNK_BYTES):
                done += file.write(chunk)
                progress(done, total)
        if total is not None and done < total:
            raise requests.ConnectionError
