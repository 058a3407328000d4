"""An output replaces a file only if the same command wrote it, or with --overwrite."""

import errno
import io
import os
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from project import read
from writers import NAMES, Writers

from convnet.inference.dataset_passes import DatasetPasses
from convnet.support import provenance
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard


@pytest.fixture
def writers(project, monkeypatch):
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    return Writers(project)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def arrays_and_lists():
    return sorted(path.name for path in Path().glob("out.*") if path.suffix != ".json")


@pytest.mark.parametrize("name", NAMES)
def test_each_command_replaces_only_its_own_output(writers, name):
    words, output = writers.command(name)
    output.write_bytes(b"precious")
    before = contents()
    assert "add --overwrite" in writers.run(*words, status=1)
    assert contents() == before
    writers.run(*words, "--overwrite")
    assert output.read_bytes() != b"precious"
    inode = output.stat().st_ino
    os.utime(output, (0, 0))
    writers.run(*words)
    assert output.stat().st_ino != inode
    with open(output, "ab") as file:
        file.write(b" ")
    assert "has changed since" in writers.run(*words, status=1)


def test_another_commands_file_and_edited_features_are_kept(writers):
    writers.run(*writers.command("compute_mean")[0])
    assert "written by `compute_mean`" in writers.extract("out.h5", status=1)
    assert "pixel_mean" in read("out.h5")
    writers.extract("features.h5", "--layers", "output")
    with h5py.File("features.h5", "r+") as file:
        file["output"][0, 0] = 7
    assert "has changed since" in writers.extract("features.h5", status=1)


def test_a_refusal_comes_before_the_work(writers, monkeypatch):
    Path("features.h5").write_text("precious")
    monkeypatch.delattr(DatasetPasses, "__init__")
    assert "add --overwrite" in writers.run(*writers.command("feature config")[0], status=1)


def test_an_input_is_kept_even_with_overwrite(writers):
    os.link("data.h5", "hard.h5")
    os.symlink("data.h5", "soft.h5")
    before = contents()
    for output in ("data.h5", "hard.h5", "soft.h5", writers.weights):
        words = *writers.command("feature config")[0], "--output", output, "--overwrite"
        assert "also an input" in writers.run(*words, status=1)
    for output in ("data.h5", writers.weights):
        assert "also an input" in writers.run("report", "runs", "--output", output, "--overwrite", status=1)
    assert contents() == before


@pytest.mark.parametrize("name", ["out.filenames.txt", "out.skipped.txt", "out.pool.npy", "out.provenance.json"])
def test_a_users_file_with_a_side_files_name_is_kept(writers, name):
    Path(name).write_text("precious")
    assert name in writers.extract("out.npy", "--layers", "pool,output", status=1)
    assert [path.name for path in Path().glob("out.*")] == [name]


def test_other_layers_of_the_same_images_add_to_an_output(writers):
    Path("photos/bad.png").write_text("not an image")
    writers.extract("out.npy", "--layers", "conv,pool", "--skip-bad")
    writers.extract("out.npy", "--layers", "output", "--skip-bad")
    assert arrays_and_lists() == ["out.conv.npy", "out.filenames.txt", "out.npy", "out.pool.npy", "out.skipped.txt"]
    assert "part of the output out.npy" in writers.extract("out.pool.npy", status=1)
    os.replace("photos/0.png", "photos/bad.png")
    Path("photos/0.png").write_text("not an image")
    before = contents()
    assert "for other rows" in writers.extract("out.npy", "--skip-bad", status=1)
    shutil.rmtree("out.npy.partial")
    assert contents() == before


def test_no_earlier_file_is_left_with_the_names_of_other_rows(writers):
    writers.extract("out.npy", "--layers", "conv,pool,output")
    os.rename("out.conv.npy", "out.kept.npy")
    np.save("out.labels.npy", [1, 2])
    writers.extract("out.other.npy")
    others = ["out.kept.npy", "out.labels.npy", "out.other.filenames.txt", "out.other.npy", "out.other.skipped.txt"]
    os.remove("photos/0.png")
    assert "Running" not in (printed := writers.extract("out.npy", status=1)) and "for other rows" in printed
    assert "Removed out.pool.npy" in writers.extract("out.npy", "--overwrite")
    assert arrays_and_lists() == sorted([*others, "out.filenames.txt", "out.npy", "out.skipped.txt"])
    words = *writers.command("feature config")[0], "--output", "out.npy"
    assert "for other rows" in writers.run(*words, status=1)
    writers.run(*words, "--overwrite")
    assert arrays_and_lists() == sorted([*others, "out.output.npy", "out.pool.npy"])


def test_an_export_keeps_the_side_file_of_a_renamed_model(writers, monkeypatch):
    words = writers.command("export")[0]
    with monkeypatch.context() as patch:
        writers.force_a_side_file(patch)
        writers.run(*words)
        writers.run(*words)
    os.rename("out.onnx", "renamed.onnx")
    writers.run(*words)
    writers.force_a_side_file(monkeypatch)
    assert "another model's weights" in writers.run(*words, status=1)
    writers.run(*words, "--overwrite")


def test_report_replaces_the_page_that_training_kept(writers):
    writers.project.edit("net.pbtxt", "seed: 3", "seed: 3 display: true")
    writers.project.train("--max-iter", 2)
    page = writers.project.newest(".html")
    inode = page.stat().st_ino
    writers.run("report", page)
    assert page.stat().st_ino != inode


def test_text_features_keep_a_users_file(writers, monkeypatch):
    def extract(*flags, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"photos/0.png\n")))
        model = "--model=net.pbtxt", f"--parameters={writers.weights}", "--mean=data.h5"
        return writers.run("extract_representation_cpu", *model, "--output=.", "--layer=output", *flags, **options)

    Path("output.txt").write_text("precious")
    assert "add --overwrite" in extract(status=1)
    extract("--overwrite")
    extract()
    assert np.loadtxt("output.txt").shape == (3,)


def write(path, data=b"ours"):
    with OverwriteGuard("extract", [path], False).replacing() as (file,):
        file.write(data)


@pytest.mark.parametrize("has_attributes", [True, False])
@pytest.mark.parametrize("checksummed", [0, 100])
def test_records(tmp_path, monkeypatch, has_attributes, checksummed):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(provenance, "MAX_CHECKSUMMED_BYTES", checksummed)
    for name in () if has_attributes else ("setxattr", "getxattr"):
        monkeypatch.setattr(os, name, unsupported, raising=False)
    (path := tmp_path / "out").touch(0o600)
    write(path)
    write(path, b"more")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"more", 0o600)
    path.chmod(0o400)
    with pytest.raises(ConvnetError, match="is read-only"):
        write(path)
    path.chmod(0o600)
    path.write_bytes(b"mine")
    os.utime(path, (0, 0))
    with pytest.raises(ConvnetError, match="has changed since"):
        write(path)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    path = tmp_path / "out"
    with pytest.raises(ConvnetError, match="add --overwrite"), OverwriteGuard("extract", [path], False).replacing():
        path.write_text("precious")
    assert path.read_text() == "precious" and os.listdir(tmp_path) == ["out"]
