"""A network's structure, read from its cfg: every layer with its settings, its inputs and the shape of its output.

`read_graph` gets there in three steps, none of which needs torch or weights:

1. The text is split into sections, such as [convolutional] with its key=value lines (formats/cfg.py).
2. Each section is read into a `Spec`, which holds its settings and knows what it does to a shape (sections/).
3. The input's shape is passed down the layers. That makes a `Node` of each: a spec in its place, with its shapes.

Layers are numbered from 0, as Darknet prints them, and the network's input counts as layer -1.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, floor
from pathlib import Path
from typing import Any, NamedTuple, cast

from ..base import limits
from ..base.errors import DarknetError, Problem, Report, Stops, muting
from ..base.files import Text
from ..base.types import Fit, Size
from ..formats.cfg import CfgSource, Edits, Section, Tree, as_cfg_value, edited, read_sections
from ..formats.keys import read_keys
from ..sections.heads import Head, NmsRule, Region
from ..sections.net import NetOptions
from ..sections.registry import read_spec, warn_of_capitals
from ..sections.spec import Fault, Node, Shape, Spec

TILE_KEY = "#trained_on_tiles_of"
_STRIDES = (2, 4, 8, 16, 32, 64, 128)


class Step(NamedTuple):
    """One layer's turn in the forward pass."""

    layer: int
    sources: tuple[int, ...]  # the layers whose outputs it reads
    last_reads: tuple[int, ...]  # those of them that no later step reads, so that their outputs can be freed
    has_state: bool  # whether it is recurrent


