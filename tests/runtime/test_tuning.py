import gc

import numpy as np
import pytest

from cudamat.ops.epilogue import Epilogue, pointwise
from cudamat.runtime import tuning
from cudamat.runtime.dependencies import Schedule
from cudamat.runtime.dtypes import FLOAT32


@pytest.fixture
def timed(gpu, monkeypatch, tmp_path):
    """The lengths of the ways that were timed. They do run, but each is said to take a second per launch."""
    ways, time_launches = [], gpu.time_launches

    def count_launches(launches):
        assert time_launches(launches) > 0
        ways.append(len(launches))
        return len(launches)

    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_decided", {})
    monkeypatch.setattr(gpu, "time_launches", count_launches)
    return ways


def test_the_fastest_way_is_found_once_and_without_touching_the_operands(gpu, timed):
    x, y = (gpu.array(np.ones((1, 1, 1, 8)), FLOAT32) for _ in range(2))

    def way(number):
        return pointwise(x, y, Epilogue(2.0)) * (3, 1, 2)[number]

    def lower():
        return way(tuning.choose("doubling", 3, way))

    assert len(lower()) == 3
    assert len(tuning.tuned(gpu, lower)) == 1
    assert (y.download() == 1).all()
    tuning._decided.clear()  # as in a new process
    assert len(tuning.tuned(gpu, lower)) == 1
    assert len(timed) == 3
    assert len(lower()) == 3


def test_timing_gives_its_memory_back_at_once(gpu, timed):
    x, y = (gpu.array(np.ones((1, 1, 1, 8)), FLOAT32) for _ in range(2))
    gc.collect()
    used = gpu.pool.used
    gc.disable()
    try:
        tuning.tuned(gpu, lambda: pointwise(x, y) * (1 + tuning.choose("copying", 2, lambda _: pointwise(x, y))))
        assert (len(timed), gpu.pool.used) == (2, used)
    finally:
        gc.enable()


def test_a_side_branch_is_not_urgent():
    chain = [[], *([step] for step in range(7))]
    schedule = Schedule([*chain, [0], [8, 7]])
    assert [position for position in range(10) if not schedule.is_urgent(position)] == [8]
