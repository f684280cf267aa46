"""Finding the section that a name in brackets stands for."""

from ..base.errors import Report
from ..formats.cfg import Section
from ..formats.keys import read_keys, suggest
from . import convolutional, elementwise, heads, merging, recurrent, resampling  # noqa: F401  (they fill Spec.named)
from .spec import Spec

SECTIONS = tuple(Spec.named)
_BY_NAME = {name.lower(): spec for spec in SECTIONS for name in spec.names}

# Other forks' sections, with the dialect of `convert` that translates each fork, if one does.
_FORKS = {
    "pjreddie's Darknet": (None, ("deconvolutional", "logistic", "l2norm", "iseg")),
    "YOLOR": ("scaled-yolov4", ("implicit_add", "implicit_mul", "shift_channels", "control_channels")),
    "WongKinYiu's PyTorch_YOLOv4": ("scaled-yolov4", ("route_lhalf", "route2", "route3", "silence")),
    "Ultralytics' yolov3": ("ultralytics-yolov3", ("batchnorm2d",)),
    "hjimce's darknet_mobilenet": ("hjimce", ("depthwise_convolutional",)),
    "sowson's Darknet": ("sowson", ("yolo4",)),
    "YOEO": (None, ("seg",)),
}


def read_spec(section: Section, index: int, report: Report) -> Spec | None:
    """Read the section of layer `index` into its Spec. If that fails, the reason is reported and None is returned."""
    name = section.name.lower()
    spec = _BY_NAME.get(name)
    if spec is None:
        report.add(f"[{section.name}] {_why_unknown(name)}", section.file, section.line)
        return None
    warn_of_capitals(section, spec.names, report)
    return read_keys(spec, section, report, layer=index, forks=spec.forks)


def warn_of_capitals(section: Section, names: tuple[str, ...], report: Report) -> None:
    """Warn if the section's name differs from all of `names` in case, since C matches names exactly."""
    if section.name not in names:
        message = f"C Darknet would not recognise [{section.name}]; write [{names[0]}]"
        report.warn(message, section.file, section.line)


def _why_unknown(name: str) -> str:
    if name in ("net", "network"):
        return "may only be the first section; merge the two"
    for fork, (dialect, names) in _FORKS.items():
        if name in names:
            way = f"translate it with `convert --dialect {dialect}`" if dialect else "run this model there"
            return f"belongs to {fork}, not to AlexeyAB's Darknet; {way}"
    return f"is not a section of AlexeyAB's Darknet{suggest(name, _BY_NAME) or '; use the fork that has it'}"
