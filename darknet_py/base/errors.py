"""What users are told: errors, warnings, the report that collects both, and how a message spells what to type.

Passwords in addresses are hidden here, once, for every error, warning and log record.
"""

import logging
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .addresses import without_secrets

# What a problem makes impossible. One that stops nothing is only ever a warning.
Stops = Literal["loading", "decoding", "detection", "training", "nothing"]

_PROBLEMS_SHOWN = 20
_LINES_SHOWN = 8  # of one problem that recurs

_is_muted = ContextVar("is_muted", default=False)
_spells_flags = False


def _filter_record(record: logging.LogRecord) -> bool:
    record.msg = without_secrets(record.getMessage())
    record.args = ()
    return True


log = logging.getLogger("darknet_py")
log.addFilter(_filter_record)
log.addHandler(logging.NullHandler())  # with no handler, Python prints the warnings


class DarknetError(Exception):
    """The base of every error that a user's file or flag can cause."""

    def __init__(self, message: object = "") -> None:
        super().__init__(without_secrets(str(message)))


class UnfitDeviceError(DarknetError):
    """The device fails to compute, or gives wrong results."""


class UnsuitedError(DarknetError):
    """This engine cannot run this network, though another may. `auto` logs it and tries the next."""


class BrokenEngineError(UnsuitedError):
    """This engine should run here and does not. `auto` warns of that, and tries the next."""


class DarknetWarning(UserWarning):
    """Something in a user's file is doubtful, or C Darknet would read it differently."""


class StopTraining(Exception):  # noqa: N818  (like StopIteration, it is no error)
    """Raise it from `on_update` to stop a run. The last checkpoint is saved, and `train` returns."""


def require_known_version(what: object, version: int, latest: int) -> None:
    """Raise if something that darknet-py stored has a newer format than this release can read."""
    if version > latest:
        raise DarknetError(f"{what} is of version {version}, from a later darknet-py; upgrade")


def warn(message: str) -> None:
    """Issue a DarknetWarning through Python's `warnings`."""
    warnings.warn(without_secrets(message), DarknetWarning, stacklevel=2)


@contextmanager
def muting(when: bool = True) -> Iterator[None]:
    """Drop this thread's warnings and log records within the block, both ours and those of other libraries.

    Python's own switches, `warnings.catch_warnings` and `logging.disable`, would mute the program's other threads too,
    and blocks that overlap in two threads would leave them changed. So each block adds filters and removes just those.
    """
    if not when:
        yield
        return
    with ExitStack() as undo:
        undo.callback(_is_muted.reset, _is_muted.set(True))
        mute = _Mute()

        filters: Any = warnings.filters
        ignore = ("ignore", mute, Warning, None, 0)
        filters.insert(0, ignore)

        @undo.callback
        def remove_ignore() -> None:
            if ignore in filters:  # the program may have reset its filters meanwhile
                filters.remove(ignore)

        for handler in _log_handlers():  # a logger's filter would not see the records of the loggers below it
            handler.addFilter(mute)
            undo.callback(handler.removeFilter, mute)
        yield


class _Mute:
    """The filter of one `muting` block. `warnings` asks if a message matches, and `logging` if a record may pass."""

    def match(self, message: str) -> bool:
        return _is_muted.get()

    def filter(self, record: logging.LogRecord) -> bool:
        return not _is_muted.get()


def _log_handlers() -> list[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    handlers = [handler for logger in loggers if isinstance(logger, logging.Logger) for handler in logger.handlers]
    return [*handlers, logging.lastResort] if logging.lastResort else handlers


@contextmanager
def on_the_command_line() -> Iterator[None]:
    """Within the block, `option` spells flags in place of keywords, in every thread."""
    global _spells_flags
    _spells_flags = True
    try:
        yield
    finally:
        _spells_flags = False


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 error" or "2 errors"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str]) -> str:
    """The first ten names, and how many more there are."""
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")


def option(keyword: str, value: object = None) -> str:
    """An option as this user would type it, for a message: max_batches=9 in Python, and --max-batches 9 in a shell."""
    if not _spells_flags:
        return keyword if value is None else f"{keyword}={value!r}"
    flag = "--" + keyword.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


def command_line(*words: object) -> str:
    """The words, quoted for this system's shell."""
    if sys.platform == "win32":  # cmd.exe knows only double quotes, which no path there can hold
        return " ".join(word if re.fullmatch(r"[\w.:/\\+-]+", word) else f'"{word}"' for word in map(str, words))
    return shlex.join(map(str, words))


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong in a user's file. The message says what it is and how to mend it."""

    message: str
    file: str = ""
    line: int = 0
    stops: Stops = "loading"
    pictures: tuple[str, ...] = field(default=(), compare=False)  # the pictures that show it, for a report
    rows: Sequence[int] = field(default=(), compare=False)  # the rows of the training labels that show it

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return without_secrets(f"{place}: {self.message}" if place else self.message)


class Report:
    """Collects problems, so that `check` can show them all and loading can raise or warn once it has read a file."""

    def __init__(self, problems: Iterable[Problem] = ()) -> None:
        self.problems = list(problems)

    def add(self, message: str, file: object = "", line: int = 0, stops: Stops = "loading") -> None:
        self.problems.append(Problem(message, str(file), line, stops))

    def warn(
        self, message: str, file: object = "", line: int = 0, pictures: Iterable[object] = (), rows: Sequence[int] = ()
    ) -> None:
        self.problems.append(Problem(message, str(file), line, "nothing", tuple(map(str, pictures)), rows))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Record an error that ends the block, instead of raising it."""
        try:
            yield
        except DarknetError as error:
            self.add(str(error))

    def stopping(self, *what: Stops) -> list[Problem]:
        """The problems that make any of `what` impossible."""
        return [problem for problem in self.merged() if problem.stops in what]

    def merged(self) -> list[Problem]:
        """The problems, with one that recurs on many lines listed once.

        A problem is left out if the same message on the same line also stops loading.
        """
        fatal = {problem for problem in self.problems if problem.stops == "loading"}
        recurring: dict[Problem, list[int]] = {}
        for problem in self.problems:
            if problem.stops == "loading" or replace(problem, stops="loading") not in fatal:
                recurring.setdefault(replace(problem, line=0), []).append(problem.line)
        return [_on_lines(problem, sorted(set(lines))) for problem, lines in recurring.items()]

    def raise_if_stopping(self, *what: Stops) -> None:
        """Raise one DarknetError that lists the problems that make any of `what` impossible, if there are any."""
        if errors := self.stopping(*what):
            raise DarknetError("\n".join(_first_messages(errors)))

    def raise_or_warn(self) -> None:
        """Raise the problems that stop loading. If there are none, issue the others as warnings."""
        self.raise_if_stopping("loading")
        for message in _first_messages(self.merged()):
            warn(message)


def _first_messages(problems: list[Problem]) -> Iterator[str]:
    yield from map(str, problems[:_PROBLEMS_SHOWN])
    if hidden := problems[_PROBLEMS_SHOWN:]:
        yield f"and {len(hidden)} more, which `darknet-py check` lists"


def _on_lines(problem: Problem, lines: list[int]) -> Problem:
    """Place a recurring problem on the first of its lines, and name the others in its message."""
    first, *others = lines
    if not others:
        return replace(problem, line=first)
    listed = ", ".join(map(str, others[:_LINES_SHOWN]))
    if hidden := others[_LINES_SHOWN:]:
        listed += f" and {len(hidden)} more"
    return replace(problem, line=first, message=f"{problem.message} (also on line {listed})")
