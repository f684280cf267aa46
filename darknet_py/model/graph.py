"""A cfg as a typed graph with every shape known.

`read_graph` splits the text into sections, reads each into its Spec, and then passes shapes from the input down the
layers to make a Node of each. None of this needs torch or weights.

The sizes of input that a network can take.

Where a network's backbone ends.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

from ..base import limits
from ..base.errors import DarknetError, Problem, Report, Stops
from ..base.types import Fit, Size
from ..formats.cfg import CfgSource, Edits, Section, edited, read_sections
from ..formats.keys import read_keys
from ..formats.tree import Tree
from ..sections.heads import Head, NmsRule
from ..sections.net import NetOptions
from ..sections.registry import read_spec, warn_of_capitals
from ..sections.spec import Fault, Node, Shape, Spec

_STRIDES = (2, 4, 8, 16, 32, 64, 128)


def advice_on_size(size: Size, fits: Callable[[Size], bool]) -> str:
    """A sentence with the nearest smaller and larger size that fits, or "" if there is none.

    Where a route joins an upsampled map to an earlier one, each side must be a multiple of the deeper map's stride.
    """
    width, height = size
    smaller = ((width // stride * stride, height // stride * stride) for stride in _STRIDES)
    larger = ((-(-width // stride) * stride, -(-height // stride) * stride) for stride in _STRIDES)
    nearest = [next((each for each in sizes if min(each) and fits(each)), None) for sizes in (smaller, larger)]
    found = [f"{each[0]}x{each[1]}" for each in nearest if each]
    return f". Use a size that fits: the nearest is {' or '.join(found)}" if found else ""


class Step(NamedTuple):
    """One layer's turn in the forward pass. Layers are given by index, and the network's input is -1."""

    layer: int
    sources: tuple[int, ...]
    last_reads: tuple[int, ...]  # the outputs that nothing needs after this step
    has_state: bool


@dataclass(frozen=True, eq=False)
class Graph:
    """A network's structure: its [net] options and a Node for each layer. `nodes[i]` is Darknet's layer i."""

    net: NetOptions
    net_section: Section
    input_shape: Shape
    nodes: tuple[Node[Spec], ...]
    problems: tuple[Problem, ...] = field(repr=False)  # none of which stops loading
    frozen: int = 0  # how many of the first layers training was told to leave alone

    @property
    def file(self) -> str:
        return self.net_section.file

    @property
    def source(self) -> CfgSource:
        return self.net_section.source

    @property
    def sections(self) -> list[Section]:
        return [self.net_section, *(node.section for node in self.nodes)]

    @property
    def size(self) -> Size:
        """The input's width and height."""
        return self.input_shape.width, self.input_shape.height

    @property
    def at_its_size(self) -> str:
        """The cfg's file and the input's size, for a message."""
        return f"{self.file} at {self.size[0]}x{self.size[1]}"

    @cached_property
    def box_heads(self) -> tuple[Node[Head], ...]:
        """The layers that predict boxes."""
        return cast("tuple[Node[Head], ...]", tuple(node for node in self.nodes if node.spec.predicts == "boxes"))

    @cached_property
    def heads(self) -> tuple[Node[Spec], ...]:
        """The layers that predict boxes or, in a classifier, the final [softmax]."""
        if self.box_heads:
            return self.box_heads
        return (self.last,) if self.last.spec.predicts == "classes" else ()

    @property
    def classes(self) -> int:
        """The number of classes, which is 0 for a network with no head."""
        if self.box_heads:
            return self.box_heads[-1].spec.classes
        return self.last.shape.size if self.heads else 0

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """The layers whose outputs the network returns: those that its heads read, or else the last."""
        return tuple(head.sources[0] for head in self.heads) or (self.last.index,)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """The forward pass: the layers that the outputs depend on, in order. They are found by walking backward."""
        needed = set(self.outputs)
        steps = []
        for node in reversed(self.nodes):
            if node.index in needed:
                last_reads = tuple(sorted(set(node.sources) - needed))
                steps.append(Step(node.index, node.sources, last_reads, bool(node.state_shapes)))
                needed.update(node.sources)
        return tuple(reversed(steps))

    @cached_property
    def routed_layers(self) -> set[int]:
        """The layers that a route or a layer with several inputs reads."""
        return {source for node in self.nodes if node.spec.is_route or len(node.sources) > 1 for source in node.sources}

    @cached_property
    def recurrent(self) -> tuple[Node[Spec], ...]:
        """The layers that the outputs depend on and that carry a state."""
        return tuple(self.nodes[step.layer] for step in self.steps if step.has_state)

    def with_tree_choice(self, hier: float | None, scored: Sequence[int]) -> "Graph":
        """A copy with another rule for choosing among a WordTree's classes. The spec of [region] explains the rules."""
        nodes = (replace(node, spec=node.spec.with_tree_choice(hier, tuple(scored))) for node in self.nodes)
        return replace(self, nodes=tuple(nodes))

    @property
    def word_tree(self) -> Tree | None:
        return self.heads[-1].spec.word_tree if self.heads else None

    @property
    def needs_objectness(self) -> bool:
        """Whether, in every head, a box can be dropped as soon as its objectness is not above the threshold."""
        return all(head.spec.needs_objectness for head in self.box_heads)

    @property
    def nms_rule(self) -> NmsRule:
        """The NMS settings of the last head, which C applies to the boxes of all heads (test_detector)."""
        return self.box_heads[-1].spec.nms_rule if self.box_heads else NmsRule()

    def fit(self, letterbox: bool | None) -> Fit:
        """How C fits a picture to this network. `letterbox` is the user's choice, and None leaves it to the cfg.

        Without letterboxing, a detector stretches the picture and a classifier crops it. A classifier ignores the cfg's
        letter_box.
        """
        if letterbox or (letterbox is None and self.net.letter_box and self.box_heads):
            return "letterbox"
        return "crop" if self.heads and not self.box_heads else "stretch"

    @property
    def flops(self) -> int:
        """The floating-point operations for one picture, as C counts them."""
        return sum(node.spec.flops(*node.input_shapes) for node in self.nodes)

    @property
    def frozen_layer_count(self) -> int:
        """The layers that are `frozen` or lie before the last stopbackward=1. Training changes nothing in them."""
        return max([self.frozen, *(node.index for node in self.nodes if node.spec.stopbackward == 1)])

    def layers_without_backward(self, iteration: int) -> set[int]:
        """The layers that pass no gradient back at this iteration.

        They are the frozen ones, those with `onlyforward`, and all up to the last `stopbackward` that is in force.
        stopbackward=1 is always in force, and a larger N until iteration N.
        """
        stops = [node.index for node in self.nodes if node.spec.stopbackward == 1 or node.spec.stopbackward > iteration]
        stopped = set(range(max([self.frozen - 1, *stops]) + 1))
        return stopped | {node.index for node in self.nodes if node.spec.onlyforward}

    @property
    def last(self) -> Node[Spec]:
        """The last layer that has an output at inference, which passes over a final [cost]."""
        return next((node for node in reversed(self.nodes) if not node.spec.has_no_output), self.nodes[0])

    def cfg_text(self, edits: Edits | None = None) -> str:
        """The cfg's text with this graph's input size and any other `edits` written in."""
        edits = edits or {}
        line = self.net_section.line
        size = {} if self.input_shape == self.net.input_shape else {"width": self.size[0], "height": self.size[1]}
        return edited(self.sections, {**edits, line: {**size, **edits.get(line, {})}})

    def write_cfg(self, path: Path, **net_keys: object) -> Path:
        """Write the cfg with these keys of [net] changed, and copy the tree and map files that it names beside it."""
        edits = {self.net_section.line: net_keys}
        for section in self.sections:
            for key, entry in section.entries.items():
                if linked := self.source.linked.get(entry.value):
                    name = f"{''.join(path.stem.split())}-{section.line}.{key}"
                    path.with_name(name).write_text(str(linked), encoding="utf-8", newline="\n")
                    edits.setdefault(section.line, {})[key] = name
        path.write_text(self.cfg_text(edits), encoding="utf-8", newline="\n")
        return path

    def require(self, *what: Stops) -> None:
        """Raise the problems that keep this network from being used for `what`."""
        Report(self.problems).raise_if_stopping(*what)

    def resized(self, size: Size) -> "Graph":
        """The same layers and weights on an input of another size."""
        if (size := limits.checked_size(size)) == self.size:
            return self
        report = Report()
        graph = self._at(size, report)
        if errors := report.stopping("loading"):
            advice = advice_on_size(size, lambda other: self._at(other, Report()) is not None)
            raise DarknetError(f"this network cannot run at {size[0]}x{size[1]}: {errors[0]}{advice}")
        assert graph is not None
        return graph

    def _at(self, size: Size, report: Report) -> "Graph | None":
        shape = self.input_shape._replace(width=size[0], height=size[1])
        nodes = _infer_shapes([node.spec for node in self.nodes], [node.section for node in self.nodes], shape, report)
        for old, new in zip(self.nodes, nodes, strict=True):
            if new is not None and new.params != old.params:
                message = f"this layer's weights are for an input of {self.size[0]}x{self.size[1]} alone"
                report.add(message, self.file, old.section.line)
        if report.stopping("loading"):
            return None
        return replace(self, input_shape=shape, nodes=tuple(filter(None, nodes)))


