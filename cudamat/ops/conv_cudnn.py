"""Lowers a convolution or one of its gradients to a cuDNN call, with launches around it that adapt our layout.

cuDNN can fuse a bias, an addend and a ReLU. Any other epilogue is a separate launch, and `ChannelSums` are left
unfilled. cuDNN writes only its operands' dtype, so a weight gradient of 16-bit operands is rounded to 16 bits.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops.conv_gemm import Mode, Pass
from cudamat.ops.epilogue import PLAIN, Activation, Epilogue, pointwise
from cudamat.ops.images import Window, images, pixels_of
from cudamat.ops.rearrange import Stacking, stack_frames, unstack_frames
from cudamat.runtime.cudnn import Descriptor
from cudamat.runtime.cudnn_names import CROSS_CORRELATION, PROPAGATE_NAN, Data, Kind, Numerical, Pointwise
from cudamat.runtime.cudnn_plans import Handle, Search, handle_for
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.ranges import ChannelRange

MAX_FUSED, MAX_UNFUSED = 2, 3  # How many of cuDNN's top plans are considered.
MAX_CANDIDATES = MAX_FUSED + MAX_UNFUSED
WORKSPACE_BYTES, WORKSPACE_PER_OPERAND_BYTE = 256 << 20, 4  # Some plans copy their operands into a wider layout.
ALIGNMENT = 16
FIRST_VIRTUAL_ID = 100
DATA = {FLOAT32: Data.FLOAT, FLOAT16: Data.HALF, BFLOAT16: Data.BFLOAT16}
# Like the native kernels, a plan must lower_gemm its operands as they are, and add in float32 in a fixed order.
INEXACT = tuple(note for note in Numerical if note is not Numerical.TENSOR_CORE)
# Each pass's cuDNN operation, and its names for the two operands and the result.
OPERATIONS = {
    Mode.FORWARD: (Kind.OPERATION_CONVOLUTION_FORWARD, ("x", "w", "y")),
    Mode.INPUT_GRADIENT: (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, ("dy", "w", "dx")),
    Mode.WEIGHT_GRADIENT: (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, ("x", "dy", "dw")),
}


class Tensor(NamedTuple):
    """Describes a channels-last tensor whose pixels are `pitch` elements apart."""

    shape: tuple[int, ...]
    pitch: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:3]) * self.pitch * self.dtype.itemsize

    def describe(self, unique_id: int) -> Descriptor:
        samples, height, width, channels = self.shape
        return Descriptor(
            Kind.TENSOR,
            data_type=DATA[self.dtype],
            dimensions=(samples, channels, height, width),
            strides=(height * width * self.pitch, 1, width * self.pitch, self.pitch),
            unique_id=unique_id,
            byte_alignment=ALIGNMENT,
            is_virtual=unique_id >= FIRST_VIRTUAL_ID,
        )


class Problem(NamedTuple):
    """Describes result = a convolution pass over two `factors`, plus any `terms`, optionally followed by a ReLU."""

    mode: Mode
    window: Window
    factors: tuple[Tensor, Tensor]
    result: Tensor
    tf32: bool
    terms: tuple[Tensor, ...] = ()
    has_relu: bool = False

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return *self.factors, *self.terms, self.result

    def operations(self) -> list[Descriptor]:
        first, second, *terms, result = (tensor.describe(number) for number, tensor in enumerate(self.operands, 1))
        steps = [(Pointwise.ADD, {"bdesc": term}) for term in terms] + [(Pointwise.RELU_FWD, {})] * self.has_relu
        unrounded = self.result._replace(dtype=FLOAT32)
        values = [*(unrounded.describe(FIRST_VIRTUAL_ID + number) for number in range(len(steps))), result]
        window = Descriptor(
            Kind.CONVOLUTION,
            comp_type=Data.FLOAT,
            conv_mode=CROSS_CORRELATION,
            spatial_dims=2,
            pre_paddings=self.window.padding,
            post_paddings=self.window.padding_after,
            dilations=self.window.dilation,
            filter_strides=self.window.stride,
        )
        kind, names = OPERATIONS[self.mode]
        tensors = dict(zip(names, (first, second, values[0]), strict=True))
        operations = [Descriptor(kind, **tensors, conv_desc=window, alpha=1.0, beta=0.0)]
        for (mode, term), before, after in zip(steps, values, values[1:], strict=False):
            # The checks for overflow and divergence need a ReLU to propagate NaN.
            nan = {"nan_propagation": PROPAGATE_NAN} if mode is Pointwise.RELU_FWD else {}
            descriptor = Descriptor(Kind.POINTWISE, mode=mode, math_prec=Data.FLOAT, **nan)
            operations.append(
                Descriptor(Kind.OPERATION_POINTWISE, pw_descriptor=descriptor, xdesc=before, ydesc=after, **term)
            )
        return operations


_searches: dict[tuple[Handle, Problem], Search] = {}


def candidates(job: Pass) -> Iterator[list[Launch]]:
    """Yields the launches of each of cuDNN's plans, the best first: at most MAX_CANDIDATES, and maybe none."""
    for lower, problem, limit in ((_fused, _fused_problem(job), MAX_FUSED), (_unfused, _problem(job), MAX_UNFUSED)):
        for rank in range(limit):
            if not (problem and (plan := _search(job, problem).plan(rank))):
                break
            before, operands, after = lower(job, problem)
            launch = plan.launch(operands)
            launch.flops = job.flops
            yield [*before, launch, *after]


