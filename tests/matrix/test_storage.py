import gc
import threading

import numpy as np
import pytest

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix

VALUES = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "array", [VALUES, VALUES.T, VALUES.astype(np.int16)[::2, ::-1], np.zeros((0, 3))], ids=np.shape
)
def test_round_trip(array):
    result = CUDAMatrix(array).copy().asarray()
    assert result.dtype == np.float32
    assert result.flags.f_contiguous
    np.testing.assert_array_equal(result, array)


def test_the_host_copy_is_one_array_that_only_transfers_change():
    matrix = cm.empty((3, 4))
    assert not hasattr(matrix, "numpy_array")
    host = matrix.asarray()
    matrix.add(1)
    assert (host == 0).all()
    assert matrix.asarray() is host is matrix.numpy_array
    assert (host == 1).all()
    host[:] = VALUES
    matrix.copy_to_device()
    np.testing.assert_array_equal(matrix.copy(include_host=True).numpy_array, VALUES)
    assert matrix.sum() == VALUES.sum()


def test_the_callers_array_is_kept_only_on_request():
    array = cm.reformat(VALUES)
    assert CUDAMatrix(array, copy_on_host=False).numpy_array is array
    assert not np.shares_memory(CUDAMatrix(array).numpy_array, array)


def test_a_transposed_host_array():
    matrix = CUDAMatrix(VALUES.astype(np.float32), transpose=True)
    assert matrix.shape == matrix.size == (4, 3)
    np.testing.assert_array_equal(matrix.copy().asarray(), VALUES.T)
    np.testing.assert_array_equal(matrix.add(1).asarray(), VALUES + 1)


def test_binding_ones_own_array_as_gnumpy_does():
    matrix = cm.empty((3, 4))
    matrix.numpy_array = cm.reformat(VALUES).reshape((matrix.mat.size[0], matrix.mat.size[1]))
    matrix.mat.data_host, matrix.mat.on_host = matrix.numpy_array.ctypes.data_as(type(matrix.mat.data_host)), 1
    matrix.copy_to_device()
    np.testing.assert_array_equal(CUDAMatrix.sum(matrix, 0, cm.empty((1, 4))).asarray(), [VALUES.sum(0)])
    assert (matrix.mat.on_device, matrix.mat.owns_data, matrix.mat.is_trans, matrix.T.mat.is_trans) == (1, 1, 0, 1)


def test_reshape_is_in_place_and_in_fortran_order():
    matrix = CUDAMatrix(VALUES)
    transposed = matrix.T
    assert matrix.reshape((-1, 6)) is matrix
    assert matrix.shape == matrix.numpy_array.shape == transposed.mat.size == (2, 6)
    np.testing.assert_array_equal(matrix.asarray(), VALUES.reshape((2, 6), order="F"))


def test_slices_are_views_that_keep_their_memory(device):
    gc.collect()
    before = device.pool.used
    matrix = CUDAMatrix(VALUES)
    view = matrix.slice(1, 4).get_col_slice(1, 3)
    assert type(view) is CUDAMatrix
    assert view.sliceof is matrix
    view.assign(-1).free_device_memory()
    matrix.set_col_slice(0, 1, 7)
    np.testing.assert_array_equal(matrix.asarray(), [[7, row[1], -1, -1] for row in VALUES])
    assert matrix.slice(1, 2).slice(1, 3).asarray().tolist() == [[5], [9]]
    assert matrix.slice(1, 2).col_slice(0, 1).shape == (3, 1)
    assert np.shares_memory(matrix.slice(1, 3, include_host=True).numpy_array, matrix.numpy_array)
    matrix.free_device_memory()
    assert view.sum() == -6
    del view
    assert device.pool.used == before


def test_slices_by_narrow_integers():
    matrix = CUDAMatrix(np.arange(1000).reshape((200, 5), order="F"))
    assert matrix.slice(np.uint8(2), np.uint8(3)).asarray()[0, 0] == 400


@pytest.mark.parametrize("shape", [(3, 1), (33, 65), (300, 257)], ids=str)
def test_transposes_and_rows(rng, shape):
    values = rng.standard_normal(shape).astype(np.float32)
    matrix = CUDAMatrix(values)
    np.testing.assert_array_equal(matrix.transpose(CUDAMatrix(np.full(shape[::-1], np.nan))).asarray(), values.T)
    rows = matrix.get_row_slice(1, shape[0])
    np.testing.assert_array_equal(rows.asarray(), values[1:])
    np.testing.assert_array_equal(matrix.set_row_slice(0, shape[0] - 1, rows).asarray(), [*values[1:], values[-1]])


def test_set_up_calls():
    cm.cuda_set_device(0)
    cm.cublas_init(10)
    np.testing.assert_array_equal(CUDAMatrix.ones.asarray(), np.ones((10, 1)))
    assert (cm.empty_like(CUDAMatrix.ones).asarray() == 0).all()
    cm.cuda_sync_threads()
    cm.shutdown()
    assert CUDAMatrix.ones == 0
    with pytest.raises(CUDAMatException, match=r"^CUDA error: "):
        cm.cuda_set_device(99)


def test_another_thread_can_use_a_matrix():
    matrix = CUDAMatrix(VALUES)
    thread = threading.Thread(target=lambda: matrix.assign(cm.dot(CUDAMatrix(2 * np.eye(3)), matrix)))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(matrix.asarray(), 2 * VALUES)


def test_errors():
    matrix, absent = CUDAMatrix(VALUES), CUDAMatrix(VALUES, copy_to_device=False)
    for error, message, mistake in [
        (CUDAMatException, "not in device memory", lambda: matrix.add(absent)),
        (CUDAMatException, "not in device memory", absent.asarray),
        (CUDAMatException, "dimensions", lambda: matrix.slice(2, 2)),
        (CUDAMatException, "dimensions", lambda: matrix.slice(-1, 2)),
        (CUDAMatException, "dimensions", lambda: matrix.get_row_slice(1, 4)),
        (CUDAMatException, "dimensions", lambda: matrix.reshape((5, 2))),
        (CUDAMatException, "dimensions", lambda: cm.empty((-1, 2))),
        (CUDAMatException, "Out of memory.*bytes wanted", lambda: cm.empty((2**25, 2**25))),
        (TypeError, "NumPy array", lambda: CUDAMatrix([[1.0]])),
        (IndexError, "2-D", lambda: CUDAMatrix(np.zeros(3))),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert str(cm.generate_exception(-9)) == "Operation not supported."
