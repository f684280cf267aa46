"""From a plan to LLVM's assembly language, with the proof that it stays in its buffers, and on to machine code."""

from collections.abc import Iterable, Sequence
from functools import cache

import llvmlite.binding as llvm

from .ir import Code, Index, Pointer, Region
from .kernels.kernel import Arguments, Map
from .plan import Function, Plan
from .targets import Target


class OutOfBoundsError(AssertionError):
    """A kernel could touch memory that is not its own. That is a mistake in our code, and it is never run."""


def write_module(plan: Plan) -> str:
    """Function i of the plan is `void kernel<i>(float **arguments, i64 task, i64 previous_task)`."""
    written = [_write_function(plan.target, function) for function in plan.functions]
    _prove_bounds(plan, [regions for _, regions in written])
    parameters = "float** %arguments, i64 %task, i64 %previous"
    return join_functions({f"kernel{number}": code for number, (code, _) in enumerate(written)}, parameters)


def join_functions(functions: dict[str, Code], parameters: str) -> str:
    declarations = sorted({line for code in functions.values() for line in code.declarations})
    return "\n".join([*declarations, *(code.as_function(name, parameters) for name, code in functions.items()), ""])


def machine_code(module: str, target: Target, triple: str | None = None) -> bytes:
    """An object file: for loading into this process or, with the `triple` of a system, for that system's linker."""
    return target_machine(target, triple).emit_object(llvm.parse_assembly(module))


def target_machine(target: Target, triple: str | None = None) -> llvm.TargetMachine:
    _initialise(for_any_system=triple is not None)
    system = llvm.Target.from_triple(triple or llvm.get_process_triple())
    options = {"reloc": "pic", "codemodel": "small"} if triple else {"jit": True}
    return system.create_target_machine(target.cpu, ",".join(f"+{name}" for name in target.features), opt=2, **options)


@cache
def _initialise(for_any_system: bool) -> None:
    if for_any_system:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()  # for inline assembly
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()


def _write_function(target: Target, function: Function) -> tuple[Code, list[Region]]:
    """The code, and what it may touch through each of its arguments."""
    code, kernel = Code(target), function.kernel
    pointers = []
    for number in range(2 + len(function.strides)):
        slot = code.value(f"getelementptr float*, float** %arguments, i64 {number}")
        pointers.append(Pointer(code, code.value(f"load float*, float** {slot}"), Region()))
    weights, scratch, *origins = pointers
    output, *inputs = map(Map, origins, function.strides)
    task, previous = Index(code, "%task", 0, kernel.tasks - 1), Index(code, "%previous", 0, kernel.tasks)
    kernel.write(code, Arguments(task, previous, inputs, output, weights, scratch))
    return code, [pointer.region for pointer in pointers]


def _prove_bounds(plan: Plan, regions: Sequence[Iterable[Region]]) -> None:
    for call in (call for stage in plan.stages for call in stage):
        for (buffer, offset), region in zip(call.arguments, regions[call.function], strict=True):
            if offset + region.first < 0 or offset + region.last >= plan.buffers[buffer].floats:
                raise OutOfBoundsError(
                    f"{plan.functions[call.function]} reaches {region} from {offset} in {plan.buffers[buffer]}"
                )
