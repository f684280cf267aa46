"""Build a WordTree from a graph in which a concept may have several parents, as the YOLO9000 paper does.

Concepts with one path to a root go in first. Each of the others then takes the path that adds the fewest nodes.
"""

import argparse
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from darknet_py import DarknetError
from darknet_py.base.file_kinds import FileKind
from darknet_py.base.files import read_text
from darknet_py.base.outputs import atomic_folder

Parents = Mapping[str, Sequence[str]]
Tree = dict[str, str | None]  # each node's parent


def read_rows(path: Path, layout: str) -> list[list[str]]:
    rows = [line.split() for line in read_text(path, FileKind.LINKED).lines]
    for number, row in enumerate(rows, start=1):
        if row and len(row) != len(layout.split()):
            raise DarknetError(f"{path}:{number}: write `{layout}`, with no spaces inside a name")
    return list(filter(None, rows))


def has_one_path(concept: str, parents: Parents) -> bool:
    seen = set()
    while len(above := parents.get(concept, ())) == 1 and concept not in seen:
        seen.add(concept)
        [concept] = above
    return not above


def shortest_path(concept: str, parents: Parents, tree: Tree) -> Sequence[str | None]:
    """From the concept up to a node of the tree, or to None above a new root. Ties go to the earlier line."""
    paths: deque[tuple[str | None, ...]] = deque([(concept,)])
    seen: set[str | None] = {concept}
    while paths:
        path = paths.popleft()
        if (top := path[-1]) is None or top in tree:
            return path
        above: Sequence[str | None] = parents.get(top, ())
        for parent in above or [None]:
            if parent not in seen:
                seen.add(parent)
                paths.append((*path, parent))
    raise DarknetError(f"{concept} has no path to a root: its parents form a cycle")


def build_tree(concepts: Iterable[str], parents: Parents) -> Tree:
    tree: Tree = {}
    for concept in sorted(concepts, key=lambda concept: not has_one_path(concept, parents)):
        path = shortest_path(concept, parents, tree)
        tree |= {node: parent for node, parent in pairwise(path) if node}
    return tree


def in_file_order(tree: Tree) -> list[str]:
    """Parents come before their children, and siblings together, since each run of lines shares a softmax."""
    children = defaultdict(list)
    for node, parent in tree.items():
        children[parent].append(node)
    order = list(children[None])
    for node in order:
        order += children[node]
    return order


def tree_files(concepts: Sequence[str], parents: Parents) -> dict[str, str]:
    """The text of the tree, of its names, and of the map from each concept's line to its class."""
    tree = build_tree(concepts, parents)
    order = in_file_order(tree)
    numbers = {None: -1} | {node: number for number, node in enumerate(order)}
    lines: dict[str, Iterable[object]] = {
        ".tree": (f"{node} {numbers[tree[node]]}" for node in order),
        ".names": order,
        ".map": (numbers[concept] for concept in concepts),
    }
    return {suffix: "".join(f"{line}\n" for line in listed) for suffix, listed in lines.items()}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="a line `CHILD PARENT` for each edge")
    parser.add_argument("concepts", type=Path, help="the classes that the tree must hold, one a line")
    parser.add_argument("out", type=Path, help="writes OUT.tree, OUT.names and OUT.map")
    arguments = parser.parse_args(words)
    parents: dict[str, list[str]] = defaultdict(list)
    for child, parent in dict.fromkeys(map(tuple, read_rows(arguments.graph, "CHILD PARENT"))):
        parents[child].append(parent)
    concepts = [concept for [concept] in read_rows(arguments.concepts, "CONCEPT")]
    if strays := sorted(set(concepts).difference(parents, *parents.values())):
        raise DarknetError(f"{arguments.graph} has no edge for {', '.join(strays[:10])}")
    with atomic_folder(arguments.out.parent) as folder:
        for suffix, text in tree_files(concepts, parents).items():
            (folder / f"{arguments.out.name}{suffix}").write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    try:
        main()
    except DarknetError as error:
        sys.exit(f"error: {error}")