def open_graph(cfg: Path | CfgSource, size: Size | None = None) -> Graph:
    """Read a cfg's graph, at `size` if given. Problems that stop loading are raised, and the rest are warnings."""
    report = Report()
    graph = read_graph(cfg, report)
    report.raise_or_warn()
    assert graph is not None
    return graph if size is None else graph.resized(size)


def read_graph(cfg: Path | CfgSource, report: Report) -> Graph | None:
    """Read a cfg's graph and add every problem found to `report`. Returns None if one of them stops loading."""
    own = Report()
    graph = None
    with own.catching():
        source = cfg if isinstance(cfg, CfgSource) else CfgSource.read(cfg)
        graph = _graph_of(read_sections(source, own), own)
    own.problems.sort(key=lambda problem: problem.line)
    report.problems += own.problems
    return None if graph is None or own.stopping("loading") else replace(graph, problems=tuple(own.problems))


def _graph_of(all_sections: list[Section], report: Report) -> Graph | None:
    """Read [net] and each layer's keys, and work out the shapes. Returns None if any of that fails."""
    first, *sections = all_sections
    if first.name.lower() not in NetOptions.names:
        raise DarknetError(f"{first.file}:{first.line}: a cfg must start with [net], not [{first.name}]")
    if not sections:
        raise DarknetError(f"{first.file}: no layer follows [net]; the file may be cut short")
    if len(sections) > limits.LAYERS:
        raise DarknetError(f"{first.file}: {len(sections):,} layers are past the limit of {limits.LAYERS:,}")
    warn_of_capitals(first, NetOptions.names, report)
    net = read_keys(NetOptions, first, report)
    shape = net.input_shape if net else None
    if net and not shape:
        report.add("[net] needs lines for width=, height= and channels=", first.file, first.line)
    specs = [read_spec(section, index, report) for index, section in enumerate(sections)]
    nodes = _infer_shapes(specs, sections, shape, report)
    if not (net and shape and all(specs)):
        return None
    if not all(nodes):

        def fits(size: Size) -> bool:
            return all(_infer_shapes(specs, sections, shape._replace(width=size[0], height=size[1]), Report()))

        if advice := advice_on_size((shape.width, shape.height), fits):
            message = f"the layers do not fit an input of {shape.width}x{shape.height}{advice}"
            report.add(message, first.file, first.line_of("width"))
        return None
    return Graph(net, first, shape, tuple(filter(None, nodes)), ())


