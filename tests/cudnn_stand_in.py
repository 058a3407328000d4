"""Mocks cuDNN's graph API in NumPy, on host memory. It rejects what the library rejects, and respects strides.

Each of its engines goes wrong as its notes say, so that results tell if the wrong one was taken.
"""

import ctypes
import itertools
from typing import NamedTuple

import numpy as np

from cudamat.runtime.cudnn_names import ATTRIBUTES, Behavior, Heuristic, Kind, Numerical, Pointwise, Type
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

BAD_PARAM, NOT_SUPPORTED, EXECUTION_FAILED = 2000, 3000, 5000
OWN_STREAM, HANDLE = 1, 7
DTYPES = {0: FLOAT32, 2: FLOAT16, 9: BFLOAT16}
NAMES = {number: (name, value_type) for name, (number, value_type) in ATTRIBUTES.items()}
# What each operation calls the image, the filters and the result, or their gradients; and which of those it writes.
ROLES = {
    Kind.OPERATION_CONVOLUTION_FORWARD: ("FORWARD", ("X", "W", "Y"), 2),
    Kind.OPERATION_CONVOLUTION_BACKWARD_DATA: ("BWD_DATA", ("DX", "W", "DY"), 0),
    Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER: ("BWD_FILTER", ("X", "DW", "DY"), 1),
}


class Offer(NamedTuple):
    notes: tuple = ()
    behaviors: tuple = ()
    workspace: int = 0
    fails_in: str = ""  # "plan", "run" or "capture"


OFFERS = [
    *(Offer((note,)) for note in Numerical if note is not Numerical.TENSOR_CORE),
    Offer(behaviors=(Behavior.RUNTIME_COMPILATION,)),
    Offer(workspace=1 << 45),
    *(Offer(fails_in=stage) for stage in ("plan", "run", "capture")),
    Offer((Numerical.TENSOR_CORE,), workspace=131),
    Offer(workspace=70_001),
    Offer(),
]


class Refusal(Exception):
    pass


def require(condition, reason, status=BAD_PARAM):
    if not condition:
        raise Refusal(status, reason)


def memory_at(address, count, storage):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(storage).itemsize)).from_address(address), storage)


def _with_status(method):
    def function(self, *arguments):
        try:
            require(method.__name__ not in self.broken, "it was told to fail", EXECUTION_FAILED)
            method(self, *arguments)
        except Refusal as refusal:
            status, self.reason = refusal.args
            return status
        return 0

    return function


class Described(dict):
    """Holds a descriptor's attributes by name, each as a list."""

    def __init__(self, kind):
        self.kind, self.is_final, self.is_destroyed, self.offer = kind, False, False, None

    def one(self, name):
        require(len(self.get(name, ())) == 1, f"{name} is not set")
        value = self[name][0]
        assert not getattr(value, "is_destroyed", False), f"{name} is used after it was destroyed"
        return value


