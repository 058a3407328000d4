import gc

import numpy as np
import pytest

from cudamat.ops.epilogue import Epilogue, pointwise
from cudamat.runtime import tuning
from cudamat.runtime.dependencies import CriticalPath
from cudamat.runtime.dtypes import FLOAT32


@pytest.fixture
def timed(gpu, monkeypatch, tmp_path):
    """Returns the lengths of the timed candidates. They do run, but each is reported to take a second per launch."""
    candidates, time_launches = [], gpu.time_launches

    def count_launches(launches):
        assert time_launches(launches) > 0
        candidates.append(len(launches))
        return len(launches)

    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_decided", {})
    monkeypatch.setattr(gpu, "time_launches", count_launches)
    return candidates


def test_the_fastest_candidate_is_found_once_and_without_touching_the_operands(gpu, timed):
    x, y = (gpu.array(np.ones((1, 1, 1, 8)), FLOAT32) for _ in range(2))

    def candidate(number):
        return pointwise(x, y, Epilogue(2.0)) * (3, 1, 2)[number]

    def lower():
        return candidate(tuning.choose("doubling", 3, candidate))

    assert len(lower()) == 3
    assert len(tuning.tuned(gpu, lower)) == 1
    assert (y.download() == 1).all()
    tuning._decided.clear()  # This simulates a new process.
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


def test_a_side_branch_is_not_critical():
    chain = [[], *([step] for step in range(7))]
    schedule = CriticalPath([*chain, [0], [8, 7]])
    assert [position for position in range(10) if not schedule.is_critical(position)] == [8]