def _infer_shapes(
    specs: Sequence[Spec | None], sections: Sequence[Section], input_shape: Shape | None, report: Report
) -> list[Node[Spec] | None]:
    """Pass shapes from the input down the layers, and report each layer's faults.

    The result has a node for each layer, or None where a problem in it or before it leaves its shape unknown.
    """
    nodes: list[Node[Spec] | None] = []
    shapes = {-1: input_shape} if input_shape else {}
    floats = 0
    for index, (spec, section) in enumerate(zip(specs, sections, strict=True)):
        node = None
        faults = list(spec.faults(specs[:index])) if spec else []
        is_sound = not any(fault.stops == "loading" for fault in faults)
        if spec and is_sound and all(source in shapes for source in spec.sources(index)):
            inputs = tuple(shapes[source] for source in spec.sources(index))
            try:
                node = _make_node(index, spec, section, inputs, floats)
            except Fault as fault:
                faults.append(fault)
            else:
                faults += spec.shape_faults(inputs, nodes)
                shapes[index] = node.shape
                floats += sum(param.size for param in node.params)
        for found in faults:
            where = sections[index if found.layer is None else found.layer]
            report.add(found.message, where.file, where.line_of(found.key), found.stops)
        nodes.append(node)
    return nodes


def _make_node(index: int, spec: Spec, section: Section, inputs: tuple[Shape, ...], floats_before: int) -> Node[Spec]:
    """Work out one layer's output shape and params. Raises a Fault if its inputs do not suit it or it is too large."""
    node = Node(index, spec, section, inputs, spec.output_shape(*inputs), tuple(spec.params(*inputs)))
    largest = max(*inputs, node.shape, key=lambda shape: shape.size)
    if largest.size > limits.LAYER_VALUES:
        raise Fault(f"a map of {largest} is past the limit of {limits.LAYER_VALUES:,} values")
    if floats_before + sum(param.size for param in node.params) > limits.PARAMETERS:
        raise Fault(f"this layer takes the network past the limit of {limits.PARAMETERS:,} parameters")
    return node


def prediction_layers(graph: Graph) -> Iterator[tuple[Node[Spec], Node[Spec]]]:
    """Each head with the layer that computes its predictions, which is the last one before it that has weights."""
    for head in graph.heads:
        node = head
        while not node.params and len(node.sources) == 1 and node.sources[0] >= 0:
            node = graph.nodes[node.sources[0]]
        if node.params:
            yield head, node
