"""Pictures and video. If OpenCV cannot start, importing this package says how to mend that."""

from ..base.errors import DarknetError
from ..base.machine import install_command

try:
    import cv2
except ImportError as error:
    raise DarknetError(
        f"OpenCV cannot start ({error}). On a machine with no desktop libraries, run:\n"
        + install_command("--force-reinstall", "--no-deps", "opencv-python-headless")
    ) from error

OpenCvError = cv2.error