@dataclass(frozen=True, eq=False)
class Graph:
    """A network's structure: its [net] options and a Node for each layer. `nodes[i]` is Darknet's layer i."""

    net: NetOptions
    net_section: Section
    input_shape: Shape
    nodes: tuple[Node[Spec], ...]
    problems: tuple[Problem, ...] = field(default=(), repr=False)  # the cfg's problems that do not stop it loading
    frozen: int = 0  # how many of the first layers training was told to leave alone

    # The input

    @property
    def size(self) -> Size:
        """The input's width and height."""
        return self.input_shape.width, self.input_shape.height

    def fit(self, letterbox: bool | None) -> Fit:
        """How C brings a picture to the input's size. `letterbox` is the user's choice, and None leaves it to the cfg.

        Without letterboxing, a detector stretches the picture and a classifier crops it.
        """
        is_classifier = self.heads and not self.box_heads
        if letterbox is None and self.box_heads:  # only detectors heed the cfg's key
            letterbox = self.net.letter_box
        if letterbox:
            return "letterbox"
        return "crop" if is_classifier else "stretch"

    @property
    def tile(self) -> int | None:
        """If huge pictures were cut into tiles to train on, the tiles' side in the pictures' pixels."""
        side = self.net_section.note(TILE_KEY)
        return int(side) if side.isdecimal() else None

    def resized(self, size: Size) -> "Graph":
        """The same layers on an input of another size. It raises if they, or their weights, do not suit that size."""
        size = limits.checked_size(size)
        if size == self.size:
            return self
        report = Report()
        if graph := self._try_size(size, report):
            return graph
        [reason, *_] = report.stopping("loading")
        advice = _advice_on_size(size, fits=lambda other: self._try_size(other, Report()) is not None)
        raise DarknetError(f"this network cannot run at {size[0]}x{size[1]}: {reason}{advice}")

    def _try_size(self, size: Size, report: Report) -> "Graph | None":
        """The graph at another size, or None with the reasons in `report`."""
        shape = self.input_shape._replace(width=size[0], height=size[1])
        nodes = _infer_shapes([node.spec for node in self.nodes], self.sections[1:], shape, report)
        for old, new in zip(self.nodes, nodes, strict=True):
            if new is not None and new.params != old.params:  # as in a fully connected layer
                message = f"this layer's weights are for an input of {self.size[0]}x{self.size[1]} alone"
                report.add(message, self.file, old.section.line)
        if report.stopping("loading"):
            return None
        return replace(self, input_shape=shape, nodes=tuple(filter(None, nodes)))

    # The heads, which turn feature maps into predictions

    @cached_property
    def box_heads(self) -> tuple[Node[Head], ...]:
        """The layers that predict boxes, such as [yolo]. A classifier has none."""
        return tuple(cast("Node[Head]", node) for node in self.nodes if node.spec.predicts == "boxes")

    @cached_property
    def heads(self) -> tuple[Node[Spec], ...]:
        """The layers that predict boxes or, in a classifier, the final [softmax]."""
        if self.box_heads:
            return self.box_heads
        return (self.last,) if self.last.spec.predicts == "classes" else ()

    @property
    def last(self) -> Node[Spec]:
        """The last layer that has an output at inference. A final [cost] has none."""
        return next((node for node in reversed(self.nodes) if not node.spec.has_no_output), self.nodes[0])

    @property
    def classes(self) -> int:
        """The number of classes, which is 0 for a network with no head."""
        if self.box_heads:
            return self.box_heads[-1].spec.classes
        return self.last.shape.size if self.heads else 0

    @property
    def needs_objectness(self) -> bool:
        """Whether, in every head, a box can be dropped as soon as its objectness is not above the threshold."""
        return all(head.spec.needs_objectness for head in self.box_heads)

    @property
    def nms_rule(self) -> NmsRule:
        """The NMS settings of the last head, which C applies to the boxes of all heads (test_detector)."""
        return self.box_heads[-1].spec.nms_rule if self.box_heads else NmsRule()

    @property
    def word_tree(self) -> Tree | None:
        """The hierarchy of the classes, if they have one as in YOLO9000."""
        return self.heads[-1].spec.word_tree if self.heads else None

    def with_tree_choice(self, hier: float | None, scored: Sequence[int]) -> "Graph":
        """A copy with another rule for choosing among a WordTree's classes. The spec of [region] explains the rules."""
        nodes = list(self.nodes)
        for head in self.box_heads:
            if isinstance(head.spec, Region) and head.spec.tree:
                nodes[head.index] = replace(head, spec=replace(head.spec, hier=hier, scored=tuple(scored)))
        return replace(self, nodes=tuple(nodes))

    # The forward pass

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """The layers whose outputs the network returns: those that its heads read, or else the last."""
        return tuple(head.sources[0] for head in self.heads) or (self.last.index,)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """The layers that the outputs depend on, in the order in which they run.

        They are found by walking backward from the outputs. So the first step to need a layer is its last reader.
        """
        needed = set(self.outputs)
        steps = []
        for node in reversed(self.nodes):
            if node.index in needed:
                last_reads = tuple(sorted(set(node.sources) - needed))
                steps.append(Step(node.index, node.sources, last_reads, has_state=bool(node.state_shapes)))
                needed.update(node.sources)
        return tuple(reversed(steps))

    @cached_property
    def routed_layers(self) -> set[int]:
        """The layers that a route, or a layer with several inputs, reads."""
        readers = (node for node in self.nodes if node.spec.is_route or len(node.sources) > 1)
        return {source for node in readers for source in node.sources}

    @cached_property
    def recurrent(self) -> tuple[Node[Spec], ...]:
        """The layers of the forward pass that carry a state from one frame to the next."""
        return tuple(self.nodes[step.layer] for step in self.steps if step.has_state)

    @property
    def flops(self) -> int:
        """The floating-point operations for one picture, as C counts them."""
        return sum(node.spec.flops(*node.input_shapes) for node in self.nodes)

    # The backward pass

    @property
    def frozen_layer_count(self) -> int:
        """How many of the first layers training never changes: the `frozen` ones, and all before a stopbackward=1."""
        stops = [node.index for node in self.nodes if node.spec.stopbackward == 1]
        return max([self.frozen, *stops])

    def layers_without_backward(self, iteration: int) -> set[int]:
        """The layers that pass no gradient back at this iteration.

        They are the frozen ones, those with `onlyforward`, and all up to the last `stopbackward` that is in force.
        stopbackward=1 is always in force, and a larger N until iteration N.
        """
        layers = set(range(self.frozen))
        for node in self.nodes:
            if node.spec.stopbackward == 1 or node.spec.stopbackward > iteration:
                layers.update(range(node.index + 1))
            if node.spec.onlyforward:
                layers.add(node.index)
        return layers

    # The cfg

    @property
    def file(self) -> str:
        return self.net_section.file

    @property
    def source(self) -> CfgSource:
        return self.net_section.source

    @property
    def sections(self) -> list[Section]:
        """[net], and then the section of each layer."""
        return [self.net_section, *(node.section for node in self.nodes)]

    @cached_property
    def at_its_size(self) -> str:
        """The cfg's file and the input's size, for a message."""
        return f"{self.file} at {self.size[0]}x{self.size[1]}"

    def require(self, *what: Stops) -> None:
        """Raise if the cfg has problems that rule out any of these uses, such as "training"."""
        Report(self.problems).raise_if_stopping(*what)

    @property
    def overrides(self) -> dict[str, Any]:
        """The keys of [net] that options have changed. `source` stays the user's text, so messages name its lines."""
        written = read_keys(NetOptions, self.net_section, Report())
        return {key: value for key, value in vars(self.net).items() if value != getattr(written, key)}

    def cfg_text(self, edits: Edits | None = None) -> str:
        """The text of a cfg for this very graph, with its `overrides` and its input size, and any other `edits`."""
        edits = edits or {}
        net: dict[str, object] = {key: as_cfg_value(value) for key, value in self.overrides.items()}
        if self.input_shape != self.net.input_shape:
            net["width"], net["height"] = self.size
        line = self.net_section.line
        return edited(self.sections, {**edits, line: {**net, **edits.get(line, {})}})

    def edited(self, edits: Edits) -> "Graph":
        """The graph of `cfg_text` with these changes."""
        return self.rewritten(self.cfg_text(edits))

    def rewritten(self, text: str) -> "Graph":
        """The graph of a text that was made from this one's. Its warnings were given when this one was opened."""
        with muting():
            return open_graph(replace(self.source, text=Text.of(text)))

    def write_cfg(self, path: Path, **net_keys: object) -> Path:
        """Write the cfg with these keys of [net] changed, and copy the tree and map files that it names beside it."""
        stem = "".join(path.stem.split())  # C strips the spaces out of every line of a cfg
        edits = {self.net_section.line: net_keys}
        for section in self.sections:
            for key, entry in section.entries.items():
                if linked := self.source.linked.get(entry.value):
                    name = f"{stem}-{section.line}.{key}"
                    path.with_name(name).write_text(str(linked), encoding="utf-8", newline="\n")
                    edits.setdefault(section.line, {})[key] = name
        path.write_text(self.cfg_text(edits), encoding="utf-8", newline="\n")
        return path


