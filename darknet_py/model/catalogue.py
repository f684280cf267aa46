"""Finding a model's files: the cfgs that ship with the package, the published weights, and the model in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from ..base.errors import DarknetError, command_line
from ..base.files import Snapshot, StrPath, as_path, suffix_of, translating_os_errors

_PJREDDIE = "https://data.pjreddie.com/files"
_PJREDDIE_BEFORE = "https://pjreddie.com/media/files"  # reported to lead to the home page (pjreddie/darknet#2655)
_ALEXEYAB = "https://github.com/AlexeyAB/darknet/releases/download"


class Published(NamedTuple):
    """A published weights file. It may have been uploaded more than once, so any one of its hashes identifies it."""

    url: str
    size: int | None = None
    sha256: tuple[str, ...] = ()
    sha1: tuple[str, ...] = ()
    seen_on_mirror_only: bool = False  # the hash is that of a mirror's copy, so a mismatch is only a warning
    classes: Literal["COCO", "VOC"] | None = None  # the data set whose class names go with it

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def urls(self) -> list[str]:
        """Every address that the file has had, the newest first."""
        return list(dict.fromkeys([self.url, self.url.replace(_PJREDDIE, _PJREDDIE_BEFORE)]))

    @property
    def hashes(self) -> set[str]:
        return {*self.sha256, *self.sha1}


_PUBLISHED = (
    Published(
        f"{_PJREDDIE}/yolov1/yolov1.weights",
        sha256=("df414df832ed10e3f2788df1e0e0ae573976573b97b5eec2c824ab9e5a8ae6d6",),
        classes="VOC",
    ),
    Published(
        f"{_PJREDDIE}/yolov2.weights",
        size=203_934_260,
        sha256=("d9945162ed6f54ce1a901e3ec537bdba4d572ecae7873087bd730e5a7942df3f",),
        classes="COCO",
    ),
    Published(
        f"{_PJREDDIE}/yolov2-tiny.weights",
        size=44_948_600,
        sha256=("16f4e870f1aed83f0089cb69bfda6b53cb7b2a4a01721be56eaf5c899dfac45f",),
        classes="COCO",
    ),
    Published(
        f"{_PJREDDIE}/yolov2-tiny-voc.weights",
        size=63_471_556,
        sha1=("24b4bd049fc4fa5f5e95f684a8967e65c625dff9",),
        classes="VOC",
    ),
    Published(f"{_PJREDDIE}/yolo-voc.weights", sha1=("1cc1a7f8ad12d563d85b76e9de025dc28ac397bb",), classes="VOC"),
    Published(
        f"{_PJREDDIE}/yolov3.weights",
        size=248_007_048,
        sha256=("523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297",),
        sha1=("520878f12e97cf820529daea502acca380f1cb8e",),
        classes="COCO",
    ),
    Published(
        f"{_PJREDDIE}/yolov3-tiny.weights",
        size=35_434_956,
        sha256=("dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",),
        sha1=("40f3c11883bef62fd850213bc14266632ed4414f",),
        classes="COCO",
    ),
    Published(
        f"{_PJREDDIE}/yolov3-spp.weights",
        size=252_209_544,
        sha256=("87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f8052f50de327b4",),
        classes="COCO",
    ),
    Published(
        f"{_ALEXEYAB}/darknet_yolo_v3_optimal/yolov4.weights",
        size=257_717_640,
        sha256=("e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",),
        sha1=("0143deb6c46fcc7f74dd35bf3c14edc3784e99ee",),
        classes="COCO",
    ),
    Published(
        f"{_ALEXEYAB}/darknet_yolo_v4_pre/yolov4-tiny.weights",
        size=24_251_276,
        sha256=(
            "cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
            "037676f0d929c24e1bd9a0037fe30dc416fc26e0ca2a4491a44d024873316061",
        ),
        sha1=("451caaab22fb9831aa1a5ee9b5ba74a35ffa5dcb", "d110379b7b86899226b591ad4affc7115f707157"),
        classes="COCO",
    ),
    Published(
        f"{_ALEXEYAB}/darknet_yolo_v4_pre/yolov4-csp.weights",
        sha256=("019496affba568f7439e54797a1772657bb01126b707fbd93407c0b20c20dca1",),
        seen_on_mirror_only=True,
        classes="COCO",
    ),
    Published(
        f"{_ALEXEYAB}/darknet_yolo_v4_pre/yolov4x-mish.weights",
        sha1=("a6f2879af2241de2e9730d317a55db6afd0af00b",),
        classes="COCO",
    ),
    Published(
        f"{_ALEXEYAB}/yolov4/yolov7.weights",
        size=147_898_248,
        sha256=("4ecf7ca13ec5039ec7b79b0f25b156fda5eaf819d6c2bb6828ba55fe4f928332",),
        seen_on_mirror_only=True,
        classes="COCO",
    ),
    Published(
        f"{_ALEXEYAB}/yolov4/yolov7-tiny.weights",
        size=24_967_560,
        sha256=("06be302b1564f2e2c3e1db1f5ec02477ac05d0ae82405a8c1b2b8e4111101b66",),
        seen_on_mirror_only=True,
        classes="COCO",
    ),
    Published(
        f"{_ALEXEYAB}/darknet_yolo_v3_optimal/yolov4.conv.137",
        size=170_038_676,
        sha256=("11c5286cfbffabc9a3059927401ab3480e9483ceafd3265779a0dc26c769bed0",),
    ),
    Published(
        f"{_ALEXEYAB}/darknet_yolo_v4_pre/yolov4-tiny.conv.29",
        size=19_789_716,
        sha256=("3c794b8420b12ed2a609daa71d075880e7bd152671323f5eb3e8d9e57e31785b",),
    ),
    Published(f"{_PJREDDIE}/darknet53.conv.74", size=162_482_580),
    Published(f"{_PJREDDIE}/darknet19.weights"),
)
PUBLISHED = {entry.name: entry for entry in _PUBLISHED}


def hashes_of(content: Snapshot) -> Iterator[str]:
    """The SHA-256 and then the SHA-1, in hex. The second is computed only if the first was not enough."""
    yield content.sha256
    yield content.checksum("sha1")


def identify(content: Snapshot) -> Published | None:
    """The published file with this content."""
    matches = (entry for hashed in hashes_of(content) for entry in PUBLISHED.values() if hashed in entry.hashes)
    return next(matches, None)


def bundled_cfgs() -> dict[str, Path]:
    """The paths of the cfgs that ship with the package, by name, in an installed package or in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "_cfg" if (package / "_cfg").is_dir() else package.parent / "cfg"
    return {path.stem: path for path in sorted(folder.glob("*.cfg"))}


