"""Silencing exporters and quantisers, without taking anything from the program's other threads.

Python's own switches (`logging.disable`, `warnings.catch_warnings`, `redirect_stdout`) act on the whole process.
The filters here ask which thread is speaking instead.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_this_thread = threading.local()


def is_hushed() -> bool:
    """Tell whether the calling thread is inside `silenced`."""
    return getattr(_this_thread, "is_hushed", False)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop the warnings and log records of the calling thread, and of no other, for the length of the block."""
    was_hushed, _this_thread.is_hushed = is_hushed(), True
    try:
        with _filtering_warnings(), _filtering_log_records():
            yield
    finally:
        _this_thread.is_hushed = was_hushed


class _MatchesWhileHushed(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return is_hushed()


class _Chatter(Warning, metaclass=_MatchesWhileHushed):
    """A warning filter tests its category with `issubclass`. This one takes in every warning of a silenced thread."""


@contextmanager
def _filtering_warnings() -> Iterator[None]:
    """Add one filter and take that one away, so that any filter which the program adds meanwhile stays."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", None, _Chatter, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # the program has reset its filters
            filters.remove(entry)


@contextmanager
def _filtering_log_records() -> Iterator[None]:
    """Filter at the handlers, since a logger's filter does not see the records of the loggers below it."""

    def is_wanted(record: logging.LogRecord) -> bool:  # one for each block, as blocks in two threads may overlap
        return not is_hushed()

    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    handlers = [handler for logger in loggers if isinstance(logger, logging.Logger) for handler in logger.handlers]
    with ExitStack() as stack:
        for handler in filter(None, [*handlers, logging.lastResort]):
            handler.addFilter(is_wanted)
            stack.callback(handler.removeFilter, is_wanted)
        yield
