import numpy as np
import pytest
import reference
from engines import GPU_BFLOAT16, GPU_FLOAT32, assert_matches, each_type, run

from cudamat.ops import batch_norm, pool
from cudamat.ops.batch_norm import BatchNorm
from cudamat.ops.epilogue import TABLE_ROWS, Activation, ActivationBackward, Epilogue, pointwise, relu_mask_for
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError

SHAPES = [(2, 1, 1, 1), (7, 5, 3, 3), (5, 9, 11, 21), (6, 1, 1, 2500), (40, 17, 16, 16)]
EPSILON, KEPT, AXES = 1e-3, 0.75, (0, 1, 2)


def random_norm(engine, rng, channels, standard=True):
    values = [rng.uniform(low, 2, (1, 1, 1, channels)).astype(np.float32).astype(float) for low in (-2, -2, -2, 0.1)]
    return BatchNorm(*(engine.put(vector, FLOAT32) for vector in values), EPSILON, KEPT, standard), values


@each_type
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_forward_and_backward(engine, rng, shape):
    standard, channels = shape[3] % 2 == 1, (1, 1, 1, shape[3])
    norm, (gamma, beta, mean, spread) = random_norm(engine, rng, shape[3], standard)
    (x, values), (dy, dy_values) = engine.random(rng, shape), engine.random(rng, shape)
    y, dx, tables = engine.poisoned(shape), engine.poisoned(shape), [batch_norm.table_for(x) for _ in range(2)]
    gradients = engine.poisoned(channels, FLOAT32), engine.poisoned(channels, FLOAT32)
    for gradient in gradients:  # Their padding is never written.
        gradient.view((gradient.pitch,)).upload(np.where(np.arange(gradient.pitch) < shape[3], np.nan, 0))
    run(
        batch_norm.training_table(x, norm, tables[0])
        + batch_norm.affine(x, tables[0], y)
        + batch_norm.backward_table(x, dy, *tables, gradients, 0.5)
        + batch_norm.affine(dy, tables[1], dx, second=x)
    )
    normalized = reference.standardise(values, EPSILON)
    std = np.sqrt(values.var(AXES, keepdims=True) + EPSILON)
    assert_matches(y, gamma * normalized + beta)
    assert_matches(norm.running_mean, KEPT * mean + (1 - KEPT) * values.mean(AXES))
    assert_matches(norm.running_spread, KEPT * spread + (1 - KEPT) * (values.var(AXES, ddof=1) if standard else std))
    assert_matches(gradients[0], 0.5 * (dy_values * normalized).sum(AXES, keepdims=True))
    assert_matches(gradients[1], 0.5 * dy_values.sum(AXES, keepdims=True))
    centered = dy_values - dy_values.mean(AXES) - normalized * (dy_values * normalized).mean(AXES)
    assert_matches(dx, gamma / std * centered, 2e-3 if shape[0] == 2 else 5e-5)  # Two values nearly cancel.


@each_type
@pytest.mark.parametrize("standard", [False, True])
def test_inference_uses_the_running_statistics(engine, rng, standard):
    norm, (gamma, beta, mean, spread) = random_norm(engine, rng, 13, standard)
    (x, values), y = engine.random(rng, (1, 2, 3, 13)), engine.poisoned((1, 2, 3, 13))
    table = batch_norm.table_for(x)
    run(batch_norm.inference_table(norm, table) + batch_norm.affine(x, table, y))
    assert_matches(y, gamma * (values - mean) / (np.sqrt(spread + EPSILON) if standard else spread) + beta)
    assert_matches(norm.running_mean, mean)


@pytest.mark.parametrize("mean", [1000, -30000])
def test_a_large_mean_does_not_cancel_the_variance(device, rng, mean):
    engine, shape = GPU_BFLOAT16._replace(device=device, dtype=FLOAT32), (50, 9, 9, 5)
    values = (mean + rng.standard_normal(shape)).astype(np.float32).astype(float)
    x, (norm, (*_, spread)) = engine.put(values), random_norm(engine, rng, 5)
    run(batch_norm.training_table(x, norm, batch_norm.table_for(x)))
    assert_matches(norm.running_spread, KEPT * spread + (1 - KEPT) * values.var(AXES, ddof=1))


def test_one_value_is_too_few(cpu, rng):
    engine = GPU_BFLOAT16._replace(device=cpu, dtype=FLOAT32)
    x = engine.poisoned((1, 1, 1, 4))
    with pytest.raises(ShapeError, match="raise batch_size"):
        batch_norm.training_table(x, random_norm(engine, rng, 4)[0], batch_norm.table_for(x))


