"""Search for hyper-parameters with a genetic algorithm, as the YOLOv4 paper did.

Each trial trains a copy of the cfg with other values for some keys, and scores it on the valid list. A child takes each
value from one of two good parents, and then mutates it.
"""

import argparse
import math
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import darknet_py as dn
from darknet_py._catalogue import find_cfg
from darknet_py._formats.files import atomic, atomic_folder
from darknet_py._graph import Graph, open_graph

Genes = dict[str, float]  # by SECTION.KEY
PAPERS_KEYS = ("net.learning_rate", "net.momentum", "yolo.iou_thresh", "yolo.iou_normalizer")
SHARES = ("momentum", "thresh", "eps", "alpha", "hue", "decay", "probability")  # the endings of keys below 1
PARENTS, MUTATION = 4, 0.4


def places(graph: Graph, gene: str) -> Iterator[tuple[int, object]]:
    """The line of each section of that kind, with its value of the key."""
    kind, _, key = gene.partition(".")
    specs: list[Any] = [graph.net, *(node.spec for node in graph.nodes)]
    for spec, section in zip(specs, graph.sections, strict=True):
        if kind in spec.names and key in section.entries:
            yield section.line, getattr(spec, key, None)


def first_genes(graph: Graph, keys: Sequence[str]) -> Genes:
    genes = {}
    for gene in keys:
        _, value = next(places(graph, gene), (0, None))
        if not isinstance(value, float) or not 0 < value < (1 if gene.endswith(SHARES) else math.inf):
            raise dn.DarknetError(f"{gene} needs a line in the cfg, with a fractional value above 0 to start from")
        genes[gene] = value
    return genes


def cfg_with(graph: Graph, genes: Genes) -> str:
    edits: dict[int, dict[str, object]] = {}
    for gene, value in genes.items():
        for line, _ in places(graph, gene):
            edits.setdefault(line, {})[gene.partition(".")[2]] = f"{value:.6g}"
    return graph.cfg_text(edits)


def mutated(gene: str, value: float, chance: random.Random) -> float:
    """A share's odds are scaled, so that it stays between 0 and 1."""
    factor = chance.lognormvariate(0, MUTATION)
    return value * factor / (1 - value + value * factor) if gene.endswith(SHARES) else value * factor


def evolve(
    first: Genes, fitness: Callable[[Genes], float], generations: int, children: int, seed: int
) -> tuple[float, Genes]:
    chance, tried = random.Random(seed), [(fitness(first), first)]
    for _ in range(generations):
        parents = [genes for _, genes in sorted(tried, key=lambda trial: -trial[0])[:PARENTS]]
        for _ in range(children):
            couple = chance.choices(parents, weights=range(len(parents), 0, -1), k=2)
            child = {gene: mutated(gene, chance.choice(couple)[gene], chance) for gene in first}
            tried.append((fitness(child), child))
    return max(tried, key=lambda trial: trial[0])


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
    original = open_graph(find_cfg(arguments.cfg))
    first, best, scores = first_genes(original, arguments.keys), arguments.out / "best.cfg", list[float]()
    with atomic_folder(arguments.out) as folder:
        original.write_cfg(folder / best.name)
    graph = open_graph(best)

    def fitness(genes: Genes) -> float:
        with tempfile.TemporaryDirectory() as backup, tempfile.NamedTemporaryFile(dir=arguments.out) as cfg:
            Path(cfg.name).write_text(cfg_with(graph, genes), encoding="utf-8")
            options = {"clear": True, "seed": arguments.seed, "max_batches": arguments.max_batches, "backup": backup}
            try:
                result = dn.evaluate(
                    arguments.data, dn.train(arguments.data, cfg.name, arguments.weights, **options).network
                )
                score = result.top1 if isinstance(result, dn.Accuracy) else result.map
            except dn.DarknetError as error:
                if not scores:  # the cfg as it came must train; a mutant may diverge
                    raise
                print(str(error).partition("\n")[0], file=sys.stderr)
                score = 0
        if score > max(scores, default=-1):
            with atomic(best) as scratch:
                scratch.write_text(cfg_with(graph, genes), encoding="utf-8")
        scores.append(score)
        print(f"{score:.4f}", *(f"{gene}={value:.6g}" for gene, value in genes.items()), flush=True)
        return score

    score, _ = evolve(first, fitness, arguments.generations, arguments.children, arguments.seed)
    print(f"best {score:.4f}: {best}")


if __name__ == "__main__":
    try:
        main()
    except dn.DarknetError as error:
        sys.exit(f"error: {error}")
