"""Tests that a model's HDF5 files cannot read other files, and that ordinary files open however they are stored."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import convnet
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import DamagedFile, open_hdf5, read_floats

BIAS = "input:conv:bias"
SECRET = np.arange(1, 5, dtype=np.float32)


def external_storage(file, name):
    Path("secret.bin").write_bytes(SECRET.tobytes())
    file.create_dataset(name, SECRET.shape, SECRET.dtype, external=[("secret.bin", 0, SECRET.nbytes)])


def external_link(file, name):
    file[name] = h5py.ExternalLink("secret.h5", "group/values")


def virtual_dataset(file, name, source=("secret.h5", "group/values")):
    layout = h5py.VirtualLayout(SECRET.shape, SECRET.dtype)
    layout[:] = h5py.VirtualSource(*source, SECRET.shape)
    file.create_virtual_dataset(name, layout)


def virtual_dataset_through_a_link(file, name):
    external_link(file, "link")
    virtual_dataset(file, name, (".", "link"))


def soft_links_through_an_external_group(file, name):
    file["a/outside"] = h5py.ExternalLink("secret.h5", "group")
    file["a/relative"] = h5py.SoftLink("./outside")
    file["a/b/absolute"] = h5py.SoftLink("/a//relative/values")
    file[name] = h5py.SoftLink("a/b/absolute")


def soft_link_to_external_storage(file, name):
    external_storage(file, "a/stored")
    file[name] = h5py.SoftLink("a/stored")


@pytest.fixture(
    params=[
        external_storage,
        external_link,
        virtual_dataset,
        virtual_dataset_through_a_link,
        soft_links_through_an_external_group,
        soft_link_to_external_storage,
    ]
)
def refer(request, project):
    """Returns a function that makes a dataset of a file read SECRET from another file."""

    def change(path, name):
        with h5py.File(path, "a") as file:
            file.pop(name, None)
            request.param(file, name)
        with open_hdf5(path, allow_external=True) as file:
            np.testing.assert_array_equal(read_floats(file, name), SECRET)

    with h5py.File("secret.h5", "w") as file:
        file["group/values"] = SECRET
    return change


def test_a_checkpoint_reads_no_other_file(project, refer):
    project.train("--max-iter", 1)
    refer(project.newest(), BIAS)
    printed = project.run("export", "net.pbtxt", "--weights", project.newest(), "--output", "net.onnx", status=1)
    assert BIAS in printed and "could read any other file" in printed
    assert "could read any other file" in project.train("--resume", status=1)


def test_a_mean_file_reads_no_other_file(project, refer):
    refer("mean.h5", "pixel_mean")
    project.edit("train.pbtxt", '"images"', '"images" pixelwise_normalize: true mean_file: "mean.h5"')
    assert "'pixel_mean' in mean.h5" in project.train(status=1)
    with pytest.raises(ConvnetError, match="could read any other file"):
        convnet.ConvNet("net.pbtxt").SetNormalizer("mean.h5", 6, 5)


def test_only_the_names_that_are_read_count(refer):
    refer("both.h5", "rows")
    with h5py.File("both.h5", "a") as file:
        file["statistics/mean"], file["mean"] = [3.0], h5py.SoftLink("statistics/mean")
        file["loop"] = h5py.SoftLink("loop")
    with open_hdf5("both.h5") as file:
        assert read_floats(file, "mean").tolist() == [3] and file.get("missing") is None
        with pytest.raises(ConvnetError, match="could read any other file"):
            file.get("rows")
        with pytest.raises(DamagedFile, match="loop"):
            read_floats(file, "loop")


def test_a_data_sets_missing_link_names_its_target(project):
    with h5py.File("data.h5", "a") as file:
        del file["images"]
        file["images"] = h5py.ExternalLink("part.h5", "rows")
    assert "link to 'rows' in the file 'part.h5', which is missing" in project.train(status=1)


def test_a_file_system_without_locks(project, monkeypatch):
    def open_without_locks(file, path, mode, locking=None):
        if locking is not False:
            raise OSError(errno.ENOLCK, "Unable to synchronously open file (unable to lock file)")
        initialize(file, path, mode, locking=False)

    initialize = h5py.File.__init__
    with monkeypatch.context() as patch:
        patch.setattr(h5py.File, "__init__", open_without_locks)
        file = open_hdf5("data.h5")
    with file, open_hdf5("data.h5") as again:
        np.testing.assert_array_equal(read_floats(again, "labels"), project.labels)


def test_a_file_that_another_program_is_writing(project):
    program = "import h5py; file = h5py.File('data.h5', 'a', locking=True); print(flush=True); input()"
    if "HDF5_USE_FILE_LOCKING" in os.environ:
        pytest.skip("HDF5_USE_FILE_LOCKING overrides the locks")
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(ConvnetError, match="another program is writing"):
            open_hdf5("data.h5")
        writer.communicate(b"\n")


def test_filters_are_loaded_only_when_needed_and_their_extra_is_named(project):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    with h5py.File("packed.h5", "w") as file:
        file.create_dataset("gzip", data=np.arange(1000), compression="gzip")
        for name in ("Zstd", "LZ4", "Blosc"):
            file.create_dataset(name, data=np.arange(1000), **getattr(hdf5plugin, name)())
    program = """
import sys
from convnet.support.hdf5 import ConvnetError, open_hdf5, read_floats
with open_hdf5("packed.h5") as file:
    print(read_floats(file, "gzip").sum(), "hdf5plugin" in sys.modules)
    sys.modules["hdf5plugin"] = None
    try:
        read_floats(file, "Zstd")
    except ConvnetError as error:
        print(error)
    del sys.modules["hdf5plugin"]
    print(*(read_floats(file, name).sum() for name in ("Zstd", "LZ4", "Blosc")))
"""
    plain, missing, packed = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert plain == "499500.0 False" and packed.split() == ["499500.0"] * 3
    assert "'Zstd' in packed.h5" in missing and "[hdf5-filters]" in missing


def test_a_short_chunk_is_found_among_many(project):
    with h5py.File("chunks.h5", "w") as file:
        for name in ("intact", "short"):
            dataset = file.create_dataset(name, data=np.ones(5000, np.float32), chunks=(1,), fletcher32=True)
        dataset.id.write_direct_chunk((4321,), b"ab")
    with open_hdf5("chunks.h5") as file:
        assert read_floats(file, "intact").sum() == 5000
        with pytest.raises(DamagedFile, match="index of its chunks"):
            read_floats(file, "short")


def test_a_tiny_mean_file_that_claims_a_huge_shape(project):
    with h5py.File("mean.h5", "w") as file:
        file.create_dataset("pixel_mean", (1 << 40,), np.float32, chunks=(1,))
    with pytest.raises(ConvnetError, match="at most 60 values"):
        convnet.ConvNet("net.pbtxt").SetNormalizer("mean.h5", 6, 5)
