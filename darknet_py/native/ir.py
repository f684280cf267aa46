"""Writing functions in LLVM's assembly language, with Python's operators, `for` and `with`.

Python runs once, while a function is written. A plain `for` therefore unrolls, and `for i in code.loop(n)` writes a
real loop. The code comes out in SSA form, so LLVM needs to run no optimiser on it.

Every integer knows the range of values that it can take, and every load and store through a `Pointer` adds its range
to a `Region`. That is how plan.py proves that no kernel leaves its buffers, though the code checks nothing. An `Array`
has no such proof. It is for the plain code around the kernels, whose sizes are known only when it runs.

An address is passed as an integer, also to libc, since both of our processors pass pointers that way. In an
instruction a pointer has its type, which every LLVM from 14 on accepts.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from .targets import Target

_ANY = 2**63  # an integer that we know nothing about lies within this distance of 0
_CASTS = {("i32", "i64"): "sext", ("i64", "i32"): "trunc", ("i64", "float"): "sitofp", ("float", "i64"): "fptosi"}


@dataclass(frozen=True, eq=False)
class Value:
    """An argument, a constant or the result of an instruction."""

    code: "Code"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while the code is written; use `when` or `choose`")


@dataclass(frozen=True, eq=False)
class Scalar(Value):
    """A float, a truth value, or an integer from `low` to `high`.

    As in C, an integer that meets a float becomes one, `//` rounds toward 0, and a comparison with NaN is false.
    """

    low: int = -_ANY
    high: int = _ANY

    def __add__(self, other: "Number") -> "Scalar":
        if isinstance(other, int) and other == 0:
            return self
        first, second = self.code.alike(self, other)
        if first.type == "float":
            return first._with("fadd", second)
        return first._with("add nsw", second, first.low + second.low, first.high + second.high)

    def __mul__(self, other: "Number") -> "Scalar":
        if isinstance(other, int) and other == 1:
            return self
        first, second = self.code.alike(self, other)
        if first.type == "float":
            return first._with("fmul", second)
        corners = [ours * theirs for ours in (first.low, first.high) for theirs in (second.low, second.high)]
        return first._with("mul nsw", second, min(corners), max(corners))

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Number") -> "Scalar":
        return self + other * -1

    def __rsub__(self, other: "Number") -> "Scalar":
        return self * -1 + other

    def __truediv__(self, other: "Number") -> "Scalar":
        return self.to("float")._with("fdiv", self.code.number(other, "float"))

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.code.number(other) / self

    def __floordiv__(self, other: "Int") -> "Scalar":
        divisor = self.code.number(other)
        if self.low < 0 or divisor.low < 1:
            return self._with("sdiv", divisor)
        return self._with("udiv", divisor, self.low // divisor.high, self.high // divisor.low)

    def __mod__(self, other: "Int") -> "Scalar":
        divisor = self.code.number(other)
        if self.low < 0 or divisor.low < 1:
            return self._with("srem", divisor)
        return self if self.high < divisor.low else self._with("urem", divisor, 0, divisor.high - 1)

    def __and__(self, other: "Int") -> "Scalar":
        return self._with("and", self.code.number(other))

    def __or__(self, other: "Int") -> "Scalar":
        return self._with("or", self.code.number(other))

    def __invert__(self) -> "Scalar":
        return self._with("xor", self.code.number(1, "i1"))

    def __lt__(self, other: "Number") -> "Scalar":
        return self._compare("icmp slt", "fcmp olt", other)

    def __le__(self, other: "Number") -> "Scalar":
        return self._compare("icmp sle", "fcmp ole", other)

    def __gt__(self, other: "Number") -> "Scalar":
        return self._compare("icmp sgt", "fcmp ogt", other)

    def __ge__(self, other: "Number") -> "Scalar":
        return self._compare("icmp sge", "fcmp oge", other)

    def equals(self, other: "Number") -> "Scalar":
        return self._compare("icmp eq", "fcmp oeq", other)

    def differs(self, other: "Number") -> "Scalar":
        return self._compare("icmp ne", "fcmp one", other)

    def at_least(self, limit: "Number") -> "Scalar":
        """If this is NaN, it stays."""
        value, least = self.code.alike(self, limit)
        if value.type == "float":
            return self.code.choose(value < least, least, value)
        if value.low >= least.high:
            return value
        larger = self.code.choose(value > least, value, least)
        return larger.within(max(value.low, least.low), max(value.high, least.high))

    def at_most(self, limit: "Number") -> "Scalar":
        """If this is NaN, it stays."""
        value, most = self.code.alike(self, limit)
        if value.type == "float":
            return self.code.choose(value > most, most, value)
        if value.high <= most.low:
            return value
        smaller = self.code.choose(value < most, value, most)
        return smaller.within(min(value.low, most.low), min(value.high, most.high))

    def within(self, low: int, high: int = _ANY) -> "Scalar":
        """The same integer, for a caller that knows its range. The proof of bounds takes that on trust."""
        return replace(self, low=low, high=high)

    def to(self, type_: str) -> "Scalar":
        """Convert it to another type of number, or an address to a type of pointer."""
        if type_ == self.type:
            return self
        cast = "inttoptr" if type_.endswith("*") else _CASTS[self.type, type_]
        return self.code.value(type_, f"{cast} {self} to {type_}")

    def splat(self, lanes: int) -> "Vector":
        """This number as a float in every lane."""
        first = self.code.vector(lanes, f"insertelement <{lanes} x float> undef, {self.to('float')}, i32 0")
        return first.shuffled([0] * lanes)

    def _with(self, operation: str, other: "Scalar", low: int = -_ANY, high: int = _ANY) -> "Scalar":
        if low == high:
            return self.code.number(low)
        return Scalar(self.code, self.type, self.code.result(f"{operation} {self}, {other.name}"), low, high)

    def _compare(self, for_integers: str, for_floats: str, other: "Number") -> "Scalar":
        first, second = self.code.alike(self, other)
        return self.code.value("i1", f"{for_floats if first.type == 'float' else for_integers} {first}, {second.name}")


Int = Scalar | int
Number = Scalar | int | float


@dataclass(frozen=True, eq=False)
class Vector(Value):
    """Floats side by side. A product and a sum may fuse into one instruction."""

    lanes: int

    def __add__(self, other: "Float") -> "Vector":
        return self._with("fadd", other)

    def __sub__(self, other: "Float") -> "Vector":
        return self._with("fsub", other)

    def __mul__(self, other: "Float") -> "Vector":
        return self if other == 1 else self._with("fmul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: "Float") -> "Vector":
        return self._with("fdiv", other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return self.code.vector(self.lanes, f"fneg {self}")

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
        return replace(self, name=self.code.call(self.type, f"llvm.floor.v{self.lanes}f32", self).name)

    def bits_shifted(self, places: int) -> "Vector":
        """The floats whose bits are these floats' bits, shifted to the left."""
        integers = f"<{self.lanes} x i32>"
        bits = self.code.value(integers, f"bitcast {self} to {integers}")
        shifted = self.code.value(integers, f"shl {bits}, <{', '.join([f'i32 {places}'] * self.lanes)}>")
        return self.code.vector(self.lanes, f"bitcast {shifted} to {self.type}")

    def shuffled(self, lanes: Sequence[int]) -> "Vector":
        """A vector of these lanes of this one."""
        if list(lanes) == list(range(self.lanes)):
            return self
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.code.vector(len(lanes), f"shufflevector {self}, {self.type} undef, <{len(lanes)} x i32> <{mask}>")

    def _select(self, test: str, then: "Float", otherwise: "Float") -> "Vector":
        mask = self.code.value(f"<{self.lanes} x i1>", test)
        return self.code.vector(self.lanes, f"select {mask}, {self.like(then)}, {self.like(otherwise)}")

    def _with(self, operation: str, other: "Float") -> "Vector":
        return self.code.vector(self.lanes, f"{operation} contract {self}, {self.like(other).name}")


