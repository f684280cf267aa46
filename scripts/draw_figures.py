"""Draw the README's chart of speed, and the figures of docs/how-yolo-works.md, which show the demo model at work."""

import argparse
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray
from PIL import Image

import darknet_py as dn

ROOT = Path(__file__).resolve().parent.parent
DEMO = ROOT / "darknet_py" / "_demo"
ANCHORS = [(18, 18), (36, 36)]  # as in shapes.cfg, in pixels of the input
BOX, ANCHOR, CELL = "#d62728", "#1f4fd6", "#f0a800"


@dataclass(frozen=True)
class Scene:
    """The demo model's predictions for the demo picture. Every length is in pixels of the network's input."""

    picture: NDArray[Any]  # RGB
    size: tuple[int, int]
    raw: NDArray[Any]  # (rows, columns, anchors, entries)
    boxes: NDArray[Any]  # (rows, columns, anchors, 4): centre x, centre y, width and height

    @property
    def stride(self) -> int:
        return self.size[0] // self.raw.shape[1]

    @property
    def objectness(self) -> NDArray[Any]:
        return 1 / (1 + np.exp(-self.raw[..., 4]))


def predict(net: dn.Network) -> Scene:
    picture = np.array(Image.open(DEMO / "shapes.png").convert("RGB"))
    x = torch.from_numpy(cv2.resize(picture, net.size)).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        [output] = net(x)
        boxes = net.decode([output])[0]
    raw = output[0].unflatten(0, (len(ANCHORS), -1)).permute(2, 3, 0, 1).numpy()
    return Scene(picture, net.size, raw, boxes.numpy().reshape(*raw.shape[:3], 4) * np.tile(net.size, 2))


def grid_figure(scene: Scene) -> Figure:
    """The grid over the picture, and each cell's objectness."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows, columns = scene.raw.shape[:2]
    show(left, scene, f"The input, {scene.size[0]} x {scene.size[1]}, under a grid of {columns} x {rows} cells")
    show(right, scene, "The highest objectness in each cell", opacity=0.3)
    draw_grid(left, scene, "white")
    draw_grid(right, scene, "grey")
    for (row, column), value in np.ndenumerate(scene.objectness.max(-1)):
        x, y = (column + 0.5) * scene.stride, (row + 0.5) * scene.stride
        draw_box(right, (x, y, scene.stride, scene.stride), facecolor=CELL, alpha=float(value))
        weight, colour = ("bold", "black") if value > 0.25 else ("normal", "dimgrey")
        right.text(x, y, f"{value:.2f}", ha="center", va="center", weight=weight, color=colour)
    return figure


def decoding_figure(scene: Scene) -> Figure:
    """How a prediction turns its cell and anchor into a box. It is the confident one whose size changes most."""
    change = np.abs(scene.raw[..., 2:4]).sum(-1) * (scene.objectness > 0.9)
    row, column, anchor = np.unravel_index(change.argmax(), change.shape)
    tx, ty, tw, th = scene.raw[row, column, anchor, :4]
    x, y, width, height = scene.boxes[row, column, anchor]
    stride, (anchor_width, anchor_height) = scene.stride, ANCHORS[anchor]
    cell_x, cell_y = (column + 0.5) * stride, (row + 0.5) * stride
    steps = {
        "1. A cell and its anchor": (
            (cell_x, cell_y, anchor_width, anchor_height),
            f"column {column}, row {row}\nanchor {anchor_width} x {anchor_height}",
        ),
        "2. Move the centre": (
            (x, y, anchor_width, anchor_height),
            f"$t_x$ = {tx:.2f} gives the offset {x / stride - column:.2f}\n"
            f"$t_y$ = {ty:.2f} gives the offset {y / stride - row:.2f}",
        ),
        "3. Scale the size": (
            (x, y, width, height),
            f"$t_w$ = {tw:.2f} gives {anchor_width} exp($t_w$) = {width:.1f}\n"
            f"$t_h$ = {th:.2f} gives {anchor_height} exp($t_h$) = {height:.1f}",
        ),
    }
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, colour, (title, (box, note)) in zip(
        figure.subplots(1, 3), (ANCHOR, ANCHOR, BOX), steps.items(), strict=True
    ):
        show(axes, scene, title, opacity=0.3)
        draw_grid(axes, scene, "grey")
        draw_box(axes, (cell_x, cell_y, stride, stride), facecolor=CELL, alpha=0.6)
        draw_box(axes, box, fill=False, edgecolor=colour, linewidth=2)
        axes.plot(*box[:2], "o", color=colour)
        reach = 1.75 * stride
        axes.set(xlim=(cell_x - reach, cell_x + reach), ylim=(cell_y + reach, cell_y - reach), xlabel=note)
    return figure


def nms_figure(scene: Scene, net: dn.Network) -> Figure:
    """The boxes above a low threshold, before and after non-maximum suppression."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, nms in zip(figure.subplots(1, 2), (0, 0.45), strict=True):
        detector = dn.Detector(net, names=DEMO / "shapes.names", engine="torch", thresh=0.01, nms=nms)
        found = detector(DEMO / "shapes.png")
        title = f"After NMS: {len(found)} boxes" if nms else f"Before NMS: {len(found)} boxes score above 0.01"
        show(axes, scene, title, opacity=0.3)
        corners = found.xyxy * scene.size[0] / scene.picture.shape[1]
        for (left, top, right, bottom), name, score in zip(corners, found.name, found.score, strict=True):
            box = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
            draw_box(axes, box, fill=False, edgecolor=BOX, linewidth=2 if nms else 1)
            if nms:
                axes.text(left, top - 2, f"{name} {score:.2f}", color=BOX, weight="bold")
    return figure