class StandIn:
    """Mocks the library.

    `offers` has its engines by heuristic, `broken` the failing functions, `captures` work by stream.
    """

    def __init__(self):
        self.offers = {Heuristic.A: OFFERS, Heuristic.FALLBACK: [Offer()]}
        self.broken, self.can_fuse, self.version, self.reason = set(), True, 91901, ""
        self.captures, self.stream, self.handles, self.executions = {}, 0, 0, 0
        self._described, self._addresses = {}, itertools.count(1000)

    def cudnnGetVersion(self):
        return self.version

    def cudnnGetErrorString(self, status):
        return f"CUDNN_STATUS_{status}".encode()

    def cudnnGetLastErrorString(self, message, size):
        message.value = self.reason.encode()[: size - 1]

    @_with_status
    def cudnnCreate(self, handle):
        handle.contents.value, self.handles = HANDLE, self.handles + 1

    @_with_status
    def cudnnSetStream(self, handle, stream):
        require(handle == HANDLE, "no handle")
        assert self.stream in (0, OWN_STREAM, *self.captures), "the handle was left with a destroyed stream"
        self.stream = stream

    @_with_status
    def cudnnBackendCreateDescriptor(self, kind, created):
        created.contents.value = address = next(self._addresses)
        self._described[address] = Described(Kind(kind))

    @_with_status
    def cudnnBackendDestroyDescriptor(self, address):
        self._described.pop(address).is_destroyed = True

    @_with_status
    def cudnnBackendSetAttribute(self, address, number, value_type, count, array):
        described, (name, wanted), values = self._described[address], NAMES[number], array[:count]
        require(value_type == wanted and not described.is_final, f"{name} cannot be set so")
        if value_type == Type.BACKEND_DESCRIPTOR:
            values = [self._described[value] for value in values]
            require(all(value.is_final for value in values), f"{name} is not finalised")
        described[name] = values

    @_with_status
    def cudnnBackendFinalize(self, address):
        described = self._described[address]
        if described.kind in ROLES:
            _check_convolution(described)
        elif described.kind is Kind.OPERATIONGRAPH:
            require(described.one("OPERATIONGRAPH_HANDLE") == HANDLE, "no handle")
        elif described.kind is Kind.EXECUTION_PLAN:
            require(described.one("EXECUTION_PLAN_HANDLE") == HANDLE, "no handle")
            described.offer = described.one("EXECUTION_PLAN_ENGINE_CONFIG").offer
            require(described.offer.fails_in != "plan", "this engine has no such kernel", NOT_SUPPORTED)
        described.is_final = True

    @_with_status
    def cudnnBackendGetAttribute(self, address, number, value_type, room, count, array):
        described, (name, wanted) = self._described[address], NAMES[number]
        require(value_type == wanted and described.is_final, f"{name} cannot be read so")
        if name == "ENGINEHEUR_RESULTS":
            graph = described.one("ENGINEHEUR_OPERATION_GRAPH")
            values = self.offers[described.one("ENGINEHEUR_MODE")] if self._supports(graph) else []
        elif name == "ENGINECFG_ENGINE":
            values = [described.offer]
        elif name == "EXECUTION_PLAN_WORKSPACE_SIZE":
            values = [described.offer.workspace]
        else:
            values = described.offer.notes if name == "ENGINE_NUMERICAL_NOTE" else described.offer.behaviors
        count.contents.value = min(len(values), room) if room else len(values) + 2 * (name == "ENGINEHEUR_RESULTS")
        for place, value in enumerate(values[:room]):
            if value_type == Type.BACKEND_DESCRIPTOR:
                filled = self._described[array[place]]
                filled.offer, filled.is_final, filled["from"] = value, True, [described]
            else:
                array[place] = value

    @_with_status
    def cudnnBackendExecute(self, handle, plan, pack):
        plan, pack = self._described[plan], self._described[pack]
        require(handle == HANDLE and plan.is_final and pack.is_final, "it is not ready")
        is_captured = self.stream in self.captures
        failures = ("run", "capture") if is_captured else ("run",)
        require(plan.offer.fails_in not in failures, "this engine cannot be launched", EXECUTION_FAILED)
        graph = plan.one("EXECUTION_PLAN_ENGINE_CONFIG").one("from").one("ENGINEHEUR_OPERATION_GRAPH")
        pointers = dict(zip(pack["VARIANT_PACK_UNIQUE_IDS"], pack["VARIANT_PACK_DATA_POINTERS"], strict=True))
        workspace = pack.one("VARIANT_PACK_WORKSPACE")
        require(workspace or not plan.offer.workspace, "no workspace")
        self.executions += 1

        def work():
            if plan.offer.workspace:
                memory_at(workspace, plan.offer.workspace, np.uint8)[:] = 0xFF
            _run(graph["OPERATIONGRAPH_OPS"], pointers, plan.offer)

        self.captures[self.stream].append(work) if is_captured else work()

    def _supports(self, graph):
        """Returns whether all tensors in memory have one dtype, and at most a ReLU follows a forward pass's sums."""
        first, *others = operations = graph["OPERATIONGRAPH_OPS"]
        tensors = [v for op in operations for (v, *_) in op.values() if getattr(v, "kind", None) is Kind.TENSOR]
        if len({tensor.one("TENSOR_DATA_TYPE") for tensor in tensors if not tensor.one("TENSOR_IS_VIRTUAL")}) > 1:
            return False
        return not others or (self.can_fuse and first.kind is Kind.OPERATION_CONVOLUTION_FORWARD)


def _parts(operation):
    """Returns the three tensors, the index of the written one, and the window's paddings, strides and dilations."""
    prefix, roles, written = ROLES[operation.kind]
    *tensors, window, alpha, beta = (
        operation.one(f"OPERATION_CONVOLUTION_{prefix}_{name}") for name in (*roles, "CONV_DESC", "ALPHA", "BETA")
    )
    settings = [window.one(f"CONVOLUTION_{name}") for name in ("COMP_TYPE", "CONV_MODE", "SPATIAL_DIMS")]
    assert (alpha, beta, *settings) == (1, 0, 0, 1, 2)
    names = "PRE_PADDINGS", "POST_PADDINGS", "FILTER_STRIDES", "DILATIONS"
    return tensors, written, [np.array(window[f"CONVOLUTION_{name}"]) for name in names]