def is_name(model: StrPath) -> bool:
    """Whether it is the bare name of a bundled cfg."""
    return str(model) in bundled_cfgs() and not os.path.isfile(model)


def files_in(folder: Path, suffix: str) -> list[Path]:
    """A folder's own files with this suffix, in any case of letters. Anything that is no folder has none."""
    paths = folder.glob("[!.]*") if os.path.isdir(folder) else ()
    return sorted(path for path in paths if suffix_of(path) == suffix and os.path.isfile(path))


def model_in(folder: Path) -> tuple[Path, Path] | None:
    """The cfg and weights that a folder stands for: model.cfg and model.weights, or else its only such pair."""
    pairs = [(cfg, weights) for cfg in files_in(folder, ".cfg") for weights in files_in(folder, ".weights")]
    alike = [(cfg, weights) for cfg, weights in pairs if cfg.stem == weights.stem]
    best = [(cfg, weights) for cfg, weights in alike if cfg.stem == "model"] or alike or pairs
    return best[0] if len(best) == 1 else None


def require_model_in(folder: Path) -> tuple[Path, Path]:
    """As `model_in`, but a folder that holds several models or none is an error, which says what to give instead."""
    if pair := model_in(folder):
        return pair
    cfgs = ", ".join(path.name for path in files_in(folder, ".cfg")) or "no cfg"
    weights = ", ".join(path.name for path in files_in(folder, ".weights")) or "no weights"
    raise DarknetError(
        f"{folder} has no model.cfg and model.weights, nor just one such pair, so give the paths of a cfg and its "
        f"weights in its place. It has {cfgs}; and {weights}"
    )


def find_cfg(model: StrPath) -> Path:
    """The file that `model` stands for, given a path, a folder or the bare name of a bundled cfg."""
    path = as_path(model)
    bundled = bundled_cfgs()
    if is_name(model):
        return bundled[str(model)]
    with translating_os_errors(path):
        if path.is_dir():
            return require_model_in(path)[0]
        if path.exists():
            return path
    if path.stem in bundled:
        raise DarknetError(f"{path}: no such file. For the built-in cfg, write {path.stem} alone")
    raise DarknetError(f"{path}: no such file. The built-in cfgs are {', '.join(bundled)}")


def find_weights(weights: StrPath) -> Path:
    """The path, if it exists. If not, the error gives the command that downloads a published file of that name."""
    path = as_path(weights)
    with translating_os_errors(path):
        if path.exists():
            return path
    if path.name not in PUBLISHED:
        raise DarknetError(f"{path}: no such file")
    command = command_line("darknet-py", "download", path.name, "--to", path.parent)
    raise DarknetError(f"{path}: no such file. Fetch it with: {command}")
