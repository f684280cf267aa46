"""A GPU that computes on the CPU, so that the code for CUDA and MPS runs unchanged on any machine.

Its tensors are ordinary ones whose storage carries a mark. A torch function mode makes them report the device, and
makes the copies. A dispatch mode sees every operation, those of the backward pass too: it passes the mark on, refuses
mixed devices, counts what would make the host wait, and records CUDA graphs. The few functions of `torch.cuda` that
the package calls are replaced. What it cannot show is speed, and whatever real kernels and drivers do.
"""

import threading
import uuid
import warnings
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # on import it keeps references to functions of torch.cuda, which must be the real ones
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CONVOLUTIONS = {"convolution", "conv2d"}  # inference mode leaves conv2d whole
_READS_VALUES = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
_SHAPE_FOLLOWS_VALUES = {"nonzero", "nonzero_numpy", "masked_select", "bincount", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class SimulatedGpu:
    """Within `with`, the machine has one such device. `counts` has the uploads, downloads, waits and graph replays.

    Faults are injected through the attributes:

    - `kernel(name, args, result)` sees each operation on the device, and gives its result or raises.
    - `most_pictures` is the largest batch that a convolution has memory for.
    - `can_capture` is whether CUDA graphs can be recorded.
    """

    def __init__(self, kind="cuda"):
        self.kind, self.name = kind, f"Simulated {uuid.uuid4()}"  # no proof of another one counts for it
        self.device = torch.device(kind, 0)
        self.counts, self.graphs = Counter(), weakref.WeakSet()
        self.kernel = lambda name, args, result: result
        self.most_pictures, self.can_capture, self.capability = float("inf"), True, (9, 0)
        self.capturing = None  # the graph that is being recorded, of which a process may have one
        self.thread = _ThreadState()

    def __enter__(self):
        self._stack = ExitStack()
        self._stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument is set")  # DataLoader asks torch's C++ for a GPU
        for target, replacement in self._replacements().items():
            self._stack.enter_context(patch(target, replacement))
        self._stack.enter_context(self._modes())
        return self

    def __exit__(self, *_):
        self._stack.close()

    @contextmanager
    def _modes(self):
        with _Functions(self), _Operations(self):
            yield

    def count(self, event=None, *, waits):
        if waits and self.capturing and self.capturing.thread is threading.current_thread():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.counts.update([event] * bool(event) + ["waits"] * waits)

    def _replacements(self):
        gpu, start_thread, autocast = self, threading.Thread._bootstrap_inner, torch.autocast

        def in_the_modes(thread):  # a mode holds for one thread only
            with self._modes():
                start_thread(thread)

        class Autocast(autocast):
            def __init__(self, device_type, *args, **kwargs):
                autocast.__init__(self, "cpu" if device_type == gpu.kind else device_type, *args, **kwargs)

        def synchronize(*_):
            if self.capturing:
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
            self.count(waits=True)

        def nothing(*_):
            pass

        stream = SimpleNamespace(wait_stream=nothing, wait_event=nothing)
        return {
            "threading.Thread._bootstrap_inner": in_the_modes,
            "darknet_py.engines.choice.may_have_gpu": lambda: True,
            "darknet_py.base.machine.may_have_gpu": lambda: True,
            "platform.platform": lambda: self.name if self.kind == "mps" else "Simulated",
            "torch.autocast": Autocast,
            "torch.accelerator.synchronize": synchronize,
            "torch.backends.mps.is_available": lambda: self.kind == "mps",
            "torch.mps.get_rng_state": lambda *_: None,
            "torch.mps.set_rng_state": nothing,
            "torch.cuda.is_available": lambda: self.kind == "cuda",
            "torch.cuda.device_count": lambda: int(self.kind == "cuda"),
            "torch.cuda.get_device_name": lambda *_: self.name,
            "torch.cuda.get_device_capability": lambda *_: self.capability,
            "torch.cuda.get_rng_state": lambda *_: None,
            "torch.cuda.set_rng_state": nothing,
            "torch.cuda.set_device": nothing,
            "torch.cuda.current_device": lambda: 0,
            "torch.cuda.device": nullcontext,
            "torch.cuda.stream": nullcontext,
            "torch.cuda.Stream": lambda *_: stream,
            "torch.cuda.current_stream": lambda *_: stream,
            "torch.cuda.Event": lambda: SimpleNamespace(record=nothing),
            "torch.cuda.CUDAGraph": lambda: _Graph(self),
            "torch.cuda.graph": lambda graph, pool=None, **_: graph.capturing(pool),
        }


class _ThreadState(threading.local):
    makes_device_tensors = None  # set while a torch function runs: whether its new tensors belong on the device


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_on_the_simulated_gpu")


def _mark(results, inputs):
    """Put the new tensors among the results on the device. A view stays where its base is."""
    with torch._C.DisableTorchFunction():
        old = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in _tensors(results)):
            if id(storage) not in old:
                storage.is_on_the_simulated_gpu = True


