"""Chooses what runs each pass of a convolution on a GPU: our kernels, or cuDNN."""

import itertools
from collections.abc import Callable
from enum import Enum

from cudamat.ops.conv_gemm import Mode, Pass
from cudamat.ops.epilogue import ChannelSums, Epilogue
from cudamat.ops.sums import sums_apart
from cudamat.runtime import tuning
from cudamat.runtime.errors import DeviceError, ShapeError
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import Launch

TUNED_CAPABILITIES = (90,)  # our kernels are fitted to these, so AUTO does not spend the time to load cuDNN there

Native = Callable[[Pass], list[Launch]]


class Engine(Enum):
    AUTO = "auto"  # inside `tuning.tuned`, whichever is faster; and else NATIVE
    NATIVE = "native"
    CUDNN = "cudnn"


def lower(engine: Engine, job: Pass, native: Native) -> list[Launch]:
    """`native` gives our own launches for a job."""
    gpu = job.out.device
    # cuDNN would round to 16 bits what is meant to stay float32.
    is_wide = job.mode is not Mode.WEIGHT_GRADIENT and job.out.dtype is not job.dtype
    if engine is Engine.CUDNN and not is_wide:
        launches = _by_cudnn(job)
    elif engine is Engine.AUTO and not is_wide and isinstance(gpu, CudaGpu) and _is_worth_comparing(gpu):
        launches = _by_cudnn_if_faster(job, native)
    else:
        launches = []
    if launches and job.epilogue.sums:
        job.epilogue.sums.parts = None  # an earlier, native lowering may have filled them
    return launches or native(job)


def _is_worth_comparing(gpu: CudaGpu) -> bool:
    if gpu.chip.capability in TUNED_CAPABILITIES or not tuning.is_timing(tuning.Topic.ENGINES):
        return False
    from cudamat.runtime import cudnn

    return cudnn.is_installed()


def _by_cudnn(job: Pass) -> list[Launch]:
    from cudamat.ops import conv_cudnn

    if not isinstance(job.out.device, CudaGpu):
        raise DeviceError(f"cuDNN cannot run on {job.out.device}.")
    try:
        first = _cudnn_way(job, 0)
    except DeviceError as error:
        raise DeviceError(f"{str(error).rstrip('.')}. The engine native needs no cuDNN.") from None
    if not first:
        raise ShapeError(
            f"cuDNN cannot run its {job.mode.name.lower().replace('_', ' ')} pass in {job.dtype} on {job.out.device}: "
            f"{conv_cudnn.why_no_way(job)}. Give it another engine, or use --engine auto."
        )

    def way(number: int) -> list[Launch]:
        return _as_timed(job, _cudnn_way(job, number))

    chosen = tuning.choose(_identity(Engine.CUDNN, job), conv_cudnn.MOST_WAYS, way, tuning.Topic.ENGINES)
    return _cudnn_way(job, chosen) or first


def _by_cudnn_if_faster(job: Pass, native: Native) -> list[Launch]:
    """No launches if it is slower, or fails."""
    from cudamat.ops import conv_cudnn

    def attempt(number: int) -> list[Launch]:
        try:
            return _cudnn_way(job, number)
        except DeviceError:
            return []

    def way(number: int) -> list[Launch]:
        if number:
            return _as_timed(job, attempt(number - 1))
        sums = job.epilogue.sums and ChannelSums(job.epilogue.sums.paired)
        launches = native(job._replace(epilogue=job.epilogue._replace(sums=sums)))
        return _as_timed(job, launches, has_summed=bool(sums and sums.parts))

    chosen = tuning.choose(_identity(Engine.AUTO, job), 1 + conv_cudnn.MOST_WAYS, way, tuning.Topic.ENGINES)
    return attempt(chosen - 1) if chosen else []


def _cudnn_way(job: Pass, number: int) -> list[Launch]:
    from cudamat.ops import conv_cudnn

    return next(itertools.islice(conv_cudnn.ways(job), number, None), [])


def _as_timed(job: Pass, launches: list[Launch], has_summed: bool = False) -> list[Launch]:
    """What a way costs at each run: less what it does to fixed weights, and plus the sums that it leaves to others."""
    if job.has_fixed_filters:
        fixed = {buffer.memory for buffer in (job.filters, job.epilogue.bias) if buffer}
        launches = [each for each in launches if {b.memory for b in each.reads if b not in each.writes} - fixed]
    if not launches or has_summed or not (sums := job.epilogue.sums):
        return launches
    return [*launches, sums_apart(job.out, sums)]


def _identity(engine: Engine, job: Pass) -> tuple[object, ...]:
    """All that the choice depends on. A buffer's repr is its type and shape."""
    from cudamat.runtime import cudnn

    gpu, epilogue = job.out.device, job.epilogue
    assert isinstance(gpu, CudaGpu)
    ending = epilogue.constants(job.out), epilogue.sums and bool(epilogue.sums.paired)
    return engine, cudnn.version(), gpu.chip, gpu.forced_tier, job._replace(epilogue=Epilogue()), ending
