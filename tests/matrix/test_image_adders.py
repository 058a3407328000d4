"""Tests adder layers on a CUDAMatrix against their formulas in float64, one tap at a time."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from matrices import as_images, assert_holds, assert_images, image_pair, pair, poisoned, poisoned_images

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix
from cudamat.cudamat_conv_gemm import adderAdapt, adderDown, adderOutp, adderUp


class Case(NamedTuple):
    """Describes a test case. Pairs are (y, x). `extra` windows go beyond those that fit."""

    samples: int
    channels: int
    filters: int
    size: tuple
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    extra: tuple = (0, 0)
    inputs: slice = slice(0, None)
    outputs: slice = slice(0, None)

    @property
    def desc(self):
        bounds = self.inputs.start, self.inputs.stop or 0, self.outputs.start, self.outputs.stop or 0
        return cm.GetConvDesc(self.channels, self.filters, *self.kernel, *self.stride, *self.padding, 1, 1, 0, *bounds)

    def operands(self, rng, centre=0):
        """Returns x, g and w, for which half of the differences are clipped."""
        windows = np.add(cm.GetOutputShape(*self.size, self.desc), self.extra)
        shapes = (self.channels, *self.size, self.samples), (self.filters, *windows, self.samples)
        shapes += (cm.GetWShape(self.desc)[3::-1],)
        x, g, w = (rng.standard_normal(shape) for shape in shapes)
        return [values.astype(np.float32).astype(float) for values in (x + centre, g, w + centre)]

    def results(self, x, g, w):
        y, dx, dw = np.zeros_like(g), np.zeros_like(x), np.zeros_like(w)
        for window, tap in itertools.product(np.ndindex(g.shape[1:3]), np.ndindex(self.kernel)):
            pixel = np.multiply(window, self.stride) - self.padding + tap
            is_inside, gradient = all((pixel >= 0) & (pixel < self.size)), g[self.outputs, *window]
            values = x[self.inputs, *pixel] if is_inside else np.zeros((1, self.samples))
            differences = values[:, None] - w[:, *tap, :, None]  # [channel][filter][sample]
            y[self.outputs, *window] -= np.abs(differences).sum(0)
            dw[:, *tap] += (gradient * differences).sum(2)
            if is_inside:
                dx[self.inputs, *pixel] += (gradient * np.clip(-differences, -1, 1)).sum(1)
        return y, dx, dw


CASES = {
    "one of everything": Case(1, 1, 1, (1, 1), (1, 1), padding=(0, 0)),
    "whole tiles": Case(128, 8, 16, (4, 4)),
    "27 taps": Case(128, 3, 16, (4, 4)),
    "10 filters": Case(128, 4, 10, (4, 4)),
    "one case": Case(1, 8, 16, (5, 6)),
    "a short batch": Case(80, 8, 8, (4, 4), stride=(2, 2)),
    "all ragged": Case(131, 5, 9, (7, 9), (3, 2), (2, 1), (1, 2)),
    "strides beyond the kernel": Case(3, 6, 17, (9, 11), (1, 2), (2, 4), (0, 1)),
    "windows outside, and pixels in none": Case(9, 2, 3, (6, 7), (3, 3), (2, 2), (4, 0), (1, -1)),
    "ranges": Case(37, 7, 12, (5, 5), (5, 4), padding=(2, 0), inputs=slice(1, 6), outputs=slice(2, 11)),
    "more parts than windows": Case(2500, 2, 3, (2, 3), (2, 2), padding=(0, 0)),
}
SAME = Case(40, 3, 3, (6, 6))  # Its outputs have the shape of its images.


def assert_near(matrix, expected):
    assert_images(matrix, expected, 3e-6 * max(np.abs(expected).max(), 1))


def passes(images, hidden, filters):
    return (adderUp, images, filters), (adderDown, images, hidden, filters), (adderOutp, images, hidden, filters)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_three_passes(rng, case):
    operands = case.operands(rng)
    for (function, *inputs), result in zip(passes(*map(as_images, operands)), case.results(*operands), strict=True):
        written = case.outputs if function is adderUp else ...
        for keep in (0, 0.5):
            start = rng.uniform(-1, 1, result.shape)
            expected = start.copy()
            expected[written] = keep * start[written] + result[written]
            start[written] = start[written] if keep else np.nan
            function(*inputs, targets := as_images(start), case.desc, keep)
            assert_near(targets, expected)


@pytest.mark.parametrize("name", ["one case", "all ragged", "windows outside, and pixels in none"])
def test_views_keep_to_their_own_memory(rng, name):
    def fenced(values):
        whole = CUDAMatrix(np.pad(values.ravel(), 301, constant_values=np.nan)[None])
        *maps, height, width, samples = values.shape
        view = whole.slice(301, 301 + values.size).reshape((samples, -1))
        return whole, view.set_shape4d((samples, width, height, *maps))

    case = CASES[name]
    operands = case.operands(rng)
    calls = passes(*(fenced(values)[1] for values in operands))
    for (function, *inputs), result in zip(calls, case.results(*operands), strict=True):
        whole, targets = fenced(result * np.nan)
        function(*inputs, targets, case.desc)
        assert_near(targets, result)
        assert np.isnan(whole.asarray()).sum() == 602


def test_images_and_filters_far_from_zero_lose_nothing(rng):
    case = Case(64, 3, 5, (8, 8), padding=(0, 0))
    x, g, w = case.operands(rng, centre=1e5)
    operands = x, g + 1, w
    for (function, *inputs), result in zip(passes(*map(as_images, operands)), case.results(*operands), strict=True):
        function(*inputs, targets := poisoned_images(result.shape), case.desc)
        assert_near(targets, result)


def test_gradients_of_zero_stay_zero(rng):
    x, g, w = SAME.operands(rng)
    inputs, dx, dw = [*map(as_images, (x, 0 * g, w))], poisoned_images(x.shape), poisoned_images(w.shape)
    adderDown(*inputs, dx, SAME.desc)
    adderOutp(*inputs, dw, SAME.desc)
    adderAdapt(dw, dw)
    assert_images(dx, 0 * x, 0)
    assert_images(dw, 0 * w, 0)


def test_nan_reaches_what_depends_on_it_and_no_more(rng):
    x, g, w = SAME.operands(rng)
    x[0, 0, 0, 0] = np.nan  # Taps in the padding read this pixel too.
    for (function, *inputs), result in zip(passes(*map(as_images, (x, g, w))), SAME.results(x, g, w), strict=True):
        function(*inputs, targets := as_images(np.zeros_like(result)), SAME.desc)
        np.testing.assert_array_equal(np.isnan(targets.asarray().T.ravel()), np.isnan(result.ravel()))


@pytest.mark.parametrize(("index", "overwritten"), [(0, 0), (1, 0), (1, 1), (2, 2)])
def test_targets_may_be_inputs(rng, index, overwritten):
    case = SAME._replace(inputs=slice(1, 3))
    operands = case.operands(rng)
    function, *inputs = passes(*map(as_images, operands))[index]
    function(*inputs, inputs[overwritten], case.desc, 2)
    assert_near(inputs[overwritten], 2 * operands[overwritten] + case.results(*operands)[index])


@pytest.mark.parametrize(("samples", "width", "count"), [(1, 300, 7), (5000, 6, 11), (0, 4, 3)])
def test_plain_matrices(rng, samples, width, count):
    (rows, x), (centres, w), (hidden, g) = (pair(rng, s) for s in [(samples, width), (count, width), (samples, count)])
    desc, differences = cm.GetConvDesc(width, count, 1, 1, 1, 1, 0, 0), x[:, None] - w
    adderUp(rows, centres, y := poisoned(g.shape), desc)
    adderDown(rows, hidden, centres, dx := poisoned(x.shape), desc)
    adderOutp(rows, hidden, centres, dw := poisoned(w.shape), desc, scaleGradients=0.01)
    assert_holds(y, -np.abs(differences).sum(2))
    assert_holds(dx, np.einsum("nf,nfj->nj", g, np.clip(-differences, -1, 1)))
    assert_holds(dw, 0.01 * np.einsum("nf,nfj->fj", g, differences))


def adapted(d, rate=0.2):
    return rate * np.sqrt(d.size) * d / max(np.linalg.norm(d), 1e-12)


@pytest.mark.parametrize(
    ("shape", "size"), [((1, 1), 1), ((10, 27), 1e-15), ((10, 27), 1e-9), ((10, 270), 1e30), ((1030, 1031), 1)]
)
def test_the_adaptive_learning_rate(rng, shape, size):
    (gradients, d), (velocity, v) = pair(rng, shape, -size, size), pair(rng, shape)
    adderAdapt(gradients, targets := poisoned(shape))
    np.testing.assert_allclose(targets.asarray(), adapted(d), 1e-6, equal_nan=False)
    adderAdapt(gradients, velocity, 0.5, 0.9)
    assert_holds(velocity, 0.9 * v + adapted(d, 0.5))


def test_a_captured_step_follows_its_inputs_and_gives_the_same_bits(rng):
    case = CASES["all ragged"]
    x, g, w = case.operands(rng)
    matrices = [*map(as_images, (x, g, w))]
    results = [poisoned_images(values.shape) for values in (g, x, w)]

    def body():
        for (function, *inputs), targets in zip(passes(*matrices), results, strict=True):
            function(*inputs, targets, case.desc)
        adderAdapt(results[2], results[2])

    with cm.capture() as step:
        body()
    for _ in range(2):
        operands = case.operands(rng)
        for matrix, values in zip(matrices, operands, strict=True):
            matrix.assign(as_images(values))
        step.replay()
        y, dx, dw = case.results(*operands)
        for targets, expected in zip(results, (y, dx, adapted(dw)), strict=True):
            assert_near(targets, expected)
    replayed = [targets.asarray().copy() for targets in results]
    body()
    for targets, expected in zip(results, replayed, strict=True):
        assert_holds(targets, expected, 0)


def test_what_does_not_fit_or_is_not_supported(rng):
    (x, values), g, w = image_pair(rng, (3, 4, 4, 2)), cm.empty((2, 2, 2, 5)), cm.empty((5, 3, 3, 3))

    def desc(**changes):
        return cm.GetConvDesc(3, 5, 3, 3, 1, 1, 0, 0, **changes)

    for mistake in [
        lambda: adderUp(cm.empty((3, 4, 4, 3)), w, g, desc()),
        lambda: adderUp(cm.empty((2, 4, 4, 6)), w, g, desc()),
        lambda: adderUp(x, cm.empty((5, 27)), g, desc()),
        lambda: adderUp(x, w, g, desc(input_channel_end=4)),
        lambda: adderDown(x, g, w, cm.empty((2, 4, 3, 4)), desc()),
        lambda: adderDown(x, x, w, x, desc()),
        lambda: adderOutp(x, g, w, cm.empty((5, 3, 3, 2)), desc()),
        lambda: adderAdapt(w, x),
    ]:
        with pytest.raises(CUDAMatException, match="dimensions"):
            mistake()
    for changes, remedy in [({"num_groups": 2}, "groups"), ({"kernel_size_t": 2}, "time"), ({"padding_t": 1}, "time")]:
        with pytest.raises(CUDAMatException, match=f"not supported.\n.*{remedy}"):
            adderDown(x, g, w, x, desc(**changes))
    assert_images(x, values, 0)
    square, flipped = cm.empty((3, 3)), cm.empty((3, 3))
    flipped.set_trans(True)
    with pytest.raises(CUDAMatException, match="transposed"):
        adderUp(square, flipped, square, cm.GetConvDesc(3, 3, 1, 1, 1, 1, 0, 0))
