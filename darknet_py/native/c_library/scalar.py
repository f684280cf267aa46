"""Writing plain scalar functions in LLVM's assembly language, where the engine's ir.py writes vector kernels.

Python runs once, while a function is written. `for i in code.range(n)` and `with code.when(test)` write a loop and a
branch. A number is a 64-bit integer or a 32-bit float, and an address is just an integer. On both of our processors a
pointer is passed as one, so libc's functions are declared with integers too.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["i64", "i32", "i1", "float", "void"]

_INSTRUCTIONS = {  # for integers, and for floats
    "+": ("add", "fadd"), "-": ("sub", "fsub"), "*": ("mul", "fmul"), "/": ("sdiv", "fdiv"), "%": ("srem", "frem"),
    "&": ("and", ""), "|": ("or", ""), "<": ("icmp slt", "fcmp olt"), "<=": ("icmp sle", "fcmp ole"),
    "==": ("icmp eq", "fcmp oeq"),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Value:
    """As in C, an integer that meets a float becomes one, `//` rounds toward 0, and a comparison with NaN is false."""

    code: "Function"
    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while the code is written; use `when` or `choose`")

    def __add__(self, other: "Number") -> "Value":
        return self.code.operation(self, "+", other)

    def __sub__(self, other: "Number") -> "Value":
        return self.code.operation(self, "-", other)

    def __rsub__(self, other: "Number") -> "Value":
        return self.code.operation(other, "-", self)

    def __mul__(self, other: "Number") -> "Value":
        return self.code.operation(self, "*", other)

    def __truediv__(self, other: "Number") -> "Value":
        return self.code.operation(self.to("float"), "/", other)

    def __rtruediv__(self, other: "Number") -> "Value":
        return self.code.operation(other, "/", self.to("float"))

    def __floordiv__(self, other: "Number") -> "Value":
        return self.code.operation(self, "/", other)

    def __mod__(self, other: "Number") -> "Value":
        return self.code.operation(self, "%", other)

    def __and__(self, other: "Number") -> "Value":
        return self.code.operation(self, "&", other)

    def __or__(self, other: "Number") -> "Value":
        return self.code.operation(self, "|", other)

    def __invert__(self) -> "Value":
        return self.code.value("i1", f"xor {self}, true")

    def __lt__(self, other: "Number") -> "Value":
        return self.code.operation(self, "<", other)

    def __le__(self, other: "Number") -> "Value":
        return self.code.operation(self, "<=", other)

    def __gt__(self, other: "Number") -> "Value":
        return self.code.operation(other, "<", self)

    def __ge__(self, other: "Number") -> "Value":
        return self.code.operation(other, "<=", self)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: "Number") -> "Value":
        return self.code.operation(self, "==", other)

    def at_least(self, limit: "Number") -> "Value":
        return self.code.choose(self < limit, limit, self)

    def at_most(self, limit: "Number") -> "Value":
        return self.code.choose(self > limit, limit, self)

    def to(self, kind: Kind) -> "Value":
        if kind == self.kind:
            return self
        casts = {
            ("i32", "i64"): "sext",
            ("i64", "i32"): "trunc",
            ("i64", "float"): "sitofp",
            ("float", "i64"): "fptosi",
        }
        return self.code.value(kind, f"{casts.get((self.kind, kind), 'zext')} {self} to {kind}")


Number = Value | int | float


@dataclass(frozen=True)
class Array:
    """The numbers from an address on. Those of 32-bit integers are read as 64-bit ones."""

    address: Value
    kind: Kind

    def __getitem__(self, index: Number) -> Value:
        loaded = self.address.code.value(self.kind, f"load {self.kind}, {self._pointer(index)}")
        return loaded.to("i64") if self.kind == "i32" else loaded

    def __setitem__(self, index: Number, value: Number) -> None:
        code = self.address.code
        code.write(f"store {code.number(value, self.kind)}, {self._pointer(index)}")

    def after(self, count: Number) -> "Array":
        return Array(self.address + count * (8 if self.kind == "i64" else 4), self.kind)

    def _pointer(self, index: Number) -> str:
        return self.address.code.pointer(self.kind, self.after(index).address)


@dataclass
class Module:
    """Functions and constant tables. `attributes` go on each function."""

    attributes: str
    parts: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    _types: dict[str, str] = field(default_factory=dict)  # of each function and table

    @contextmanager
    def function(self, name: str, result: Kind, *parameters: Kind) -> Iterator["Function"]:
        """A function with a result must end with `finish`."""
        self.know(name, f"{result} ({', '.join(parameters)})")
        yield (code := Function(self, result, parameters))
        code.write("ret void" if result == "void" else "unreachable")
        listed = ", ".join(f"{kind} %p{number}" for number, kind in enumerate(parameters))
        head = f"define {result} @{name}({listed}) nounwind {self.attributes} {{"
        self.parts.append("\n".join([head, *code.stack, *code.lines, "}"]))

    def table(self, name: str, values: NDArray[np.generic] | bytes) -> None:
        content = values if isinstance(values, bytes) else values.tobytes()
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        self.constant(name, f"[{len(content)} x i8]", f'c"{escaped}"')

    def constant(self, name: str, type_: str, content: str) -> None:
        self.know(name, type_)
        self.parts.append(f"@{name} = internal constant {type_} {content}, align 64")

    def know(self, name: str, type_: str) -> None:
        """Make a function that is written elsewhere known, so that its address can be taken."""
        self._types[name] = type_

    def address_of(self, name: str) -> str:
        return f"ptrtoint ({self._types[name]}* @{name} to i64)"

    def __contains__(self, name: str) -> bool:
        return name in self._types

    def __str__(self) -> str:
        return "\n".join([*sorted(self.declarations), *self.parts, ""])


class Function:
    """The body of one function. C's `int` parameters arrive in `arguments` as 64-bit integers."""

    def __init__(self, module: Module, result: Kind, parameters: Sequence[Kind]) -> None:
        self.module, self._result = module, result
        self.stack: list[str] = []
        self.lines: list[str] = []
        self._numbers, self._loop_ends = count(), list[str]()
        given = (Value(self, kind, f"%p{number}") for number, kind in enumerate(parameters))
        self.arguments = [value.to("i64") if value.kind == "i32" else value for value in given]

    @contextmanager
    def when(self, test: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.write(f"br {test}, label %{body}, label %{after}\n{body}:")
        yield
        self.write(f"br label %{after}\n{after}:")

    @contextmanager
    def loop(self) -> Iterator[None]:
        """It goes round until `leave_if`."""
        start = self._label()
        self._loop_ends.append(self._label())
        self.write(f"br label %{start}\n{start}:")
        yield
        self.write(f"br label %{start}\n{self._loop_ends.pop()}:")

    def leave_if(self, test: Value) -> None:
        rest = self._label()
        self.write(f"br {test}, label %{self._loop_ends[-1]}, label %{rest}\n{rest}:")

    def range(self, end: Number, start: Number = 0) -> Iterator[Value]:
        counter = self.variable(start)
        with self.loop():
            self.leave_if((number := counter[0]) >= end)
            yield number
            counter[0] = number + 1

    def finish(self, result: Number) -> None:
        self.write(f"ret {self.number(result, self._result)}\n{self._label()}:")

    def finish_if(self, test: Value, result: Number) -> None:
        with self.when(test):
            self.finish(result)

    def variable(self, initial: Number) -> Array:
        """An array of one number."""
        array = self.array(self.number(initial).kind, 1)
        array[0] = initial
        return array

    def array(self, kind: Kind, length: int) -> Array:
        """On the stack, and not cleared."""
        name = f"%s{next(self._numbers)}"
        self.stack.append(f"  {name} = alloca {kind}, i32 {length}, align 8")
        return Array(self.value("i64", f"ptrtoint {kind}* {name} to i64"), kind)

    def address(self, name: str) -> Value:
        """That of a table or a function of the module."""
        return Value(self, "i64", self.module.address_of(name))

    def pointer(self, kind: str, address: Value) -> str:
        """An address as a typed argument, for an instruction or for one of the engine's functions."""
        return f"{kind}* {self.value('i64', f'inttoptr {address} to {kind}*').name}"

    def call(self, result: Kind, name: str, *arguments: Number) -> Value:
        """Call a function of the module, or else of libc."""
        values = [self.number(argument) for argument in arguments]
        if name not in self.module:
            self.module.declarations.add(f"declare {result} @{name}({', '.join(value.kind for value in values)})")
        return self.call_as(result, f"@{name}", ", ".join(map(str, values)))

    def call_as(self, result: Kind, function: str, arguments: str) -> Value:
        if result == "void":
            self.write(f"call void {function}({arguments})")
            return Value(self, result, "")
        value = self.value(result, f"call {result} {function}({arguments})")
        return value.to("i64") if result == "i32" else value

    def choose(self, test: Value, then: Number, otherwise: Number) -> Value:
        first, second = self._alike(then, otherwise)
        return self.value(first.kind, f"select {test}, {first}, {second}")

    def operation(self, left: Number, symbol: str, right: Number) -> Value:
        first, second = self._alike(left, right)
        instruction = _INSTRUCTIONS[symbol][first.kind == "float"]
        return self.value("i1" if "cmp" in instruction else first.kind, f"{instruction} {first}, {second.name}")

    def number(self, number: Number, kind: Kind | None = None) -> Value:
        if isinstance(number, Value):
            return number.to(kind or number.kind)
        if kind == "float" or isinstance(number, float):
            return Value(self, "float", f"0x{struct.pack('>d', float(np.float32(number))).hex()}")
        return Value(self, kind or "i64", str(int(number)))

    def value(self, kind: Kind, instruction: str) -> Value:
        self.write(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return Value(self, kind, name)

    def write(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def _alike(self, *numbers: Number) -> list[Value]:
        values = [self.number(number) for number in numbers]
        return [value.to("float") for value in values] if any(each.kind == "float" for each in values) else values

    def _label(self) -> str:
        return f"b{next(self._numbers)}"
