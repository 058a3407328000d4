"""Tests that running one batch ahead of the host changes no result, and loses no batch to a later error."""

import numpy as np
import pytest
from given_weights import with_weights

from convnet.builder import Builder
from convnet.inference.batch_jobs import jobs_for
from convnet.inference.compiler import Inference
from convnet.inference.runner import Request, Runner
from convnet.support.errors import ConvnetError

WIDTH, BATCH, GAIN = 32, 8, 300  # A byte above 218 overflows float16, and the ReLU6 hides that.
STATISTICS = np.zeros(WIDTH, np.float32), np.ones(WIDTH, np.float32)


@pytest.fixture
def compiled(half_device):
    net = Builder("ahead")
    hidden = net.fc("hidden", net.input("x", WIDTH), WIDTH, activation="linear")
    net.fc("output", hidden, WIDTH, activation="relu6")
    network, weights = with_weights(net, hidden=GAIN * np.eye(WIDTH), output=np.eye(WIDTH) / GAIN / 64)
    network.has_auto_precision = True
    return Runner(network, weights, half_device).compiled(Request((network.last_output,)), BATCH, STATISTICS)


@pytest.fixture
def queued(monkeypatch):
    firsts, queue = [], Inference.queue
    monkeypatch.setattr(
        Inference, "queue", lambda self, count, first: firsts.append(first) or queue(self, count, first)
    )
    return firsts


def numbered(parts):
    return [(number, rows, number * BATCH) for number, rows in enumerate(parts)]


@pytest.mark.parametrize("overflowing", [(), (3,), (3, 4), (7,)])
def test_every_batch_gets_its_own_rows(compiled, queued, rng, overflowing):
    parts = [rng.integers(100, 200, (count, WIDTH), np.uint8) for count in (8, 8, 8, 8, 8, 0, 8, 3)]
    for number in overflowing:
        parts[number][1, 5] = 255
    results = [job() for job in jobs_for(*compiled, numbered(parts))]
    assert [number for number, _ in results] == list(range(len(parts))) and not results[5][1]
    actual = np.concatenate([array for _, arrays in results for array in arrays])
    np.testing.assert_allclose(actual.reshape(-1, WIDTH), np.concatenate(parts) / 64, rtol=0.01)
    assert queued == [16, 24, 32, 48, 56], "the first two batches are checked against float32"


def test_the_batch_before_a_bad_one_is_finished(compiled, queued, rng):
    def batches():
        yield from numbered(rng.integers(100, 200, (4, BATCH, WIDTH), np.uint8))
        raise ConvnetError("unreadable")

    finished = []
    with pytest.raises(ConvnetError, match="unreadable"):
        for job in jobs_for(*compiled, batches()):
            finished.append(job()[0])
    assert finished == [0, 1, 2, 3] and queued
