"""Machine code in this process. It comes from the cache if it was compiled before."""

from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm

from ....formats import cache
from .codegen import machine_code, target_machine
from .targets import Target


class Library:
    """`description` must tell apart everything that `write`, which gives the module's text, depends on."""

    def __init__(self, target: Target, description: str, write: Callable[[], str]) -> None:
        key = cache.cache_key("native", llvmlite.__version__, llvm.get_process_triple(), target, description)
        if not (stored := cache.fetch(key)):
            cache.store(key, stored := [machine_code(write(), target)])
        self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(stored[0]))
        self._loader.finalize_object()

    def address(self, function: str) -> int:
        """It is good for as long as this object lives."""
        if not (address := self._loader.get_function_address(function)):
            raise LookupError(f"the compiled code has no function {function}")
        return int(address)
