"""Chooses the engine that runs each pass of a convolution on a GPU: our kernels, or cuDNN."""

import itertools
from collections.abc import Callable
from enum import Enum

from cudamat.ops.conv_gemm import Mode, Pass
from cudamat.ops.epilogue import ChannelSums, Epilogue
from cudamat.ops.sums import unfused_sums
from cudamat.runtime import tuning
from cudamat.runtime.errors import DeviceError, ShapeError
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import Launch

TUNED_CAPABILITIES = (90,)  # Our kernels are tuned for these, so AUTO does not spend the time to load cuDNN there.

Native = Callable[[Pass], list[Launch]]


class Engine(Enum):
    AUTO = "auto"  # The faster engine inside `tuning.tuned`, and NATIVE outside it.
    NATIVE = "native"
    CUDNN = "cudnn"


def lower(engine: Engine, job: Pass, native: Native) -> list[Launch]:
    """Returns the launches of a pass on `engine`. `native` returns our own kernels' launches for a pass."""
    gpu = job.out.device
    # cuDNN would round to 16 bits what is meant to stay float32.
    is_wide = job.mode is not Mode.WEIGHT_GRADIENT and job.out.dtype is not job.dtype
    if is_wide or job.prologue or job.shortcut:
        launches = []
    elif engine is Engine.CUDNN:
        launches = _by_cudnn(job)
    elif engine is Engine.AUTO and isinstance(gpu, CudaGpu) and _is_worth_comparing(gpu):
        launches = _by_cudnn_if_faster(job, native)
    else:
        launches = []
    for sums in (job.epilogue.sums, job.epilogue.pixel_sums):
        if launches and sums:
            sums.parts = None  # An earlier native lowering may have filled them.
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
        first = _cudnn_candidate(job, 0)
    except DeviceError as error:
        raise DeviceError(f"{str(error).rstrip('.')}. The engine native needs no cuDNN.") from None
    if not first:
        raise ShapeError(
            f"cuDNN cannot run its {job.mode.name.lower().replace('_', ' ')} pass in {job.dtype} on {job.out.device}: "
            f"{conv_cudnn.why_unsupported(job)}. Give it another engine, or use --engine auto."
        )

    def candidate(number: int) -> list[Launch]:
        return _as_timed(job, _cudnn_candidate(job, number))

    chosen = tuning.choose(_tuning_key(Engine.CUDNN, job), conv_cudnn.MAX_CANDIDATES, candidate, tuning.Topic.ENGINES)
    return _cudnn_candidate(job, chosen) or first


def _by_cudnn_if_faster(job: Pass, native: Native) -> list[Launch]:
    """Returns cuDNN's launches, or an empty list if cuDNN is slower or fails."""
    from cudamat.ops import conv_cudnn

    def attempt(number: int) -> list[Launch]:
        try:
            return _cudnn_candidate(job, number)
        except DeviceError:
            return []

    def candidate(number: int) -> list[Launch]:
        if number:
            return _as_timed(job, attempt(number - 1))
        sums = job.epilogue.sums and ChannelSums(job.epilogue.sums.paired)
        launches = native(job._replace(epilogue=job.epilogue._replace(sums=sums)))
        return _as_timed(job, launches, has_summed=bool(sums and sums.parts))

    chosen = tuning.choose(
        _tuning_key(Engine.AUTO, job), 1 + conv_cudnn.MAX_CANDIDATES, candidate, tuning.Topic.ENGINES
    )
    return attempt(chosen - 1) if chosen else []


def _cudnn_candidate(job: Pass, number: int) -> list[Launch]:
    from cudamat.ops import conv_cudnn

    return next(itertools.islice(conv_cudnn.candidates(job), number, None), [])


def _as_timed(job: Pass, launches: list[Launch], has_summed: bool = False) -> list[Launch]:
    """Returns the launches that cost time in each run: without work on fixed weights, but with unfused channel sums."""
    if job.has_fixed_filters:
        fixed = {buffer.memory for buffer in (job.filters, job.epilogue.bias) if buffer}
        launches = [each for each in launches if {b.memory for b in each.reads if b not in each.writes} - fixed]
    if not launches or has_summed or not (sums := job.epilogue.sums):
        return launches
    return [*launches, unfused_sums(job.out, sums)]


def _tuning_key(engine: Engine, job: Pass) -> tuple[object, ...]:
    """Returns everything that the choice depends on. A buffer's repr is its dtype and shape."""
    from cudamat.runtime import cudnn

    gpu, epilogue = job.out.device, job.epilogue
    assert isinstance(gpu, CudaGpu)
    epilogue_key = epilogue.constants(job.out), epilogue.sums and bool(epilogue.sums.paired)
    return engine, cudnn.version(), gpu.chip, gpu.forced_tier, job._replace(epilogue=Epilogue()), epilogue_key