Float = Vector | float


@dataclass
class Region:
    """The first and the last float that a function may touch, counted from one of its pointer arguments."""

    first: int = 0
    last: int = -1


@dataclass(frozen=True)
class Pointer:
    """The address of a float, from `low` to `high` floats past an argument of the function."""

    base: Scalar  # a float*
    region: Region = field(default_factory=Region)
    low: int = 0
    high: int = 0
    constant: int = 0  # not yet added to `base`, so that it can become part of an instruction

    def __add__(self, offset: Int) -> "Pointer":
        step = self.base.code.number(offset)
        low = self.low + step.low
        high = self.high + step.high
        if step.low == step.high:
            return Pointer(self.base, self.region, low, high, self.constant + step.low)
        return Pointer(self._base_plus(step), self.region, low, high, self.constant)

    def load(self, lanes: int) -> Vector:
        type_ = f"<{lanes} x float>"
        return self.base.code.vector(lanes, f"load {type_}, {self._touching(lanes, type_)}, align 4")

    def broadcast(self, lanes: int) -> Vector:
        """The one float here, in every lane. It is volatile, or LLVM would spill registers to save loading it again."""
        return self.base.code.value("float", f"load volatile float, {self._touching(1, 'float')}, align 4").splat(lanes)

    def store(self, vector: Vector) -> None:
        self.base.code.write(f"store {vector}, {self._touching(vector.lanes, vector.type)}, align 4")

    def as_array(self, type_: str) -> "Array":
        """Other numbers than floats, from here on. Only the first is proved to lie within the buffer."""
        code = self.base.code
        return Array(code.value("i64", f"ptrtoint {self._touching(2, 'float')} to i64"), type_)

    def prefetch(self) -> None:
        """Ask for this line in the second-level cache. That never faults, so it may lie outside the buffer."""
        code = self.base.code
        code.call("void", "llvm.prefetch.p0i8", self._as("i8"), *(code.number(flag, "i32") for flag in (0, 2, 1)))

    def _touching(self, floats: int, type_: str) -> Scalar:
        self.region.first = min(self.region.first, self.low)
        self.region.last = max(self.region.last, self.high + floats - 1)
        return self._as(type_)

    def _as(self, type_: str) -> Scalar:
        code = self.base.code
        here = self._base_plus(code.number(self.constant)) if self.constant else self.base
        return here if type_ == "float" else code.value(f"{type_}*", f"bitcast {here} to {type_}*")

    def _base_plus(self, step: Scalar) -> Scalar:
        return self.base.code.value("float*", f"getelementptr float, {self.base}, {step}")


