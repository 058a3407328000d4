"""Compares running averages with float64 sums."""

import numpy as np
import pytest
from engines import CPU, GPU_FLOAT32

from cudamat.ops.average import Averaging, update_average
from cudamat.ops.batches import count_step
from cudamat.runtime.dtypes import FLOAT32, INT64
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.program import Program

pytestmark = pytest.mark.parametrize("engine", [CPU, GPU_FLOAT32], indirect=True, ids=str)


def averages(device, sequence, averaging, count=0):
    """Yields the average after each row. It lies between guards, and starts as NaN."""
    length = sequence.shape[1]
    whole, values = device.array(np.full(length + 8, np.nan), FLOAT32), device.zeros((length,), FLOAT32)
    counter = device.array(np.array([count]), INT64)
    program = Program(
        [*update_average(values, whole.view((length,), start=4), counter, averaging), *count_step(counter)]
    )
    for row in sequence:
        values.upload(row)
        program()
        result = whole.download()
        assert np.isnan(result[:4]).all() and np.isnan(result[-4:]).all()
        yield result[4:-4]


@pytest.mark.parametrize("length", [4, 1028, 70_004])
def test_a_period_gives_the_mean_of_its_own_values(engine, rng, length):
    sequence = rng.standard_normal((7, length)).astype(np.float32)
    for index, actual in enumerate(averages(engine.device, sequence, Averaging(period=3), count=3 << 32)):
        expected = sequence[index - index % 3 : index + 1].mean(axis=0, dtype=np.float64)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6, equal_nan=False)


def test_a_moving_average_warms_up_to_its_decay(engine, rng):
    sequence, expected = rng.standard_normal((40, 36)).astype(np.float32), np.zeros(36)
    for index, actual in enumerate(averages(engine.device, sequence, Averaging(power=9, min_rate=0.3))):
        decay = min(0.7, index / (index + 10))
        expected = decay * expected + (1 - decay) * sequence[index].astype(np.float64)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6, equal_nan=False)


def test_buffers_of_different_lengths_are_refused(engine):
    values, average = (engine.device.zeros((length,), FLOAT32) for length in (4, 8))
    with pytest.raises(ShapeError, match="of one length"):
        update_average(values, average, engine.device.zeros((1,), INT64), Averaging())
