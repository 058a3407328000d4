"""The errors of the original cudamat, by their codes."""

from cudamat.runtime.errors import CUDAMatException

DIMENSIONS, TRANSPOSED, TRANSPOSEDNESS, NOT_ON_DEVICE = -1, -5, -7, -8

_MESSAGES = {
    DIMENSIONS: "Incompatible matrix dimensions.",
    -2: "CUBLAS error.",
    -3: "CUDA error: no error",
    -4: "Operation not supported on views.",
    TRANSPOSED: "Operation not supported on transposed matrices.",
    TRANSPOSEDNESS: "Incompatible transposedness.",
    NOT_ON_DEVICE: "Matrix is not in device memory.",
    -9: "Operation not supported.",
}


def generate_exception(err_code: int) -> CUDAMatException:
    """The exception for one of the original's error codes."""
    return CUDAMatException(_MESSAGES.get(err_code, ""))


def dimension_error(facts: str) -> CUDAMatException:
    """The facts go into a note, which tracebacks show, because programs compare the message itself."""
    error = generate_exception(DIMENSIONS)
    error.add_note(facts)
    return error
