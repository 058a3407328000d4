"""Pickles of matrices. They name only a public module and hold plain values, so later releases can read them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

FORMAT = 1


def reduce(x: CUDAMatrix) -> tuple[Any, ...]:
    from cudamat.cudamat import CUDAMatrix, _blank_matrix

    on_device = x._buffer is not None
    if not (on_device or hasattr(x, "numpy_array")):
        raise ValueError("Cannot pickle a matrix that was freed, and has no copy on the host.")
    values = np.asarray(x) if on_device else x._host_values()
    attributes = {name: value for name, value in vars(x).items() if name not in ("numpy_array", "sliceof")}
    state = {"format": FORMAT, "values": values, "on_device": on_device, "attributes": attributes}
    kind = () if type(x) is CUDAMatrix else (type(x),)
    return _blank_matrix, kind, state | {"shape4d": x.shape4d, "transposed": x._transposed}


def restore(x: CUDAMatrix, state: dict[str, Any]) -> None:
    """Onto the device that is current now."""
    from cudamat.cudamat import CUDAMatrix

    if state["format"] > FORMAT:
        raise ValueError(f"This matrix was pickled in format {state['format']}: upgrade cudamat to read it.")
    CUDAMatrix.__init__(x, state["values"], state["on_device"])
    x._shape4d = state["shape4d"]
    x.set_trans(state["transposed"])
    vars(x).update(state["attributes"])