def _check_convolution(operation):
    tensors, _, (before, after, stride, dilation) = _parts(operation)
    x, w, y = (np.array(tensor["TENSOR_DIMENSIONS"]) for tensor in tensors)
    require((w - 1) @ tensors[1]["TENSOR_STRIDES"] + 1 == w.prod(), "the filters are not packed")
    require(x[1] % w[1] == 0 and w[0] % (x[1] // w[1]) == 0, "the groups are not equal")
    positions = 1 + (x[2:] + before + after - dilation * (w[2:] - 1) - 1) // stride
    require(y.tolist() == [x[0], w[0], *positions], "the result has another shape")


def _run(operations, pointers, offer):
    virtual, unused = {}, set(pointers)

    def stored(tensor):
        dtype, unique_id = DTYPES[tensor.one("TENSOR_DATA_TYPE")], tensor.one("TENSOR_UNIQUE_ID")
        shape, strides = np.array(tensor["TENSOR_DIMENSIONS"]), np.array(tensor["TENSOR_STRIDES"])
        assert pointers[unique_id] % tensor.one("TENSOR_BYTE_ALIGNMENT") == 0
        unused.discard(unique_id)
        flat = memory_at(pointers[unique_id], int((shape - 1) @ strides + 1), dtype.storage)
        return dtype, np.lib.stride_tricks.as_strided(flat, shape, strides * dtype.itemsize)

    def read(tensor):
        if tensor.one("TENSOR_IS_VIRTUAL"):
            return virtual[tensor.one("TENSOR_UNIQUE_ID")]
        dtype, view = stored(tensor)
        if dtype is FLOAT32 and Numerical.TENSOR_CORE in offer.notes and tensor["TENSOR_UNIQUE_ID"][0] <= 2:
            view = (view.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return dtype.decode(view).astype(np.float64)

    def write(tensor, values):
        if tensor.one("TENSOR_IS_VIRTUAL"):
            virtual[tensor.one("TENSOR_UNIQUE_ID")] = values
        else:
            dtype, view = stored(tensor)
            view[...] = dtype.encode(values)

    tensors, written, window = _parts(operations[0])
    arrays = [np.zeros(t["TENSOR_DIMENSIONS"]) if place == written else read(t) for place, t in enumerate(tensors)]
    is_inexact = set(offer.notes) - {Numerical.TENSOR_CORE} or offer.behaviors
    write(tensors[written], _convolve(*arrays, written, *window) * (1.1 if is_inexact else 1))
    for operation in operations[1:]:
        x, y, how = (operation.one(f"OPERATION_POINTWISE_{name}") for name in ("XDESC", "YDESC", "PW_DESCRIPTOR"))
        if Pointwise(how.one("POINTWISE_MODE")) is Pointwise.ADD:
            write(y, read(x) + read(operation.one("OPERATION_POINTWISE_BDESC")))
        else:
            write(y, (np.maximum if how.one("POINTWISE_NAN_PROPAGATION") else np.fmax)(read(x), 0))
    assert not unused


def _convolve(x, w, y, written, before, after, stride, dilation):
    """Returns the NCHW tensor at the index `written`, which is passed in as zeros."""
    groups, (height, width) = x.shape[1] // w.shape[1], x.shape[2:]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    xs, ys = (array.reshape(len(array), groups, -1, *array.shape[2:]) for array in (padded, y))
    ws = w.reshape(groups, -1, *w.shape[1:])
    for r, s in np.ndindex(w.shape[2:]):
        met = xs[..., r * dilation[0] :: stride[0], s * dilation[1] :: stride[1]][..., : y.shape[2], : y.shape[3]]
        if written == 0:
            met += np.einsum("ngkpq,gkc->ngcpq", ys, ws[..., r, s], optimize=True)
        elif written == 1:
            ws[..., r, s] = np.einsum("ngkpq,ngcpq->gkc", ys, met, optimize=True)
        else:
            ys += np.einsum("ngcpq,gkc->ngkpq", met, ws[..., r, s], optimize=True)
    dx = xs.reshape(padded.shape)[:, :, before[0] : before[0] + height, before[1] : before[1] + width]
    return (dx, ws.reshape(w.shape), ys.reshape(y.shape))[written]
