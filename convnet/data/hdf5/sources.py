"""Checks that the values of an HDF5 dataset exist. HDF5 silently reads a fill value in place of any that do not."""

import itertools
import math
import os

import h5py

from convnet.support.errors import ConvnetError, concerning
from convnet.support.hdf5 import numeric_dataset, open_hdf5, translating_hdf5_errors

MAX_UNWRITTEN_VALUES = 1 << 24
# Beyond that many values, these limit the values for each value that is stored, and for each compressed byte.
MAX_SPARSITY, MAX_VALUES_PER_BYTE = 100, 100_000
MAX_VIRTUAL_DEPTH = 16
SPARE_DESCRIPTORS = 64  # descriptors for the files that a run opens besides the sources


def check_sources(dataset: h5py.Dataset, depth: int = 0) -> list[h5py.Dataset]:
    """Raises an error if part of the dataset is missing, and otherwise returns the sources of a virtual dataset.

    Keep the sources while the dataset is read. HDF5 then shares their open files, and cannot fail to open one later.
    """
    name = f"'{dataset.name.lstrip('/')}' in {dataset.file.filename}"
    with translating_hdf5_errors(name):
        if dataset.is_virtual:
            return _virtual_sources(dataset, name, depth)
        if dataset.external:
            _check_external_storage(dataset, name)
        elif dataset.shape:
            _check_written(dataset, name)
    return []


def _check_written(dataset: h5py.Dataset, name: str) -> None:
    """Refuses a file that is almost empty, or whose writer left rows out. Sparse data is accepted."""
    size, stored_bytes = math.prod(dataset.shape), dataset.id.get_storage_size()
    stored, rows = (size, len(dataset)) if stored_bytes else (0, 0)
    if dataset.chunks and stored:
        stored = dataset.id.get_num_chunks() * math.prod(dataset.chunks)
        padded = (-(-extent // step) * step for extent, step in zip(dataset.shape, dataset.chunks, strict=True))
        if stored < math.prod(padded):
            firsts: set[int] = set()
            dataset.id.chunk_iter(lambda chunk: firsts.add(chunk.chunk_offset[0]))
            rows = next(first for first in itertools.count(0, dataset.chunks[0]) if first not in firsts)
    if size > MAX_UNWRITTEN_VALUES + min(MAX_SPARSITY * stored, MAX_VALUES_PER_BYTE * stored_bytes):
        raise ConvnetError(
            f"{name} has the shape {dataset.shape}, but stores only {stored_bytes:,} bytes, so most of its values "
            "were never written; write it again."
        )
    if rows < len(dataset) and not _has_fill_value(dataset):
        raise ConvnetError(
            f"{name} has {len(dataset):,} rows, but some were never written, starting with row {rows:,}; write it "
            "again. If they are meant to be zeros, create it with `fillvalue=0`."
        )


def _has_fill_value(dataset: h5py.Dataset) -> bool:
    return bool(dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED)


def _check_external_storage(dataset: h5py.Dataset, name: str) -> None:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    remaining = math.prod(dataset.shape) * dataset.id.get_type().get_size()
    for file, offset, size in dataset.external:
        path, size = os.path.join(prefix, file), min(size, remaining)
        if size and not (os.path.isfile(path) and os.path.getsize(path) >= offset + size):
            raise ConvnetError(
                f"{name} keeps its values in {os.path.abspath(path)}, which is missing or has fewer than "
                f"{offset + size:,} bytes; restore that file."
            )
        remaining -= size


def _virtual_sources(dataset: h5py.Dataset, name: str, depth: int) -> list[h5py.Dataset]:
    if depth == MAX_VIRTUAL_DEPTH:
        raise ConvnetError(f"{name} is its own source, or its sources are nested over {MAX_VIRTUAL_DEPTH} deep.")
    mappings = dataset.virtual_sources()
    files = len({mapping.file_name for mapping in mappings})
    if hasattr(os, "sysconf") and 0 < (limit := os.sysconf("SC_OPEN_MAX")) < files + SPARE_DESCRIPTORS:
        raise ConvnetError(
            f"{name} has {files:,} source files, but a process may open only {limit:,} files; raise that limit with "
            f"`ulimit -n {2 * files + SPARE_DESCRIPTORS}`."
        )
    sources: dict[tuple[str, str], h5py.Dataset] = {}
    nested, spans, mapped = list[h5py.Dataset](), list[tuple[int, int]](), 0.0
    for target, file, path, selection in mappings:
        # In an unlimited mapping, %b stands for a block's number, and HDF5 ends the dataset at the first missing one.
        file, path = ("%".join(part.replace("%b", "0") for part in text.split("%%")) for text in (file, path))
        if (file, path) not in sources:
            with concerning(f"a source of the virtual dataset {name}"):
                sources[file, path] = numeric_dataset(open_hdf5(_locate(dataset, file), allow_external=True), path)
            nested += check_sources(sources[file, path], depth + 1)
        if _is_unlimited(target):
            spans.append((0, len(dataset)))
            mapped = math.inf
        elif count := target.get_select_npoints():
            if not _holds(source := sources[file, path], selection, count):
                raise ConvnetError(
                    f"{name} takes more from '{path}' in {source.file.filename} than its shape {source.shape} holds; "
                    "restore that file, or make the virtual dataset again."
                )
            first, last = target.get_select_bounds()
            spans.append((first[0], last[0] + 1))
            mapped += count
    _check_coverage(dataset, name, spans, mapped)
    return [*sources.values(), *nested]


def _locate(dataset: h5py.Dataset, source: str) -> str:
    """Searches for a source file in the order that HDF5 documents for H5Pset_virtual."""
    own = dataset.file.filename
    if source == ".":
        return own
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    folders = [*filter(None, prefixes), os.path.dirname(own), "", os.path.dirname(os.path.realpath(own))]
    paths = [source] * os.path.isabs(source)
    paths += [os.path.join(folder, os.path.basename(source) if paths else source) for folder in folders]
    if found := next(filter(os.path.isfile, paths), None):
        return found
    raise ConvnetError(f"the file '{source}' is missing; put it back, relative to the folder of {own}.")


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    is_regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return is_regular and any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def _holds(source: h5py.Dataset, selection: h5py.h5s.SpaceID, count: int) -> bool:
    """Returns whether the source has the `count` values that are selected from it."""
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return math.prod(source.shape) >= count
    _, last = selection.get_select_bounds()
    return len(last) == source.ndim and all(index < size for index, size in zip(last, source.shape, strict=True))


def _check_coverage(dataset: h5py.Dataset, name: str, spans: list[tuple[int, int]], mapped: float) -> None:
    """Checks that every row has a source. A gap within rows, as between a detector's modules, needs a fill value."""
    covered = 0
    for first, end in [*sorted(spans), (len(dataset), len(dataset))]:
        if first > covered:
            raise ConvnetError(f"{name} has no source for its rows {covered:,} to {first - 1:,}; make it again.")
        covered = max(covered, end)
    if (unmapped := math.prod(dataset.shape) - mapped) > max(MAX_UNWRITTEN_VALUES, mapped) * _has_fill_value(dataset):
        raise ConvnetError(f"{name} has no source for {unmapped:,.0f} of its values; make it again.")
