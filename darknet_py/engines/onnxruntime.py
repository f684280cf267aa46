"""The engine `onnxruntime`, on a CPU: for a cfg with its weights, and for an ONNX file that `convert` wrote."""

from collections.abc import Sequence

import numpy as np

from ..base.boxes import Candidates
from ..base.errors import DarknetError, option
from ..base.machine import quietly_import
from ..base.types import Floats, RecurrentState
from ..model.converted import OnnxFile
from .engine import Engine
from .runtime import Runtime, Session, open_session
from .spec import AUTO, InferenceOptions


class OnnxRuntime(Runtime):
    name = "onnxruntime"

    def build(self, onnx: bytes, precision: str, calibration: Sequence[Floats]) -> bytes:
        if precision != "int8":
            return onnx
        from ..conversion.quantise import with_onnxruntime

        return with_onnxruntime(onnx, calibration)

    def open(self, built: bytes, precision: str, threads: int) -> Session:
        runtime = quietly_import("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # errors only
        # Between passes the cores are needed for reading, resizing and drawing, so idle threads must free them.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = runtime.InferenceSession(built, options, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        return lambda x: session.run(None, {name: x})


class OnnxFileEngine(Engine):
    """Runs an ONNX file that `convert` wrote, which decodes its own boxes. Its outputs are those of each picture."""

    def __init__(self, file: OnnxFile, options: InferenceOptions) -> None:
        super().__init__(OnnxRuntime.name, file.graph)
        if options.engine not in (AUTO, self.name) or str(options.device or "cpu") != "cpu":
            raise DarknetError(f"{file.path} runs in {self.name} on the CPU, in the precision that it was written in")
        if options.precision != "fp32" and options.precision != _precision(file):
            raise DarknetError(f"{file.path} runs in {_precision(file)}, the precision that it was written in")
        if options.calibrate is not None:
            raise DarknetError(f"{file.path} was calibrated when it was written, so leave out {option('calibrate')}")
        self._path = file.path
        try:
            self._session = open_session(OnnxRuntime(), bytes(file.content), "fp32")
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise self._refusal(error) from error

    def forward(self, x: Floats, state: RecurrentState | None = None) -> list[list[Floats]]:
        try:
            outputs = [self._session(np.ascontiguousarray(picture.transpose(2, 0, 1)[None])) for picture in x]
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
            best = scores.max(1)
            is_kept = ~(best <= thresh)  # NaN stays, to be reported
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
