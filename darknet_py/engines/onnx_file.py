"""Running an ONNX file that `convert` wrote. It decodes its own boxes, so it is no engine that a user picks."""

from collections.abc import Sequence

import numpy as np

from ..base.boxes import Candidates
from ..base.errors import DarknetError
from ..base.extras import quietly_import
from ..base.types import Floats, RecurrentState
from ..model.onnx_file import OnnxFile
from .engine import Engine
from .runtime_engine import open_session
from .runtimes import OnnxRuntime
from .spec import AUTO, InferenceOptions


class OnnxFileEngine(Engine):
    """Its outputs are a list with the file's own for each picture."""

    def __init__(self, file: OnnxFile, options: InferenceOptions) -> None:
        super().__init__(OnnxRuntime.name, file.graph)
        if options.engine not in (AUTO, self.name) or str(options.device or "cpu") != "cpu":
            raise DarknetError(f"{file.path} runs in {self.name} on the CPU, in the precision that it was written in")
        if options.precision != "fp32" and options.precision != (written := _precision(file)):
            raise DarknetError(f"{file.path} runs in {written}, the precision that it was written in")
        if options.calibrate is not None:
            raise DarknetError(f"{file.path} was calibrated when it was written, so leave out --calibrate")
        self._path = file.path
        try:
            self._session = open_session(OnnxRuntime(), bytes(file.content), "fp32")
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise self._refusal(error) from error

    def forward(self, x: Floats, state: RecurrentState | None = None) -> list[list[Floats]]:
        try:
            outputs = [self._session([np.ascontiguousarray(picture.transpose(2, 0, 1)[None])]) for picture in x]
        except Exception as error:
            raise self._refusal(error) from error
        if outputs[0][-1].shape[-1] != self.graph.classes:
            raise DarknetError(f"{self._path}: it is damaged, as its names are not those of its classes")
        return outputs

    def head_inputs(self, outputs: list[list[Floats]]) -> Sequence[Floats]:
        raise DarknetError(f"{self._path} does not show what its heads receive; give the cfg and the weights")

    def decode(self, outputs: list[list[Floats]]) -> Sequence[Floats]:
        return super().decode(outputs) if self.graph.box_heads else [np.concatenate([each[0] for each in outputs])]

    def candidates(self, outputs: list[list[Floats]], thresh: float) -> list[Candidates]:
        """The file has no objectness, so a box's best score stands for it."""
        found = []
        for [boxes], [scores] in outputs:
            is_kept = ~((best := scores.max(1)) <= thresh)
            found.append(Candidates(boxes[is_kept], scores[is_kept], best[is_kept]))
        return found

    def _refusal(self, error: Exception) -> DarknetError:
        return DarknetError(f"{self._path}: ONNX Runtime cannot run it: {' '.join(str(error).split())[:300]}")


def _precision(file: OnnxFile) -> str:
    """The precision that `convert` wrote the file in, which the types of its weights show."""
    onnx = quietly_import("onnx")
    types = {weights.data_type for weights in onnx.load_from_string(bytes(file.content)).graph.initializer}
    if onnx.TensorProto.INT8 in types:
        return "int8"
    return "fp16" if onnx.TensorProto.FLOAT16 in types else "fp32"
