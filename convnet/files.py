"""Opens HDF5 files with errors that a user can act on, and writes any files whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np

from convnet.errors import ConvnetError, suggestion


def open_hdf5(path: str | Path) -> h5py.File:
    if not Path(path).is_file():
        raise ConvnetError(f"there is no file '{path}' (the working directory is {Path.cwd()}).")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise ConvnetError(f"{path} cannot be read as HDF5; is it whole, and the right file? {error}") from None


def numeric_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    dataset = file.get(name) if name else None
    if not isinstance(dataset, h5py.Dataset):
        raise ConvnetError(f"{file.filename} has no dataset '{name}'. {suggestion(name, file)}")
    if dataset.dtype.kind not in "biuf" or dataset.shape is None:
        raise ConvnetError(f"'{name}' in {file.filename} holds {dataset.dtype}; it must hold integers or floats.")
    return dataset


def read_floats(file: h5py.File, name: str) -> np.ndarray:
    """A whole dataset, flat and finite."""
    try:
        with np.errstate(over="ignore"):
            values = np.asarray(numeric_dataset(file, name)[()], np.float32).ravel()
    except OSError as error:
        raise ConvnetError(f"'{name}' in {file.filename} is damaged: {error}") from None
    if not np.isfinite(values).all():
        raise ConvnetError(f"'{name}' in {file.filename} holds NaN or infinite values; use another file.")
    return values


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """New files that take the places of `paths` once all are complete and on the disk."""
    places = [Path(os.path.realpath(path)) for path in paths]  # a link is written through
    partials = [Path(f"{place}.{uuid.uuid4().hex[:8]}.partial") for place in places]
    try:
        with contextlib.ExitStack() as stack:
            for path in paths:
                if path.exists() and not path.is_file():
                    kind = "a folder" if path.is_dir() else "a device or a pipe"
                    raise ConvnetError(f"the output '{path}' is {kind}; name a file.")
                path.parent.mkdir(parents=True, exist_ok=True)
            files: list[BinaryIO] = [stack.enter_context(open(partial, "w+b")) for partial in partials]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for partial, place in zip(partials, places, strict=True):
            partial.replace(place)
    except OSError as error:
        problem = error.strerror or error
        raise ConvnetError(f"cannot write {paths[0]}: {problem}. Any earlier file is unharmed.") from None
    finally:
        for partial in partials:
            with contextlib.suppress(OSError):
                partial.unlink()


@contextlib.contextmanager
def replacing_hdf5(path: Path) -> Iterator[h5py.File]:
    # Through Python's file object, a full disk is an ordinary OSError.
    with replacing(path) as (raw,), h5py.File(raw, "w") as file:
        yield file
