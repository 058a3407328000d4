"""Tests matrices at the GPU's texture limit, and with over 2^31 elements. Only parts of each result are checked."""

import fcntl
import gc
import math

import numpy as np
import pytest
from matrices import row
from reference_norms import across_maps, within_map

import cudamat as cm
from cudamat import CUDAMatrix, cudamat_conv, cudamat_conv_gemm

SAMPLES, SIDE = 1024, 32
MAP_VALUES = SAMPLES * SIDE * SIDE


def random_matrices(device, count, shape):
    gc.collect()
    cm.release_memory()
    needed = 4 * (count + 0.5) * math.prod(shape)
    if not device.is_gpu or cm.memory_stats().free < needed:
        pytest.skip(f"needs a GPU with {needed / 2**30:.0f} GiB free")
    CUDAMatrix.init_random(0)
    return [cm.empty(shape).fill_with_randn() for _ in range(count)]


@pytest.fixture(autouse=True)
def one_at_a_time(tmp_path_factory):
    """Runs these tests one at a time, since each needs most of the GPU's memory, which other test processes share."""
    with open(tmp_path_factory.getbasetemp().parent / "large.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()
        cm.release_memory()


def columns_of(matrix, indices):
    return np.asarray(matrix.select_columns(row(indices), cm.empty((matrix.shape[0], len(indices)))), np.float64)


def check(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False)


@pytest.mark.parametrize("shape", [(46_351, 46_349), (65_539, 65_541)], ids=["over 2^31", "over 2^32"])
def test_elementwise_ops_reductions_and_transposes(device, shape):
    a, out = random_matrices(device, 2, shape)
    (rows, columns), some = shape, [0, 1, 2**31 // shape[0], shape[1] // 2, shape[1] - 1]
    x, last_rows = columns_of(a, some), np.asarray(a.get_row_slice(rows - 3, rows), np.float64)
    check(x[:, -1:], a.slice(columns - 1, columns).asarray())
    assert abs(x.std() - 1) < 0.01 and abs(np.corrcoef(x[:, 0], x[:, -1])[0, 1]) < 0.02
    y = columns_of(out, some)
    check(columns_of(a.mult(out, out, 2), some), x * y + 2 * y)
    check(columns_of(cm.tanh(a, out), some), np.tanh(x))
    check(columns_of(a.add_col_vec(a.slice(0, 1), out), some), x + x[:, :1])
    check(columns_of(a.mult_by_row(row(range(columns)), out), some), x * some)
    check(columns_of(cm.where(out.assign(0), out, a), some), x)
    for axis, lines, places in [(0, x, some), (1, last_rows, [-3, -2, -1])]:
        check(a.sum(axis).asarray().ravel()[places], lines.sum(axis), 1e-3)
        check(a.argmax(axis).asarray().ravel()[places], lines.argmax(axis))
    check(a.euclid_norm() ** 2, a.sqsum(0).asarray().sum(dtype=float))
    assert out.assign(0).write_value(rows - 1, columns - 1, 5).sum() == 5
    check(columns_of(a.transpose(out.reshape((columns, rows))), range(rows - 3, rows)), last_rows.T)


def test_adder_layers(device):
    rows, width, count = 2**21 + 5, 1030, 3
    images, targets = random_matrices(device, 2, (rows, width))
    filters, hidden = cm.empty((count, width)).fill_with_randn(), cm.empty((rows, count))
    desc, some = cm.GetConvDesc(width, count, 1, 1, 1, 1, 0, 0), [0, 1023, 1024, width - 1]

    def last_rows(matrix):
        return np.asarray(matrix.get_row_slice(rows - 9, rows), np.float64)

    differences = last_rows(images)[:, None] - filters.asarray()
    cudamat_conv_gemm.adderUp(images, filters, hidden, desc)
    check(last_rows(hidden), -np.abs(differences).sum(2))
    cudamat_conv_gemm.adderDown(images, hidden.fill_with_randn(), filters, targets, desc)
    check(last_rows(targets), np.einsum("nf,nfj->nj", last_rows(hidden), np.clip(-differences, -1, 1)))
    g, w = np.asarray(hidden, np.float64), columns_of(filters, some)
    cudamat_conv_gemm.adderOutp(images, hidden, filters, filters, desc, 0, rows**-0.5)
    check(columns_of(filters, some), (g.T @ columns_of(images, some) - g.sum(0)[:, None] * w) / rows**0.5, 1e-4)


@pytest.mark.parametrize("size", ["at the texture limit", "above it", "over 2^31"])
def test_every_normalization(device, size, monkeypatch):
    fitting = cm.get_texture_limit() // (4 * MAP_VALUES)
    channels = {"at the texture limit": fitting, "above it": fitting + 1, "over 2^31": 2**31 // MAP_VALUES + 3}[size]
    images, grads, diffs, denoms, acts, targets = random_matrices(device, 6, (SAMPLES, SIDE, SIDE, channels))
    textured, over = [], device.textures.over
    monkeypatch.setattr(device.textures, "over", lambda *given: textured.append(bool(found := over(*given))) or found)

    def pixels(matrix):  # the first and the last, in every map
        indices = (np.arange(channels)[:, None] * SIDE**2 + [0, SIDE**2 - 1]).ravel()
        return columns_of(matrix, indices).T.reshape(channels, 1, 2, SAMPLES)[..., -40:]

    def maps(matrix):  # the first and the last
        indices = (np.array([[0], [channels - 1]]) * SIDE**2 + np.arange(SIDE**2)).ravel()
        return columns_of(matrix, indices).T.reshape(2, SIDE, SIDE, SAMPLES)[..., -40:]

    def result(function, inputs, sample, *settings, into=targets):
        function(*inputs, into.assign(np.nan), *settings)
        return sample(into)

    conv = cudamat_conv
    for settings in [(5, 0.3, 0.75, False), (64, 0.1, 0.6, False), (24, 0.3, 0.75, True)]:
        y, dx = across_maps(pixels(images), pixels(images), pixels(grads), *settings)
        check(result(conv.ResponseNormCrossMap, [images], pixels, *settings, into=acts), y)
        check(result(conv.ResponseNormCrossMapUndo, [grads, images, acts], pixels, *settings), dx)
        y, dx = across_maps(pixels(images), pixels(diffs), pixels(grads), *settings)
        check(result(conv.ContrastNormCrossMap, [images, diffs], pixels, *settings), y)
        check(result(conv.ContrastNormCrossMapUndo, [grads, images, diffs], pixels, *settings), dx)
    for name, inputs in [("Response", [images]), ("Contrast", [images, diffs])]:
        settings = channels, 2, 0.3, 0.75
        y, dx, _ = within_map(maps(images), maps(inputs[-1]), maps(grads), *settings[1:])
        check(result(getattr(conv, f"{name}Norm"), [*inputs, denoms], maps, *settings, into=acts), y)
        check(result(getattr(conv, f"{name}NormUndo"), [grads, denoms, inputs[-1], acts], maps, *settings), dx)
    assert set(textured) == {channels == fitting}
