"""A setting of the whole process that threads change for a while, such as one of torch's switches."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedSetting(Generic[T]):
    """`setting(value)` is a context manager that any thread may enter. `change(value)` sets it, and then restores it.

    Threads that want one value share it: the first to enter sets it, and the last to leave restores it. A thread that
    wants another waits for them. In a nested block, the outer block's value holds.
    """

    def __init__(self, change: Callable[[T], AbstractContextManager[object]]) -> None:
        self._change = change
        self._reset()
        if hasattr(os, "register_at_fork"):  # a child has none of the threads that it would wait for
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._turn, self._is_free = threading.Lock(), threading.Condition()
        self._users: set[int] = set()
        self._value: T | None = None
        self._restoring = ExitStack()

    @contextmanager
    def __call__(self, value: T) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._users:
            yield
            return
        with self._turn, self._is_free:  # a waiting thread keeps the turn, so that newcomers cannot starve it
            self._is_free.wait_for(lambda: not self._users or self._value == value)
            if not self._users:
                self._restoring.enter_context(self._change(value))
            self._value = value
            self._users.add(thread)
        try:
            yield
        finally:
            with self._is_free:
                self._users.discard(thread)
                if not self._users:
                    self._restoring.close()
                    self._is_free.notify_all()
