"""Search for hyper-parameters with a genetic algorithm, as the YOLOv4 paper did.

Each trial trains a copy of the cfg with other values for some keys, and scores it on the valid list. A child takes each
value from one of two good parents, and then mutates it.
"""

import argparse
import math
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import darknet_py as dn
from darknet_py.base.outputs import atomic
from darknet_py.model.catalogue import find_cfg
from darknet_py.model.graph import Graph, open_graph

Genes = dict[str, float]  # by SECTION.KEY: a factor on each such section's own value
PAPERS_KEYS = ("net.learning_rate", "net.momentum", "yolo.iou_thresh", "yolo.iou_normalizer")
SHARES = ("momentum", "thresh", "eps", "alpha", "hue", "decay", "probability")  # the endings of keys below 1
PARENTS, MUTATION = 4, 0.4


def places(graph: Graph, gene: str) -> Iterator[tuple[int, Any]]:
    """The line of each section of that kind that has the key, with its value."""
    kind, _, key = gene.partition(".")
    specs: list[Any] = [graph.net, *(node.spec for node in graph.nodes)]
    for spec, section in zip(specs, graph.sections, strict=True):
        if kind in spec.names and key in section.entries:
            yield section.line, getattr(spec, key, None)


def require_scalable(graph: Graph, gene: str) -> None:
    values, limit = [value for _, value in places(graph, gene)], 1 if gene.endswith(SHARES) else math.inf
    if not values or not all(isinstance(value, float) and 0 < value < limit for value in values):
        raise dn.DarknetError(f"{gene} needs a line in the cfg, with a fractional value above 0 to start from")


def scaled(gene: str, value: float, factor: float) -> float:
    """A share's odds are scaled, so that it stays between 0 and 1."""
    return value * factor / (1 - value + value * factor) if gene.endswith(SHARES) else value * factor


def cfg_with(graph: Graph, genes: Genes) -> str:
    edits: dict[int, dict[str, object]] = {}
    for gene, factor in genes.items():
        for line, value in places(graph, gene):
            edits.setdefault(line, {})[gene.partition(".")[2]] = f"{scaled(gene, value, factor):.6g}"
    return graph.cfg_text(edits)


def evolve(
    keys: Sequence[str], fitness: Callable[[Genes], float], generations: int, children: int, seed: int
) -> tuple[float, Genes]:
    first = dict.fromkeys(keys, 1.0)
    chance, tried = random.Random(seed), [(fitness(first), first)]
    for _ in range(generations):
        parents = [genes for _, genes in sorted(tried, key=lambda trial: -trial[0])[:PARENTS]]
        for _ in range(children):
            couple = chance.choices(parents, weights=range(len(parents), 0, -1), k=2)
            child = {gene: chance.choice(couple)[gene] * chance.lognormvariate(0, MUTATION) for gene in first}
            tried.append((fitness(child), child))
    return max(tried, key=lambda trial: trial[0])


@dataclass
class Trials:
    """`cfg` lies in a scratch folder, with any files that it names. The best one is copied to --out."""

    arguments: argparse.Namespace
    cfg: Path
    best: float | None = None

    def __post_init__(self) -> None:
        self.graph = open_graph(self.cfg)

    def __call__(self, genes: Genes) -> float:
        self.cfg.write_text(cfg_with(self.graph, genes), encoding="utf-8")
        try:
            score = self._score()
        except dn.DarknetError as error:
            if self.best is None:  # the cfg as it came must train; a mutant may diverge
                raise
            print(str(error).partition("\n")[0], file=sys.stderr)
            score = 0
        if self.best is None or score > self.best:
            self.best = score
            for file in self.cfg.parent.iterdir():
                with atomic(self.arguments.out / file.name) as scratch:
                    shutil.copyfile(file, scratch)
        print(f"{score:.4f}", *(f"{gene}*{factor:.4g}" for gene, factor in genes.items()), flush=True)
        return score

    def _score(self) -> float:
        given = self.arguments
        with tempfile.TemporaryDirectory() as backup:
            options = {"clear": True, "seed": given.seed, "max_batches": given.max_batches, "backup": backup}
            result = dn.evaluate(given.data, dn.train(given.data, self.cfg, given.weights, **options).network)
        return result.top1 if isinstance(result, dn.Accuracy) else result.map


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("cfg")
    parser.add_argument("weights", nargs="?")
    parser.add_argument("--keys", nargs="+", default=PAPERS_KEYS, metavar="SECTION.KEY")
    parser.add_argument("--generations", type=int, default=10)
    parser.add_argument("--children", type=int, default=4, help="in each generation")
    parser.add_argument("--max-batches", type=int, help="for each trial, in place of the cfg's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("evolved"), help="the folder for best.cfg")
    arguments = parser.parse_args(words)
    graph, best = open_graph(find_cfg(arguments.cfg)), arguments.out / "best.cfg"
    if best.exists():
        raise dn.DarknetError(f"{best} exists; choose another --out")
    for gene in arguments.keys:
        require_scalable(graph, gene)
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(arguments, graph.write_cfg(Path(folder, best.name)))
        score, _ = evolve(arguments.keys, trials, arguments.generations, arguments.children, arguments.seed)
    print(f"best {score:.4f}: {best}")


if __name__ == "__main__":
    try:
        main()
    except dn.DarknetError as error:
        sys.exit(f"error: {error}")
