"""Forks of C Darknet that have a section of their own."""

from ..dialect import Dialect
from ..draft import Draft


class Hjimce(Dialect):
    """hjimce/darknet_mobilenet. Its depthwise convolution has a group for each channel, and takes no `filters`."""

    name = "hjimce"

    def translate_cfg(self) -> None:
        for index, layer in enumerate(self.draft.layers):
            if layer.name == "depthwise_convolutional":
                channels = str(self._channels_before(index))
                layer.name, layer.keys = "convolutional", layer.keys | {"filters": channels, "groups": channels}
                layer.drop("flipped")  # which it reads and does not act on

    def _channels_before(self, index: int) -> int:
        if not index:
            return self.draft.net.number("channels", 0)
        earlier = Draft(self.draft.source, self.draft.net, self.draft.layers[:index])
        return earlier.graph(self.name, is_final=False).nodes[-1].shape.channels


class Sowson(Dialect):
    """sowson/darknet. Its [yolo4] is AlexeyAB's [yolo], and its [yolo] is pjreddie's."""

    name = "sowson"

    def translate_cfg(self) -> None:
        for layer in self.draft.layers:
            if layer.name == "yolo":
                layer.drop("scale_x_y", "new_coords")
            elif layer.name == "yolo4":
                layer.name = "yolo"
