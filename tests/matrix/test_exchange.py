import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from matrices import assert_holds, pair

import cudamat as cm
from cudamat import CUDAMatrix

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)
BUSY_CYCLES = 10**8  # This is long enough for the host to get ahead.


@pytest.fixture
def torch(device):
    module = pytest.importorskip("torch", reason="needs PyTorch")
    if device.is_gpu and not module.cuda.is_available():
        pytest.skip("needs a PyTorch that has CUDA")
    return module


@pytest.fixture
def on_gpu(device):
    if not device.is_gpu:
        pytest.skip("needs a GPU")


def keep_busy(matrix):
    """Queues slow work, and then adds 1 to the matrix."""
    large = cm.empty((4096, 4096))
    for _ in range(4):
        large.dot(large.T)
    return matrix.add(1)


def test_matrices_share_with_each_other(rng, device):
    gc.collect()
    before, (matrix, x) = cm.memory_stats().used, pair(rng, (5, 7))
    shared, copied = cm.from_dlpack(matrix.slice(2, 5)), cm.from_dlpack(matrix, copy=True)
    shared.assign(0)
    assert_holds(matrix, x * [1, 1, 0, 0, 0, 1, 1])
    assert_holds(copied, x)
    matrix.__dlpack__(), matrix.__dlpack__(max_version=(1, 0))  # Nobody consumes these capsules.
    del matrix, copied
    cm.empty((5, 7)).assign(np.nan)
    assert shared.add(1).sum() == 15
    del shared
    assert cm.memory_stats().used == before
    assert hasattr(cm.empty((1, 1)), "__cuda_array_interface__") == device.is_gpu


@pytest.mark.skipif(np.__version__ < "2.1", reason="needs NumPy 2.1")
def test_numpy(device):
    array, matrix = np.asfortranarray(VALUES), CUDAMatrix(VALUES)
    for view in (VALUES, VALUES.T, VALUES[::-1, 3::-2], VALUES[1], np.broadcast_to(VALUES[:1], (5, 4)), VALUES[:0]):
        assert_holds(cm.from_dlpack(view, copy=True), view[:, None] if view.ndim == 1 else view)
    np.testing.assert_array_equal(np.from_dlpack(matrix, device="cpu"), VALUES)
    if device.is_gpu:
        with pytest.raises(BufferError, match="copy=True"):
            cm.from_dlpack(array)
        return
    shared, copied = np.from_dlpack(matrix), np.from_dlpack(matrix, copy=True)
    matrix.add(1)
    np.testing.assert_array_equal([shared, copied], [VALUES + 1, VALUES])
    matrix, alive = cm.from_dlpack(array).mult(2), weakref.ref(array)
    np.testing.assert_array_equal(array, 2 * VALUES)
    del array
    assert alive() is not None
    matrix.free_device_memory()
    assert alive() is None
    for message, given in {
        "column-major": VALUES,
        "float32": np.zeros(3),
        "two axes": np.zeros((2, 2, 2), np.float32),
        "read-only": np.broadcast_to(np.float32(1), (1, 1)),
    }.items():
        with pytest.raises(BufferError, match=message):
            cm.from_dlpack(given)
    with pytest.raises(TypeError, match="list"):
        cm.from_dlpack([1.0])


def test_pytorch(torch, device_name):
    tensor, matrix = torch.tensor(VALUES, device=device_name), CUDAMatrix(VALUES)
    ours, theirs = cm.from_dlpack(tensor.T), torch.from_dlpack(matrix)
    assert (ours.mat.data_device, theirs.data_ptr()) == (tensor.data_ptr(), matrix.mat.data_device)
    ours.add(1)
    theirs *= 2
    np.testing.assert_array_equal(tensor.cpu(), VALUES + 1)
    assert_holds(matrix, 2 * VALUES)
    assert_holds(cm.from_dlpack(tensor[:, ::2], copy=True), VALUES[:, ::2] + 1)


def test_pytorchs_default_stream_and_ours_keep_order_after_the_exchange(on_gpu, torch):
    matrix = cm.empty((3, 4))
    tensor = torch.as_tensor(matrix, device="cuda")
    for turn in range(1, 3):  # The first iteration loads kernels, which synchronizes everything.
        keep_busy(matrix)
        assert tensor.sum().item() == 12 * (2 * turn - 1)
        torch.cuda._sleep(BUSY_CYCLES)
        tensor += 1
        assert matrix.sum() == 24 * turn


def test_side_streams(on_gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            assert torch.from_dlpack(keep_busy(cm.empty((3, 4)))).sum().item() == 12
            assert torch.as_tensor(keep_busy(cm.empty((3, 4))), device="cuda").sum().item() == 12
            tensor = torch.zeros(5, device="cuda")
            torch.cuda._sleep(BUSY_CYCLES)
            assert cm.from_dlpack(tensor.add_(2)).sum() == 10


def test_neither_side_reuses_memory_that_the_other_has_work_queued_on(on_gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            tensor = torch.from_dlpack(cm.empty((77, 77)))
            torch.cuda._sleep(BUSY_CYCLES)
            tensor.fill_(5)
            del tensor
            next_user = cm.empty((77, 77))
            torch.cuda.synchronize()
            assert next_user.sum() == 0
            keep_busy(cm.from_dlpack(torch.zeros(777, device="cuda")))
            tensor = torch.zeros(777, device="cuda")
            torch.cuda.synchronize()
            assert tensor.sum().item() == 0


def test_cupy(on_gpu):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    slow = cupy.ones((4096, 4096), np.float32)
    with cupy.cuda.Stream(non_blocking=True):
        for share in (cupy.from_dlpack, cupy.asarray) * 2:
            matrix = keep_busy(CUDAMatrix(VALUES))
            array = share(matrix)
            assert array.data.ptr == matrix.mat.data_device
            np.testing.assert_array_equal(array.get(), VALUES + 1)
        for take in (cm.from_dlpack, cm.from_cuda_array_interface) * 2:
            array = cupy.array(VALUES)
            array += (slow @ slow)[0, 0]
            assert_holds(take(array.T), VALUES.T + 4096)
            assert_holds(take(array[::-1], copy=True), VALUES[::-1] + 4096)


def test_an_array_with_only_the_cuda_interface(device):
    matrix = CUDAMatrix(VALUES)
    with pytest.raises(TypeError, match="no __cuda_array_interface__"):
        cm.from_cuda_array_interface(VALUES)
    if device.is_gpu:
        cm.from_cuda_array_interface(SimpleNamespace(__cuda_array_interface__=matrix.__cuda_array_interface__)).add(1)
        assert_holds(matrix, VALUES + 1)
        borrower = cm.from_cuda_array_interface(matrix)
        matrix.free_device_memory()
        cm.empty(VALUES.shape).assign(np.nan)
        assert_holds(borrower, VALUES + 1)