def prediction_layers(graph: Graph) -> Iterator[tuple[Node[Spec], Node[Spec]]]:
    """Each head with the layer that computes its predictions, which is the last one before it that has weights."""
    for head in graph.heads:
        node = head
        while not node.params and len(node.sources) == 1 and node.sources[0] >= 0:
            node = graph.nodes[node.sources[0]]
        if node.params:
            yield head, node


def open_graph(cfg: Path | CfgSource, size: Size | None = None) -> Graph:
    """Read a cfg's graph, at `size` if given. Problems that stop loading are raised, and the rest are warnings."""
    report = Report()
    graph = read_graph(cfg, report)
    report.raise_or_warn()
    assert graph is not None
    return graph if size is None else graph.resized(size)


def read_graph(cfg: Path | CfgSource, report: Report) -> Graph | None:
    """Read a cfg's graph and add every problem found to `report`. Returns None if one of them stops loading."""
    found = Report()
    graph = None
    with found.catching():
        source = cfg if isinstance(cfg, CfgSource) else CfgSource.read(cfg)
        graph = _build_graph(read_sections(source, found), found)
    found.problems.sort(key=lambda problem: problem.line)
    report.problems += found.problems
    if graph is None or found.stopping("loading"):
        return None
    return replace(graph, problems=tuple(found.problems))


