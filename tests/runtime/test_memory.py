import itertools
import threading
import time

import numpy as np
import pytest

from cudamat.runtime.dependencies import dependencies
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8
from cudamat.runtime.errors import OutOfMemoryError, ShapeError
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Memory, Pool
from cudamat.runtime.memory_plan import plan_memory


class SmallSource:
    def __init__(self, capacity):
        self.capacity, self.blocks, self.addresses = capacity, {}, itertools.count(1)

    def free_bytes(self):
        return self.capacity - sum(self.blocks.values())

    def reserve(self, nbytes):
        if nbytes > self.free_bytes():
            return 0
        self.blocks[address := next(self.addresses)] = nbytes
        return address

    def release(self, address):
        del self.blocks[address]


def allocated(pool, nbytes):
    memory = Memory(pool, nbytes)
    memory.allocate()
    return memory


def test_the_pool_reuses_blocks_and_gives_up_its_cache_before_failing():
    pool = Pool(SmallSource(4096), 1 << 20)
    address = allocated(pool, 3000).address
    assert (pool.used, pool.cached, pool.peak) == (0, 3072, 3072)
    assert allocated(pool, 2900).address == address
    held = allocated(pool, 2048)
    assert (pool.used, pool.cached) == (held.nbytes, 0)
    with pytest.raises(OutOfMemoryError, match="4,096 bytes wanted, 2,048 free"):
        allocated(pool, 4096)


def test_a_thread_that_is_short_of_memory_waits_for_anothers_release():
    source, begun, found = SmallSource(4096), threading.Event(), []
    pool, release = Pool(source, 1 << 20), source.release
    [allocated(pool, 512) for _ in range(8)]
    source.release = lambda address: (begun.set(), time.sleep(0.05), release(address))
    thread = threading.Thread(target=lambda: found.append(allocated(pool, 2048)))
    thread.start()
    begun.wait()
    found.append(allocated(pool, 2048))
    thread.join()
    assert (len(found), pool.used, pool.cached) == (2, 4096, 0)


def test_a_view_cannot_leave_its_memory(device):
    buffer = device.array(np.arange(10), FLOAT32)
    assert buffer.view((2, 2), 3, start=4).download().tolist() == [[4, 5], [7, 8]]
    with pytest.raises(ShapeError):
        buffer.view((2, 2), 3, start=5)


def test_float16_converts_as_numpy_does():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    widened = halves.astype(np.float32)
    np.testing.assert_array_equal(FLOAT16.decode(halves.reshape(256, 256).T), widened.reshape(256, 256).T)
    sizes = np.append(widened[:0x7C00], np.float32(1 << 16))
    ties = (sizes[:-1] + sizes[1:]) / 2
    values = np.concatenate([sizes, ties, *(np.nextafter(ties, np.float32(to)) for to in (0, np.inf))])
    values = np.concatenate([values, np.array([1e-45, 1e-30, 3e38, np.inf, np.nan], np.float32)])
    with np.errstate(over="ignore"):
        for own in (values, -values, values[:0], values.astype(np.float64) * (1 + 1e-12)):
            assert FLOAT16.encode(own).tobytes() == own.astype(np.float16).tobytes()


def test_bfloat16_rounds_to_nearest_even():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -np.inf, np.nan])
    np.testing.assert_array_equal(BFLOAT16.decode(BFLOAT16.encode(values)), [1, 1 + 2**-6, 1 + 2**-7, -np.inf, np.nan])


def random_launches(rng, buffers):
    return [Launch(list(rng.choice(buffers[max(i - 4, 0) : i + 1], 2)), [buffers[i]]) for i in range(len(buffers))]


def overlap(first, second):
    return first.address < second.address + second.nbytes and second.address < first.address + first.nbytes


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_shares_only_bytes_that_are_never_live_together_and_orders_their_users(cpu, seed):
    rng = np.random.default_rng(seed)
    buffers = [cpu.temporary((int(size),), UINT8) for size in rng.integers(1, 50_000, 30)]
    launches, kept = random_launches(rng, buffers), buffers[3]
    plan = plan_memory(launches, {kept.memory}, smallest_shared=0)
    assert plan.nbytes < sum(buffer.nbytes for buffer in buffers) / 2
    arena = Memory(cpu.pool, plan.nbytes)
    for memory, offset in plan.offsets.items():
        memory.place(arena, offset)
    for (_, early), (born, late) in itertools.combinations(enumerate(buffers), 2):
        if early is kept or any(early in launch.reads for launch in launches[born:]):
            assert not overlap(early, late)

    ancestors = []
    for waits in dependencies(launches):
        ancestors.append(set(waits).union(*(ancestors[wait] for wait in waits)))
    for (i, first), (j, second) in itertools.combinations(enumerate(launches), 2):
        clashes = [
            *itertools.product(first.writes, second.reads + second.writes),
            *itertools.product(first.reads, second.writes),
        ]
        if any(overlap(*pair) for pair in clashes):
            assert i in ancestors[j]


def test_launches_that_only_share_an_input_do_not_wait_for_each_other(cpu):
    x, left, right, total = (cpu.empty((4,), UINT8) for _ in range(4))
    launches = [Launch([], [x]), Launch([x], [left]), Launch([x], [right]), Launch([x, left, right], [total])]
    assert dependencies(launches) == [[], [0], [0], [2, 1]]
