"""What the runtime raises. `CUDAMatException` is the base, as programs written for cudamat expect."""


class CUDAMatException(Exception):
    """Any failure of a matrix operation or of the device under it."""


class DeviceError(CUDAMatException):
    """A device that cannot be used, or a CUDA call that failed."""

    last_cuda_error = "no error"


class ExhaustedError(DeviceError):
    """A CUDA call that found no memory for its own needs."""


class OldGpuError(DeviceError):
    """A GPU that our kernels cannot run on."""


class CompileError(CUDAMatException):
    """NVRTC refused a kernel."""


class OutOfMemoryError(CUDAMatException, MemoryError):
    """An allocation that failed even after the pool gave up its cache."""


class CaptureError(CUDAMatException):
    """Something that cannot be recorded, or a capture used out of turn."""


class ShapeError(CUDAMatException, ValueError):
    """Operands that do not fit an op, or each other."""
