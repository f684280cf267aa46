"""The dialects: PyTorch ports that build a network from a cfg, and forks of C Darknet with sections of their own.

To add one, subclass `Port` or `Fork` and enter it in `DIALECTS`, at the end.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..base.errors import DarknetError, log, option
from ..base.files import StrPath
from ..base.types import Floats, Size
from ..formats.weights import BATCH_NORM_EPSILON
from ..model.catalogue import find_cfg, find_weights
from ..model.graph import Graph
from ..model.model import Model
from ..model.weights import WeightsFile, expected_size
from ..sections.spec import Node, Spec
from .checkpoints import Checkpoint, OwnCheckpoint, is_checkpoint, read_checkpoint
from .translation import Dialect, DraftLayer, Layers

_BATCH_NORM = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "variance"}


def translate(name: str, cfg: object, weights: StrPath | None, size: Size | None) -> Model:
    """Open a cfg with its checkpoint or weights in the dialect of this name."""
    if name not in DIALECTS:
        raise DarknetError(f"there is no dialect {name!r}; use {', '.join(sorted(DIALECTS))}")
    if not isinstance(cfg, str | Path) or weights is None:
        raise DarknetError(f"{option('dialect')} takes a cfg, and its checkpoint or weights")
    return DIALECTS[name](find_cfg(cfg), find_weights(weights)).translate(size)


class Port(Dialect):
    """A PyTorch port, which reads only some of a cfg's keys. Its tensors are `module_list.LAYER.MODULE.TENSOR`."""

    modules: ClassVar[tuple[str, str]]  # the names of a layer's convolution and batch norm, where {} is its number
    epsilon: ClassVar[float] = BATCH_NORM_EPSILON
    activations: ClassVar[dict[str, str]]  # by its own names. It takes any other for linear
    sections: ClassVar[set[str]] = {"convolutional", "maxpool", "upsample", "route", "shortcut", "dropout", "yolo"}

    def translate_cfg(self) -> None:
        super().translate_cfg()
        advice = f"detect with {option('letterbox', True)} to come nearest to its results"
        log.info("that code keeps a picture's proportions, so %s", advice)

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        if layer.name not in self.sections:
            raise layer.refusal(f"the dialect {self.name} has no such section, or none that C can compute")
        if layer.name == "convolutional":
            layer.number("size", 1)  # which refuses MixConv's list of sizes
            layer.drop("padding", "dilation", "antialiasing", "share_index", "flipped", "xnor")
            layer.keys["activation"] = self.activations.get(layer.keys.get("activation", ""), "linear")
        elif layer.name == "maxpool":
            layer.drop("padding", "stride_x", "stride_y", "maxpool_depth", "out_channels", "antialiasing")
            size = layer.number("size", 1)
            if size % 2 == 0 and size > 2:
                layer.keys["padding"] = str(size - 2)
        elif layer.name == "upsample":
            layer.drop("scale")
        elif layer.name == "shortcut":
            layer.keys["activation"] = "linear"
        elif layer.name == "yolo":
            layer.drop("scale_x_y")

    def read_checkpoint(self, graph: Graph) -> Layers:
        checkpoint = Checkpoint(self.path, self.name)
        layers = [self._arrays_of(node, checkpoint) for node in graph.nodes]
        self.read_own_keys(checkpoint.unread, layers, graph)
        checkpoint.require_all_taken()
        return layers

    def read_own_keys(self, unread: dict[str, Floats], layers: Layers, graph: Graph) -> None:
        """Take what else the port's checkpoints have out of `unread`."""

    def translate_weights(self, layers: Layers, graph: Graph) -> None:
        """C's epsilon is fixed, so the difference goes into the variance: var + eps = (var + eps - 1e-5) + 1e-5."""
        for arrays in layers:
            if "variance" in arrays:
                arrays["variance"] = arrays["variance"] + np.float32(self.epsilon - BATCH_NORM_EPSILON)
        for index, layer in reversed(list(enumerate(self.draft))):
            if layer.name == "maxpool" and (layer.number("size", 1), layer.number("stride", 1)) == (2, 1):
                self._pad_with_zeros(index, graph.nodes[index].shape.channels, layers)

    def _pad_with_zeros(self, index: int, channels: int, layers: Layers) -> None:
        """The ports pool over zeros at the right and the bottom, where C leaves what lies outside the map out.

        No key says that. A 2x2 convolution of each channel that only copies its last tap adds those zeros exactly.
        """
        pool = self.draft[index]
        pool.keys["padding"] = "0"
        keys = {"filters": str(channels), "groups": str(channels), "size": "2", "padding": "1"}
        keys |= {"activation": "linear", "learning_rate": "0"}
        self.insert_layer(index, DraftLayer("convolutional", keys, pool.place))
        weight = np.zeros((channels, 1, 2, 2), np.float32)
        weight[..., 1, 1] = 1
        layers.insert(index, {"bias": np.zeros(channels, np.float32), "weight": weight})
        log.info("a layer that pads with zeros is added before the pooling in layer %d", index)

    def _arrays_of(self, node: Node[Spec], checkpoint: Checkpoint) -> dict[str, Floats]:
        start = f"module_list.{node.index}."
        conv, norm = (f"{start}{name.format(node.index)}." for name in self.modules)
        keys = {"weight": f"{conv}weight", "bias": f"{conv}bias"}
        if any(param.is_statistic for param in node.params):
            norm = start if node.spec.names[0] == "batchnorm" else norm
            keys |= {ours: norm + theirs for theirs, ours in _BATCH_NORM.items()}
        return {param.name: checkpoint.take(keys[param.name], param.shape) for param in node.params}