def speed_figure() -> Figure:
    """Pictures a second beside the peers, from the table in docs/speed.md."""
    peers = ["OpenVINO*", "ONNX Runtime*", "ncnn*", "OpenCV 4", "C Darknet"]
    table = (ROOT / "docs" / "speed.md").read_text(encoding="utf-8")
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    all_axes = figure.subplots(1, 3, sharey=True)
    for axes, model in zip(all_axes, ["yolov4 at 416", "yolov4-tiny at 416", "yolo-fastest at 320"], strict=True):
        row = table.partition(f"| {model} |")[2].partition("\n")[0]
        call, forward, *ratios = map(float, row.replace("|", " ").split())
        compared = [call, call, forward, call, call]  # ncnn's ratio is to our pass
        rates = [1000 / call, *(1000 / (ours * ratio) for ours, ratio in zip(compared, ratios, strict=True))]
        bars = axes.barh(["darknet-py", *peers], rates, color=[ANCHOR] + ["#aab2bf"] * len(peers))
        axes.bar_label(bars, [f"{rate:.2g}" if rate < 10 else f"{rate:.0f}" for rate in rates], padding=3)
        axes.set(title=model, xticks=[], xlim=(0, 1.2 * max(rates)), ylim=(len(peers) + 0.6, -0.6))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.supxlabel("Pictures a second on two CPU cores.  * The network alone, with no resizing or NMS.", size=10)
    return figure


def show(axes: Axes, scene: Scene, title: str, opacity: float = 1) -> None:
    axes.imshow(scene.picture, extent=(0, scene.size[0], scene.size[1], 0), alpha=opacity)
    axes.set(title=title, xticks=[], yticks=[])


def draw_grid(axes: Axes, scene: Scene, colour: str) -> None:
    width, height = scene.size
    axes.vlines(range(scene.stride, width, scene.stride), 0, height, colour, linewidth=0.6)
    axes.hlines(range(scene.stride, height, scene.stride), 0, width, colour, linewidth=0.6)


def draw_box(axes: Axes, box: Sequence[Any], **style: Any) -> None:
    x, y, width, height = box
    axes.add_patch(Rectangle((x - width / 2, y - height / 2), width, height, **style))


def save(figure: Figure, path: Path) -> None:
    """Write a PNG with a palette, which is a fraction of the size."""
    figure.savefig(full_colour := io.BytesIO(), format="png", dpi=100)
    Image.open(full_colour).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(path, optimize=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "docs" / "figures", help="default: docs/figures")
    folder = parser.parse_args(arguments).folder
    folder.mkdir(parents=True, exist_ok=True)
    net = dn.load(DEMO / "shapes.cfg", DEMO / "shapes.weights", device="cpu")
    scene = predict(net)
    save(grid_figure(scene), folder / "grid.png")
    save(decoding_figure(scene), folder / "decoding.png")
    save(nms_figure(scene, net), folder / "nms.png")
    save(speed_figure(), folder / "speed.png")


if __name__ == "__main__":
    main()