def why_unsupported(job: Pass) -> str:
    """Returns why cuDNN has no plan for the pass."""
    return _search(job, _problem(job)).problem


class _Call(NamedTuple):
    before: list[Launch]
    operands: list[Buffer]
    after: list[Launch]


def _search(job: Pass, problem: Problem) -> Search:
    gpu = job.out.device
    assert isinstance(gpu, CudaGpu)
    key = handle_for(gpu), problem
    if key not in _searches:
        name, sizes = f"cudnn_{problem.mode.name.lower()}", [tensor.nbytes for tensor in problem.operands]
        unwanted = (*INEXACT, Numerical.TENSOR_CORE) if job.dtype is FLOAT32 and not problem.tf32 else INEXACT
        max_workspace = WORKSPACE_BYTES + WORKSPACE_PER_OPERAND_BYTE * sum(sizes)
        _searches[key] = Search(key[0], problem.operations(), name, sizes, unwanted, max_workspace)
    return _searches[key]


def _problem(job: Pass) -> Problem:
    """Returns the pass without its epilogue.

    If it has no groups, padding channels count as channels, which is faster.
    """
    x, filters, y = (Tensor(buffer.shape, buffer.pitch, job.dtype) for buffer in (job.x, job.filters, job.y))
    if x.shape[3] == filters.shape[3]:
        x, filters = (tensor._replace(shape=(*tensor.shape[:3], tensor.pitch)) for tensor in (x, filters))
    filters = filters._replace(pitch=filters.shape[3])  # cuDNN accepts only unpadded filters.
    first, second, result = ((x, filters, y), (y, filters, x), (x, y, filters))[job.mode]
    return Problem(job.mode, job.window, (first, second), result, job.tf32)


def _fused_problem(job: Pass) -> Problem | None:
    """Returns the pass with its epilogue, or None if cuDNN cannot fuse the whole epilogue."""
    problem, bias, addend = _problem(job), job.epilogue.bias, job.epilogue.addend
    if job.mode is not Mode.FORWARD or not bias or pixels_of(bias) > 1 or not _can_be_written(job.out, problem.result):
        return None
    has_relu = job.epilogue.activation is Activation.RELU
    fusable = Epilogue(bias=bias, addend=addend, activation=Activation.RELU if has_relu else Activation.LINEAR)
    if job.epilogue.without_sums() != fusable or (addend and addend.shape != job.out.shape):
        return None
    terms = (Tensor(term.shape, term.pitch, job.dtype) for term in (addend, bias) if term)
    return problem._replace(terms=tuple(terms), has_relu=has_relu)


def _can_be_written(out: Buffer, result: Tensor) -> bool:
    """Returns whether cuDNN would fill all of `out`, including its padding."""
    is_whole = not isinstance(out, ChannelRange) and result.shape[3] == out.pitch
    return is_whole and out.dtype is result.dtype


def _fused(job: Pass, problem: Problem) -> _Call:
    (before, factors), bias, addend = _factors(job, problem), job.epilogue.bias, job.epilogue.addend
    assert bias
    if job.dtype is not FLOAT32:  # The fused kernels take the bias in the result's dtype.
        before += pointwise(bias, bias := images(bias.device, bias.shape, job.dtype))
    return _Call(before, [*factors, *filter(None, [addend]), bias, job.out], [])


def _unfused(job: Pass, problem: Problem) -> _Call:
    (before, factors), out, epilogue = _factors(job, problem), job.out, job.epilogue.without_sums()
    if epilogue == PLAIN and _can_be_written(out, problem.result):
        return _Call(before, [*factors, out], [])
    plain = images(out.device, out.shape, job.dtype)
    if problem.result.pitch == plain.pitch:
        return _Call(before, [*factors, plain], pointwise(plain, out, epilogue))
    packed, pixels, stacking = _packing(plain)
    return _Call(before, [*factors, packed], unstack_frames(packed, pixels, stacking) + pointwise(plain, out, epilogue))


def _factors(job: Pass, problem: Problem) -> tuple[list[Launch], list[Buffer]]:
    """Returns the launches that prepare the two factors, and the factors."""
    if job.mode is Mode.WEIGHT_GRADIENT:
        return [], [job.x, job.y]
    image = job.x if job.mode is Mode.FORWARD else job.y
    if problem.factors[1].pitch == job.filters.pitch:
        return [], [image, job.filters]
    packed, pixels, stacking = _packing(job.filters)
    return stack_frames(pixels, packed, stacking), [image, packed]


def _packing(filters: Buffer) -> tuple[Buffer, Buffer, Stacking]:
    """Returns a buffer for the unpadded filters, their pixels as frames, and the stacking that packs those frames."""
    count, channels = pixels_of(filters), filters.shape[3]
    packed = images(filters.device, (1, 1, 1, count * channels), filters.dtype)
    return packed, filters.view((count, 1, 1, channels), filters.pitch), Stacking(count, count)
