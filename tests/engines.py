"""Lists the engines that an op can run on, and provides operands, poisoned outputs and a comparison that NaN fails."""

from typing import Any, NamedTuple

import numpy as np
import pytest

from cudamat.ops import conv_engines
from cudamat.ops.images import pitch_of
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cudamat.runtime.program import Program

ROUNDING = {FLOAT32: 2.0**-23, FLOAT16: 2.0**-11, BFLOAT16: 2.0**-8}


class Engine(NamedTuple):
    device: Any
    dtype: Any
    tier: str = ""
    tf32: bool = False

    def __str__(self):
        return "-".join(filter(None, [str(self.device), "tf32" if self.tf32 else self.dtype.name, self.tier]))

    @property
    def is_cudnn(self):
        return self.tier == "cudnn"

    @property
    def options(self):
        """Returns the keyword arguments for a convolution."""
        return {"tf32": self.tf32, "engine": conv_engines.Engine("cudnn" if self.is_cudnn else "native")}

    def slack(self, product, bias=0):
        """Returns extra tolerance for cuDNN.

        It rounds a GEMM's result to the operands' dtype before any epilogue, and may round partial sums and a bias.
        """
        typical = np.sqrt(np.mean(np.square(product)))
        return self.is_cudnn * ROUNDING[self.dtype] * (np.abs(product) + typical + np.abs(bias))

    def put(self, values, dtype=None):
        return self.device.array(values, dtype or self.dtype, pitch_of(self.device, values.shape[-1]))

    def random(self, rng, shape, dtype=None):
        """Returns a buffer of normal random numbers, and exactly those numbers in float64."""
        dtype = dtype or self.dtype
        values = dtype.decode(dtype.encode(rng.standard_normal(shape))).astype(np.float64)
        return self.put(values, dtype), values

    def poisoned(self, shape, dtype=None):
        """Returns a buffer that is all NaN, including the padding."""
        dtype, pitch = dtype or self.dtype, pitch_of(self.device, shape[-1])
        return self.device.array(np.full((*shape[:-1], pitch), np.nan), dtype).view(shape, pitch)


CPU = Engine("cpu", FLOAT32)
GPU_FLOAT32, GPU_BFLOAT16 = Engine("cuda", FLOAT32, "fma"), Engine("cuda", BFLOAT16, "fma")
GPU_FLOAT16 = Engine("cuda", FLOAT16, "fma")
ENGINES = [
    CPU,
    GPU_FLOAT32,
    GPU_BFLOAT16,
    Engine("cuda", FLOAT32, "mma", tf32=True),
    Engine("cuda", FLOAT32, "wgmma"),
    *(Engine("cuda", dtype, tier) for dtype in (BFLOAT16, FLOAT16) for tier in ("mma", "wgmma")),
]
# "simulated" is a GPU in NumPy, with a stand-in for the library.
CUDNN_ENGINES = [
    Engine(device, dtype, "cudnn", tf32)
    for device in ("simulated", "cuda")
    for dtype, tf32 in ((FLOAT32, False), (FLOAT32, True), (BFLOAT16, False), (FLOAT16, False))
]
CONV_ENGINES = ENGINES + CUDNN_ENGINES
each_conv_engine = pytest.mark.parametrize("engine", CONV_ENGINES, indirect=True, ids=str)
# For ops that have no tiers.
each_type = pytest.mark.parametrize("engine", [CPU, GPU_FLOAT32, GPU_BFLOAT16, GPU_FLOAT16], indirect=True, ids=str)


def run(launches):
    Program(launches)()


def assert_matches(buffer, expected, noise=2e-5, rounded=None, slack=0):
    """Checks a buffer, allowing one rounding to its dtype and `noise` times the typical value. Padding must be zero.

    `rounded` is a term of `expected` that may have been rounded on its own too. `slack` is a further allowance.
    """
    whole = buffer.view((*buffer.shape[:-1], buffer.pitch)).download()
    actual, padding = np.split(whole, [buffer.shape[-1]], axis=-1)
    typical = np.sqrt(np.mean(np.square(expected)))
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()
    if rounded is not None or np.any(slack):
        allowed = slack + 1.01 * ROUNDING[buffer.dtype] * np.abs(0 if rounded is None else rounded)
        actual = actual - np.clip(actual - expected, -allowed, allowed)
    np.testing.assert_allclose(
        actual, expected, rtol=1.01 * ROUNDING[buffer.dtype] + noise, atol=noise * typical + 1e-7
    )
    assert (padding == 0).all()


def run_with_sums(launches, *requests):
    """Runs launches, and keeps the partial sums that they fuse, which start as NaN."""
    for parts in filter(None, (request.parts for request in requests)):
        parts.memory.allocate()
        parts.upload(np.full(parts.shape, np.nan, np.float32))
    run(launches)


def assert_sums_match(sums, out, paired=None):
    """Checks `ChannelSums`, if they were fused, against what `out` holds and the values that it is paired with."""
    if sums.parts:
        written = out.download().astype(float)
        terms = np.stack([written, written * (written if paired is None else paired)], -1).reshape(-1, 2 * out.shape[3])
        totals, padding = np.split(sums.parts.download().sum(0, float), [terms.shape[1]])
        assert (np.abs(totals - terms.sum(0)) <= 1e-5 * np.abs(terms).sum(0)).all()
        assert (padding == 0).all()
