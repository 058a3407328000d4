"""Checks where a step all-reduces its gradients. The GPUs are only described, and NCCL's calls are recorded."""

import contextlib
import ctypes
import itertools
import threading

import numpy as np
import pytest

from convnet.data.order import Order, Shard
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.ir import stores
from convnet.parallel import buckets
from convnet.parallel.host_exchange import HostExchange
from convnet.parallel.ranks import Ranks
from convnet.training.trainer import Trainer
from cudamat.runtime import nccl
from cudamat.runtime.dependencies import dependencies
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.gpu import DescribedGpu
from cudamat.runtime.launch import HostLaunch, LibraryLaunch
from cudamat.runtime.program import Program


class Averaging(Ranks):
    def __init__(self, exchange):
        self._exchange = exchange

    def with_all_reduce(self, launches, buffers):
        return buckets.insert(launches, buffers, buckets.plan(launches, buffers), self._exchange)


@pytest.fixture
def model(project, monkeypatch):
    monkeypatch.setattr(stores, "LARGE", 50)
    monkeypatch.setattr(buckets, "MIN_BYTES", 1)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")
    model = read_config("net.pbtxt", schema.Model)
    model.train_dataset.CopyFrom(read_config("train.pbtxt", schema.DatasetConfig))
    return model


def ancestors_of(launches):
    found = []
    for waits in dependencies(launches):
        found.append(set(waits).union(*(found[earlier] for earlier in waits)))
    return found


def span(buffer):
    return set(range(buffer.address, buffer.address + buffer.nbytes))


@pytest.mark.parametrize("precision", ["FLOAT32", "BFLOAT16"])
def test_nccl_averages_each_result_once_between_its_writers_and_the_update(model, monkeypatch, precision):
    gpu, calls = DescribedGpu("sm_90a"), []
    gpu.context = contextlib.nullcontext()
    monkeypatch.setattr(gpu, "compile", lambda kernels: {})
    monkeypatch.setattr(nccl, "_call", lambda *call: calls.append(call))
    model.precision = precision
    trainer = Trainer(model, gpu, ranks=Averaging(nccl.Communicator(gpu, bytes(128), 0, 1)))
    launches, store = trainer.program.launches, trainer.store
    ancestors, owners = ancestors_of(launches), {}
    averages = [at for at, launch in enumerate(launches) if isinstance(launch, LibraryLaunch)]
    for at in averages:
        calls.clear()
        launches[at].play(77)
        assert [calls[0], calls[-1]] == [("ncclGroupStart",), ("ncclGroupEnd",)]
        for _, source, place, count, *_, stream in calls[1:-1]:
            assert source == place and stream == 77 and owners.keys().isdisjoint(range(place, place + 4 * count))
            owners |= dict.fromkeys(range(place, place + 4 * count), at)
    assert all(earlier in ancestors[later] for earlier, later in itertools.pairwise(averages))

    names = [launch.kernel.name if at not in averages else "" for at, launch in enumerate(launches)]
    for parameter in store.parameters:
        result = store.value(parameter) if parameter.is_statistic else store.gradient(parameter)
        (average,) = {owners[byte] for byte in span(result)}
        assert parameter.is_statistic or owners.keys().isdisjoint(span(store.value(parameter)))
        for at, launch in enumerate(launches):
            if any(span(result) & span(buffer) for buffer in launch.reads + launch.writes) and at != average:
                assert average in ancestors[at] if names[at] == "update_weights" else at in ancestors[average]

    head = next(p for p in store.parameters if p.name == "pool:output:weight")
    first = owners[store.gradient(head).address]
    assert any(name.startswith("conv") and first not in ancestors[at] for at, name in enumerate(names) if at > first)


def test_the_host_averages_while_later_launches_run(device):
    """The first bucket cannot end until the launch after it has run."""
    later_has_run, seen = threading.Event(), []

    def halve(values):
        seen.append(later_has_run.wait(60))
        values /= 2

    flat = device.array(np.arange(12.0), FLOAT32)
    parts = [flat.view((3,), start=start) for start in (6, 3, 0, 9)]
    work = [HostLaunch(lambda: None, (), parts[:2]), HostLaunch(later_has_run.set, (), parts[2:3])]
    Program(buckets.insert(work, parts, [[0, 1], [2]], HostExchange(halve)))()
    assert seen == [True, True]
    np.testing.assert_array_equal(flat.download(), [*np.arange(9) / 2, 9, 10, 11])


def test_buckets_follow_the_backward_pass_and_leave_out_what_nothing_writes(cpu):
    gradients = [cpu.temporary((kibibytes * 256,), FLOAT32) for kibibytes in (4, 900, 200, 100, 4000, 8)]
    launches = [HostLaunch(print, (), [gradient]) for gradient in reversed(gradients[:5])]
    assert buckets.plan(launches, gradients) == [[4], [3, 2, 1], [0]]


@pytest.mark.parametrize("seed", range(30))
def test_the_shards_of_an_order_make_up_its_batches(seed):
    rng = np.random.default_rng(seed)
    ranks, size, spare, more, passes, run = rng.integers(1, [5, 5, 20, 30, 3, 4]).tolist()
    order = Order(
        ranks * size + spare + more, ranks * size, ranks * size + spare, passes, run - 1, bool(seed % 2), seed
    )
    for number in range(5):
        rows, shares = order.chunk(number // passes), [Shard(order, index, ranks) for index in range(ranks)]
        held = [rows[share.places(number // passes)] for share in shares]
        assert [len(own) for own in held] == [share.chunk_size for share in shares]
        served = [own[share.positions(number)] for own, share in zip(held, shares, strict=True)]
        np.testing.assert_array_equal(np.hstack(served), rows[order.positions(number)])


def test_the_real_nccl_loads_and_explains_its_errors(monkeypatch):
    pytest.importorskip("nvidia.nccl")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    assert len(identity := nccl.new_identity()) == ctypes.sizeof(nccl.Identity) and any(identity)
    with pytest.raises(DeviceError, match=r"invalid argument .* in ncclAllReduce"):
        nccl._call("ncclAllReduce", 0, 0, 1, nccl.NCCL_FLOAT32, nccl.NCCL_AVERAGE, None, None)
