"""Writing a function in LLVM's assembly language, with Python's operators and `for` loops.

Python runs once, while the function is written. A plain `for` therefore unrolls, and `for i in code.loop(n)` writes a
real loop. Every `Index` knows the range of values that it can take, and every load and store adds its range to its
`Region`. That is how the plan can prove that no access leaves its buffer, though the code checks nothing.

Pointers are written with their types, which every LLVM from 14 on accepts.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from .targets import Target


@dataclass
class Region:
    """The first and the last float that a function may touch, counted from one of its pointer arguments."""

    first: int = 0
    last: int = -1


@dataclass(frozen=True)
class Index:
    """A 64-bit integer from `low` to `high`."""

    code: "Code"
    name: str
    low: int
    high: int

    def __add__(self, other: "Int") -> "Index":
        if other == 0:
            return self
        other = self.code.index(other)
        return self._result("add nsw", other, self.low + other.low, self.high + other.high)

    def __sub__(self, other: "Int") -> "Index":
        return self + other * -1

    def __mul__(self, other: "Int") -> "Index":
        if other == 1:
            return self
        other = self.code.index(other)
        corners = [ours * theirs for ours in (self.low, self.high) for theirs in (other.low, other.high)]
        return self._result("mul nsw", other, min(corners), max(corners))

    def __floordiv__(self, divisor: int) -> "Index":
        assert self.low >= 0
        return self._result("udiv", self.code.index(divisor), self.low // divisor, self.high // divisor)

    def __mod__(self, divisor: int) -> "Index":
        assert self.low >= 0
        return self if self.high < divisor else self._result("urem", self.code.index(divisor), 0, divisor - 1)

    __radd__, __rmul__ = __add__, __mul__

    def at_most(self, limit: "Int") -> "Index":
        limit = self.code.index(limit)
        if self.high <= limit.low:
            return self
        return self._either("slt", limit, min(self.low, limit.low), min(self.high, limit.high))

    def at_least(self, limit: int) -> "Index":
        if self.low >= limit:
            return self
        return self._either("sgt", self.code.index(limit), limit, max(self.high, limit))

    def as_floats(self, lanes: int) -> "Vector":
        return self.code.splat(self.code.value(f"sitofp i64 {self.name} to float"), lanes)

    def _either(self, comparison: str, other: "Index", low: int, high: int) -> "Index":
        test = self.code.value(f"icmp {comparison} i64 {self.name}, {other.name}")
        return Index(self.code, self.code.value(f"select i1 {test}, i64 {self.name}, i64 {other.name}"), low, high)

    def _result(self, operation: str, other: "Index", low: int, high: int) -> "Index":
        name = str(low) if low == high else self.code.value(f"{operation} i64 {self.name}, {other.name}")
        return Index(self.code, name, low, high)


Int = Index | int


@dataclass(frozen=True)
class Vector:
    """Floats side by side. A product and a sum may fuse into one instruction."""

    code: "Code"
    name: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x float>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: "Float") -> "Vector":
        return self._arithmetic("fadd", other)

    def __sub__(self, other: "Float") -> "Vector":
        return self._arithmetic("fsub", other)

    def __mul__(self, other: "Float") -> "Vector":
        return self if other == 1 else self._arithmetic("fmul", other)

    def __truediv__(self, other: "Float") -> "Vector":
        return self._arithmetic("fdiv", other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return self._new(f"fneg {self}")

    __radd__, __rmul__ = __add__, __mul__

    def like(self, value: "Float") -> "Vector":
        """A number as a vector of this length."""
        return value if isinstance(value, Vector) else self.code.constant(value, self.lanes)

    def at_least(self, limit: "Float") -> "Vector":
        """A NaN in this vector stays. One in `limit` does not."""
        return self._select(f"fcmp ogt {self.like(limit)}, {self.name}", limit, self)

    def at_most(self, limit: "Float") -> "Vector":
        """A NaN in this vector stays."""
        return self._select(f"fcmp olt {self.like(limit)}, {self.name}", limit, self)

    def maximum(self, other: "Vector") -> "Vector":
        """A NaN in either stays."""
        return self._select(f"fcmp uno {other}, {other.name}", other, self.at_least(other))

    def if_positive(self, then: "Float", otherwise: "Float") -> "Vector":
        return self._select(f"fcmp ogt {self}, zeroinitializer", then, otherwise)

    def floor(self) -> "Vector":
        return self._new(self.code.call(self.type, f"llvm.floor.v{self.lanes}f32", str(self)))

    def bits_shifted(self, places: int) -> "Vector":
        """The floats whose bits are these floats' bits, shifted to the left."""
        integers = f"<{self.lanes} x i32>"
        bits = self.code.value(f"bitcast {self} to {integers}")
        shifted = self.code.value(f"shl {integers} {bits}, <{', '.join([f'i32 {places}'] * self.lanes)}>")
        return self._new(f"bitcast {integers} {shifted} to {self.type}")

    def shuffled(self, lanes: Sequence[int | None]) -> "Vector":
        """A vector of these lanes, where None is one whose value does not matter."""
        if list(lanes) == list(range(self.lanes)):
            return self
        mask = ", ".join(f"i32 {'undef' if lane is None else lane}" for lane in lanes)
        name = self.code.value(f"shufflevector {self}, {self.type} undef, <{len(lanes)} x i32> <{mask}>")
        return Vector(self.code, name, len(lanes))

    def _select(self, test: str, then: "Float", otherwise: "Float") -> "Vector":
        return self._new(
            f"select <{self.lanes} x i1> {self.code.value(test)}, {self.like(then)}, {self.like(otherwise)}"
        )

    def _arithmetic(self, operation: str, other: "Float") -> "Vector":
        return self._new(f"{operation} contract {self}, {self.like(other).name}")

    def _new(self, instruction: str) -> "Vector":
        return Vector(self.code, self.code.value(instruction), self.lanes)