class _Functions(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), function.__name__
        if name == "__get__":
            faked = {"device": gpu.device, "is_cpu": False, f"is_{gpu.kind}": True}
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in faked and is_on_device(args[0]):
                return faked[attribute]
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._moved(*args, **kwargs) if name == "to" else self._moved(args[0], name)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)

        inputs = _tensors((args, kwargs))
        is_for_device = any(map(is_on_device, inputs))
        if is_for_device and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {gpu.device} device type tensor to numpy")
        if is_for_device and name == "tolist":
            gpu.count("downloads", waits=True)
        if kwargs.get("device") is not None:
            is_for_device = torch.device(kwargs["device"]).type == gpu.kind
            kwargs["device"] = "cpu" if is_for_device else kwargs["device"]
        with self._making_tensors(is_for_device):
            result = function(*args, **kwargs)
        if is_for_device and name != "__get__":
            _mark(result, inputs)
            if name in ("tensor", "new_tensor") and not result.dim():  # larger ones are counted as operations
                gpu.count("uploads", waits=True)
        return result

    def _moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        was_on_device = is_on_device(tensor)
        if args and isinstance(args[0], Tensor) and is_on_device(args[0]):
            device = self.gpu.device
        will_be = was_on_device if device is None else device.type == self.gpu.kind
        if will_be != was_on_device:
            self.gpu.count("uploads" if will_be else "downloads", waits=not non_blocking)
        with self._making_tensors(will_be):
            copy = copy or will_be != was_on_device
            return tensor.to(
                None if will_be else device, dtype, copy=copy, memory_format=layout or torch.preserve_format
            )

    @contextmanager
    def _making_tensors(self, on_device):
        self.gpu.thread.makes_device_tensors = on_device
        try:
            yield
        finally:
            self.gpu.thread.makes_device_tensors = None


class _Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        gpu, name, inputs = self.gpu, operation.overloadpacket.__name__, _tensors((args, kwargs))
        is_for_device = gpu.thread.makes_device_tensors
        if not (any(map(is_on_device, inputs)) if is_for_device is None else is_for_device):
            return operation(*args, **kwargs)
        if name == "lift_fresh" and args[0].dim():  # a tensor that was made of a Python list
            gpu.count("uploads", waits=True)
            _mark(args[0], [])
        self._check(name, args, inputs)
        if name in CONVOLUTIONS:
            args = self._for_convolution(*args)
        result = gpu.kernel(name, args, operation(*args, **kwargs))
        _mark(result, inputs)
        if gpu.capturing and gpu.capturing.thread is threading.current_thread():
            gpu.capturing.steps.append((operation, args, kwargs, result))
        return result

    def _check(self, name, args, inputs):
        on_host = [tensor for tensor in inputs if tensor.dim() and not is_on_device(tensor)]
        if on_host and any(map(is_on_device, inputs)):
            if name != "copy_" and not (name in _INDEXING and is_on_device(args[0])):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} has one on the CPU")
            self.gpu.count("uploads" if is_on_device(args[0]) else "downloads", waits=True)
        is_masked = name in _INDEXING and any(index.dtype == torch.bool for index in _tensors(args[1]))
        if any(map(is_on_device, inputs)) and (is_masked or name in _READS_VALUES | _SHAPE_FOLLOWS_VALUES):
            self.gpu.count(waits=True)

    def _for_convolution(self, x, weight, *rest):
        if len(x) > self.gpu.most_pictures:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if self.gpu.kind == "cuda" and x.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32":
            weight = (weight.view(torch.int32) & -(2**13)).view(torch.float32)  # TF32 keeps 10 of the 23 bits
            _mark(weight, [])
        return x, weight, *rest


class _Graph:
    """Like a real one, it computes nothing until it is replayed, and may write over the other graphs of its pool."""

    def __init__(self, gpu):
        self.gpu, self.steps, self.thread = gpu, [], threading.current_thread()

    @contextmanager
    def capturing(self, pool):
        if self.gpu.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.gpu.capturing, self._pool = self, pool or object()
        try:
            yield
        finally:
            self.gpu.capturing = None
        if not self.gpu.can_capture:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.gpu.graphs.add(self)
        self._spoil()

    def pool(self):
        return self._pool

    def replay(self):
        self.gpu.counts["replays"] += 1
        for other in list(self.gpu.graphs):
            if other.pool() is self._pool:
                other._spoil()
        for operation, args, kwargs, result in self.steps:
            again = operation(*args, **kwargs)
            for recorded, new in zip(_tensors(result), _tensors(again), strict=True):
                if recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)

    def _spoil(self):
        for _, args, _, result in self.steps:
            read = {tensor.untyped_storage().data_ptr() for tensor in _tensors(args)}
            for tensor in _tensors(result):
                if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in read:
                    tensor.fill_(torch.nan)
