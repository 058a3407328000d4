import numpy as np
import pytest
from project import ROWS, assert_same, read

from convnet.data.device import feed
from convnet.data.device.loader import Loader
from convnet.data.order import Order


def rows_of_pass(order, number):
    return order.chunk(number // order.passes_per_chunk)[order.positions(number)].ravel().tolist()


def test_chunks_wrap_are_reused_and_skip_their_remainder():
    order = Order(rows=7, batch_size=2, chunk_size=5, passes_per_chunk=2)
    assert [rows_of_pass(order, number) for number in range(5)] == [[0, 1, 2, 3]] * 2 + [[5, 6, 0, 1]] * 2 + [
        [3, 4, 5, 6]
    ]


def test_shuffling_changes_with_each_pass_and_skips_other_rows():
    passes = [rows_of_pass(Order(50, 8, 50, shuffles=True), number) for number in range(3)]
    assert [len(set(rows)) for rows in passes] == [48] * 3
    assert len({frozenset(rows) for rows in passes}) == 3


@pytest.mark.parametrize("run_length", [1, 4, 100])
def test_random_runs_visit_every_row_once_per_epoch(run_length):
    order = Order(30, 3, 12, run_length=run_length)
    first, second = np.concatenate([order.chunk(number) for number in range(5)]).reshape(2, 30)
    assert sorted(first) == sorted(second) == list(range(30))
    assert (first != second).any() == (run_length < 30)
    assert (np.diff(first) != 1).sum() <= 30 // run_length


def leave_room_for(rows, device, monkeypatch):
    monkeypatch.setattr(type(device), "free_bytes", lambda _: 1 << 30)
    monkeypatch.setattr(feed, "MAX_RESIDENT_FRACTION", rows * 244 / 2**30)


@pytest.fixture
def loads(monkeypatch):
    """Records the rows of each load, in order."""
    loaded, load = [], Loader.load
    monkeypatch.setattr(Loader, "load", lambda *what, **how: loaded.append(what[2]) or load(*what, **how))
    return loaded


@pytest.mark.parametrize("rows_that_fit", [25, 41], ids=["one slot", "two slots"])
@pytest.mark.parametrize("settings", ["", "pipeline_loads: true randomize_cpu: true max_reuse_count: 1"])
def test_streamed_chunks_train_exactly_as_resident_ones(
    project, device, device_name, monkeypatch, loads, settings, rows_that_fit
):
    project.edit("train.pbtxt", "batch_size", f"chunk_size: 20 {settings} batch_size")
    project.train(device=device_name)
    resident = read(project.newest())
    assert {len(rows) for rows in loads} == {ROWS}
    leave_room_for(rows_that_fit, device, monkeypatch)
    project.train(device=device_name)
    assert [len(rows) for rows in loads].count(20) > 3
    assert_same(read(project.newest()), resident)


def test_sorted_data_that_does_not_fit_is_still_mixed(project, cpu, monkeypatch, loads):
    by_class = np.argsort(project.labels)
    project.store(images=project.images[by_class], labels=project.labels[by_class])
    leave_room_for(33, cpu, monkeypatch)
    project.run("train", "net.pbtxt", "train.pbtxt")
    assert {len(rows) for rows in loads} == {16}
    assert all(len(set(project.labels[by_class][rows])) == 3 for rows in loads[:2])


def extracted_input(project, device_name, settings):
    project.edit("features.pbtxt", '"pool"', '"input"')
    project.edit("features.pbtxt", '"images"', f'"images" mean_file: "data.h5" {settings}')
    project.extract(device=device_name)
    return read("features.h5")["input"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, ">i4", np.int64, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(ROWS, 60), (ROWS, 2, 6, 5)], ids=str)
def test_stored_types_and_shapes(project, rng, dtype, shape):
    images = rng.integers(0, 256, shape).astype(dtype)
    project.store(images=images)
    np.testing.assert_array_equal(extracted_input(project, "cpu", ""), images.reshape(ROWS, 60))


def test_a_standard_deviation_of_zero_counts_as_one(project, device_name):
    project.store(mean=np.full((1, 60), 2.0), std=np.arange(60.0)[None])
    expected = (project.images - 2) / np.maximum(np.arange(60), 1)
    np.testing.assert_allclose(extracted_input(project, device_name, "normalize: true"), expected, rtol=1e-6)


def test_larger_images_are_cropped_to_the_layer_after_normalizing_each_color(project, device_name, rng):
    images = rng.integers(0, 256, (ROWS, 2, 9, 9), np.uint8)
    project.store(images=images.reshape(ROWS, -1), pixel_mean=[[100.0, 50.0]], pixel_std=[[2.0, 4.0]])
    expected = (images[:, :, 1:7, 2:7] - np.reshape([100, 50], (2, 1, 1))) / np.reshape([2, 4], (2, 1, 1))
    actual = extracted_input(project, device_name, "pixelwise_normalize: true image_size: 9")
    np.testing.assert_array_equal(actual, expected.reshape(ROWS, 60))


def test_max_dataset_size(project):
    project.edit("features.pbtxt", "batch_size", "max_dataset_size: 5 batch_size")
    np.testing.assert_array_equal(extracted_input(project, "cpu", ""), project.images[:5])