Float = Vector | float


@dataclass(frozen=True)
class Pointer:
    """The address of a float, from `low` to `high` floats past an argument of the function."""

    code: "Code"
    name: str
    region: Region
    low: int = 0
    high: int = 0
    constant: int = 0  # not yet added to `name`, so that it can become part of an instruction

    def __add__(self, offset: Int) -> "Pointer":
        step = self.code.index(offset)
        name, constant = self.name, self.constant + step.low
        if step.low != step.high:
            name, constant = self.code.value(f"getelementptr float, float* {name}, i64 {step.name}"), self.constant
        return Pointer(self.code, name, self.region, self.low + step.low, self.high + step.high, constant)

    def load(self, lanes: int) -> Vector:
        kind = f"<{lanes} x float>"
        return Vector(self.code, self.code.value(f"load {kind}, {self._touching(lanes, kind)}, align 4"), lanes)

    def broadcast(self, lanes: int) -> Vector:
        """The one float here, in every lane. It is volatile, or LLVM would spill registers to save loading it again."""
        return self.code.splat(self.code.value(f"load volatile float, {self._touching(1, 'float')}, align 4"), lanes)

    def store(self, vector: Vector) -> None:
        self.code.write(f"store {vector}, {self._touching(vector.lanes, vector.type)}, align 4")

    def prefetch(self) -> None:
        """Ask for this line in the second-level cache. That never faults, so it may lie outside the buffer."""
        self.code.write(self.code.call("void", "llvm.prefetch.p0i8", self._as("i8"), "i32 0", "i32 2", "i32 1"))

    def _touching(self, floats: int, kind: str) -> str:
        self.region.first = min(self.region.first, self.low)
        self.region.last = max(self.region.last, self.high + floats - 1)
        return self._as(kind)

    def _as(self, kind: str) -> str:
        name = self.name
        if self.constant:
            name = self.code.value(f"getelementptr float, float* {name}, i64 {self.constant}")
        return f"{kind}* {name if kind == 'float' else self.code.value(f'bitcast float* {name} to {kind}*')}"


