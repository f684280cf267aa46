"""Windows on the screen. They belong to a process of their own, which is this file run as a script.

There they answer keys while the caller is busy or waits for a camera. And in the caller's process, OpenCV's windows
would hang if PyAV had been imported before OpenCV, and would abort it if the display could not be reached.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import IO, Self, cast

import cv2
import numpy as np
from numpy.typing import NDArray

_QUITTING_KEYS = (27, ord("q"))  # the first is Escape
_LARGEST = (1280, 720)  # the size at which a window opens, at most


class Windows:
    """Escape, Q or closing any one of them closes them all, which calls `on_close`."""

    def __init__(self, on_close: Callable[[], object]) -> None:
        command = [sys.executable, "-P", __file__]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self._pictures = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)
        self._on_close = on_close

    @classmethod
    def open(cls, on_close: Callable[[], object] = tuple) -> Self | None:
        """None if there is no display, or if OpenCV was built without windows."""
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            return None
        windows = cls(on_close)
        if not windows._answers.read(1):
            windows.close()
            return None
        threading.Thread(target=windows._watch, daemon=True).start()
        return windows

    def show(self, image: NDArray[np.uint8], title: str, number: int = 0, waits: bool = False) -> None:
        """Show a BGR picture in the window of that `number`. With `waits`, return only once a key is pressed."""
        with suppress(OSError):  # they have been closed
            pickle.dump((number, title.encode(errors="replace").decode(), image, waits), self._pictures)
            self._pictures.flush()
            if waits and not self._answers.read(1):
                self._on_close()  # before the caller goes on to its next picture

    def close(self) -> None:
        self._on_close = tuple
        with suppress(OSError), self._process:
            self._process.kill()

    def _watch(self) -> None:
        self._process.wait()
        self._on_close()


def show_until_a_key(image: NDArray[np.uint8], title: str) -> bool:
    """Show one picture, and wait until a key is pressed or its window is closed. Return whether there is a display."""
    if not (windows := Windows.open()):
        return False
    with closing(windows):
        windows.show(image, title, waits=True)
    return True


def _run() -> None:
    """Show the newest picture of each window. Write a byte when ready, and for each key that was waited for."""
    newest = {}

    def receive() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                number, *picture = pickle.load(sys.stdin.buffer)
                newest[str(number)] = picture
        os._exit(0)  # the caller has gone

    cv2.namedWindow("trial")
    cv2.destroyAllWindows()
    os.write(1, b".")
    threading.Thread(target=receive, daemon=True).start()
    names: set[str] = set()
    waits = False
    while all(cv2.getWindowProperty(name, cv2.WND_PROP_VISIBLE) for name in names):
        for name in list(newest):
            title, image, waits = newest.pop(name)
            if name not in names:
                _open_window(name, image)
                names.add(name)
            cv2.setWindowTitle(name, title)
            cv2.imshow(name, image)
        time.sleep(0.005)  # with no window yet, waitKey would not wait
        key = cv2.waitKey(5)
        if key in _QUITTING_KEYS:
            return
        if waits and key >= 0:
            waits = False
            os.write(1, b".")


def _open_window(name: str, image: NDArray[np.uint8]) -> None:
    height, width = image.shape[:2]
    scale = min(1, _LARGEST[0] / width, _LARGEST[1] / height)
    cv2.namedWindow(name, cv2.WINDOW_NORMAL | cv2.WINDOW_GUI_NORMAL)
    cv2.resizeWindow(name, round(width * scale), round(height * scale))


if __name__ == "__main__":
    _run()
    os._exit(0)  # Python's own ending would wait for the thread that reads stdin
