"""Forks of C Darknet that have a section of their own."""

from typing import ClassVar

from ..dialect import Dialect
from ..draft import Draft, DraftLayer


class Fork(Dialect):
    """A fork of pjreddie's Darknet, which takes any activation that it does not know for relu (get_activation)."""

    activations: ClassVar = {
        "logistic", "loggy", "relu", "elu", "relie", "plse", "hardtan", "lhtan", "linear", "ramp",
        "leaky", "tanh", "stair",
    }  # fmt: skip

    def translate_cfg(self) -> None:
        for index, layer in enumerate(self.draft.layers):
            if layer.keys.get("activation", "linear") not in self.activations:
                layer.keys["activation"] = "relu"
            self.translate_layer(index, layer)

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        raise NotImplementedError


class Hjimce(Fork):
    """hjimce/darknet_mobilenet. Its depthwise convolution has a group for each channel, and takes no `filters`."""

    name = "hjimce"

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        if layer.name == "depthwise_convolutional":
            channels = str(self._channels_before(index))
            layer.name, layer.keys = "convolutional", layer.keys | {"filters": channels, "groups": channels}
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
        if not index:
            return self.draft.net.number("channels", 0)
        earlier = Draft(self.draft.source, self.draft.net, self.draft.layers[:index])
        return earlier.graph(self.name, is_final=False).nodes[-1].shape.channels


class Sowson(Fork):
    """sowson/darknet. Its [yolo4] is AlexeyAB's [yolo], and its [yolo] is pjreddie's."""

    name = "sowson"
    activations: ClassVar = {*Fork.activations, "mish", "selu", "relu10", "lelu"}

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        if layer.name == "yolo":
            layer.drop("scale_x_y", "new_coords")
        elif layer.name == "yolo4":
            layer.name = "yolo"
        elif layer.name == "shortcut" and any(
            layer.keys.get(key, "1") not in ("1", "1.0") for key in ("alpha", "beta")
        ):
            raise layer.refusal("C has no factors alpha and beta")
        if layer.keys.get("activation") in ("relu10", "lelu"):
            raise layer.refusal(f"C has no activation {layer.keys['activation']}")
