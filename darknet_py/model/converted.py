"""The files that `convert` writes and that open again as a whole model: .safetensors and .onnx.

Each has JSON in its metadata, under the key darknet_py, with the class names and all else that is not an array.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..base import limits
from ..base.errors import DarknetError, option, require_known_version
from ..base.file_kinds import FileKind
from ..base.files import Snapshot, Text
from ..base.machine import quietly_import, require
from ..base.types import Size
from ..formats.cfg import CfgSource
from ..formats.weights import Header
from .graph import Graph, open_graph
from .weights import Arrays, Weights

SAFETENSORS_VERSION = 1
ONNX_VERSION = 1


class SafetensorsFile(Weights):
    """The weights in a .safetensors file, which is read once, when this is made. `source` is the cfg found there.

    The arrays are stored as in a .weights file, with batch norm not folded in. The metadata has the cfg, the files that
    it names and the header.
    """

    path: Path
    content: Snapshot
    brings_its_cfg = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.content = Snapshot.of(path, FileKind.SAFETENSORS)
        require("safetensors", "A .safetensors file")
        unreadable = quietly_import("safetensors").SafetensorError
        try:
            self._layout = {name: (tensor["dtype"], tensor["shape"]) for name, tensor in self._tensors().items()}
            # The library gives the metadata only for a path. The file starts with an 8-byte length and then JSON.
            length = int.from_bytes(self.content.read(0, 8), "little")
            metadata = json.loads(self.content.read(8, length)).get("__metadata__") or {}
            if "darknet_py" not in metadata:
                raise DarknetError(f"{path}: it holds no cfg, so it was not written by `darknet-py convert`")
            about = json.loads(metadata["darknet_py"])
            require_known_version(path, about["version"], SAFETENSORS_VERSION)
            linked = {name: Text.of(text) for name, text in about["files"].items()}
            self.source = CfgSource(str(path), Text.of(about["cfg"]), None, linked)
            self.class_names = about["names"]
            if self.class_names is not None and self.class_names != [str(name) for name in self.class_names]:
                raise ValueError("its class names are not a list of strings")
            self.header = Header(**about["header"])
            bytes(self.header)  # raises unless the header's fields are numbers that a .weights file can hold
        except (unreadable, ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
            raise DarknetError(f"{path}: this .safetensors file is damaged or cut short ({error})") from error

    def require_match(self, graph: Graph) -> None:
        expected = {
            _tensor_name(node.index, param.name): ("F32", list(param.shape))
            for node in graph.nodes
            for param in node.stored_params
        }
        for name in expected | self._layout:
            needed, found = expected.get(name), self._layout.get(name)
            if needed != found:
                raise DarknetError(f"{self.path}: its cfg needs {name} to be {needed}, not {found}")

    def layers(self, graph: Graph) -> Iterator[Arrays]:
        tensors = self._tensors()
        for node in graph.nodes:
            arrays = {}
            for param in node.stored_params:
                stored = tensors.pop(_tensor_name(node.index, param.name))["data"]
                arrays[param.name] = np.frombuffer(bytearray(stored), "<f4").reshape(param.shape)
            yield arrays

    def _tensors(self) -> dict[str, dict[str, Any]]:
        """By its name, each tensor's "dtype", "shape" and "data"."""
        return dict(quietly_import("safetensors").deserialize(bytes(self.content)))


def write_safetensors(
    path: Path, graph: Graph, cfg: str, header: Header, layers: Iterable[Arrays], names: Sequence[str] | None
) -> None:
    """Write the file that `SafetensorsFile` reads. `cfg` is the cfg's text, and `layers` has each layer's arrays."""
    require("safetensors", "A .safetensors file")
    tensors = {
        _tensor_name(node.index, param.name): np.ascontiguousarray(arrays[param.name])
        for node, arrays in zip(graph.nodes, layers, strict=True)
        for param in node.stored_params
    }
    files = {name: str(text) for name, text in graph.source.linked.items()}
    about = {"version": SAFETENSORS_VERSION, "cfg": cfg, "files": files, "header": header._asdict(), "names": names}
    path.write_bytes(quietly_import("safetensors.numpy").save(tensors, {"darknet_py": json.dumps(about)}))


def _tensor_name(layer: int, param: str) -> str:
    """An array's name in the file, which is its key in the network's state_dict."""
    return f"layers.{layer}.{param}"


class OnnxFile(Weights):
    """An .onnx file, which only ONNX Runtime can run. `graph` describes just its input, classes and NMS."""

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
        require_known_version(self.path, about["version"], ONNX_VERSION)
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
