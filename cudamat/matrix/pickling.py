"""Pickles matrices. A pickle names only a public module and holds plain values, so later releases can read it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cudamat.matrix import storage

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

FORMAT = 1


def _blank_matrix(kind: type[CUDAMatrix] | None = None) -> CUDAMatrix:
    """Returns an instance of `kind`, or of CUDAMatrix, for `restore` to fill."""
    kind = kind or storage.matrix_class
    return kind.__new__(kind)


_blank_matrix.__module__ = "cudamat.cudamat"  # Pickles find it in that module, which imports it.


def reduce(x: CUDAMatrix) -> tuple[Any, ...]:
    on_device = x._buffer is not None
    if not (on_device or hasattr(x, "numpy_array")):
        raise ValueError("Cannot pickle a matrix that was freed, and has no copy on the host.")
    values = np.asarray(x) if on_device else x._host_values()
    attributes = {name: value for name, value in vars(x).items() if name not in ("numpy_array", "sliceof")}
    state = {"format": FORMAT, "values": values, "on_device": on_device, "attributes": attributes}
    kind = () if type(x) is storage.matrix_class else (type(x),)
    return _blank_matrix, kind, state | {"shape4d": x.shape4d, "transposed": x._transposed}


def restore(x: CUDAMatrix, state: dict[str, Any]) -> None:
    """Fills a blank matrix from a pickle's state, on the current device."""
    if state["format"] > FORMAT:
        raise ValueError(f"This matrix was pickled in format {state['format']}: upgrade cudamat to read it.")
    storage.matrix_class.__init__(x, state["values"], state["on_device"])
    x._shape4d = state["shape4d"]
    x.set_trans(state["transposed"])
    vars(x).update(state["attributes"])
