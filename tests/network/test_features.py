import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
from project import IMAGES, ROWS, assert_same, read

from convnet.data.device import chunking


def expected_features(images, saved):
    x = reference.unflat(images.astype(float), (ROWS, 6, 5, 2))
    filters = reference.unflat(saved["input:conv:weight"].T, (4, 3, 3, 2))
    conv = np.maximum(reference.conv(x, filters, ((3, 3), (1, 1), (0, 0))) + saved["input:conv:bias"].ravel(), 0)
    pool = reference.flat(reference.pool(conv, ((2, 2), (1, 1), (0, 0)), False))
    logits = pool @ saved["pool:output:weight"] + saved["pool:output:bias"].ravel()
    return {"pool": pool, "output": reference.softmax(logits[:, None, None])[:, 0, 0]}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 4e-2)])
def test_every_row_once_in_order_without_dropout(project, device_name, monkeypatch, precision, tolerance):
    project.train()
    project.edit("features.pbtxt", "batch_size", "randomize_gpu: true chunk_size: 9 batch_size")
    monkeypatch.setattr(chunking, "IN_ORDER_BYTES", 20 * 60 * 4)
    assert "43 rows" in project.extract("--precision", precision, model=project.newest(".pbtxt"), device=device_name)
    features, expected = read("features.h5"), expected_features(project.images, read(project.newest()))
    assert features.keys() == expected.keys()
    for name, values in features.items():
        assert (values.dtype, values.shape) == (np.float32, expected[name].shape)
        np.testing.assert_allclose(values, expected[name], rtol=tolerance, atol=tolerance)


def ask_for_the_input(averages, data, output="features.h5"):
    Path("features.pbtxt").write_text(
        f'output_file: "{output}" feature {{ layer: "input" {averages} }} feature {{ layer: "output" }} '
        f"input {{ {data} }}"
    )


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("passes", "run"), [(1, 1), (10, 1), (5, 3), (1, 19), (1, 2), (10, 43)])
def test_views_and_averages(project, device_name, rng, passes, run, drop_last):
    images = rng.standard_normal((ROWS, 2, 9, 7)).astype(np.float32)
    project.store(images=images.reshape(ROWS, -1))
    stream = IMAGES.replace("}", "image_size_y: 9 image_size_x: 7 num_colors: 2 }")
    data = f"{stream} batch_size: 8 multiplicity: 10 drop_last: {drop_last}"
    ask_for_the_input(f"average_batches: {passes} average_online: {run}", data)
    has_short_run = bool(ROWS * 10 % (passes * run)) and not drop_last
    assert ("fewer" in project.extract(device=device_name)) == has_short_run
    corners = (1, 1), (0, 0), (0, 2), (3, 2), (3, 0)
    views = np.array(
        [x[..., top : top + 6, left : left + 5] for x in (images, images[..., ::-1]) for top, left in corners]
    )
    views = views.reshape(-1, passes, ROWS, 60).mean(axis=1, dtype=float)
    rows = np.concatenate([views[:, first : first + 8].reshape(-1, 60) for first in range(0, ROWS, 8)])
    expected = [rows[k * run : (k + 1) * run].mean(axis=0) for k in range(len(rows) // run + has_short_run)]
    assert read("features.h5")["input"].shape == (ROWS * 10 // (passes * run) + has_short_run, 60)
    assert read("features.h5")["output"].shape == (ROWS * 10, 3)
    np.testing.assert_allclose(read("features.h5")["input"], expected, atol=1e-6)


def test_batches_that_do_not_fill_an_average(project):
    x = project.images.astype(float)
    ask_for_the_input("average_batches: 2", f"{IMAGES} batch_size: 12", "features.npy")
    assert "means of fewer" in project.extract()
    expected = np.vstack([(x[:12] + x[12:24]) / 2, (x[24:31] + x[36:]) / 2, x[31:36]])
    np.testing.assert_allclose(np.load("features.input.npy"), expected, atol=1e-6)
    assert np.load("features.output.npy").shape == (ROWS, 3)
    project.edit("features.pbtxt", "batch_size", "drop_last: true batch_size")
    project.extract()
    np.testing.assert_allclose(np.load("features.input.npy"), expected[: ROWS // 2], atol=1e-6)
    ask_for_the_input("average_batches: 4 average_online: 44", f"{IMAGES} batch_size: 1")
    project.extract()
    expected = np.mean([x[first : first + 4].mean(axis=0) for first in range(0, ROWS, 4)], axis=0, keepdims=True)
    np.testing.assert_allclose(read("features.h5")["input"], expected, atol=1e-6)
    project.edit("features.pbtxt", "batch_size", "drop_last: true batch_size")
    assert "'input' would be empty" in project.extract(status=1)
    ask_for_the_input("average_online: 0", IMAGES)
    assert "average_online of 'input' is 0" in project.extract(status=1)
    ask_for_the_input('} feature { layer: "input" average_batches: 2', IMAGES)
    assert "in two ways" in project.extract(status=1)


def test_the_ways_to_name_weights_agree_even_after_the_run_is_moved(project):
    project.train("--max-iter", 3)
    project.train()
    project.extract("--weights", project.newest())
    project.extract("--weights", "runs", "--output", "new folder/newest.h5")
    model = project.newest(".pbtxt").name
    shutil.move("runs", "elsewhere")
    project.extract("--output", "moved.h5", model=f"elsewhere/{model}")
    for other in ("new folder/newest.h5", "moved.h5"):
        assert_same(read("features.h5"), read(other))


def test_an_untrained_model_is_refused(project):
    assert "random weights" in project.run("extract", "net.pbtxt", "--feature-config", "features.pbtxt", status=1)
    assert not Path("features.h5").exists()


def test_a_failed_run_keeps_the_earlier_output(project, monkeypatch):
    project.extract()
    before = read("features.h5")
    project.images[40, 7] = np.nan
    project.store(images=project.images)
    monkeypatch.setattr(chunking, "IN_ORDER_BYTES", 1)
    assert "row 40 (from 0) of 'images' in data.h5 holds nan" in project.extract(status=1)
    assert_same(read("features.h5"), before)
    assert list(Path().glob("*.partial")) == [Path("features.h5.partial")]


def test_mistakes(project):
    assert "also an input" in project.extract("--output", "data.h5", status=1)
    assert "no checkpoint named net_" in project.extract("--weights", ".", status=1)
    assert "cannot be read as HDF5" in project.extract("--weights", "net.pbtxt", status=1)
    project.train("--max-iter", 1)
    earlier = project.newest()
    project.train()
    assert "is a checkpoint" in project.extract("--output", earlier, status=1)
    project.edit("features.pbtxt", '"pool"', '"Pol"')
    assert "features.pbtxt: the model has no layer 'Pol'. Did you mean 'pool'?" in project.extract(status=1)