def _build_graph(all_sections: list[Section], report: Report) -> Graph | None:
    """Read each section's keys and work out the shapes. It goes on past a problem, so as to report them all."""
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
    if all(nodes):
        return Graph(net, first, shape, tuple(filter(None, nodes)))

    # Every key is sound and yet some shapes do not fit. If they do at another size, the input's size is to blame.
    def fits(size: Size) -> bool:
        return all(_infer_shapes(specs, sections, shape._replace(width=size[0], height=size[1]), Report()))

    if advice := _advice_on_size((shape.width, shape.height), fits):
        message = f"the layers do not fit an input of {shape.width}x{shape.height}{advice}"
        report.add(message, first.file, first.line_of("width"))
    return None


def _infer_shapes(
    specs: Sequence[Spec | None], sections: Sequence[Section], input_shape: Shape | None, report: Report
) -> list[Node[Spec] | None]:
    """Pass shapes from the input down the layers, and report each layer's faults.

    The result has a node for each layer, or None where a problem in it or before it leaves its shape unknown.
    """
    nodes: list[Node[Spec] | None] = []
    shapes = {-1: input_shape} if input_shape else {}  # of each output that is known so far, by layer
    parameters = 0
    for index, (spec, section) in enumerate(zip(specs, sections, strict=True)):
        node = None
        faults = list(spec.faults(specs[:index])) if spec else []
        is_sound = not any(fault.stops == "loading" for fault in faults)
        if spec and is_sound and all(source in shapes for source in spec.sources(index)):
            inputs = tuple(shapes[source] for source in spec.sources(index))
            try:
                node = _make_node(index, spec, section, inputs, parameters)
            except Fault as fault:
                faults.append(fault)
            else:
                faults += spec.shape_faults(inputs, nodes)
                shapes[index] = node.shape
                parameters += sum(param.size for param in node.params)
        for found in faults:
            blamed = section if found.layer is None else sections[found.layer]
            report.add(found.message, blamed.file, blamed.line_of(found.key), found.stops)
        nodes.append(node)
    return nodes


def _make_node(index: int, spec: Spec, section: Section, inputs: tuple[Shape, ...], earlier: int) -> Node[Spec]:
    """Work out a layer's output shape and params. `earlier` is the number of parameters in the layers before it.

    It raises a Fault if the inputs do not suit the layer, or if it is too large.
    """
    shape = spec.output_shape(*inputs)
    params = tuple(spec.params(*inputs))
    largest = max(*inputs, shape, key=lambda each: each.size)
    if largest.size > limits.LAYER_VALUES:
        raise Fault(f"a map of {largest} is past the limit of {limits.LAYER_VALUES:,} values")
    if earlier + sum(param.size for param in params) > limits.PARAMETERS:
        raise Fault(f"this layer takes the network past the limit of {limits.PARAMETERS:,} parameters")
    return Node(index, spec, section, inputs, shape, params)


def _advice_on_size(size: Size, fits: Callable[[Size], bool]) -> str:
    """A sentence with the nearest smaller and larger size that fits, or "" if there is none.

    Where a route joins an upsampled map to an earlier one, each side must be a multiple of the deeper map's stride.
    """
    nearest = []
    for rounded in floor, ceil:
        for stride in _STRIDES:
            width, height = (rounded(side / stride) * stride for side in size)
            if width and height and fits((width, height)):
                nearest.append(f"{width}x{height}")
                break
    return f". Use a size that fits: the nearest is {' or '.join(nearest)}" if nearest else ""
