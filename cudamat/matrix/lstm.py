"""Implements one step of an LSTM with peepholes. The gates' activations overwrite their inputs.

In the first three functions a sample is a row, and a state has six blocks of columns: h, c, i, f, a, o. In those that
end in 2, a sample is a column, and the gates are four blocks of rows. `init` marks the first time step.
"""

from typing import NamedTuple

from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import assert_shape, buffers_of, run, shape_of, view_of


class _State(NamedTuple):
    h: CUDAMatrix
    c: CUDAMatrix
    gates: CUDAMatrix


def lstm_fprop(
    s_in: CUDAMatrix, s_out: CUDAMatrix, w_dense: CUDAMatrix, w_diag: CUDAMatrix, b: CUDAMatrix, use_relu: bool = False,
    init: bool = False,
) -> None:  # fmt: skip
    """Runs one step of an LSTM with L cells and peepholes, for N samples.

        i = sigmoid(i + w_i * c_prev)    f = sigmoid(f + w_f * c_prev)    a = tanh(a)
        c = f * c_prev + i * a           o = sigmoid(o + w_o * c)         h = o * tanh(c)

    A state is (N, 6L), with the blocks h, c, i, f, a and o. The gates of `s_out` must hold the input's term. They get
    h_prev @ w_dense.T + b added, and are then overwritten by their activations. `w_diag` holds the peepholes, as (1,
    3L). With `use_relu`, a = max(a, 0) and h = o * c. `init` marks the first step, which has no earlier one to read or
    write.
    """
    before, now = _states([s_in, s_out], w_dense, w_diag, b)
    if not init:
        now.gates.add_dot(before.h, w_dense.T)
    previous = None if init else before.c
    run("lstm_forward", now.c.shape, now.gates, previous, now.c, now.h, w_diag, b, _by_rows(now, use_relu), cost=64)


def lstm_bprop(
    s_in: CUDAMatrix, s_out: CUDAMatrix, d_in: CUDAMatrix, d_out: CUDAMatrix, w_dense: CUDAMatrix, w_diag: CUDAMatrix,
    use_relu: bool = False, init: bool = False,
) -> None:  # fmt: skip
    """Backpropagates from the h and c of `d_out`: writes its gates and the c of `d_in`, and adds to `d_in`'s h."""
    before, now, d_before, d_now = _states([s_in, s_out, d_in, d_out], w_dense, w_diag)
    previous, d_previous = (None, None) if init else (before.c, d_before.c)
    operands = now.gates, previous, now.c, d_now.c, d_now.h, w_diag, d_now.gates, d_previous, None
    run("lstm_backward", now.c.shape, *operands, _by_rows(now, use_relu), cost=32)
    if not init:
        d_before.h.add_dot(d_now.gates, w_dense)


def lstm_outp(
    s_in: CUDAMatrix, s_out: CUDAMatrix, d_out: CUDAMatrix, dw_dense: CUDAMatrix, dw_diag: CUDAMatrix, db: CUDAMatrix,
    init: bool = False,
) -> None:  # fmt: skip
    """Adds the parameters' gradients, summed over the samples."""
    before, now, d_now = _states([s_in, s_out, d_out], dw_dense, dw_diag, db)
    if not init:
        dw_dense.add_dot(d_now.gates.T, before.h)
    shape, previous = (now.c.shape[0], dw_diag.shape[1]), None if init else before.c
    run("lstm_peephole_gradient", shape, d_now.gates, previous, now.c, dw_diag, _by_rows(now, False))
    db.add_sums(d_now.gates, 0)


def lstm_fprop2(gates: CUDAMatrix, cell_prev: CUDAMatrix, cell: CUDAMatrix, output: CUDAMatrix, w: CUDAMatrix) -> None:
    """Runs the step of `lstm_fprop` with a column for each sample.

    `gates` is (4L, N), and `w` is (L, 3): a column of peephole weights each for i, f and o.
    """
    layout = _by_columns([gates], [cell, cell_prev, output], w)
    run("lstm_forward", cell.shape, gates, cell_prev, cell, output, w, None, layout, cost=64)


def lstm_fprop2_init(gates: CUDAMatrix, cell: CUDAMatrix, output: CUDAMatrix, w: CUDAMatrix) -> None:
    """Works like `lstm_fprop2`, for the first step."""
    layout = _by_columns([gates], [cell, output], w)
    run("lstm_forward", cell.shape, gates, None, cell, output, w, None, layout, cost=64)


def lstm_bprop2(
    gates: CUDAMatrix, gates_deriv: CUDAMatrix, cell_prev: CUDAMatrix, cell_prev_deriv: CUDAMatrix, cell: CUDAMatrix,
    cell_deriv: CUDAMatrix, output_deriv: CUDAMatrix, w: CUDAMatrix,
) -> None:  # fmt: skip
    """Sets `gates_deriv` and `cell_prev_deriv`, and adds the path through the output to `cell_deriv`."""
    layout = _by_columns([gates, gates_deriv], [cell, cell_prev, cell_prev_deriv, cell_deriv, output_deriv], w)
    operands = gates, cell_prev, cell, cell_deriv, output_deriv, w, gates_deriv, cell_prev_deriv, cell_deriv
    run("lstm_backward", cell.shape, *operands, layout, cost=32)


def lstm_bprop2_init(
    gates: CUDAMatrix, gates_deriv: CUDAMatrix, cell: CUDAMatrix, cell_deriv: CUDAMatrix, output_deriv: CUDAMatrix,
    w: CUDAMatrix,
) -> None:  # fmt: skip
    """Works like `lstm_bprop2`, for the first step."""
    layout = _by_columns([gates, gates_deriv], [cell, cell_deriv, output_deriv], w)
    operands = gates, None, cell, cell_deriv, output_deriv, w, gates_deriv, None, cell_deriv
    run("lstm_backward", cell.shape, *operands, layout, cost=32)


def _states(states: list[CUDAMatrix], dense: CUDAMatrix, *vectors: CUDAMatrix) -> list[_State]:
    """Checks the shapes of the states and of the parameters, and splits each state into views."""
    samples, cells = shape_of(states[0])[0], states[0].shape[1] // 6
    for state in states:
        assert_shape(state, (samples, 6 * cells))
    assert_shape(dense, (4 * cells, cells))
    for vector, blocks in zip(vectors, (3, 4), strict=False):
        assert_shape(vector, (1, blocks * cells))
    buffers_of(*states, dense, *vectors)
    blocks_and_starts = (1, 0), (1, 1), (4, 2)
    return [
        _State(
            *(view_of(state, (samples, blocks * cells), start * samples * cells) for blocks, start in blocks_and_starts)
        )
        for state in states
    ]


def _by_rows(state: _State, use_relu: bool) -> tuple[int, ...]:
    return *state.c.shape[::-1], True, bool(use_relu)


def _by_columns(gates: list[CUDAMatrix], others: list[CUDAMatrix], peepholes: CUDAMatrix) -> tuple[int, ...]:
    cells, samples = shape_of(others[0])
    for matrices, shape in ((gates, (4 * cells, samples)), (others, (cells, samples)), ([peepholes], (cells, 3))):
        for matrix in matrices:
            assert_shape(matrix, shape)
    return cells, samples, False, False
