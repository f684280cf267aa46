"""YOLO9000's WordTree, on cases worked by hand."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from engine_names import USUAL_ENGINES
from support import noise, shared, weights_bytes, write

import darknet_py as dn
from darknet_py.base.files import Text
from darknet_py.data.dataset import LabelledPictures
from darknet_py.formats.cfg import Tree
from darknet_py.layers.softmax import WordTree
from darknet_py.model.graph import open_graph
from darknet_py.training.augmentation import DetectionSamples

TREE = "animal -1\nthing -1\ncat 0\ndog 0\n"
NAMES = ["animal", "thing", "cat", "dog"]


def logits(objectness, cat):
    """A box that fills its cell, and is an animal with probability 0.8. `cat` is the share of cats among those."""
    return [0, 0, 0, 0, *np.log([objectness / (1 - objectness), 0.8, 0.2, cat, 1 - cat])]


def region(width=1, keys="", tree=TREE):
    write(Path("a.tree"), tree)
    text = f"[net]\nbatch=4\nmax_batches=2\nwidth={width}\nheight=1\nchannels=3\n[conv]\nfilters=9\nactivation=linear\n"
    return write(Path("a.cfg"), f"{text}[region]\nclasses=4\nanchors=1,1\ntree=a.tree\n{keys}")


def always(objectness, cat, keys=""):
    return region(keys=keys), write(Path("a.weights"), weights_bytes([*logits(objectness, cat), *[0] * 27]))


@pytest.mark.parametrize("engine", USUAL_ENGINES)
@pytest.mark.parametrize(
    ("objectness", "cat", "hier", "expected"),
    [
        (0.9, 0.75, None, {"cat": 0.6}),
        (0.9, 0.6, None, {"animal": 0.8}),
        (0.2, 0.75, None, {}),
        (0.9, 0.6, 0.4, {"cat": 0.9}),
        (0.9, 0.75, 0.7, {"animal": 0.9}),
    ],
)
def test_the_winning_node(objectness, cat, hier, expected, engine):
    found = dn.Detector(*always(objectness, cat), names=NAMES, hier=hier, engine=engine, device="cpu")(noise())
    assert dict(zip(found.name, found.score, strict=True)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".py"])
def test_a_tree_converts(suffix):
    assert dn.convert(*always(0.9, 0.75), out=f"out{suffix}").difference < 1e-5


def test_the_tree_travels_inside_a_safetensors_file():
    dn.convert(*always(0.9, 0.75), out="a.safetensors", names=NAMES)
    Path("a.tree").unlink()
    dn.convert("a.safetensors", out="back/b.weights")
    for model in (["a.safetensors"], ["back/b.cfg", "back/b.weights"]):
        assert dn.Detector(*model, engine="torch")(noise()).class_id.tolist() == [2]


@pytest.mark.parametrize(
    ("label", "cell", "expected"),
    [
        # For a cat the cells score 0.2 * 0.6 and 0.5 * 0.2. Objectness rises by (0.3 - 0.2) * 0.2 * 0.8.
        (2, 0, [0.016, 0.2, -0.2, 0.25, -0.25]),
        # For a thing the second cell wins. Its objectness is past 0.3, and the animals learn nothing.
        (1, 1, [0, -0.8, 0.8, 0, 0]),
    ],
)
def test_a_label_with_no_box_trains_one_class_path(label, cell, expected, device):
    x = torch.tensor([logits(0.2, 0.75), logits(0.5, 0.25)], dtype=torch.float32).T.reshape(1, 9, 1, 2)
    x = x.to(device).requires_grad_()
    dn.load(region(width=2), device=device).loss([x], torch.tensor([[0, label, 0, 0, 0, 0]])).backward()
    wanted = np.zeros((9, 2))
    wanted[4:, cell] = expected
    np.testing.assert_allclose(-x.grad[0, :, 0].cpu(), wanted, atol=1e-6)


def labelled_data(label, keys=""):
    cv2.imwrite("a.png", noise())
    write(Path("a.txt"), label)
    write(Path("list.txt"), "a.png")
    write(Path("a.names"), "\n".join(NAMES))
    return write(Path("a.data"), f"train=list.txt\nvalid=list.txt\nnames=a.names\n{keys}")


def test_a_map_file_scores_each_of_its_classes_by_its_path():
    write(Path("a.map"), "3\n1\n")  # the dog never wins, but has 0.9 * 0.2
    result = dn.evaluate(labelled_data("0 0.5 0.5 1 1", "map=a.map"), *always(0.9, 0.75), thresh=0.17, engine="torch")
    assert (result.names, result.ap.tolist(), result.tp.tolist()) == (["dog", "thing"], [1, 0], [1, 0])


def test_the_cfgs_map_renumbers_the_labels():
    write(Path("a.map"), "3\n")
    x = torch.tensor([logits(0.5, 0.75)], dtype=torch.float32).view(1, 9, 1, 1).requires_grad_()
    dn.load(region(keys="map=a.map"), device="cpu").loss([x], torch.tensor([[0, 0, 0.5, 0.5, 1, 1]])).backward()
    np.testing.assert_allclose(-x.grad.flatten()[5:], [0.2, -0.2, -0.75, 0.75], atol=1e-6)


@pytest.mark.parametrize(("share", "expected"), [(None, 0.25), (0.8, 0.8), (0, 0)])
def test_the_share_of_pictures_with_no_box(share, expected):
    cv2.imwrite("a.png", noise())
    labels = [np.float32([[2, 0, 0, 0, 0]]), *[np.float32([[2, 0.5, 0.5, 1, 1]])] * 3]
    draw = DetectionSamples(open_graph(region()), LabelledPictures.of([Path("a.png")] * 4, labels), False, share)
    samples = [draw((8, 8), np.random.default_rng(seed)) for seed in range(400)]
    assert np.mean([not sample.truth[:, 1:].any() for sample in samples]) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("label", "keys", "message"),
    [
        ("2 0 0 0 0\n2 0.5 0.5 1 1", "", "must be the only line"),
        ("2 0.5 0.5 1 1", "classification_share=0.5", "pictures labelled `CLASS 0 0 0 0`"),
        ("2 0 0 0 0", "classification_share=50%", "from 0 to 1"),
    ],
)
def test_bad_joint_data_is_refused(label, keys, message):
    with pytest.raises(dn.DarknetError, match=message):
        dn.train(labelled_data(label, keys), region())


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (TREE.replace("cat 0", "cat"), "its line 3 is 'cat'"),
        (TREE.replace("cat 0", "cat 3"), "its line 3 gives the parent 3"),
        (TREE.replace("cat 0", "\ncat 0"), "its line 3 is ''"),
        (TREE + "fox 0", "5 classes, but classes=4"),
        ("", "empty"),
    ],
)
def test_a_malformed_tree_is_refused_with_its_line(tree, message):
    with pytest.raises(dn.DarknetError, match=f"a.cfg:13: .*{message}"):
        dn.load(region(tree=tree))


def test_the_9k_tree_agrees_with_a_loop_over_its_nodes():
    tree = Tree.parse(Text.of(shared("cfg/alexeyab/data/9k.tree").read_text()))
    x, expected = torch.randn(len(tree), dtype=torch.float64), np.empty(len(tree))
    for group in tree.groups:
        expected[group] = x[group].softmax(0)
    for index, parent in enumerate(tree.parents):
        expected[index] *= expected[parent] if parent >= 0 else 1
    fast = WordTree(tree)
    np.testing.assert_allclose(fast.path_products(fast.softmax(x[None]))[0], expected, rtol=1e-9)
