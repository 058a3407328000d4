import gc

import numpy as np
import pytest
from matrices import as_images, assert_images, image_pair, poisoned_images
from reference_norms import across_maps, within_map

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix, cudamat_conv, cudamat_conv_gemm


@pytest.fixture(autouse=True)
def default_limit():
    yield
    cm.set_texture_limit(None)


@pytest.fixture(params=[None, 0], ids=["textures", "plain"])
def variant(request):
    cm.set_texture_limit(request.param)


@pytest.fixture
def textures_read(device, monkeypatch):
    """Returns a list that records whether each launch was given textures."""
    if not device.is_gpu:
        pytest.skip("only a GPU has textures")
    choices, over = [], device.textures.over
    monkeypatch.setattr(device.textures, "over", lambda *given: choices.append(bool(found := over(*given))) or found)
    return choices


def result_of(function, inputs, shape, *settings):
    targets = poisoned_images(shape)
    assert function(*inputs, targets, *settings) is None
    return targets


@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((1, 1, 1, 1), (1, 4)),
        ((3, 7, 9, 5), (2, 3, 5)),
        ((37, 2, 3, 7), (1, 4, 5, 16, 17, 18, 25, 33, 34, 35, 37, 50, 10**12)),
        ((8, 3, 5, 11), (2, 8, 9, 12)),
        ((300, 1, 1, 19), (5, 64, 299)),
        ((2100, 1, 1, 3), (7, 1000)),
        ((9300, 1, 1, 2), (6,)),  # More channels than a thread block holds.
    ],
    ids=str,
)
def test_across_maps(rng, shape, sizes, blocked, variant):
    conv, gemm = cudamat_conv, cudamat_conv_gemm
    (images, x), (diffs, m), (grads, g) = (image_pair(rng, shape, -2, 2) for _ in range(3))
    for size, power in zip(sizes, [0.75, 0.5, 0, 1.3] * 4, strict=False):
        settings = size, 0.3, power, blocked
        y, dx = across_maps(x, x, g, *settings)
        acts = result_of(conv.ResponseNormCrossMap, [images], shape, *settings)
        assert_images(acts, y)
        assert_images(result_of(conv.ResponseNormCrossMapUndo, [grads, images, acts], shape, *settings), dx)
        assert_images(result_of(gemm.ResponseNormCrossMapUndo, [grads, images], shape, *settings), dx)
        assert_images(acts, y)
        y, dx = across_maps(x, m, g, *settings, 0.5)
        assert_images(result_of(gemm.ContrastNormCrossMap, [images, diffs], shape, *settings, 0.5), y)
        assert_images(result_of(gemm.ContrastNormCrossMapUndo, [grads, images, diffs], shape, *settings, 0.5), dx)
    assert_images(
        result_of(conv.convContrastNormCrossMap, [images, diffs], shape, shape[0], *settings[:3], 0.5, blocked), y
    )


@pytest.mark.parametrize("contrast", [False, True])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((1, 1, 1, 1), 3), ((3, 7, 7, 5), 4), ((17, 5, 9, 33), 5), ((2, 6, 6, 3), 1), ((2, 6, 6, 3), 40)],
)
def test_within_a_map(rng, shape, size, contrast, variant):
    (images, x), (grads, g) = image_pair(rng, shape, -2, 2), image_pair(rng, shape)
    diffs, m = image_pair(rng, shape, -2, 2) if contrast else (images, x)
    settings, denoms, name = (shape[0], size, 0.3, 0.6), poisoned_images(shape), "Contrast" if contrast else "Response"
    y, dx, denominators = within_map(x, m, g, *settings[1:])
    acts = result_of(getattr(cudamat_conv, f"{name}Norm"), [images, *[diffs] * contrast, denoms], shape, *settings)
    assert_images(acts, y)
    assert_images(denoms, denominators)
    assert_images(
        result_of(getattr(cudamat_conv, f"{name}NormUndo"), [grads, denoms, diffs, acts], shape, *settings), dx
    )
    assert_images(acts, -2 * 0.3 * 0.6 * g * y / denominators)


@pytest.mark.parametrize(("size", "blocked"), [(4, False), (5, False), (3, True)])
def test_gradients_and_tangents_are_those_of_the_forward_pass(rng, size, blocked):
    shape, settings = (8, 3, 3, 2), (size, 0.3, 0.75, blocked)
    (images, x), (tangents, r), (_, g) = (image_pair(rng, shape, -2, 2) for _ in range(3))
    for reference, given in [(across_maps, settings), (within_map, settings[:3])]:
        above, below = (reference(moved, moved, g, *given)[0] for moved in (x + 1e-6 * r, x - 1e-6 * r))
        assert (g * (above - below)).sum() / 2e-6 == pytest.approx((r * reference(x, x, g, *given)[1]).sum(), 1e-6)
        if reference is across_maps:
            found = result_of(cudamat_conv_gemm.ResponseNormCrossMapRprop, [images, tangents], shape, *settings)
            assert_images(found, (above - below) / 2e-6)


