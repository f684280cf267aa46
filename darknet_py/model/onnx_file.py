"""An ONNX file that `convert` wrote, opened as a model that can detect and classify."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..base import limits
from ..base.errors import DarknetError, option
from ..base.extras import quietly_import, require
from ..base.file_kinds import FileKind
from ..base.files import Snapshot, Text
from ..base.types import Size
from ..formats.cfg import CfgSource
from .graph import Graph, open_graph
from .weights import Arrays, Weights

METADATA_VERSION = 1


class OnnxFile(Weights):
    """The file's content, which only ONNX Runtime can run. `graph` describes just its input, classes and NMS."""

    path: Path
    content: Snapshot

    def __init__(self, path: Path, size: Size | None) -> None:
        require("onnxruntime", "An .onnx file")
        self.path = path
        self.content = Snapshot.of(path, FileKind.ONNX)
        try:
            model = quietly_import("onnx").load_from_string(bytes(self.content))
            about = json.loads({each.key: each.value for each in model.metadata_props}["darknet_py"])
            self.graph = self._stand_in(model.graph, about, size)
            self.class_names = [str(name) for name in about["names"]]
            self.letterbox = bool(about["letterbox"])
        except DarknetError:
            raise
        except Exception:  # protobuf's errors share no base with those of JSON
            raise DarknetError(f"{path}: it is damaged, or is not an ONNX file that darknet-py wrote") from None

    def layers(self, graph: Graph) -> Iterator[Arrays]:
        raise DarknetError(only_for_running(self.path))

    def _stand_in(self, onnx: Any, about: dict[str, Any], size: Size | None) -> Graph:
        """The graph of a made-up cfg of three layers, with the same input, classes and NMS as the file."""
        if about["version"] > METADATA_VERSION:
            raise DarknetError(f"{self.path} is of version {about['version']}, from a later darknet-py; upgrade")
        outputs = [each.name for each in onnx.output]
        if outputs not in (["boxes", "scores"], ["probabilities"]):
            raise DarknetError(
                f"{self.path}: only a file with the default layout and no state can be run; convert again"
            )
        _, channels, height, width = (each.dim_value for each in onnx.input[0].type.tensor_type.shape.dim)
        if not width:  # it was converted with a dynamic size
            if size is None and "size" not in about:
                raise DarknetError(f"{self.path} takes any size, so give one with {option('size')}")
            width, height = limits.checked_size(size or about["size"])
        elif size is not None and limits.checked_size(size) != (width, height):
            advice = f"convert it with {option('size')} or {option('dynamic_size', True)}"
            raise DarknetError(f"{self.path} runs at {width}x{height} alone; {advice}")
        classes = min(len(about["names"]), limits.COUNT)
        net = f"[net] width={width} height={height} channels={channels} [avgpool] [conv] activation=linear"
        head = f"filters={classes} [softmax]"
        if "boxes" in outputs:
            kind = about["nms_kind"] if str(about["nms_kind"]).isalpha() else "default"
            nms = f"nms_kind={kind} beta_nms={float(about['beta_nms'])}"
            head = f"filters={classes + 5} [yolo] classes={classes} anchors=1,1 {nms}"
        return open_graph(CfgSource(str(self.path), Text(f"{net} {head}".split(), "ascii"), None))


def only_for_running(path: object) -> str:
    return f"{path}: an .onnx file serves only to detect, classify and score; give the cfg and the weights"
