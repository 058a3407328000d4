"""Tests that the host orders the work of a GPU's streams, on a mock that runs nothing until it is awaited."""

import contextlib

import numpy as np
import pytest
from jpeg_kit import by_pillow, fallbacks_after_comparing, saved_all, scene

from convnet.builder import Builder
from convnet.data.device.rows import DeviceRows
from convnet.data.images.device_jpeg import decoders, native, worker
from convnet.data.images.device_jpeg.cache import ScanCache
from convnet.data.images.transform import ImageTransform
from convnet.formats.pbtxt.network import Network
from convnet.inference import image_batches
from convnet.inference.slots import Slots
from cudamat.runtime.async_uploads import PINNED_BYTES, QueuedDownload, QueuedWork, uploading
from cudamat.runtime.dtypes import FLOAT32, UINT8


@pytest.fixture
def lazy(monkeypatch, cpu):
    pytest.importorskip("cuda.bindings", reason="needs the extra `nvrtc`, which `test` includes")
    from lazy_gpu import LazyGpu

    gpu = LazyGpu()

    class QueuedPass(native.Pass):
        def launch(self, stages, stream):
            gpu.enqueue(stream, lambda: super(QueuedPass, self).launch(stages, stream))

    monkeypatch.setattr(native, "Pass", QueuedPass)
    monkeypatch.setattr(decoders, "stages_on", lambda device: worker.stages_on(cpu))
    return gpu


@pytest.mark.parametrize("cache_budget", [0, 1 << 30])
def test_decoding_waits_for_its_copies_and_for_earlier_work(lazy, rng, monkeypatch, cache_budget):
    monkeypatch.setattr(worker, "SCAN_BYTES", 128 << 10)
    monkeypatch.setattr(worker, "MAX_WORKSPACE_BYTES", 64 << 10)
    files = [by_pillow(scene(rng, 40, 50), progressive=number % 10 == 0) for number in range(200)]
    names = saved_all([*files, files[1][:-100] + b"\xff\xd9"])
    cache = ScanCache(lazy, names, cache_budget)
    for _ in range(2):
        assert fallbacks_after_comparing(lazy, names, ImageTransform((9, 7), (9, 7)), cache) == 21


def test_batches_reach_their_slots_though_their_memory_is_reused(lazy, rng, monkeypatch):
    files = [by_pillow(scene(rng, 20, 30)) for _ in range(60)]
    names = saved_all([file if number % 7 else file[:-60] for number, file in enumerate(files)])
    net = Builder("net")
    net.fc("output", net.input("input", 3, 6, 8, preprocessing={}), 2)
    (layer,) = Network(net.model).inputs
    monkeypatch.setattr(image_batches, "PREFETCH_BYTES", 1)
    monkeypatch.setattr(image_batches, "get_device", lambda name: lazy)

    def rows_from(decoder):
        monkeypatch.setenv("CONVNET_DECODER", decoder)
        with contextlib.closing(image_batches.ImageBatches(names, layer, 4, False, True)) as batches:
            slots, copies = Slots(lazy, layer, 4, batches.statistics), []
            for batch in batches:  # Nothing is awaited until the end.
                slots.fill(batch.pixels)
                copies.append(copy := lazy.empty((len(batch.pixels), layer.shape.size), UINT8))
                lazy.copy_within(copy.address, slots.source(layer).rows.address, copy.nbytes)
        return np.concatenate([copy.download() for copy in copies])

    expected = rows_from("cpu")
    assert len(expected) == 51
    np.testing.assert_array_equal(rows_from("device"), expected)


def test_a_queued_download_keeps_its_values_and_waits_for_no_later_work(lazy, rng):
    old, new = rng.standard_normal((2, 5, 3), np.float32)
    buffer, has_run = lazy.zeros(old.shape, FLOAT32, 8), []
    buffer.upload(old)
    first = QueuedDownload(buffer)
    buffer.upload(new)
    second = QueuedDownload(buffer)
    lazy.enqueue(lazy.stream, lambda: has_run.append(True))
    np.testing.assert_array_equal([second.download(), first.download()], [new, old])
    assert not has_run


def test_rows_change_only_after_the_work_that_reads_them(lazy, rng):
    old, new = rng.integers(256, size=(2, 5, PINNED_BYTES // 3), dtype=np.uint8)
    buffer, copy = lazy.array(old, UINT8), lazy.zeros(old.shape, UINT8)
    for change in (lambda rows: rows.copy([0, 1], [1, 4]), lambda rows: rows.write(1, new[1:])):
        before = buffer.download()
        lazy.copy_within(copy.address, buffer.address, buffer.nbytes)
        change(DeviceRows(buffer, QueuedWork(lazy)))
        np.testing.assert_array_equal(copy.download(), before)
    np.testing.assert_array_equal(buffer.download(), [old[1], *new[1:]])


def test_an_upload_may_be_larger_than_the_pinned_memory(lazy, rng):
    values = rng.integers(256, size=2 * PINNED_BYTES + 5, dtype=np.uint8)
    with uploading(buffer := lazy.zeros(values.shape, UINT8), QueuedWork(lazy)) as staged:
        staged[:] = values
    np.testing.assert_array_equal(buffer.download(), values)