@pytest.mark.parametrize("engine", [GPU_BFLOAT16], indirect=True, ids=str)
@pytest.mark.parametrize("shape", SHAPES[2:4], ids=str)
def test_a_relus_bit_mask_gives_the_same_gradient_as_its_values(engine, rng, shape):
    (x, _), (dy, dy_values), (norm, _) = (
        *(engine.random(rng, shape) for _ in range(2)),
        random_norm(engine, rng, shape[3]),
    )
    y, dx, table = engine.poisoned(shape), engine.poisoned(shape), batch_norm.table_for(x)
    mask = relu_mask_for(y)
    run(
        batch_norm.inference_table(norm, table)
        + batch_norm.affine(x, table, y, Epilogue(activation=Activation.RELU), relu_mask=mask)
        + pointwise(dy, dx, Epilogue(backward=ActivationBackward(Activation.RELU, mask, 0.5)))
    )
    assert 0.2 < np.mean(y.download() > 0) < 0.8
    assert_matches(dx, 2 * dy_values * (y.download() > 0))


@pytest.mark.parametrize("engine", [GPU_FLOAT32, GPU_BFLOAT16], indirect=True, ids=str)
@pytest.mark.parametrize("shape", SHAPES[1:4], ids=str)
def test_two_batch_norms_are_added_in_one_pass(engine, rng, shape):
    (x, second), values = zip(*(engine.random(rng, shape) for _ in range(2)), strict=True)
    tables, rows = zip(*(engine.random(rng, (1, 1, TABLE_ROWS, shape[3]), FLOAT32) for _ in range(2)), strict=True)
    y = engine.poisoned(shape)
    run(batch_norm.affine(x, tables[0], y, Epilogue(activation=Activation.RELU), second, tables[1]))
    total = sum(table[0, 0, 0] * own + table[0, 0, 1] for table, own in zip(rows, values, strict=True))
    assert_matches(y, np.maximum(total, 0))


@pytest.mark.parametrize("engine", [GPU_BFLOAT16], indirect=True, ids=str)
def test_a_max_pool_can_normalize_as_it_reads(engine, rng):
    shape, window, kind = (3, 9, 8, 21), Window((3, 3), (2, 2), (1, 1)), pool.Kind.FIRST_MAXIMUM
    (x, values), (norm, (gamma, beta, mean, spread)) = engine.random(rng, shape), random_norm(engine, rng, 21)
    active = np.maximum(gamma * (values - mean) / np.sqrt(spread + EPSILON) + beta, 0)
    expected = reference.pool(active, window, False)
    (dy, dy_values), y, dx = engine.random(rng, expected.shape), engine.poisoned(expected.shape), engine.poisoned(shape)
    table, argmax_indices = batch_norm.table_for(x), pool.argmax_for(y, window)
    run(
        batch_norm.inference_table(norm, table)
        + pool.forward(x, y, window, kind, argmax_indices, True, table=table)
        + pool.backward(dy, dx, window, kind, argmax_indices=argmax_indices)
    )
    assert_matches(y, expected)
    assert_matches(dx, reference.pool_gradient(active, dy_values, window, False, first_only=True) * (active > 0))


@pytest.mark.parametrize("engine", [GPU_BFLOAT16], indirect=True, ids=str)
@pytest.mark.parametrize("shape", [(3, 9, 8, 3), (9, 21, 20, 21), (2, 5, 4, 300)], ids=str)
def test_a_max_pool_can_backpropagate_through_batch_norm(engine, rng, shape):
    window, kind = Window((3, 2), (2, 2), (1, 0)), pool.Kind.FIRST_MAXIMUM
    (x, values), (norm, (gamma, beta, *_)) = engine.random(rng, shape), random_norm(engine, rng, shape[3])
    normalized = reference.standardise(values, EPSILON)
    active = np.maximum(gamma * normalized + beta, 0)
    dy, dy_values = engine.random(rng, reference.pool(active, window, False).shape)
    y, dx, tables = engine.poisoned(dy.shape), engine.poisoned(shape), [batch_norm.table_for(x) for _ in range(2)]
    argmax_indices, gradients = (
        pool.argmax_for(y, window),
        [engine.random(rng, gamma.shape, FLOAT32)[0] for _ in range(2)],
    )
    summing, parts = pool.gradient_sums(dy, x, window, argmax_indices)
    run(
        batch_norm.training_table(x, norm, tables[0])
        + pool.forward(x, y, window, kind, argmax_indices, True, table=tables[0])
        + summing
        + batch_norm.backward_table(x, None, *tables, gradients, 1, parts)
        + pool.backward(dy, dx, window, kind, x, None, argmax_indices, table=tables[1])
    )
    sent = reference.pool_gradient(active, dy_values, window, False, first_only=True) * (active > 0)
    assert_matches(gradients[0], (sent * normalized).sum(AXES, keepdims=True))
    centered = sent - sent.mean(AXES) - normalized * (sent * normalized).mean(AXES)
    assert_matches(dx, gamma / np.sqrt(values.var(AXES) + EPSILON) * centered)
