"""Opens HDF5 files with errors that a user can act on, and writes any files whole or not at all."""

import contextlib
import glob
import math
import os
import sys
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np

from convnet.errors import ConvnetError, suggestion

if sys.platform != "win32":
    import fcntl

CHECKSUM_BYTES = 4
TAG_LENGTH = 8  # of the random part of a partial file's name


class DamagedFile(ConvnetError):
    """No model could use it, unlike a file that is sound and does not fit."""


def open_hdf5(path: str | Path) -> h5py.File:
    if not Path(path).is_file():
        raise ConvnetError(f"there is no file '{path}' (the working directory is {Path.cwd()}).")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        kind = ConvnetError if isinstance(error, PermissionError | BlockingIOError) else DamagedFile
        raise kind(f"{path} cannot be read as HDF5; is it whole, and the right file? {error}") from None


@contextlib.contextmanager
def blaming_damage(subject: object) -> Iterator[None]:
    """h5py meets a damaged file with errors of almost any type. Those of other code pass."""
    try:
        yield
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, MemoryError) or not any(module.startswith("h5py") for module in modules):
            raise
        raise DamagedFile(f"{subject} is damaged: {error}.") from None


def numeric_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    with blaming_damage(f"'{name}' in {file.filename}"):
        dataset = file[name] if name and name in file else None
        if not isinstance(dataset, h5py.Dataset):
            others = (other for other in file if isinstance(other, str) and other != name)
            raise ConvnetError(f"{file.filename} has no dataset '{name}'. {suggestion(name, others)}")
        if dataset.dtype.kind not in "biuf" or dataset.shape is None:
            raise ConvnetError(f"'{name}' in {file.filename} holds {dataset.dtype}; it must hold integers or floats.")
    return dataset


def read_floats(file: h5py.File, name: str, dtype: type = np.float32) -> np.ndarray:
    """A whole dataset, flat and finite."""
    with blaming_damage(f"'{name}' in {file.filename}"), np.errstate(all="ignore"):
        dataset = numeric_dataset(file, name)
        if dataset.fletcher32 and not _has_whole_chunks(dataset):
            raise DamagedFile(f"'{name}' in {file.filename} is damaged: the index of its chunks is wrong.")
        values: np.ndarray = np.asarray(dataset[()], dtype).ravel()
    if not np.isfinite(values).all():
        raise DamagedFile(f"'{name}' in {file.filename} holds NaN or infinite values; use another file.")
    return values


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """New files that take the places of `paths` once all are complete and on the disk."""
    places = [Path(os.path.realpath(path)) for path in paths]  # a link is written through
    try:
        for path in paths:
            if path.exists() and not path.is_file():
                kind = "a folder" if path.is_dir() else "a device or a pipe"
                raise ConvnetError(f"the output '{path}' is {kind}; name a file.")
            path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as claims:
            partials = [claims.enter_context(_partial_for(place)) for place in places]
            with contextlib.ExitStack() as stack:
                files: list[BinaryIO] = [stack.enter_context(open(partial, "w+b")) for partial in partials]
                yield files
                for file in files:
                    file.flush()
                    os.fsync(file.fileno())
            for partial, place in zip(partials, places, strict=True):
                partial.replace(place)
                # The new name must outlast a power cut too. Not every file system can sync a folder.
                with contextlib.suppress(OSError), _descriptor(place.parent, os.O_RDONLY) as folder:
                    os.fsync(folder)
    except OSError as error:
        problem = error.strerror or error
        raise ConvnetError(f"cannot write {paths[0]}: {problem}. Any earlier file is unharmed.") from None


@contextlib.contextmanager
def replacing_hdf5(path: Path, **options: object) -> Iterator[h5py.File]:
    """`options` are those of h5py's File."""
    # Through Python's file object, a full disk is an ordinary OSError.
    with replacing(path) as (raw,), h5py.File(raw, "w", **options) as file:
        yield file


def remove_abandoned_partials(folder: Path, prefix: str) -> None:
    """Removes what killed writers of `prefix`* left. A living one holds a lock on its file."""
    if sys.platform == "win32":
        return
    for partial in folder.glob(f"{glob.escape(prefix)}*.{'[0-9a-f]' * TAG_LENGTH}.partial"):
        with contextlib.suppress(OSError), _descriptor(partial, os.O_RDWR) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


def _has_whole_chunks(dataset: h5py.Dataset) -> bool:
    """No checksum covers their sizes, and HDF5 crashes on a chunk that is too short for its own."""
    is_plain = dataset.id.get_create_plist().get_nfilters() == 1
    whole = math.prod(dataset.chunks) * dataset.id.get_type().get_size() + CHECKSUM_BYTES
    chunks = map(dataset.id.get_chunk_info, range(dataset.id.get_num_chunks()))
    return all((c.size, c.filter_mask) == (whole, 0) if is_plain else c.size > CHECKSUM_BYTES for c in chunks)


@contextlib.contextmanager
def _partial_for(place: Path) -> Iterator[Path]:
    """A name beside it, locked for as long as it is in use, and removed afterwards."""
    partial = Path(f"{place}.{uuid.uuid4().hex[:TAG_LENGTH]}.partial")
    try:
        with contextlib.ExitStack() as stack:
            while sys.platform != "win32" and not partial.exists():  # it may be swept away until it is locked
                descriptor = stack.enter_context(_descriptor(partial, os.O_RDWR | os.O_CREAT))
                with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
