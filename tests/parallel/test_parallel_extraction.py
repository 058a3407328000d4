"""Ranks write the file that one process would."""

import os
from pathlib import Path

import numpy as np
import pytest
from installed import ROOT
from jobs import on_both_transports
from PIL import Image
from project import read


def assert_equal_files(first, second):
    assert first.keys() == second.keys()
    for name, value in first.items():
        assert len(value), name
        np.testing.assert_array_equal(second[name], value, name)


@pytest.fixture
def photos(project, rng):
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    os.mkdir("photos")
    for number in range(23):
        Image.fromarray(rng.integers(256, size=(9, 11, 3), dtype=np.uint8)).save(f"photos/{number:02}.png")
    return "extract", "net.pbtxt", "photos", "--random-weights", "--layers", "pool,output", "--output"


@pytest.mark.parametrize(("ranks", "data"), [(2, "batch_size: 8"), (3, "batch_size: 5 multiplicity: 2"), (3, "")])
def test_a_feature_config(project, jobs, device_name, ranks, data):
    project.edit("features.pbtxt", "batch_size: 8", data or "batch_size: 100")
    project.edit("features.pbtxt", '"pool"', f'"pool" average_batches: {2 if data else 1}')
    project.edit("features.pbtxt", '"output"', '"output" average_online: 3')
    project.extract("--output", "alone.h5", device=device_name)
    words = "extract", "net.pbtxt", "--feature-config", "features.pbtxt", "--random-weights"
    printed = jobs.run(ranks, *words, device=device_name)
    assert printed.count("Wrote") == 1
    assert_equal_files(read("alone.h5"), read("features.h5"))


@pytest.mark.parametrize("batch_size", [3, 16])
@on_both_transports
def test_images_some_of_them_bad(project, jobs, photos, device_name, batch_size):
    for number in (3, 4, 5, 17):
        Path(f"photos/{number:02}.png").write_text("not a photo")
    flags = "--skip-bad", "--ten-crop", "--batch-size", batch_size
    project.run(*photos, "alone.h5", *flags, device=device_name)
    printed = jobs.run(3, *photos, "together.h5", *flags, device=device_name)
    assert printed.count("warning: skipped") == 4
    assert_equal_files(read("alone.h5"), read("together.h5"))


def test_the_script_starts_its_own_ranks(project, jobs, photos):
    project.run(*photos, "alone.npy")
    jobs.python(None, ROOT / "extract_features.py", *photos[1:], "together.npy", "--devices", "cpu,cpu")
    for suffix in ("pool.npy", "output.npy", "filenames.txt"):
        assert Path(f"together.{suffix}").read_bytes() == Path(f"alone.{suffix}").read_bytes()


@on_both_transports
def test_an_image_that_another_rank_cannot_read_leaves_only_work_to_resume(project, jobs, photos):
    Path("photos/16.png").write_text("not a photo")
    before = os.listdir()
    printed = jobs.run(2, *photos, "together.h5", "--batch-size", 3, fails=True)
    assert printed.count("error:") == printed.count("16.png") == 1
    assert set(os.listdir()) == {*before, "together.h5.partial"}
    printed = jobs.run(3, *photos, "together.h5", "--batch-size", 3, "--skip-bad")
    assert printed.count("12 of the 23 images are done") == 1
    project.run(*photos, "alone.h5", "--batch-size", 3, "--skip-bad")
    assert Path("together.h5").read_bytes() == Path("alone.h5").read_bytes()


def test_ranks_resume_a_feature_config(project, jobs):
    project.edit("features.pbtxt", "batch_size: 8", "batch_size: 4 multiplicity: 2")
    project.extract("--output", "alone.h5")
    words = "extract", "net.pbtxt", "--feature-config", "features.pbtxt", "--random-weights"
    fails = "from convnet.inference.saved_rows import SavedRows; SavedRows.finish = lambda _: os.stat('missing')"
    assert "40 of the 43 samples are saved" in jobs.run(2, *words, first=fails, fails=True)
    assert "40 of the 43 samples are done" in jobs.run(2, *words)
    assert_equal_files(read("alone.h5"), read("features.h5"))
