import math
import re
from pathlib import Path

import evolve
import make_reference
import make_tree
import numpy as np
import pytest
from experiments import EXPERIMENTS, Lab
from support import ROOT, write

import darknet_py as dn
from darknet_py.model.graph import open_graph


@pytest.mark.parametrize("name", make_reference.PARTS)
def test_the_references_are_current(name):
    page = make_reference.DOCS / name
    assert page.read_text(encoding="utf-8") == make_reference.page(name), "run scripts/make_reference.py"


@pytest.mark.parametrize(
    ("name", "length", "least"),
    [
        ("yolov1", 0.2, {"mAP": 0.1}),
        pytest.param("pretraining", 0.6, {"top-1 at 64": 0.8, "mAP from backbone": 0.3}, marks=pytest.mark.slow),
        pytest.param("wordtree", 0.25, {"diamond AP": 0.05}, marks=pytest.mark.slow),
        pytest.param("freebies", 0.2, {"mAP with all": 0.15}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_the_short_experiments_learn(name, length, least, tmp_path):
    """An untrained detector scores about 0. The bars are low, since short runs differ widely between processors."""
    figures = EXPERIMENTS[name](Lab(tmp_path, length))
    assert all(figures[title] > value for title, value in least.items()), figures


def test_a_tree_takes_the_paths_that_add_least():
    # A dog is a canine, a carnivore and an animal, or just a pet, which the cat has brought in already.
    edges = "dog canine\ndog pet\ncat pet\npet animal\ncanine carnivore\ncarnivore animal\nrock thing"
    make_tree.main([str(write(Path("graph.txt"), edges)), str(write(Path("wanted.txt"), "dog\nrock\ncat")), "out"])
    assert Path("out.tree").read_text() == "thing -1\nanimal -1\nrock 0\npet 1\ncat 3\ndog 3\n"
    assert Path("out.map").read_text().split() == ["5", "2", "4"]


def test_a_cycle_makes_no_tree():
    with pytest.raises(dn.DarknetError, match="cycle"):
        make_tree.build_tree(["a"], {"a": ["b"], "b": ["a"]})


def test_evolution_climbs_and_is_seeded():
    def fitness(genes):
        return -abs(math.log(genes["a"] / 10)) - abs(math.log(genes["b"] / 0.2))

    _, best = evolve.evolve("ab", fitness, 40, 4, seed=1)
    assert best == pytest.approx({"a": 10, "b": 0.2}, rel=0.2)
    assert best == evolve.evolve("ab", fitness, 40, 4, seed=1)[1]


def test_a_gene_scales_each_sections_own_value():
    text = evolve.cfg_with(open_graph(ROOT / "cfg" / "yolov4-csp.cfg"), {"yolo.obj_normalizer": 2, "net.momentum": 2})
    assert re.findall(r"obj_normalizer=(.*)", text) == ["8", "2", "0.8"]
    assert f"momentum={2 * 0.949 / (1 + 0.949):.6g}" in text


def test_evolve_writes_the_best_cfg(data, recipe, capsys):
    cfg = recipe("learning_rate=0.001")
    evolve.main([str(data), str(cfg), "--keys", "net.learning_rate", "--generations", "1", "--children", "2"])
    trials = np.array(re.findall(r"(\S+) net.learning_rate\*(\S+)", capsys.readouterr().out), float)
    assert len(set(trials[:, 1])) == 3
    winners = trials[trials[:, 0] == trials[:, 0].max(), 1]
    assert np.isclose(open_graph(Path("evolved/best.cfg")).net.learning_rate, 0.001 * winners, rtol=1e-3).any()