@dataclass(frozen=True)
class Array:
    """The numbers from an address on, with no proof of bounds. 32-bit integers are read as 64-bit ones."""

    address: Scalar
    type: str  # float, i8, i32 or i64

    def __getitem__(self, index: Int) -> Scalar:
        return _widened(self.address.code.value(self.type, f"load {self.type}, {self.pointer(index)}"))

    def __setitem__(self, index: Int, value: Number) -> None:
        code = self.address.code
        code.write(f"store {code.number(value, self.type)}, {self.pointer(index)}")

    def after(self, count: Int) -> "Array":
        return Array(self.address + count * {"i8": 1, "i64": 8}.get(self.type, 4), self.type)

    def pointer(self, index: Int = 0) -> Scalar:
        return self.after(index).address.to(f"{self.type}*")


class Module:
    """Functions and constant tables for one target. `str` gives its text."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.attributes = ""  # LLVM's, for the functions that are written from now on
        self._types: dict[str, str] = {}  # of each function and table, by its name
        self.declarations: dict[str, str] = {}  # of the functions that are called, by their names
        self._definitions: list[str] = []

    @contextmanager
    def function(self, name: str, result: str, *parameters: str) -> Iterator["Code"]:
        """Write a function, given the types of its result and its parameters. One with a result ends in `finish`."""
        self._types[name] = f"{result} ({', '.join(parameters)})"
        code = Code(self, result, parameters)
        yield code
        code.write("ret void" if result == "void" else "unreachable")
        listed = ", ".join(f"{type_} %p{number}" for number, type_ in enumerate(parameters))
        head = f"define {result} @{name}({listed}) nounwind {self.attributes} {{"
        self._definitions.append("\n".join([head, "entry:", *code.stack, *code.lines, "}"]))

    def table(self, name: str, content: bytes) -> None:
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        self.constant(name, f"[{len(content)} x i8]", f'c"{escaped}"')

    def constant(self, name: str, type_: str, content: str) -> None:
        self._types[name] = type_
        self._definitions.append(f"@{name} = internal constant {type_} {content}, align 64")

    def address(self, name: str) -> str:
        return f"ptrtoint ({self._types[name]}* @{name} to i64)"

    def __str__(self) -> str:
        foreign = [line for name, line in sorted(self.declarations.items()) if name not in self._types]
        return "\n".join([*foreign, *self._definitions, ""])


class Code:
    """The body of one function. C's `int` parameters arrive in `arguments` as 64-bit integers."""

    def __init__(self, module: Module, result: str, parameters: Sequence[str]) -> None:
        self.module = module
        self.target = module.target
        self.stack: list[str] = []  # the instructions that reserve memory, which come first
        self.lines: list[str] = []
        self._result = result
        self._numbers = count()
        self._block = "entry"
        self._loop_ends: list[str | None] = []  # the label after each loop that is open, if it may be left early
        self.arguments = [_widened(Scalar(self, type_, f"%p{number}")) for number, type_ in enumerate(parameters)]

    # Loops and branches

    def loop(self, times: Int, carried: list[Vector] | None = None) -> Iterator[Scalar]:
        """Write a loop whose counter runs from 0.

        The body may replace the vectors in `carried`, and their values then pass to the next round and out of the loop.
        """
        end = self.number(times)
        if end.high < 1:
            return
        if end.low < 1:
            assert not carried, "a loop that carries vectors must run at least once"
            with self.when(end > 0):
                yield from self.loop(end.within(1, end.high))
        elif end.high == 1:
            self._loop_ends.append(None)
            yield self.number(0)
            self._loop_ends.pop()
        else:
            yield from self._repeat(end, [] if carried is None else carried)

    def _repeat(self, end: Scalar, carried: list[Vector]) -> Iterator[Scalar]:
        before = self._block
        body, after = self._label(), self._label()
        self._jump_and_start(body, body)
        first_line = len(self.lines)
        counter = Scalar(self, "i64", self._name(), 0, end.high - 1)
        initial: list[Value] = [self.number(0), *carried]
        carried[:] = [replace(vector, name=self._name()) for vector in carried]
        current: list[Value] = [counter, *carried]
        self._loop_ends.append(None if carried else after)
        yield counter
        self._loop_ends.pop()
        following = counter + 1
        # A phi takes one value on the first round and another on the later ones. Only now are those known.
        self.lines[first_line:first_line] = [
            f"  {now.name} = phi {now.type} [{first.name}, %{before}], [{later.name}, %{self._block}]"
            for now, first, later in zip(current, initial, [following, *carried], strict=True)
        ]
        self.write(f"br {following.differs(end)}, label %{body}, label %{after}")
        self._start(after)

    def vectors(self, floats: int) -> Iterator[tuple[Int, int]]:
        """Cover that many floats exactly: the offset and the lanes of whole vectors in a loop, and then of the rest."""
        lanes = self.target.lanes
        whole, rest = divmod(floats, lanes)
        for number in self.loop(whole):
            yield number * lanes, lanes
        if rest:
            yield whole * lanes, rest

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Write a loop that goes round until `leave_if`."""
        body, after = self._label(), self._label()
        self._jump_and_start(body, body)
        self._loop_ends.append(after)
        yield
        self._loop_ends.pop()
        self._jump_and_start(body, after)

    def leave_if(self, test: Scalar) -> None:
        """Leave the innermost loop."""
        assert self._loop_ends[-1], "a loop of one round, or one that carries vectors, cannot be left early"
        rest = self._label()
        self.write(f"br {test}, label %{self._loop_ends[-1]}, label %{rest}")
        self._start(rest)

    @contextmanager
    def when(self, test: Scalar) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.write(f"br {test}, label %{body}, label %{after}")
        self._start(body)
        yield
        self._jump_and_start(after, after)

    def when_below(self, index: Int, limit: int) -> Iterator[Scalar]:
        """Write a branch for when the index is below the limit. It gives the index, with that narrower range."""
        index = self.number(index)
        if index.high < limit:
            yield index
        elif index.low < limit:
            with self.when(index < limit):
                yield index.within(index.low, limit - 1)

    def finish(self, result: Number) -> None:
        """Return from the function."""
        self.write(f"ret {self.number(result, self._result)}")
        self._start(self._label())

    def finish_if(self, test: Scalar, result: Number) -> None:
        with self.when(test):
            self.finish(result)

    def call(self, result: str, function: str | Scalar, *arguments: Value | float) -> Scalar:
        """Call a function by its address, or by its name in the module, in libc or among LLVM's intrinsics."""
        values = [each if isinstance(each, Value) else self.number(each) for each in arguments]
        parameters = ", ".join(value.type for value in values)
        if isinstance(function, str):
            self.module.declarations[function] = f"declare {result} @{function}({parameters})"
            callee = f"@{function}"
        else:
            callee = function.to(f"{result} ({parameters})*").name
        instruction = f"call {result} {callee}({', '.join(map(str, values))})"
        if result != "void":
            return _widened(self.value(result, instruction))
        self.write(instruction)
        return Scalar(self, result, "")

    # Values

    def number(self, number: Number, type_: str | None = None) -> Scalar:
        """A number as a Scalar. With no type given, Python's int becomes an i64, and its float a float."""
        if isinstance(number, Scalar):
            return number.to(type_ or number.type)
        if type_ == "float" or isinstance(number, float):
            return Scalar(self, "float", f"0x{struct.pack('>d', np.float32(number)).hex()}")
        return Scalar(self, type_ or "i64", str(int(number)), int(number), int(number))

    def alike(self, first: Number, second: Number) -> tuple[Scalar, Scalar]:
        """Both as floats, if either is one."""
        first, second = self.number(first), self.number(second)
        return (first, second) if first.type == second.type else (first.to("float"), second.to("float"))

    def choose(self, test: Scalar, then: Number, otherwise: Number) -> Scalar:
        first, second = self.alike(then, otherwise)
        return self.value(first.type, f"select {test}, {first}, {second}")

    def constant(self, value: float, lanes: int) -> Vector:
        elements = [str(self.number(value, "float"))] * lanes
        return Vector(self, f"<{lanes} x float>", f"<{', '.join(elements)}>", lanes)

    def array(self, type_: str, length: int) -> Array:
        """It lies on the stack, and is not cleared."""
        name = self._name()
        self.stack.append(f"  {name} = alloca {type_}, i32 {length}, align 8")
        return Array(self.value("i64", f"ptrtoint {type_}* {name} to i64"), type_)

    def variable(self, initial: Number) -> Array:
        """An array of one number."""
        array = self.array(self.number(initial).type, 1)
        array[0] = initial
        return array

    def address(self, name: str) -> Scalar:
        """The address of one of the module's tables or functions."""
        return Scalar(self, "i64", self.module.address(name))

    # Instructions as text

    def value(self, type_: str, instruction: str) -> Scalar:
        return Scalar(self, type_, self.result(instruction))

    def vector(self, lanes: int, instruction: str) -> Vector:
        return Vector(self, f"<{lanes} x float>", self.result(instruction), lanes)

    def result(self, instruction: str) -> str:
        """Write an instruction, and give the name of its result."""
        name = self._name()
        self.write(f"{name} = {instruction}")
        return name

    def write(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def _jump_and_start(self, destination: str, following: str) -> None:
        self.write(f"br label %{destination}")
        self._start(following)

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def _name(self) -> str:
        return f"%v{next(self._numbers)}"

    def _label(self) -> str:
        return f"b{next(self._numbers)}"


def _widened(value: Scalar) -> Scalar:
    return value.to("i64") if value.type == "i32" else value
