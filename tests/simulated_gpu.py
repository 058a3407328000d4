"""Mocks GPUs for the cuDNN engine's host code: one that only plans, and one that computes in NumPy."""

import contextlib
import ctypes
import itertools
import re
import threading
from types import SimpleNamespace

import numpy as np
from cudnn_stand_in import OWN_STREAM, StandIn, memory_at

from cudamat.ops import conv_cudnn
from cudamat.ops.epilogue import Activation
from cudamat.runtime import async_uploads as async_uploads
from cudamat.runtime import cudnn, graphs, tuning
from cudamat.runtime.chips import KNOWN_CHIPS
from cudamat.runtime.gpu import CudaGpu, DescribedGpu, Gpu
from cudamat.runtime.launch import LibraryLaunch

ALIGNMENT = 256


class PlanningGpu(DescribedGpu, CudaGpu):
    """Plans without running anything. `seconds(launches)` gives their time, and `timed` lists what was timed."""

    def __init__(self, architecture):
        Gpu.__init__(self, KNOWN_CHIPS[architecture])
        self._addresses, self.stream, self.capture_lock = (
            itertools.count(1 << 40, 1 << 40),
            OWN_STREAM,
            threading.RLock(),
        )
        self.context, self.seconds, self.timed = contextlib.nullcontext(), len, []

    def load(self, kernels):
        pass

    def time_launches(self, launches):
        self.timed.append(launches)
        return self.seconds(launches)

    def graph_of(self, launches):
        return lambda: None


class SimulatedGpu(PlanningGpu):
    """Runs the mock cuDNN and the two kernels that accompany it, on host memory that starts as NaN."""

    def __init__(self, architecture, library):
        super().__init__(architecture)
        self.library, self._blocks, self._streams = library, {}, itertools.count(OWN_STREAM + 1)

    def reserve(self, nbytes):
        block = np.full(nbytes + ALIGNMENT, 0xFF, np.uint8)
        self._blocks[address := -(-block.ctypes.data // ALIGNMENT) * ALIGNMENT] = block
        return address

    def release(self, address):
        del self._blocks[address]

    def clear(self, address, nbytes):
        ctypes.memset(address, 0, nbytes)

    def copy_in(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def copy_out(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def graph_of(self, launches):
        works = []
        for launch in launches:
            if isinstance(launch, LibraryLaunch):
                stream, used = next(self._streams), self.pool.used
                self.library.captures[stream] = works
                try:
                    launch.play(stream)
                finally:
                    del self.library.captures[stream]
                assert self.pool.used == used, "memory was allocated during a capture"
            else:
                works.append(lambda launch=launch: _run_kernel(launch))
        return lambda: [work() for work in works]


def isolate(monkeypatch):
    """Lets programs be built on these GPUs, and forgets all earlier plans and choices."""
    monkeypatch.setattr(graphs, "graph_of_launches", lambda gpu, launches, waits: gpu.graph_of(launches))
    monkeypatch.setattr(async_uploads, "CudaGpu", SimpleNamespace)  # This makes data skip the pinned upload path.
    monkeypatch.setattr(conv_cudnn, "_searches", {})
    monkeypatch.setattr(tuning, "_decided", {})


def simulated_gpu(monkeypatch, architecture="sm_80"):
    """Returns a simulated GPU whose `library` is the mock cuDNN."""
    isolate(monkeypatch)
    library = StandIn()
    monkeypatch.setattr(cudnn, "_load", lambda: library)
    return SimulatedGpu(architecture, library)


def name_of(launch):
    return launch.function.__name__ if isinstance(launch, LibraryLaunch) else launch.kernel.name


def _run_kernel(launch):
    declared = re.findall(r"constexpr \w+ (\w+) = (.*);", launch.kernel.source)
    c = SimpleNamespace(**{k: v == "true" if v.isalpha() else float(v) if "." in v else int(v) for k, v in declared})
    assert launch.kernel.name in ("pointwise", "rearrange"), f"{launch.kernel.name} needs a real GPU"
    x, *_, epilogue = launch.arguments
    if launch.kernel.name == "pointwise":
        return _write(c, _pixels(x, c.OUT_PITCH, c.PIXELS), *epilogue)
    assert c.H == c.W == c.STACKS == 1 and c.FRAMES == c.SIZE
    values = np.zeros((c.PIXELS, c.OUT_PITCH))
    source = _pixels(x, c.PITCH, 1)[:, : c.SIZE * c.RUN] if c.MOVE else _pixels(x, c.PITCH, c.SIZE)[:, : c.RUN]
    values[:, : c.OUT_CHANNELS] = source.reshape(c.PIXELS, c.OUT_CHANNELS)
    return _write(c, values, *epilogue)


def _pixels(buffer, pitch, count):
    assert count * pitch <= buffer.length
    stored = memory_at(buffer.address, count * pitch, buffer.dtype.storage)
    with np.errstate(invalid="ignore"):
        return buffer.dtype.decode(stored).astype(np.float64).reshape(count, pitch)


def _write(c, values, out, bias, multiplier, addend, residual, backward, table, step, key):
    """Emulates `epilogue.cuh`, with ReLU as the only activation."""
    assert {c.ACTIVATION, c.BACKWARD_ACTIVATION} <= {Activation.LINEAR, Activation.RELU}
    assert not (multiplier or residual or table)
    count, pitch = values.shape
    values = c.SCALE * values
    if bias:
        values += np.tile(_pixels(bias, pitch, c.BIAS_PIXELS), (count // c.BIAS_PIXELS, 1))
    if addend:
        values += _pixels(addend, pitch, count)
    if c.ACTIVATION:
        values = np.maximum(values, 0)
    if step:
        values *= c.DROP_SCALE * (np.random.default_rng(key).integers(1 << 16, size=values.shape) >= c.DROP_THRESHOLD)
    if backward:
        is_open = (
            np.unpackbits(backward.download(), 1, bitorder="little")
            if c.HAS_RELU_MASK
            else _pixels(backward, pitch, count) > 0
        )
        values = np.where(is_open, values / c.BACKWARD_KEEP_PROB, 0)
    values[:, c.OUT_CHANNELS :] = 0
    flat = memory_at(out.address, (count - 1) * c.OUT_STRIDE + pitch, out.dtype.storage)
    strides = c.OUT_STRIDE * flat.itemsize, flat.itemsize
    np.lib.stride_tricks.as_strided(flat, values.shape, strides)[...] = out.dtype.encode(values)
