"""Tests that an HDF5 dataset may refer to other files, but that none of its values may be missing."""

import os
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stream_kit import rows_of

from convnet.support.errors import ConvnetError

VALUES = np.arange(1, 25, dtype=np.float32).reshape(8, 3)


def rows(path="all.h5", fields=""):
    return rows_of((3, 1, 1), "HDF5", path, f'dataset_name: "x" {fields}').reshape(-1, 3)


def store(path, values, **options):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)


def join(path, parts, **options):
    """Writes a virtual dataset. `parts` has the source file of each selection."""
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    for source, selection in parts.items():
        layout[selection] = h5py.VirtualSource(source, "x", VALUES[selection].shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, **options)


@pytest.fixture
def halves():
    store("a.h5", VALUES[:4])
    store("100%.h5", VALUES[4:])
    join("all.h5", {"a.h5": np.s_[:4], "100%%.h5": np.s_[4:]})


def test_a_complete_virtual_dataset_is_read(halves):
    assert_array_equal(rows(), VALUES)
    join("outer.h5", {"all.h5": np.s_[:]})
    assert_array_equal(rows("outer.h5"), VALUES)


@pytest.mark.parametrize(
    ("source", "stored"),
    [("a.h5", "data/a.h5"), ("a.h5", "a.h5"), ("../a.h5", "a.h5"), ("/moved/away/a.h5", "data/a.h5")],
)
def test_sources_are_found_where_hdf5_looks(source, stored):
    Path("data").mkdir()
    store(stored, VALUES)
    join("data/all.h5", {source: np.s_[:]})
    os.symlink("data/all.h5", "link.h5")
    assert_array_equal(rows("data/all.h5"), VALUES)
    if ".." not in source:
        assert_array_equal(rows("link.h5"), VALUES)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: os.remove("a.h5"), r"'a\.h5' is missing"),
        (lambda: Path("a.h5").write_bytes(b"text"), r"a\.h5 cannot be read as HDF5"),
        (lambda: h5py.File("a.h5", "w").close(), r"a\.h5 has no dataset 'x'"),
        (lambda: store("a.h5", VALUES[:3]), r"takes more from 'x' in a\.h5"),
        (lambda: store("a.h5", None, shape=(4, 3), dtype="f4"), "never written"),
        (lambda: join("all.h5", {"a.h5": np.s_[:4]}, fillvalue=0), "no source for its rows 4 to 7"),
        (lambda: join("all.h5", {"a.h5": np.s_[::2]}), "no source for its rows 7 to 7"),
        (lambda: join("all.h5", {".": np.s_[:]}), "its own source"),
    ],
)
def test_a_missing_source_is_an_error_at_any_depth(halves, damage, words):
    join("outer.h5", {"all.h5": np.s_[:]})
    damage()
    for path in ("all.h5", "outer.h5"):
        with pytest.raises(ConvnetError, match=words):
            rows(path)


def test_a_gap_within_rows_needs_a_stated_fill_value():
    store("a.h5", VALUES[:, :2])
    join("all.h5", {"a.h5": np.s_[:, :2]})
    with pytest.raises(ConvnetError, match="no source for 8 of its values"):
        rows()
    join("filled.h5", {"a.h5": np.s_[:, :2]}, fillvalue=-1)
    assert_array_equal(rows("filled.h5"), np.where([1, 1, 0], VALUES, -1))


def test_a_virtual_dataset_that_grows_with_its_source():
    store("a.h5", VALUES, maxshape=(None, 3))
    layout, unlimited = h5py.VirtualLayout((1, 3), "f4", maxshape=(None, 3)), np.s_[0 : h5py.h5s.UNLIMITED]
    layout[unlimited] = h5py.VirtualSource("a.h5", "x", (1, 3), maxshape=(None, 3))[unlimited]
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_array_equal(rows(), VALUES)


def test_more_sources_than_files_that_may_be_open_are_an_error(halves, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name, real=os.sysconf: 65 if name == "SC_OPEN_MAX" else real(name))
    with pytest.raises(ConvnetError, match=r"2 source files, .* `ulimit -n 68`"):
        rows()


def test_external_links_and_storage_are_read_if_they_are_whole():
    store("a.h5", VALUES, external=[("first.bin", 4, 48), ("rest.bin", 0, h5py.h5f.UNLIMITED)])
    with h5py.File("all.h5", "w") as file:
        file["x"] = h5py.ExternalLink("a.h5", "x")
    assert_array_equal(rows(), VALUES)
    os.truncate("rest.bin", 47)
    with pytest.raises(ConvnetError, match=r"rest\.bin, which is missing or has fewer than 48 bytes"):
        rows()


@pytest.mark.parametrize("chunks", [(2, 3), (2, 2)])
@pytest.mark.parametrize("written", [[0, 1, 2, 3], [0, 1, 2, 3, 6, 7]])
def test_a_file_whose_writer_left_rows_out_is_refused(chunks, written):
    with h5py.File("all.h5", "w") as file:
        file.create_dataset("x", VALUES.shape, "f4", chunks=chunks)[written] = VALUES[written]
    with pytest.raises(ConvnetError, match="8 rows, but some were never written, starting with row 4"):
        rows()


@pytest.mark.parametrize(
    ("count", "chunks", "words"),
    [
        (2**40, (1, 3), "over the limit of 2,147,483,647"),
        (10**9, (1, 3), "never written"),
        (10**8, None, "never written"),
    ],
)
def test_a_tiny_file_that_claims_many_rows_is_refused(count, chunks, words):
    with h5py.File("all.h5", "w") as file:
        dataset = file.create_dataset("x", (count, 3), "f4", chunks=chunks, fillvalue=1)
        if chunks:
            dataset[-1] = 2
    with pytest.raises(ConvnetError, match=words):
        rows()


def test_a_tiny_chunk_that_claims_many_rows_is_refused():
    with h5py.File("all.h5", "w") as file:
        dataset = file.create_dataset("x", (10**8, 3), "f4", chunks=(10**8, 3), compression="gzip")
        dataset.id.write_direct_chunk((0, 0), zlib.compress(bytes(12)))
    with pytest.raises(ConvnetError, match=r"stores only \d\d bytes"):
        rows()


def test_many_small_chunks_are_read_a_few_at_a_time(monkeypatch):
    def counted(dataset, selection):
        counts.append(len(values := read(dataset, selection)))
        return values

    values, counts, read = np.arange(9000, dtype=np.float32).reshape(-1, 3), [], h5py.Dataset.__getitem__
    store("all.h5", values, chunks=(2, 2))
    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    assert_array_equal(rows(), values)
    assert max(counts) == 1024
