"""Rebuild the weights and the picture of `darknet-py demo`."""

import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
from draw_shapes import NAMES, draw, write_data_set

import darknet_py as dn

DEMO = Path(__file__).resolve().parent.parent / "darknet_py" / "_demo"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = write_data_set(Path(folder), 1000)
        trained = dn.train(data, DEMO / "shapes.cfg", seed=0)
        print(dn.evaluate(data, trained.network))
        shutil.copyfile(trained.weights, DEMO / "shapes.weights")
    picture, _ = draw(np.random.default_rng(1), NAMES, (512, 384), sides=(0.25, 0.4))
    cv2.imwrite(str(DEMO / "shapes.png"), picture, [cv2.IMWRITE_PNG_COMPRESSION, 9])


if __name__ == "__main__":
    main()
