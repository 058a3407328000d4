"""Reads HDF5 files safely, with errors that a user can act on."""

import contextlib
import importlib
import math
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from convnet.support.errors import ConvnetError, suggestion
from cudamat.runtime.extras import how_to_install

CHECKSUM_BYTES = 4
MAX_SOFT_LINKS = 16  # HDF5 has the same limit for one path.


class DamagedFile(ConvnetError):
    """Reports a file that no model could use, as opposed to an intact file that does not fit the model."""


def open_hdf5(path: str | Path, allow_external: bool = False) -> h5py.File:
    """Opens a file for reading.

    External links, external storage and virtual datasets can pull in any file that the user can read, so they are
    refused. Pass `allow_external` for training data only, never for a file that may come with a downloaded model.
    """
    if not Path(path).is_file():
        raise ConvnetError(f"there is no file '{path}' (the working directory is {Path.cwd()}).")
    file_type = h5py.File if allow_external else _SelfContainedFile
    try:
        try:
            return file_type(path, "r")
        except BlockingIOError:
            raise ConvnetError(f"another program is writing {path}; wait for it, or close the file there.") from None
        except OSError:  # The file system may have no locks. Any other error recurs.
            return file_type(path, "r", locking=False)
    except PermissionError as error:
        raise ConvnetError(f"{path} cannot be read as HDF5: {error}") from None
    except OSError as error:
        raise DamagedFile(f"{path} cannot be read as HDF5; is it complete, and the right file? {error}") from None


@contextlib.contextmanager
def translating_hdf5_errors(subject: object) -> Iterator[None]:
    """Turns h5py's errors, which can be of almost any type, into DamagedFile. Other code's errors pass through."""
    try:
        yield
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, MemoryError) or not any(module.startswith("h5py") for module in modules):
            raise
        raise DamagedFile(f"{subject} is damaged: {error}.") from None


def numeric_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """Returns a dataset of integers or floats, with the filters that decompress it loaded."""
    with translating_hdf5_errors(f"'{name}' in {file.filename}"):
        dataset = _item(file, name) if name and name in file else None
        if not isinstance(dataset, h5py.Dataset):
            others = (other for other in file if isinstance(other, str) and other != name)
            raise ConvnetError(f"{file.filename} has no dataset '{name}'. {suggestion(name, others)}")
        if dataset.dtype.kind not in "biuf" or dataset.shape is None:
            raise ConvnetError(f"'{name}' in {file.filename} holds {dataset.dtype}; it must hold integers or floats.")
        _load_filters(dataset, f"'{name}' in {file.filename}")
    return dataset


def read_floats(file: h5py.File, name: str, dtype: type = np.float32, max_size: float = math.inf) -> np.ndarray:
    """Returns a whole dataset, flat and finite. One with more than `max_size` values is refused before it is read."""
    with translating_hdf5_errors(f"'{name}' in {file.filename}"), np.errstate(all="ignore"):
        dataset = numeric_dataset(file, name)
        if math.prod(dataset.shape) > max_size:
            raise ConvnetError(
                f"'{name}' in {file.filename} has the shape {dataset.shape}, but at most {max_size:,} values fit "
                "here; is it the right file?"
            )
        if dataset.fletcher32 and not _has_complete_chunks(dataset):
            raise DamagedFile(f"'{name}' in {file.filename} is damaged: the index of its chunks is wrong.")
        values: np.ndarray = np.asarray(dataset[()], dtype).ravel()
    if not np.isfinite(values).all():
        raise DamagedFile(f"'{name}' in {file.filename} holds NaN or infinite values; use another file.")
    return values


class _SelfContainedFile(h5py.File):
    """Opens an HDF5 file, and refuses any name that leads to another file before HDF5 opens that file."""

    def __contains__(self, name: str) -> bool:
        self._check_links(name)
        return bool(super().__contains__(name))

    def __getitem__(self, name: str) -> Any:
        self._check_links(name)
        item = super().__getitem__(name)
        if isinstance(item, h5py.Dataset) and (item.is_virtual or item.external):
            raise self._refusal(name, "is a virtual dataset" if item.is_virtual else "has external storage")
        return item

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _check_links(self, name: str) -> None:
        """Resolves the path one link at a time, because a soft link may lead through an external link."""
        group, parts, soft_links = self.id, name.encode().split(b"/")[::-1], 0
        while parts and isinstance(group, h5py.h5g.GroupID):
            if (part := parts.pop()) in (b"", b"."):
                continue
            if not group.links.exists(part):
                return
            link_type = group.links.get_info(part).type
            if link_type == h5py.h5l.TYPE_HARD:
                group = h5py.h5o.open(group, part) if parts else None
            elif link_type != h5py.h5l.TYPE_SOFT:
                raise self._refusal(name, "is an external link")
            elif (soft_links := soft_links + 1) > MAX_SOFT_LINKS:
                raise DamagedFile(f"'{name}' in {self.filename} is damaged: its links form a loop.")
            else:
                target = group.links.get_val(part)
                group = self.id if target.startswith(b"/") else group
                parts += target.split(b"/")[::-1]

    def _refusal(self, name: str, problem: str) -> ConvnetError:
        return ConvnetError(
            f"'{name}' in {self.filename} {problem}, so it could read any other file on this machine. Only a data set "
            "may refer to other files; store the values in this file itself."
        )


def _item(file: h5py.File, name: str) -> Any:
    try:
        return file[name]
    except KeyError:
        if not isinstance(link := h5py.File.get(file, name, getlink=True), h5py.ExternalLink):
            raise
    raise ConvnetError(
        f"'{name}' in {file.filename} is a link to '{link.path}' in the file '{link.filename}', which is missing or "
        f"cannot be opened; put it back, relative to the folder of {file.filename}."
    )


def _load_filters(dataset: h5py.Dataset, subject: str) -> None:
    """Imports hdf5plugin, which registers its filters, only if the dataset needs a filter that HDF5 lacks."""
    layout = dataset.id.get_create_plist()
    for code, _, _, name in map(layout.get_filter, range(layout.get_nfilters())):
        if h5py.h5z.filter_avail(code):
            continue
        problem = f"{subject} needs the HDF5 filter {name.decode(errors='replace').split(';')[0] or code}"
        try:
            importlib.import_module("hdf5plugin")
        except ImportError:
            raise ConvnetError(f"{problem}; to add the common filters, {how_to_install('hdf5-filters')}.") from None
        if not h5py.h5z.filter_avail(code):
            raise ConvnetError(f"{problem}, which hdf5plugin lacks; name that filter's folder in HDF5_PLUGIN_PATH.")


def _has_complete_chunks(dataset: h5py.Dataset) -> bool:
    """Checks the chunks' sizes. No checksum covers those, and HDF5 crashes on a chunk too short for its checksum."""
    is_checksum_only = dataset.id.get_create_plist().get_nfilters() == 1
    complete_size = math.prod(dataset.chunks) * dataset.id.get_type().get_size() + CHECKSUM_BYTES

    def is_short(chunk: Any) -> bool | None:
        is_complete = (
            (chunk.size, chunk.filter_mask) == (complete_size, 0) if is_checksum_only else chunk.size > CHECKSUM_BYTES
        )
        return None if is_complete else True  # Any result but None ends the iteration.

    return not dataset.id.chunk_iter(is_short)
