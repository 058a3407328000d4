import gc
import inspect
import pickle
import subprocess
import sys
import threading
from pathlib import Path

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


@pytest.mark.parametrize("born_transposed", [False, True])
@pytest.mark.parametrize("host", [VALUES, np.asfortranarray(VALUES), VALUES.T.copy()], ids=["C", "F", "turned"])
def test_transfers_use_the_array_that_is_bound_now(host, born_transposed):
    matrix = CUDAMatrix(np.zeros((4, 3)), transpose=True) if born_transposed else cm.empty((3, 4))
    matrix.numpy_array = host.copy("K")
    matrix.copy_to_device()
    np.testing.assert_array_equal(np.asarray(matrix), VALUES)
    np.testing.assert_array_equal(matrix.add(1).asarray(), host + 1)


def test_fields_and_sizes_are_live_and_the_class_is_open(monkeypatch):
    matrix = cm.empty((3, 4))
    size, matrix.mat.on_host, matrix.mat.is_trans = matrix.size, 1, 1
    matrix.reshape((6, 2))
    assert (size, size[0], [*size], pickle.loads(pickle.dumps(size))) == ((6, 2), 6, [6, 2], (6, 2))
    assert (matrix.mat.on_host, matrix.sum(0).shape) == (1, (1, 6))
    monkeypatch.setattr(CUDAMatrix, "doubled", lambda self: self * 2, raising=False)
    assert CUDAMatrix(VALUES).doubled().sum() == 2 * VALUES.sum()


def test_methods_have_signatures():
    assert list(inspect.signature(cm.empty((1, 1)).add_dot).parameters) == ["m1", "m2", "mult", "beta"]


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


@pytest.mark.parametrize("shape", [(3, 1), (33, 65), (300, 257), (2000, 5), (5, 2000), (136, 128), (70, 127)], ids=str)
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


def test_the_rest_of_the_set_up_names():
    cm.init()
    cm.check_ones_matrix(300_000)
    cm.check_ones_matrix(5)
    assert CUDAMatrix.ones.sum() == 300_000
    cm.cublas_shutdown()
    assert cm.MAX_ONES == 2**25
    assert str(cm.generate_exception(-3)) == f"CUDA error: {cm.get_last_cuda_error()}"
    before = cm.ct.set_errno(2)
    assert cm.get_last_clib_error() == "No such file or directory"
    cm.ct.set_errno(before)
    assert not hasattr(cm._cudamat, "apply_sigmoid")


def test_shape4d():
    matrix = cm.empty((2, 3, 4, 5, 6))
    assert (matrix.shape, matrix.shape4d) == ((2, 360), (2, 3, 4, 30))
    assert matrix.reshape((4, 180)).shape4d == cm.empty_like(matrix).shape4d == matrix.copy().shape4d == (2, 3, 4, 30)
    assert matrix.slice(1, 3).shape4d == (4, 1, 1, 2)
    assert matrix.set_shape4d((7, 9)).shape4d == (7, 1, 1, 9)
    assert CUDAMatrix(VALUES, shape=(3, 2, 1, 2)).shape4d == (3, 2, 1, 2)
    assert CUDAMatrix(VALUES).reshape((6, 2)).shape4d == (3, 1, 1, 4)
    with pytest.raises(AssertionError):
        matrix.set_shape4d((2, 3, 4, 5))
    with pytest.raises(ValueError, match="2, 4 or 5"):
        cm.empty((2, 3, 4))


def test_shrinking_and_growing_back_within_the_same_memory():
    matrix = CUDAMatrix(VALUES)
    address = matrix.mat.data_device
    assert matrix.set_shape((3, 2)).add(100).sum() == VALUES[:, :2].sum() + 600
    matrix.copy_to_device()
    np.testing.assert_array_equal(np.asarray(matrix), VALUES[:, :2])
    np.testing.assert_array_equal(matrix.mult(2).set_shape((3, 4)).asarray(), VALUES * [2, 2, 1, 1])
    assert matrix.overwrite(np.ones((5, 2))) is None
    np.testing.assert_array_equal(matrix.copy().asarray(), np.ones((5, 2)))
    matrix.overwrite(np.float32([[1, 2, 3]]), transpose=True)
    assert (matrix.copy().asarray().tolist(), matrix.mat.data_device) == ([[1], [2], [3]], address)
    with pytest.raises(AssertionError):
        matrix.overwrite(np.ones((2, 2)))
    with pytest.raises(CUDAMatException, match="dimensions"):
        matrix.set_shape((13, 1))


