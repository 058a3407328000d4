import numpy as np
import pytest
from engines import ENGINES, ROUNDING, assert_matches, run

from cudamat.ops.epilogue import Epilogue
from cudamat.ops.matmul import Heads, attention
from cudamat.runtime.dtypes import FLOAT32

each_tier = pytest.mark.parametrize(
    "engine", [engine for engine in ENGINES if engine.tier != "wgmma" and not engine.tf32], indirect=True, ids=str
)


def reference(q, k, v, heads, scale, bias=0):
    """Takes (samples, groups, tokens, channels)."""
    q, k, v = (x.reshape(*x.shape[:3], heads, -1) for x in (q, k, v))
    scores = scale * np.einsum("ngqhd,ngkhd->nghqk", q, k) + bias
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    result, bound = (np.einsum("nghqk,ngkhd->ngqhd", weights, x).reshape(*q.shape[:3], -1) for x in (v, abs(v)))
    return result, bound


def check(engine, out, expected, bound):
    """Tensor cores round the weights to 16 bits, and padded heads round the result before the epilogue."""
    assert_matches(out, expected, slack=2 * ROUNDING[engine.dtype] * bound)


@each_tier
@pytest.mark.parametrize(
    ("heads", "depth", "tokens"), [(1, 8, 1), (2, 64, 70), (3, 15, 17), (1, 80, 130), (1, 136, 9), (1, 24, 790)]
)
def test_packed_self_attention(engine, rng, monkeypatch, heads, depth, tokens):
    if engine.device.is_gpu:  # A long sequence then fills the GPU.
        monkeypatch.setattr(engine.device, "chip", engine.device.chip._replace(multiprocessors=5))
    width = heads * depth
    (x, values), out = engine.random(rng, (2, 1, tokens, 3 * width)), engine.poisoned((2, 1, tokens, width))
    run(attention([Heads(x, part * width, depth) for part in range(3)], None, out, 2, 0.3))
    check(engine, out, *reference(*np.split(values, 3, axis=-1), heads, 0.3))


@each_tier
@pytest.mark.parametrize(("depth", "v_depth", "biases"), [(16, 40, (1, 1)), (24, 8, (1, 2)), (5, 3, (3, 2))])
def test_groups_and_biases_with_separate_operands_and_a_float32_output(engine, rng, depth, v_depth, biases):
    samples, groups, heads, queries, keys = 2, 3, 2, 19, 67
    sizes = (queries, depth), (keys, depth), (keys, v_depth)
    operands = [engine.random(rng, (samples, groups, tokens, heads * own)) for tokens, own in sizes]
    bias = rng.standard_normal((*biases, queries, keys)).astype(np.float32)
    bias[..., 3, :65] = np.finfo(np.float32).min  # A mask hides this query's whole first tile of keys.
    shape = samples, groups, queries, heads * v_depth
    (addend, added), out = engine.random(rng, shape, FLOAT32), engine.poisoned(shape, FLOAT32)
    qkv = [Heads(buffer, 0, own) for (buffer, _), (_, own) in zip(operands, sizes, strict=True)]
    on_device = engine.put(bias.reshape(1, -1, queries, keys), FLOAT32)
    run(attention(qkv, on_device, out, samples * groups, -0.4, Epilogue(addend=addend)))
    expected, bound = reference(*(values for _, values in operands), heads, -0.4, bias)
    check(engine, out, expected + added, bound)


@each_tier
def test_scores_beyond_float16_are_exact_and_nan_stays_in_its_sequence(engine, rng):
    values = 64 * rng.integers(-8, 9, (2, 1, 70, 24)).astype(float)
    expected, bound = reference(*np.split(values, 3, axis=-1), 1, 1.0)
    values[1, 0, 5, 8] = np.nan
    x, out = engine.put(values), engine.poisoned(expected.shape)
    run(attention([Heads(x, start, 8) for start in (0, 8, 16)], None, out, 2, 1.0))
    check(engine, out.view((1, *out.shape[1:])), expected[:1], bound[:1])
    assert np.isnan(out.download()[1]).all()