@pytest.mark.parametrize("spike", [1e15, np.inf, np.nan])
@pytest.mark.parametrize("size", [5, 21])
def test_a_spike_spoils_only_its_own_windows(rng, spike, size):
    x = rng.uniform(1, 2, (60, 1, 1, 3))
    expected, x[7] = across_maps(x, x, x, size, 0.3, 0.75, False)[0], spike
    found = result_of(cudamat_conv.ResponseNormCrossMap, [as_images(x)], x.shape, size, 0.3, 0.75, False)
    np.testing.assert_allclose(found.asarray().T[8 + size // 2 :], expected[8 + size // 2 :, 0, 0], 1e-5)


def test_targets_may_be_inputs_and_flat_maps_are_square(rng, variant):
    (images, x), (grads, g) = (image_pair(rng, (20, 3, 3, 4)) for _ in range(2))
    flat, denoms = CUDAMatrix(images.asarray()), cm.empty(images.shape)
    cudamat_conv.ResponseNorm(flat, denoms, flat, 20, 2, 0.3, 0.75)
    assert_images(flat, within_map(x, x, g, 2, 0.3, 0.75)[0])
    cudamat_conv_gemm.ResponseNormCrossMapUndo(grads, images, grads, 11, 0.3, 0.75, False)
    assert_images(grads, across_maps(x, x, g, 11, 0.3, 0.75, False)[1])


def test_size_and_alignment_choose_the_variant_and_change_no_bit(rng, textures_read):
    shape, nbytes = (11, 4, 4, 3), 11 * 4 * 4 * 3 * 4
    (images, _), (grads, _) = image_pair(rng, shape), image_pair(rng, shape)
    shifted = cm.empty((3, 177)).slice(1, 177).assign(images).set_shape4d(images.shape4d)

    def all_passes(x):
        denoms = poisoned_images(shape)
        acts = result_of(cudamat_conv.ResponseNorm, [x, denoms], shape, 11, 3, 0.3, 0.75)
        return np.array([
            result_of(cudamat_conv.ResponseNormCrossMap, [x], shape, 5, 0.3, 0.75, False),
            result_of(cudamat_conv_gemm.ResponseNormCrossMapUndo, [grads, x], shape, 5, 0.3, 0.75, False),
            acts.copy(),
            result_of(cudamat_conv.ResponseNormUndo, [grads, denoms, x, acts], shape, 11, 3, 0.3, 0.75),
        ])  # fmt: skip

    assert cm.get_texture_limit() >= 1 << 29
    first = all_passes(images)
    for limit, x, expected in [(nbytes, images, 5), (nbytes - 1, images, 0), (0, images, 0), (nbytes, shifted, 1)]:
        cm.set_texture_limit(limit)
        textures_read.clear()
        np.testing.assert_array_equal(all_passes(x), first)
        assert (cm.get_texture_limit(), sum(textures_read)) == (limit, expected)


def test_textures_neither_go_stale_nor_leak(rng, device, textures_read, monkeypatch):
    gc.collect()
    cm.release_memory()
    before, made = cm.memory_stats().textures, []
    monkeypatch.setattr("cudamat.runtime.textures.MAX_CACHED", before + 4)
    monkeypatch.setattr(device, "call", lambda name, *given, call=device.call: made.append(name) or call(name, *given))
    for samples in [3, 3, 2, 5, 4, 1, 6, 3]:  # These are all in one size class of the pool.
        images, x = image_pair(rng, (5, 2, 2, samples))
        found = result_of(cudamat_conv.ResponseNormCrossMap, [images], x.shape, 3, 0.3, 0.75, False)
        assert_images(found, across_maps(x, x, x, 3, 0.3, 0.75, False)[0])
        assert 0 < cm.memory_stats().textures <= before + 4
        del images, found
    cm.release_memory()
    assert all(textures_read)
    assert (
        made.count("cuTexObjectCreate") - made.count("cuTexObjectDestroy") == cm.memory_stats().textures - before <= 0
    )


def test_mistakes():
    images, conv = cm.empty((2, 3, 3, 4)), cudamat_conv
    for error, mistake in [
        (CUDAMatException, lambda: conv.ResponseNormCrossMap(images, cm.empty((2, 35)), 3, 1, 1, False)),
        (CUDAMatException, lambda: conv.ResponseNormCrossMap(images, images, 0, 1, 1, False)),
        (CUDAMatException, lambda: conv.ResponseNorm(images, images.copy(), images.copy(), 3, 3, 1, 1)),
        (AssertionError, lambda: conv.ResponseNorm(images, cm.empty((2, 35)), images.copy(), 4, 3, 1, 1)),
        (ValueError, lambda: cm.set_texture_limit(-1)),
    ]:
        with pytest.raises(error):
            mistake()