def test_a_shrunk_matrix_hands_on_only_its_part_of_the_host_copy():
    matrix, expected = CUDAMatrix(VALUES).set_shape((2, 2)), VALUES.ravel("F")[:4].reshape((2, 2), order="F")
    np.testing.assert_array_equal(matrix.slice(1, 2, include_host=True).numpy_array, expected[:, 1:])
    twin = matrix.copy(include_host=True).assign(np.nan)
    matrix.free_device_memory()
    for each in (twin, matrix):
        each.copy_to_device()
        np.testing.assert_array_equal(np.asarray(each), expected)


def test_single_values_and_the_pointer():
    matrix = CUDAMatrix(VALUES)
    assert matrix.write_value(2, 1, -7) is matrix
    assert [matrix.read_value(*at) for at in [(2, 1), (1, 2)]] == [-7, 6]
    assert (matrix.p_mat.contents.size, matrix.T.p_mat[0].is_trans) == ((3, 4), 1)
    for at in [(3, 0), (0, 4), (-1, 0)]:
        for mistake, arguments in [(matrix.read_value, at), (matrix.write_value, (*at, 1))]:
            with pytest.raises(CUDAMatException, match="dimensions"):
                mistake(*arguments)


@pytest.mark.parametrize("count", [1 << 22, (13 << 19) + 3], ids=["whole pieces", "a ragged end"])
def test_large_transfers(rng, device, count):
    arrays = rng.standard_normal((2, count, 1), np.float32)
    for array, matrix in zip(arrays, [CUDAMatrix(array) for array in arrays], strict=True):
        np.testing.assert_array_equal(np.asarray(matrix), array)
    assert (cm.memory_stats().staging >= 8 << 20) == device.is_gpu


def test_repr_and_conversion_leave_the_host_copy_alone(device):
    matrix = CUDAMatrix(np.array([[1, 2]])).add(1)
    assert repr(matrix) == f"CUDAMatrix([[2., 3.]], shape=(1, 2), device='{device}')"
    assert np.asarray(matrix, np.int8).tolist() == np.array(matrix).tolist() == [[2, 3]]
    assert matrix.numpy_array.tolist() == [[1, 2]]
    assert repr(cm.empty((50, 50))) == f"CUDAMatrix(shape=(50, 50), device='{device}')"
    matrix.free_device_memory()
    assert "on_device=False" in repr(matrix)


class Weights(CUDAMatrix):
    pass


def test_pickling():
    matrix = Weights(VALUES, shape=(3, 2, 2, 1)).add(1)
    matrix.name = "w"
    restored, view, absent = pickle.loads(pickle.dumps([matrix, matrix.slice(1, 2), CUDAMatrix(VALUES, False)]))
    assert (type(restored), restored.name, restored.shape4d) == (Weights, "w", (3, 2, 2, 1))
    np.testing.assert_array_equal(restored.asarray(), VALUES + 1)
    assert (view.mat.owns_data, view.sum(), absent.mat.on_device) == (1, 18, 0)
    np.testing.assert_array_equal(absent.numpy_array, VALUES)


def test_a_stored_pickle_still_opens():
    matrix = pickle.loads((Path(__file__).parents[1] / "formats" / "matrix_v1.pickle").read_bytes())
    np.testing.assert_array_equal(matrix.copy().asarray(), VALUES)
    assert (matrix.shape4d, matrix.mat.is_trans) == ((3, 2, 2, 1), 1)


def test_threads_share_a_device():
    shared, results = CUDAMatrix(2 * np.eye(3)), {}

    def work(number):
        matrix = CUDAMatrix(VALUES)
        for _ in range(40):
            matrix = (shared @ CUDAMatrix(matrix.asarray())) / 2 + number
            cm.release_memory() if number == 3 else matrix.sum()
        results[number] = matrix.asarray()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal([results[n] for n in range(4)], [VALUES + 40 * n for n in range(4)])


def test_importing_loads_nothing_heavy_and_no_driver():
    program = """
import sys
loaded = lambda: {*sys.modules, *open("/proc/self/maps").read().split()}
before = loaded()
import cudamat
print(*loaded() - before)
"""
    words = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"cudamat", "cuda", "scipy", "h5py"} & set(words) == {"cudamat"}
    assert not [word for word in words if "libcuda" in word or "libnvrtc" in word]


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
        (TypeError, "ndarray", lambda: CUDAMatrix.apply_sigmoid(VALUES)),
        (TypeError, "Transposed", lambda: CUDAMatrix.reshape(matrix.T, (4, 3))),
        (TypeError, "attribute T", cm.TransposedCUDAMatrix),
        (TypeError, "NumPy array", lambda: CUDAMatrix([[1.0]])),
        (IndexError, "2-D", lambda: CUDAMatrix(np.zeros(3))),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert str(cm.generate_exception(-9)) == "Operation not supported."
