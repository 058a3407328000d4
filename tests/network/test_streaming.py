"""Tests rows from each layout of HDF5, and chunks that are loaded while the device works on others."""

import queue
import re

import h5py
import numpy as np
import pytest
from google.protobuf import text_format
from project import MODEL

from convnet.data.dataset import Dataset
from convnet.data.device import chunking, loader
from convnet.data.device.feed import Feed
from convnet.data.hdf5.rows import Hdf5Rows
from convnet.data.order import Order
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError
from cudamat.ops import batches
from cudamat.ops.epilogue import Epilogue, pointwise
from cudamat.ops.images import images
from cudamat.runtime import async_uploads as async_uploads
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.program import Program

LAYOUTS = {
    "contiguous": ({}, True),
    "chunks of whole rows": ({"chunks": (7, 2, 3)}, True),
    "chunks of parts": ({"chunks": (7, 1, 3)}, False),
    "compressed": ({"chunks": (7, 2, 3), "compression": "gzip"}, False),
    "external": ({"external": "rows.raw"}, False),
}


def rows_in(path, name="rows"):
    return Hdf5Rows(schema.DatasetConfig().data_config.add(file_pattern=path, dataset_name=name))


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f8", "?"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_rows_asked_for(project, rng, layout, dtype):
    values, (options, is_plain) = rng.integers(0, 200, (30, 2, 3)).astype(dtype), LAYOUTS[layout]
    with h5py.File("rows.h5", "w") as file:
        file.create_dataset("rows", data=values, **options)
    with h5py.File("link.h5", "w") as file:
        file["rows"] = h5py.ExternalLink("rows.h5", "rows")
    wanted = np.array([29, 0, 5, 6, 7, 8, 6, 6, 28, 29, 0])
    for rows in map(rows_in, ("rows.h5", "link.h5")):
        np.testing.assert_array_equal(rows.read(wanted), values[wanted].reshape(-1, 6))
        assert bool(rows._block_rows) == is_plain


@pytest.mark.parametrize("chunks", [None, (2, 3)])
@pytest.mark.parametrize("userblock", [0, 512])
@pytest.mark.parametrize("written", [0, 2, 6])
def test_rows_that_were_never_written_have_the_fill_value(project, chunks, userblock, written):
    expected = np.where(np.arange(6)[:, None] < written, np.arange(18).reshape(6, 3), 9)
    with h5py.File("rows.h5", "w", userblock_size=userblock) as file:
        dataset = file.create_dataset("rows", (6, 3), "f4", chunks=chunks, fillvalue=9)
        if written:
            dataset[:written] = expected[:written]
    np.testing.assert_array_equal(rows_in("rows.h5").read(np.arange(6)), expected)


def test_a_file_that_is_truncated_while_it_is_read_is_refused(project):
    with h5py.File("rows.h5", "w") as file:
        file["rows"] = np.ones((1000, 100))
    rows = rows_in("rows.h5")
    with open("rows.h5", "r+b") as raw:
        raw.truncate(100_000)
    with pytest.raises(ConvnetError, match=r"'rows' in rows\.h5 is damaged"):
        rows.read(np.array([999]))


def open_feed(device, settings, **options):
    network = Network(text_format.Parse(MODEL, schema.Model()))
    stream = 'data_config { layer_name: "input" file_pattern: "data.h5" dataset_name: "images" }'
    config = text_format.Parse(stream + settings, schema.DatasetConfig())
    return Feed(device, Dataset(network, config, network.inputs), **options), network.inputs[0]


@pytest.fixture
def never_held(monkeypatch):
    monkeypatch.setattr(chunking, "ALWAYS_HELD_ON_GPU", 0)
    monkeypatch.setattr(chunking, "ALWAYS_HELD_ON_CPU", 0)


@pytest.mark.parametrize("piece_bytes", [1000, 100], ids=["several rows", "under a row"])
def test_no_chunk_is_overwritten_before_its_steps_have_run(project, device, rng, never_held, monkeypatch, piece_bytes):
    """The steps are slow, so that the host and the readers get far ahead of a GPU."""
    # A read ahead can outlast the test. This is undone last, so that no small lane reaches the pool of later tests.
    own_lanes = queue.SimpleQueue()
    monkeypatch.setattr(async_uploads, "_idle_lanes", lambda *_: own_lanes)
    monkeypatch.setattr(loader, "PINNED_BYTES", piece_bytes)
    monkeypatch.setattr(async_uploads, "PINNED_BYTES", piece_bytes)
    project.store(images=(values := rng.integers(0, 100, (200, 60)).astype(np.float32)))
    feed, layer = open_feed(device, "batch_size: 4 chunk_size: 14 randomize_cpu: true randomize_gpu: true")
    total, batch, summed = (images(device, (4, 1, 1, 60), FLOAT32) for _ in range(3))
    total.zero()
    ballast = [device.zeros((1 << 16 if device.is_gpu else 1, 1, 1, 1024), FLOAT32) for _ in range(2)]
    launches = pointwise(*ballast) + batches.gather(feed.source(layer), batch)
    launches += pointwise(batch, summed, Epilogue(addend=total)) + pointwise(summed, total)
    program, order = Program(launches + batches.count_step(feed.step)), Order(200, 4, 14, 1, 1, True, 3)
    spans = [(0, 50), (7, 9), (100, 131)]
    for first, end in spans:
        feed.seek(first)
        feed.run(program, end - first)
    steps = [step for span in spans for step in range(*span)]
    expected = sum(values[order.chunk(step // 3)[order.positions(step // 3)[step % 3]]] for step in steps)
    assert not feed.is_resident
    np.testing.assert_array_equal(total.download().reshape(4, 60), expected)


def test_a_chunk_size_bounds_the_memory_whatever_the_rows(project, device, never_held):
    held = []
    for rows in (1000, 10_000):
        project.store(images=np.zeros((rows, 60), np.float32))
        feed, layer = open_feed(device, "batch_size: 10 chunk_size: 100")
        held.append(feed.source(layer).rows.nbytes)
    assert held == [2 * 100 * 240] * 2


def test_a_resumed_run_keeps_the_chunks_that_memory_chose(project, cpu, monkeypatch, caplog):
    def opened(rows_that_fit, earlier=None):
        monkeypatch.setattr(type(cpu), "free_bytes", lambda _: 2 * rows_that_fit * 240)
        return open_feed(cpu, "batch_size: 4 randomize_gpu: true", chunking=earlier)[0]

    first = opened(25)
    assert first.chunking == (12, 1)
    assert opened(12, first.chunking)._order == opened(1000, first.chunking)._order == first._order
    assert not caplog.text
    assert opened(11, first.chunking).chunking == (4, 1)
    assert "not that of an unbroken run" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("num_channels: 3", "num_channels: 2000000000", "bytes, in edge 'pool:output'"),
        ("kernel_size: 3", "kernel_size: 3 padding: 10000", "bytes in layer 'conv' alone"),
    ],
)
def test_a_model_too_big_for_memory_is_refused_with_the_bytes(
    project, device, device_name, monkeypatch, old, new, culprit
):
    monkeypatch.setattr(type(device), "free_bytes", lambda _: 1 << 30)
    project.edit("net.pbtxt", "kernel_size: 2", "kernel_size: 0")
    project.edit("net.pbtxt", old, new)
    printed = project.train(device=device_name, status=1)
    assert re.search(rf"net\.pbtxt: .* needs at least [\d,]+ bytes, and [\d,]+ are free\. .*{culprit}", printed)
