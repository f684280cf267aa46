"""Jobs within the limits whose cost must stay in proportion, and those that cannot fit, which must say so."""

import sys
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from engine_names import USUAL_ENGINES
from support import long_but, noise, python, weights_bytes, write

import darknet_py as dn
from darknet_py.base import limits as memory


def passing_everything(classes, side):
    """A detector that gives every class a score of 0.53 in each cell of its grid, with boxes that do not overlap."""
    outputs = 5 + classes
    cfg = f"""[net]\nwidth={side}\nheight={side}\nchannels=3
        [convolutional]\nfilters={outputs}\nsize=1\nactivation=linear
        [yolo]\nclasses={classes}\nnum=1\nmask=0\nanchors=1,1\n"""
    floats = [0] * 4 + [1] * (1 + classes) + [0] * 3 * outputs
    write(Path("all.names"), "\n".join(map(str, range(classes))))
    return write(Path("all.cfg"), cfg), write(Path("all.weights"), weights_bytes(floats))


def test_the_memory_of_map_is_not_quadratic_in_the_classes():
    model = passing_everything(classes=400, side=16)
    cv2.imwrite("a.png", noise())
    write(Path("a.txt"), "0 0.5 0.5 0.2 0.2")
    write(Path("list.txt"), "a.png")
    data = write(Path("all.data"), "classes=400\nnames=all.names\nvalid=list.txt")
    dn.evaluate(data, *model)  # which imports and compiles
    tracemalloc.start()
    try:
        assert dn.evaluate(data, *model).detections == 400 * 16 * 16
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50e6  # a score for each class of each detection would take 164 MB


def test_only_the_best_boxes_are_drawn(monkeypatch):
    found = dn.Detector(*passing_everything(classes=2, side=80))(noise(240, 320))
    assert len(found) == 2 * 80 * 80
    rectangles = []
    monkeypatch.setattr(cv2, "rectangle", lambda *arguments: rectangles.append(arguments))
    with pytest.warns(dn.DarknetWarning, match="only the best 10,000 boxes"):
        found.draw()
    assert len(rectangles) == 10_000


def chain_of_classes(depth):
    """A classifier whose every class is the only child of the one before."""
    write(Path("chain.tree"), "".join(f"c{number} {number - 1}\n" for number in range(depth)))
    return write(Path("chain.cfg"), f"[net]\nwidth=1\nheight=1\nchannels={depth}\n[softmax]\ntree=chain.tree")


def test_the_depth_of_a_tree_is_limited(cli):
    cli("info", chain_of_classes(256))
    assert (
        "line 257 takes the tree past the limit of 256 levels" in cli("info", chain_of_classes(10_000), status=1).output
    )


def pooling(section, keys, width=8, height=8):
    cfg = f"[net]\nwidth={width}\nheight={height}\nchannels=3\n[{section}]\n{keys}\n[avgpool]\n[softmax]"
    return write(Path("pool.cfg"), cfg), write(Path("pool.weights"), weights_bytes([]))


@pytest.mark.parametrize("engine", long_but(USUAL_ENGINES, "torch"))
@pytest.mark.parametrize(("section", "reduce"), [("maxpool", np.max), ("local_avgpool", np.mean)])
def test_a_window_far_larger_than_its_map_is_not_walked_cell_by_cell(section, reduce, engine):
    """That would be 16384 ** 2 steps for each value, which is many minutes."""
    if (section, engine) == ("local_avgpool", "native"):
        engine = "auto"  # the native engine passes so much padding on to another
    picture = noise(8, 8) // np.uint8([1, 2, 3])
    found = dn.Classifier(*pooling(section, "size=16384\nstride=1"), names=list("rgb"), engine=engine)(picture)
    grown = np.exp(reduce(picture[..., ::-1] / 255, axis=(0, 1)))
    np.testing.assert_allclose(found.score, (grown / grown.sum())[found.class_id], rtol=1e-4)


@pytest.mark.parametrize(("section", "reduce"), [("maxpool", torch.amax), ("local_avgpool", torch.mean)])
def test_a_wide_window_covers_the_same_cells_as_a_narrow_one_would(section, reduce):
    network = dn.load(*pooling(section, "size=34\nstride_x=5\nstride_y=7\npadding=21", width=50, height=40))
    x = torch.randn(1, 3, 40, 50)
    pooled = network.layers[0](x)
    assert pooled.shape == (1, 3, 4, 8)
    for row, column in np.ndindex(4, 8):
        top, left = 7 * row - 10, 5 * column - 10
        window = x[..., max(top, 0) : top + 34, max(left, 0) : left + 34]
        torch.testing.assert_close(pooled[..., row, column], reduce(window, (2, 3)))


def test_what_could_never_fit_is_refused_before_it_is_allocated(model, data, recipe, monkeypatch):
    monkeypatch.setattr(memory, "all_memory", lambda: 10e6)
    dn.Detector(*model, engine="native")
    with pytest.raises(MemoryError, match=r"too little memory for .*small.cfg at 1024x1024: it needs at least"):
        dn.Detector(*model, engine="native", size=(1024, 1024))
    with pytest.raises(dn.DarknetError, match=r"toy.cfg at 1024x1024 on 2 pictures at a time.*raise subdivisions"):
        dn.train(data, recipe(), size=(1024, 1024), device="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
@pytest.mark.parametrize("engine", long_but(USUAL_ENGINES, "native"))
def test_a_failed_allocation_is_one_line(model, engine):
    cv2.imwrite("a.png", noise())
    code = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
from darknet_py.cli.main import main
main()
"""
    run = python(code, "detect", *model, "a.png", "--size", "16000x16000", "--engine", engine, "--device", "cpu")
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith("error: there is too little memory for ")
    assert "at 16000x16000" in run.stderr
    assert "Traceback" not in run.stderr
