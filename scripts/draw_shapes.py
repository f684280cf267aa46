"""Draw a labelled data set of circles, squares and triangles, in the layout that Darknet trains on."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

NAMES = ("circle", "square", "triangle")
SIZE = (256, 192)

Picture = NDArray[np.uint8]
Label = tuple[int, float, float, float, float]

_TURN = np.linspace(0, 2 * np.pi, 60)
# Outlines within the unit square.
OUTLINES = {
    "circle": np.column_stack([np.cos(_TURN), np.sin(_TURN)]) / 2 + 0.5,
    "square": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    "triangle": np.array([(0.5, 0), (1, 1), (0, 1)]),
    "diamond": np.array([(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)]),
}


def draw(
    random: np.random.Generator,
    shapes: Sequence[str],
    size: tuple[int, int] = SIZE,
    sides: tuple[float, float] = (0.15, 0.45),
) -> tuple[Picture, list[Label]]:
    """Bright shapes that do not overlap, on a dark and uneven ground. A label starts with its place in `shapes`."""
    ground = random.integers(0, 90, (3, 4, 3), np.uint8)
    picture = np.asarray(cv2.resize(ground, size), np.uint8)
    taken, labels = np.zeros(size[::-1], bool), []
    for index, shape in enumerate(shapes):
        for _ in range(20):
            side = int(random.uniform(*sides) * min(size))
            left, top = (int(random.integers(length - side)) for length in size)
            if not (area := taken[top : top + side, left : left + side]).any():
                area[:] = True
                colour = random.permutation([255, *random.integers(40, 256, 2)]).tolist()
                corners = (OUTLINES[shape] * (side - 1) + (left, top)).round().astype(np.int32)
                cv2.fillPoly(picture, [corners], colour, cv2.LINE_AA)
                labels.append(
                    (index, (left + side / 2) / size[0], (top + side / 2) / size[1], side / size[0], side / size[1])
                )
                break
    return picture, labels


def write_labelled(path: Path, picture: Picture, labels: Sequence[Label]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, picture)[1].tobytes())
    path.with_suffix(".txt").write_text("".join("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*label) for label in labels))
    return path


def write_data(folder: Path, names: Sequence[str], pictures: Sequence[Path], names_key: str = "names") -> Path:
    """A .data file with its lists. One picture in five is kept for validation."""
    held_out = len(pictures) // 5
    files = {"train.txt": pictures[held_out:], "valid.txt": pictures[:held_out], "shapes.names": names}
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    entries = zip(("train", "valid", names_key, "backup"), (*files, "backup"), strict=True)
    text = f"classes = {len(names)}\n" + "".join(f"{key} = {folder.absolute() / name}\n" for key, name in entries)
    (folder / "shapes.data").write_text(text, encoding="utf-8")
    return folder / "shapes.data"


def write_data_set(folder: Path, count: int, seed: int = 0, size: tuple[int, int] = SIZE) -> Path:
    random, pictures = np.random.default_rng(seed), []
    for number in range(count):
        classes = random.integers(len(NAMES), size=random.integers(1, 5))
        picture, labels = draw(random, [NAMES[class_id] for class_id in classes], size)
        labels = [(int(classes[label[0]]), *label[1:]) for label in labels]
        pictures.append(write_labelled(folder.absolute() / "pictures" / f"{number:05}.jpg", picture, labels))
    return write_data(folder, NAMES, pictures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(write_data_set(arguments.folder, arguments.count, arguments.seed))


if __name__ == "__main__":
    main()
