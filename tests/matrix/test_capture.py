import gc
import threading

import numpy as np
import pytest
from matrices import assert_holds, image_pair, pair

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix, cudamat_conv
from cudamat.matrix import storage
from cudamat.runtime.dtypes import FLOAT32


def training_loop(seed):
    """Returns a body with temporaries, views, matmuls, routines, images and random numbers, and what it changes."""
    rng = np.random.default_rng(seed)
    (images, _), (filters, _) = image_pair(rng, (3, 6, 6, 8)), image_pair(rng, (3, 3, 3, 4))
    (weights, _), totals, desc = pair(rng, (64, 700)), cm.empty((1, 700)), cm.GetConvDesc(3, 4, 3, 3, 1, 1, 0, 0)

    def body():
        hidden, normed = cm.empty((8, 4, 4, 4)), cm.empty((8, 4, 4, 4))
        cudamat_conv.convUp(images, filters, hidden, desc, 1)
        cudamat_conv.ResponseNormCrossMap(hidden.sample_gaussian(), normed, 3, 0.1, 0.75, False)
        output = (normed.dropout(0.5) @ weights).apply_softmax_row_major()
        weights.add_dot(normed.T, output, 0.1).slice(3, 9).mult(0.9)
        totals.add_sums(output.sample_poisson(), 0).slice(0, 1).add_sums(weights.transpose().reshape((-1, 1)), 0)

    return body, [weights, totals]


def test_replays_do_what_the_loop_would():
    (body, expected), (recorded, found) = training_loop(0), training_loop(0)
    CUDAMatrix.init_random(1)
    with cm.capture() as step:
        recorded()
    np.testing.assert_array_equal(found[0], expected[0])  # Recording runs nothing.
    del recorded
    gc.collect()
    cm.release_memory()
    for run in (body, step.replay):
        CUDAMatrix.init_random(2)
        for turn in range(5):
            run()
            cm.empty((8, 64)).fill_with_rand() if turn == 2 else cm.empty((8, 64)).assign(np.nan)
    for ours, theirs in zip(found, expected, strict=True):
        assert_holds(ours, theirs.asarray())


def test_each_replay_reads_current_values_and_draws_new_random_numbers():
    CUDAMatrix.init_random(0)
    batch, seen = CUDAMatrix(np.zeros((5, 3))), []
    with cm.capture() as step:
        noisy = batch + cm.empty_like(batch).fill_with_rand()
    for value in range(3):
        batch.numpy_array[:] = value
        batch.copy_to_device()
        step.replay()
        seen.append(noisy.asarray() - value)
    assert np.unique(np.round(seen, 5)).size == 45 and 0 < np.min(seen) < np.max(seen) <= 1


def test_a_capture_holds_its_memory_until_it_goes():
    gc.collect()
    before, source, total = cm.memory_stats().used, cm.empty((9, 9)).add(1), cm.empty((9, 9))
    with cm.capture() as step:
        total.add(source * 2)
    source.free_device_memory()
    others = [cm.empty((9, 9)).assign(7) for _ in range(3)]
    step.replay()
    assert [matrix.sum() / 81 for matrix in (total, *others)] == [2, 7, 7, 7]
    del step, total, others
    assert cm.memory_stats().used == before


def test_other_threads_are_not_recorded():
    ours, theirs = cm.empty((2, 2)), cm.empty((2, 2))
    with cm.capture() as step:
        ours.add(1)
        thread = threading.Thread(target=lambda: theirs.add(1).copy_to_host())
        thread.start()
        thread.join()
    step.replay()
    step.replay()
    assert (ours.sum(), theirs.numpy_array.sum(), theirs.sum()) == (8, 4, 4)


def test_work_on_another_device_is_refused(device, cpu):
    if not device.is_gpu:
        pytest.skip("needs two devices")
    elsewhere = storage.matrix_on(cpu.zeros((1,), FLOAT32), (1, 1))
    with pytest.raises(CUDAMatException, match="this matrix is on cpu"), cm.capture():
        elsewhere.add(1)
    assert elsewhere.sum() == 0


def test_what_cannot_be_recorded():
    matrix = CUDAMatrix(np.ones((2, 2)))
    with cm.capture() as nothing:
        assert "shape=(2, 2)" in repr(matrix)
    nothing.replay()
    for mistake in [
        matrix.asarray, matrix.copy_to_device, matrix.euclid_norm, matrix.__array__, matrix.__dlpack__, nothing.replay,
        CUDAMatrix.init_random, lambda: CUDAMatrix(np.ones((1, 1))), lambda: cm.capture().__enter__(),
        lambda: cm.from_dlpack(np.ones(1, np.float32), copy=True),
    ]:  # fmt: skip
        with pytest.raises(CUDAMatException, match=r"inside capture\(\)|nested"), cm.capture() as step:
            matrix.add(1)
            mistake()
        with pytest.raises(CUDAMatException, match="nothing to replay"):
            step.replay()
    with pytest.raises(CUDAMatException, match="records once"), nothing:
        pass
    assert matrix.add(1).sum() == 8
