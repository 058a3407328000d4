"""Defines the runtime's exceptions. Their base is `CUDAMatException`, as programs for upstream cudamat expect."""


class CUDAMatException(Exception):
    """Reports any failure of a matrix operation or of its device."""


class DeviceError(CUDAMatException):
    """Reports a device that cannot be used, or a CUDA call that failed."""

    last_cuda_error = "no error"


class DriverOutOfMemoryError(DeviceError):
    """Reports that a CUDA call ran out of memory for the driver's own needs."""


class OldGpuError(DeviceError):
    """Reports a GPU that is too old for our kernels."""


class ForkError(DeviceError):
    """Reports the use of a GPU in a process that was forked after CUDA had been initialized."""


class CompileError(CUDAMatException):
    """Reports that NVRTC could not compile a kernel."""


class OutOfMemoryError(CUDAMatException, MemoryError):
    """Reports an allocation that failed even after the pool released its cache."""


class CaptureError(CUDAMatException):
    """Reports an operation that cannot be captured, or a capture that is used out of order."""


class ShapeError(CUDAMatException, ValueError):
    """Reports operands that do not fit an op, or each other."""
