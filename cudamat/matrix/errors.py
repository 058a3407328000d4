"""Builds upstream cudamat's exceptions from their error codes."""

from cudamat.runtime.errors import CUDAMatException, DeviceError

DIMENSIONS, TRANSPOSED, TRANSPOSEDNESS, NOT_ON_DEVICE, UNSUPPORTED = -1, -5, -7, -8, -9

_MESSAGES = {
    DIMENSIONS: "Incompatible matrix dimensions.",
    -2: "CUBLAS error.",
    -4: "Operation not supported on views.",
    TRANSPOSED: "Operation not supported on transposed matrices.",
    TRANSPOSEDNESS: "Incompatible transposedness.",
    NOT_ON_DEVICE: "Matrix is not in device memory.",
    UNSUPPORTED: "Operation not supported.",
}


def generate_exception(err_code: int) -> CUDAMatException:
    """Returns the exception for one of upstream cudamat's error codes. These ones are raised here:

    - -1, "Incompatible matrix dimensions.": shapes disagree, or a slice is empty or out of range. The shapes are in a
      note, which tracebacks show.
    - -3, "CUDA error: ...": a driver call failed, or the device cannot be used.
    - -5, "Operation not supported on transposed matrices.": an operation along an axis followed `set_trans(True)`.
    - -7, "Incompatible transposedness.": only some operands of an elementwise operation had `set_trans(True)`.
    - -8, "Matrix is not in device memory.": the matrix was never uploaded, or was freed.
    - -9, "Operation not supported.": a convolution has groups, or an adder layer has a time axis.

    Where upstream cudamat or the Toronto fork asserted, the error is an `AssertionError`.
    """
    if err_code == -3:
        return CUDAMatException(f"CUDA error: {DeviceError.last_cuda_error}")
    return CUDAMatException(_MESSAGES.get(err_code, ""))


def dimension_error(details: str) -> CUDAMatException:
    """Returns a shape error.

    The details go in a note, shown in tracebacks, since programs compare the message itself.
    """
    error = generate_exception(DIMENSIONS)
    error.add_note(details)
    return error