class Eriklindernoren(Port):
    """eriklindernoren/PyTorch-YOLOv3."""

    name = "eriklindernoren"
    modules = "conv_{}", "batch_norm_{}"
    activations: ClassVar = {name: name for name in ("leaky", "mish", "logistic", "swish")}

    def translate_cfg(self) -> None:
        """The original ignores a convolution's `groups`, and many of its copies heed it. The weights show which."""
        super().translate_cfg()
        grouped = {
            index: layer.keys.pop("groups")
            for index, layer in enumerate(self.draft)
            if layer.name == "convolutional" and "groups" in layer.keys
        }
        if grouped and not self._weights_fit(self.graph_of(self.draft), grouped):
            for index, groups in grouped.items():
                self.draft[index].keys["groups"] = groups

    def _weights_fit(self, graph: Graph, convolutions: Iterable[int]) -> bool:
        """Whether these layers are stored with a kernel for each of their input's channels."""
        if not is_checkpoint(self.path):
            file = WeightsFile(self.path)
            return file.size == expected_size(graph, file.header)
        channels = {key: array.shape[1:2] for key, array in read_checkpoint(self.path).items()}
        return all(
            channels.get(f"module_list.{index}.conv_{index}.weight") == (graph.nodes[index].input_shapes[0].channels,)
            for index in convolutions
        )

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        super().translate_layer(index, layer)
        if layer.name == "convolutional":  # it always pads
            layer.drop("pad", "stride_x", "stride_y")
            size = layer.number("size", 1)
            layer.keys |= {"pad": "1"} if size % 2 else {"padding": str((size - 1) // 2)}
        elif layer.name == "route" and layer.number("groups", 1) > 1 and len(layer.references(index, "layers")) > 1:
            raise layer.refusal("this dialect takes a group of the joined layers, and C a group of each")
        elif layer.name == "shortcut":
            layer.drop("weights_type", "weights_normalization")
        elif layer.name == "yolo" and "new_coords" in layer.keys:
            layer.keys["new_coords"] = "1"  # it takes any text for true

    def read_own_keys(self, unread: dict[str, Floats], layers: Layers, graph: Graph) -> None:
        """A checkpoint's anchors replace the cfg's there."""
        for head in graph.box_heads:
            for name in ("anchors", "anchor_grid"):
                stored = unread.pop(f"module_list.{head.index}.yolo_{head.index}.{name}", None)
                if stored is not None and stored.ravel().tolist() != np.ravel(head.spec.anchor_sizes).tolist():
                    listed = ",".join(f"{side:g}" for side in stored.ravel())
                    raise DarknetError(
                        f"{self.path}: it was trained with the anchors {listed} in layer {head.index}; write those"
                    )


class UltralyticsYolov3(Port):
    """ultralytics/yolov3 while it read cfgs, as at commit 98068efe, and its many copies."""

    name = "ultralytics-yolov3"
    modules = "Conv2d", "BatchNorm2d"
    epsilon = 1e-4
    activations: ClassVar = {name: name for name in ("leaky", "mish", "swish")}
    sections: ClassVar = {*Port.sections, "batchnorm2d", "route2", "route3", "route_lhalf"}

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        super().translate_layer(index, layer)
        if layer.name == "batchnorm2d":
            layer.name = "batchnorm"
        elif layer.name == "route" and layer.number("groups", 1) > 1:
            raise layer.refusal("this dialect has no groups in a route, so the model was trained in some other")
        elif layer.name in ("route2", "route3", "route_lhalf"):  # WongKinYiu's copies added these
            if layer.name == "route_lhalf":
                layer.keys |= {"groups": "2", "group_id": "0"}
            layer.name = "route"
        elif layer.name == "shortcut" and "weights_type" in layer.keys:
            raise layer.refusal("its weights go through a logistic and need not add up to 1, which C's must")
        elif layer.name == "yolo":
            layer.drop("new_coords", "from")


class Ultralytics2019(UltralyticsYolov3):
    """The same from August 2019 to March 2020, when it had those keys and still torch's epsilon."""

    name = "ultralytics-yolov3-2019"
    epsilon = BATCH_NORM_EPSILON


class ScaledYolov4(UltralyticsYolov3):
    """WongKinYiu's PyTorch_YOLOv4 as at commit 6e88dc21, and the parts of ScaledYOLOv4 and yolor that read cfgs."""

    name = "scaled-yolov4"
    activations: ClassVar = {**UltralyticsYolov3.activations, "logistic": "logistic", "silu": "swish"}
    _IMPLICIT: ClassVar = {"shift_channels": "implicit_add", "control_channels": "implicit_mul"}
    sections: ClassVar = {
        *UltralyticsYolov3.sections, *_IMPLICIT, *_IMPLICIT.values(),
        "avgpool", "local_avgpool", "sam", "scale_channels", "silence", "reorg",
    }  # fmt: skip

    def __init__(self, cfg: Path, path: Path) -> None:
        super().__init__(cfg, path)
        self._written = [layer.name for layer in self.draft]
        self._implicit: dict[int, int] = {}  # by the layer that applies it, the layer that holds it

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        super().translate_layer(index, layer)
        if layer.name in self._IMPLICIT:
            sources = layer.references(index, "from")
            self._implicit[index] = sources[0] if sources else -1
        if layer.name in ("silence", *self._IMPLICIT, *self._IMPLICIT.values()):
            layer.name = "route"  # which changes nothing, and lets the other layers keep their numbers
            layer.keys = {"layers": "-1"}
        elif layer.name == "yolo":
            self._translate_head(index, layer)
        elif layer.name == "reorg":
            layer.name = "reorg3d"
            layer.keys = {"stride": "2"}
        elif layer.name in ("sam", "scale_channels"):
            layer.drop("activation", "scale_wh")
        elif layer.name == "local_avgpool" and (layer.number("size", 1), layer.number("stride", 1)) != (2, 2):
            raise layer.refusal("this dialect counts the padding in the mean, and C does not")

    def translate_cfg(self) -> None:
        super().translate_cfg()
        log.info("this is for code whose YOLOLayer has `io = p.sigmoid()`; for older code, use ultralytics-yolov3")

    def _translate_head(self, index: int, layer: DraftLayer) -> None:
        """It squashes every value, and then decodes as C does with new_coords=1 and scale_x_y=2."""
        feeder = self.draft[index - 2 if index - 1 in self._implicit else index - 1]
        if feeder.name != "convolutional" or feeder.keys["activation"] != "linear":
            advice = f"A cfg with new_coords=1 may need no {option('dialect')}"
            raise layer.refusal(f"it must follow a linear convolution. {advice}")
        feeder.keys["activation"] = "logistic"
        layer.keys |= {"scale_x_y": "2", "new_coords": "1"}

    def read_weights(self, graph: Graph) -> tuple[Layers, int]:
        if self._implicit:
            raise DarknetError(f"{self.path}: a .weights file lacks YOLOR's implicit layers; give the .pt")
        return super().read_weights(graph)

    def read_own_keys(self, unread: dict[str, Floats], layers: Layers, graph: Graph) -> None:
        """YOLOR adds a vector a before a 1x1 convolution, and multiplies by m after it. m(W(x + a) + b) is one such."""
        vectors = {at: unread.pop(f"module_list.{at}.implicit", None) for at in self._implicit.values()}
        for index in sorted(self._implicit, key=lambda index: self._written[index] != "shift_channels"):
            is_shift = self._written[index] == "shift_channels"
            conv = self._plain_convolution(index + 1 if is_shift else index - 1, index, graph)
            arrays = layers[conv]
            vector = vectors[self._implicit[index]]
            filters, channels, *window = arrays["weight"].shape
            is_plain = window == [1, 1] and "scale" not in arrays
            if vector is None or vector.size != (channels if is_shift else filters) or not is_plain:
                raise self.draft[index].refusal("it needs an implicit layer, and a plain 1x1 convolution beside it")
            if is_shift:
                arrays["bias"] = arrays["bias"] + arrays["weight"][..., 0, 0] @ vector.ravel()
            else:
                arrays["weight"] = arrays["weight"] * vector.reshape(-1, 1, 1, 1)
                arrays["bias"] = arrays["bias"] * vector.ravel()

    def translate_weights(self, layers: Layers, graph: Graph) -> None:
        """Its [reorg] takes a block's pixels by column, and C's [reorg3d] by row. The next layer makes up for that."""
        for index in (index for index, name in enumerate(self._written) if name == "reorg"):
            arrays = layers[self._plain_convolution(index + 1, index, graph)]
            quarters = np.split(arrays["weight"], 4, axis=1)
            arrays["weight"] = np.concatenate([quarters[at] for at in (0, 2, 1, 3)], axis=1)
        super().translate_weights(layers, graph)

    def _plain_convolution(self, conv: int, other: int, graph: Graph) -> int:
        """The convolution that takes over the work of the `other` layer. Nothing else may read what lies between."""
        layer = self.draft[other]
        readers = [node for node in graph.nodes if min(conv, other) in node.sources]
        is_convolution = 0 <= conv < len(self.draft) and self.draft[conv].name == "convolutional"
        if not is_convolution or self.draft[conv].number("groups", 1) != 1 or len(readers) > 1:
            raise layer.refusal("it must be next to a convolution with no groups, with no other reader between")
        if conv < other and self._written[other + 1 : other + 2] != ["yolo"]:
            raise layer.refusal("it must lie between a head and its convolution")
        return conv


class Fork(Dialect):
    """A fork of pjreddie's Darknet, which takes any activation that it does not know for relu (get_activation)."""

    activations: ClassVar = {
        "logistic", "loggy", "relu", "elu", "relie", "plse", "hardtan", "lhtan", "linear", "ramp",
        "leaky", "tanh", "stair",
    }  # fmt: skip

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        if layer.keys.get("activation", "linear") not in self.activations:
            layer.keys["activation"] = "relu"


class Hjimce(Fork):
    """hjimce/darknet_mobilenet. Its depthwise convolution has a group for each channel, and takes no `filters`."""

    name = "hjimce"

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        super().translate_layer(index, layer)
        if layer.name == "depthwise_convolutional":
            channels = str(self._channels_before(index))
            layer.name = "convolutional"
            layer.keys |= {"filters": channels, "groups": channels}
            layer.drop("flipped")  # which it reads and does not act on
        elif layer.name in ("maxpool", "max"):
            self._translate_pooling(layer)

    def _translate_pooling(self, layer: DraftLayer) -> None:
        """Its padding is for each side, and its output is (side + 2 * padding) // stride. C's padding is for both."""
        stride = layer.number("stride", 1)
        size = layer.number("size", stride)
        if size - stride not in (0, 1):
            raise layer.refusal("no padding gives C this fork's windows unless size is the stride, or one more")
        layer.keys["padding"] = str(2 * layer.number("padding", (size - 1) // 2) + size - stride)

    def _channels_before(self, index: int) -> int:
        return self.graph_of(self.draft[:index]).nodes[-1].shape.channels if index else self.net.number("channels", 0)


class Sowson(Fork):
    """sowson/darknet. Its [yolo4] is AlexeyAB's [yolo], and its [yolo] is pjreddie's."""

    name = "sowson"
    activations: ClassVar = {*Fork.activations, "mish", "selu", "relu10", "lelu"}

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        super().translate_layer(index, layer)
        has_factors = any(layer.keys.get(key, "1") not in ("1", "1.0") for key in ("alpha", "beta"))
        if layer.name == "yolo":
            layer.drop("scale_x_y", "new_coords")
        elif layer.name == "yolo4":
            layer.name = "yolo"
        elif layer.name == "shortcut" and has_factors:
            raise layer.refusal("C has no factors alpha and beta")
        if layer.keys.get("activation") in ("relu10", "lelu"):
            raise layer.refusal(f"C has no activation {layer.keys['activation']}")


class OwnExport(Dialect):
    """Our own checkpoints. As a dialect, they get a cfg written beside the weights."""

    name = "darknet-py"

    def read_checkpoint(self, graph: Graph) -> Layers:
        return [dict(arrays) for arrays in OwnCheckpoint(self.path).layers(graph)]


DIALECTS = {
    dialect.name: dialect
    for dialect in (Eriklindernoren, UltralyticsYolov3, Ultralytics2019, ScaledYolov4, Hjimce, Sowson, OwnExport)
}
