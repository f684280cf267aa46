"""The kinds of file that we know, by suffix and by first bytes, so that an error can say what a wrong file is."""

import re
from enum import Enum
from pathlib import Path

from .errors import DarknetError

SNIFF_BYTES = 4096
PICTURE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff", ".webp", ".jp2",
    ".avif", ".heic", ".heif", ".hif",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".3gp",
    ".ogv", ".h264", ".h265", ".mjpg", ".mjpeg", ".gif",
}  # fmt: skip
# What is not read, a line each: pictures, cameras' raw files and videos.
UNREAD_SUFFIXES = {
    ".jxl", ".tga", ".psd", ".exr", ".dcm", ".dds", ".pcx", ".qoi",
    ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2",
    ".mxf", ".vob", ".asf", ".dav", ".hevc", ".rmvb",
}  # fmt: skip
CONVERT_THEM = "convert pictures to JPEG or PNG, as ImageMagick can, and videos to MP4, as FFmpeg can"

DATA_SUFFIXES = {".data", ".dataset"}  # Darknet's own cfg/ has both
MODEL_SUFFIXES = {".cfg", ".weights", ".backup", ".safetensors", *DATA_SUFFIXES, ".names", ".tree"}


class FileKind(Enum):
    """The kinds of file that an error can name. Each value is the phrase for it in a message."""

    CFG = "a cfg"
    WEIGHTS = "Darknet weights"
    SAFETENSORS = "a .safetensors file"
    ONNX = "an ONNX file"
    NAMES = "a list of class names"
    DATA = "a .data file"
    YAML = "a data.yaml"
    LIST = "a list of pictures"
    LINKED = "a tree or map file"
    LABELS = "a label file"
    XML = "a Pascal VOC annotation"
    COCO = "a COCO file"
    LOG = "a training log"
    RUN = "the settings of a run"
    PICTURE = "a picture"
    HTML = "an HTML page"
    LFS = "a Git LFS pointer"
    ZIP = "a zip archive, such as a PyTorch checkpoint"
    PICKLE = "a PyTorch checkpoint"
    HDF5 = "an HDF5 file, such as a Keras model"
    GZIP = "a gzip archive"


_SIGNATURES = {
    FileKind.HTML: rb"(?is)\A(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)?<(!doctype\s+html|html|head|\?xml)",
    FileKind.LFS: rb"\Aversion https://git-lfs",
    FileKind.PICTURE: rb"(?s)\A(\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP)",
    FileKind.ZIP: rb"\APK\x03\x04",
    FileKind.PICKLE: rb"\A\x80\x02\x8a\x0a",  # of torch before 1.6
    FileKind.HDF5: rb"\A\x89HDF",
    FileKind.GZIP: rb"\A\x1f\x8b\x08",
    FileKind.SAFETENSORS: rb'(?s)\A.{4}\0{4}\{"',
    FileKind.WEIGHTS: rb"(?s)\A([\x00-\x08]\0\0\0){2}.\0\0\0",  # three small version numbers
    FileKind.CFG: rb"(?im)^(\xef\xbb\xbf)?[ \t]*\[net(work)?\]",
    FileKind.DATA: rb"(?im)^(\xef\xbb\xbf)?[ \t]*(train|valid|names|labels)[ \t]*=[ \t]*\S",
}
_ORDER = "The cfg comes first, then the weights, then the pictures"
_TRANSLATE = (
    "`darknet-py convert CFG CHECKPOINT OUT.weights` converts a checkpoint of our own, and with `--dialect NAME` one "
    "of eriklindernoren, ultralytics-yolov3 or scaled-yolov4"
)
_ADVICE = {
    FileKind.HTML: "The page about the file was saved; download the raw file itself",
    FileKind.LFS: "Run `git lfs pull` in its repository, or download the file itself",
    FileKind.GZIP: "Unpack it first",
    FileKind.ZIP: _TRANSLATE,
    FileKind.PICKLE: _TRANSLATE,
    FileKind.CFG: _ORDER,
    FileKind.WEIGHTS: _ORDER,
    FileKind.PICTURE: _ORDER,
}


def sniff(start: bytes) -> FileKind | None:
    """The kind of file that begins with these bytes, or None if they match no signature."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.search(signature, start)), None)


def require_kind(path: Path | str, start: bytes, expected: FileKind) -> None:
    """Raise, with advice, if the file that begins with `start` is recognisably of another kind than `expected`."""
    start = start[:SNIFF_BYTES]
    if expected is FileKind.SAFETENSORS and re.match(_SIGNATURES[expected], start):
        return  # it starts with a length, whose bytes may happen to be another kind's signature
    if start and not any(start) and expected is not FileKind.WEIGHTS:
        raise DarknetError(f"{path}: it holds only zero bytes, as a crash or an unfinished copy leaves a file")
    found = sniff(start)
    if found is FileKind.HTML and expected is FileKind.XML:
        return  # both may start with <?xml
    if found and found is not expected:
        advice = f". {_ADVICE[found]}" if found in _ADVICE and Path(path).exists() else ""  # none for mere bytes
        raise DarknetError(f"{path}: expected {expected.value}, but this appears to be {found.value}{advice}")
