"""What `verify` found, as a verdict, as the text that the command prints, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ..base.errors import option
from ..model.graph import Graph
from .comparison import LAYER_TOLERANCE, Comparison, Match
from .recording import INPUT


@dataclass(frozen=True)
class PictureReport:
    """The comparisons for one picture. `causes` names the quirks that brought our network closer to C."""

    name: str
    plain: Comparison  # with no quirks
    closest: Comparison  # with the causes switched on
    causes: list[str]
    engine: Match | None  # how the chosen engine's results match

    @property
    def differs(self) -> bool:
        return not self.closest.agrees or bool(self.engine and self.engine.unmatched)

    @property
    def is_informative(self) -> bool:
        """Whether anything was really compared: a layer, or results that both sides have."""
        results = self.closest.results
        return bool(self.plain.errors.keys() - {INPUT}) or bool(results and results.ours and results.theirs)


@dataclass(frozen=True)
class Verification:
    """What `verify` found. `str` gives the report that the command prints."""

    fork: str
    engine: str
    precision: str
    hashes: dict[str, str]
    _graph: Graph
    _pictures: list[PictureReport]

    @property
    def verdict(self) -> str:
        """One of "equal", "explained" (by known differences), "differs" and "inconclusive" (nothing to compare)."""
        if any(picture.differs for picture in self._pictures):
            return "differs"
        if not any(picture.is_informative for picture in self._pictures):
            return "inconclusive"
        return "explained" if self.causes else "equal"

    @property
    def ok(self) -> bool:
        """Whether the verdict is "equal" or "explained"."""
        return self.verdict in ("equal", "explained")

    @property
    def causes(self) -> list[str]:
        """The known differences of that build which were met."""
        return list(dict.fromkeys(cause for picture in self._pictures for cause in picture.causes))

    @property
    def layer(self) -> int | None:
        """The first layer that diverges for no known cause, if any. The input is -1."""
        return min((index for picture in self._pictures for index in picture.closest.diverging), default=None)

    def __str__(self) -> str:
        named = f" ({'; '.join(self.causes)})" if self.verdict == "explained" else ""
        lines = [f"C Darknet: {self.fork}'s", *self._layer_lines(), *self._result_lines()]
        if self.verdict == "inconclusive":
            lines.append("Neither side found anything to compare. Give a picture that shows the model's objects.")
        return "\n".join([*lines, f"verdict: {self.verdict}{named}"])

    def _layer_lines(self) -> Iterator[str]:
        """The table of each layer's worst error over the pictures, and then the first layers to diverge."""
        if not self._pictures[0].plain.errors:
            yield "An executable shows no layers, so only its results were compared."
            yield f"To compare every layer, give {option('darknet')} the folder of a build with libdarknet.so."
            return
        heading = f"layer   line  {'section':16} error/rms"
        yield f"{heading}  with known causes" if self.causes else heading
        explained = []
        for index in range(INPUT, len(self._graph.nodes)):
            node = self._graph.nodes[index]
            label = f"{'input':30}" if index == INPUT else f"{index:5} {node.section.line:6}  {node.spec.names[0]:16}"
            if index not in self._pictures[0].plain.errors:
                yield f"{label} not shown by C"
                continue
            plain = max(picture.plain.errors[index] for picture in self._pictures)
            closest = max(picture.closest.errors[index] for picture in self._pictures)
            line = f"{label} {plain:9.1e}"
            if self.causes:
                line += f"{closest:19.1e}"
            if closest > LAYER_TOLERANCE:
                line += "  DIFFERS"
            elif plain > LAYER_TOLERANCE:
                line += "  explained"
                explained.append(index)
            yield line
        if explained:
            yield f"first to part for a known cause: {self._name(explained[0])}"
        if self.layer is not None:
            has_other_size = any(picture.closest.errors[self.layer] == float("inf") for picture in self._pictures)
            remark = ", where C has another size or NaN" if has_other_size else ""
            yield f"first to part: {self._name(self.layer)}{remark}"

    def _result_lines(self) -> Iterator[str]:
        for picture in self._pictures:
            if picture.closest.results:
                yield f"{picture.name}: {picture.closest.results}"
            if picture.engine:
                against = "C" if picture.plain.agrees and picture.plain.results else "the plain network"
                line = f"{picture.name}, {self.engine} in {self.precision}: {picture.engine}"
                yield line.replace(" in C,", f" in {against},")
        if self.causes and self.verdict != "explained":
            yield f"known differences that were met: {'; '.join(self.causes)}"

    def _name(self, index: int) -> str:
        return "the resized input" if index == INPUT else str(self._graph.nodes[index])


def as_json(result: Verification) -> dict[str, Any]:
    """The report as the option `json` writes it."""
    facts = ("verdict", "causes", "layer", "fork", "engine", "precision", "hashes")
    pictures = [
        {
            "name": picture.name,
            "layers": [
                {"layer": index, "error": _finite(error), "error_with_causes": _finite(picture.closest.errors[index])}
                for index, error in picture.plain.errors.items()
            ],
            "results": picture.closest.results and asdict(picture.closest.results),
            "engine_results": picture.engine and asdict(picture.engine),
        }
        for picture in result._pictures
    ]
    return {name: getattr(result, name) for name in facts} | {"pictures": pictures}


def _finite(error: float) -> float | None:
    return error if error < float("inf") else None
