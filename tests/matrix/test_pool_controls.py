import gc

import pytest

import cudamat as cm
from cudamat import CUDAMatException

MIB = 1 << 20


@pytest.fixture
def start():
    """Returns the memory statistics after emptying the cache."""
    gc.collect()
    cm.release_memory()
    yield cm.memory_stats()
    cm.set_memory_limit(None)


def mebibytes(count):
    return cm.empty((MIB // 4, count))


def test_statistics_and_release(start):
    assert (start.cached, start.limit, start.staging) == (0, None, 0)
    held = mebibytes(2)
    for _ in range(3):
        mebibytes(1)
    now = cm.memory_stats()
    assert (now.used - start.used, now.cached) == (2 * MIB, MIB)
    assert (now.reservations - start.reservations, now.reuses - start.reuses) == (2, 2)
    assert now.peak >= now.used + MIB and now.free > 0
    cm.release_memory()
    assert (cm.memory_stats().cached, held.sum()) == (0, 0)


def test_a_limit_frees_the_cache_and_garbage_and_then_raises(start):
    mebibytes(8)
    cm.set_memory_limit(start.used + 4 * MIB)
    assert cm.memory_stats()[1:4:2] == (0, start.used + 4 * MIB)
    mebibytes(2)
    garbage = mebibytes(3)
    garbage.itself = garbage
    del garbage
    held = mebibytes(2)
    with pytest.raises(CUDAMatException, match="3,145,728 bytes wanted, 2,097,152 free within the limit") as caught:
        mebibytes(3)
    assert isinstance(caught.value, MemoryError)
    held.free_device_memory()
    assert mebibytes(4).shape[1] == 4
    cm.set_memory_limit(None)
    assert mebibytes(5).sum() == 0


def test_more_than_the_device_has(start):
    with pytest.raises(CUDAMatException, match=r"bytes wanted, [\d,]+ free, "):
        mebibytes(100 * start.free // MIB)
    assert cm.memory_stats().used == start.used
