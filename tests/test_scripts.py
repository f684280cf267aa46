import random
from pathlib import Path

import check_gpu
import evolve
import make_key_table
import make_tree
import pytest
from experiments import EXPERIMENTS, Lab
from support import DEMO, tolerates_warnings, write

import darknet_py as dn


def test_the_table_of_keys_is_current():
    assert make_key_table.PAGE.read_text() == make_key_table.page(), "run scripts/make_key_table.py"


@pytest.mark.parametrize(
    ("name", "length", "least"),
    [
        ("yolov1", 0.2, {"mAP": 0.2}),
        ("pretraining", 0.6, {"top-1 at 64": 0.8, "mAP from backbone": 0.3}),
        ("wordtree", 0.25, {"diamond AP": 0.1}),
        ("freebies", 0.2, {"mAP with all": 0.3}),
    ],
)
def test_the_short_experiments_learn(name, length, least, tmp_path):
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
        return -abs(genes["net.learning_rate"] - 0.01) / 0.01 - abs(genes["net.momentum"] - 0.95) / 0.05

    start = {"net.learning_rate": 0.001, "net.momentum": 0.8}
    _, best = evolve.evolve(start, fitness, 40, 4, seed=1)
    assert best == pytest.approx({"net.learning_rate": 0.01, "net.momentum": 0.95}, rel=0.2)
    assert best == evolve.evolve(start, fitness, 40, 4, seed=1)[1]
    assert all(0 < evolve.mutated("net.momentum", 0.99, random.Random(seed)) < 1 for seed in range(100))


def test_evolve_writes_the_best_cfg(data, recipe, capsys):
    cfg = recipe("learning_rate=0.001")
    evolve.main([str(data), str(cfg), "--keys", "net.learning_rate", "--generations", "1", "--children", "2"])
    *trials, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert len({gene for _, gene in trials}) == 3
    best = max(score for score, _ in trials)
    assert any(
        gene.removeprefix("net.") in Path("evolved/best.cfg").read_text() for score, gene in trials if score == best
    )


@tolerates_warnings
def test_the_gpu_benchmark_runs_on_a_cpu(capsys):
    options = "--device cpu --side 32 --batch 2 --seconds 0 --precisions fp32"
    assert check_gpu.main(["--model", str(DEMO[0]), *options.split()]) == 0
    assert "times the plain update" in capsys.readouterr().out