@dataclass
class Code:
    """The body of one function. It is written in SSA form at once, so LLVM needs to run no optimiser on it."""

    target: Target
    lines: list[str] = field(default_factory=lambda: ["entry:"])
    declarations: set[str] = field(default_factory=set)
    _block: str = "entry"
    _numbers: Iterator[int] = field(default_factory=count)

    def loop(self, times: Int, carried: list[Vector] | None = None) -> Iterator[Index]:
        """Write a loop whose counter runs from 0. An Index for `times` must be at least 1.

        The body may replace the vectors in `carried`, and their values then pass to the next round and out of the loop.
        """
        end, carried = self.index(times), [] if carried is None else carried
        if end.high <= 1:
            yield from [self.index(0)] * end.high
            return
        assert end.low >= 1
        before, body, after, initial = self._block, self._label(), self._label(), list(carried)
        self.write(f"br label %{body}")
        self._start(body)
        place, counter = len(self.lines), Index(self, self._name(), 0, end.high - 1)
        carried[:] = current = [Vector(self, self._name(), vector.lanes) for vector in carried]
        yield counter
        following = counter + 1
        phis = [(counter.name, "i64", "0", following.name)]
        phis += [
            (now.name, now.type, old.name, new.name) for now, old, new in zip(current, initial, carried, strict=True)
        ]
        self.lines[place:place] = [
            f"  {name} = phi {kind} [{first}, %{before}], [{later}, %{self._block}]"
            for name, kind, first, later in phis
        ]
        self.write(f"br i1 {self.value(f'icmp ne i64 {following.name}, {end.name}')}, label %{body}, label %{after}")
        self._start(after)

    def when_below(self, index: Int, limit: int) -> Iterator[Index]:
        """Write a branch for when the index is below the limit. It gives the index, with that narrower range."""
        index = self.index(index)
        if index.high < limit:
            yield index
        elif index.low < limit:
            for _ in self._when(f"icmp slt i64 {index.name}, {limit}"):
                yield Index(self, index.name, index.low, limit - 1)

    def when_different(self, first: Index, second: Index) -> Iterator[None]:
        return self._when(f"icmp ne i64 {first.name}, {second.name}")

    def vectors(self, floats: int) -> Iterator[tuple[Int, int]]:
        """Cover that many floats exactly: the offset and the lanes of whole vectors in a loop, and then of the rest."""
        whole, rest = divmod(floats, lanes := self.target.lanes)
        for number in self.loop(whole):
            yield number * lanes, lanes
        if rest:
            yield whole * lanes, rest

    def index(self, value: Int) -> Index:
        return value if isinstance(value, Index) else Index(self, str(value), value, value)

    def constant(self, value: float, lanes: int) -> Vector:
        [rounded] = struct.unpack("f", struct.pack("f", value))
        one = f"float 0x{struct.pack('>d', rounded).hex()}"
        return Vector(self, f"<{', '.join([one] * lanes)}>", lanes)

    def splat(self, scalar: str, lanes: int) -> Vector:
        first = self.value(f"insertelement <{lanes} x float> undef, float {scalar}, i32 0")
        return Vector(self, first, lanes).shuffled([0] * lanes)

    def call(self, result: str, function: str, *arguments: str) -> str:
        """The instruction that calls one of LLVM's intrinsics. Each argument is its type and its value."""
        kinds = (
            argument[: argument.index(">") + 1] if argument[0] == "<" else argument.split()[0] for argument in arguments
        )
        self.declarations.add(f"declare {result} @{function}({', '.join(kinds)})")
        return f"call {result} @{function}({', '.join(arguments)})"

    def value(self, instruction: str) -> str:
        """Write an instruction, and give the name of its result."""
        self.write(f"{(name := self._name())} = {instruction}")
        return name

    def write(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def as_function(self, name: str, parameters: str) -> str:
        return "\n".join([f"define void @{name}({parameters}) nounwind {{", *self.lines, "  ret void", "}"])

    def _when(self, test: str) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.write(f"br i1 {self.value(test)}, label %{body}, label %{after}")
        self._start(body)
        yield
        self.write(f"br label %{after}")
        self._start(after)

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def _name(self) -> str:
        return f"%v{next(self._numbers)}"

    def _label(self) -> str:
        return f"b{next(self._numbers)}"
