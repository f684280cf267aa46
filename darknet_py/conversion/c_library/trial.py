"""Calling an object file from Python, as a C program would. The self-check of `convert` does that."""

import ctypes
from ctypes import CFUNCTYPE, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from ...base.errors import DarknetError
from ...base.types import Floats, Pixels
from ...engines.builtin.native.codegen import target_machine
from ...engines.builtin.native.targets import Target
from .header import Failure

DETECTION = np.dtype([("xyxy", "f4", 4), ("score", "f4"), ("class_id", "i4")])


class LoadedLibrary:
    """The very file, loaded into this process. Each call opens and closes a handle of its own."""

    def __init__(self, path: Path, name: str, target: Target) -> None:
        self._loader, self._name = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target)), name
        self._loader.add_object_file(llvm.ObjectFileRef.from_path(str(path)))
        self._loader.finalize_object()

    def detect(self, picture: Pixels, thresh: float, nms: float, capacity: int) -> NDArray[np.void]:
        found = np.zeros(capacity, DETECTION)
        arguments = c_float(thresh), c_float(nms), c_void_p(found.ctypes.data), c_int(capacity)
        return found[: self._run("detect", picture, *arguments)]

    def classify(self, picture: Pixels, classes: int) -> Floats:
        probabilities = np.zeros(classes, np.float32)
        self._run("classify", picture, c_void_p(probabilities.ctypes.data))
        return probabilities

    def _run(self, verb: str, picture: Pixels, *others: Any) -> int:
        if not (handle := c_void_p(self._call("open", c_void_p, c_int(2)))):
            raise DarknetError("the library cannot be opened here, perhaps for lack of memory")
        picture = np.ascontiguousarray(picture)
        sizes = map(c_int, (picture.shape[1], len(picture), picture[0].nbytes))
        status = self._call(verb, c_int, handle, c_void_p(picture.ctypes.data), *sizes, *others)
        self._call("close", None, handle)
        if status < 0:
            raise DarknetError(
                f"the library fails on a trial picture: {Failure(status).name.lower().replace('_', ' ')}"
            )
        return int(status)

    def _call(self, verb: str, result: Any, *arguments: "ctypes._SimpleCData[Any]") -> Any:
        address = self._loader.get_function_address(f"{self._name}_{verb}")
        return CFUNCTYPE(result, *map(type, arguments))(address)(*arguments)
