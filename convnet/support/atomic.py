"""Writes files completely or not at all."""

import contextlib
import glob
import io
import itertools
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import h5py

from convnet.support import stopping
from convnet.support.exceptions import ConvnetError

if sys.platform != "win32":
    import fcntl

TAG_LENGTH = 8  # the length of the random part of a partial file's name
MAX_PARTIAL_AGE_SECONDS = 24 * 3600  # Without locks, a partial file this old counts as abandoned.


@contextlib.contextmanager
def replacing(
    *paths: Path, before_rename: Callable[[Sequence[Path]], None] | None = None, begun: Sequence[Path] = ()
) -> Iterator[list[BinaryIO]]:
    """Yields new files that replace `paths` once all of them are complete and on the disk.

    Until then they have partial names, which `before_rename` receives. Partial files that a killed process left for
    the same paths are removed first. The files `begun` serve as the partial files of the first paths: they keep their
    content, and stay if the block fails.
    """
    targets = [Path(os.path.realpath(path)) for path in paths]  # A symbolic link is written through.
    with reporting_errors(paths[0]):
        for path, target in zip(paths, targets, strict=True):
            check_is_file(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(target.parent, glob.escape(target.name))
        with contextlib.ExitStack() as claims:
            with contextlib.ExitStack() as stack:
                partials, files = list[Path](), list[BinaryIO]()
                for target, own in itertools.zip_longest(targets, begun):
                    is_movable = own and own.stat().st_dev == target.parent.stat().st_dev
                    partials.append(own if is_movable else claims.enter_context(_partial_for(target)))
                    files.append(stack.enter_context(open(partials[-1], "r+b" if is_movable else "w+b")))
                    with contextlib.suppress(OSError):  # A private file stays private.
                        shutil.copymode(target, partials[-1])
                    if own and not is_movable:  # A symbolic link leads to another file system.
                        with open(own, "rb") as source:
                            shutil.copyfileobj(source, files[-1])
                        files[-1].seek(0)
                yield files
                for file in files:
                    file.flush()
                    os.fsync(file.fileno())
            stopping.raise_if_signalled()
            with stopping.postponing_signals():
                if before_rename:
                    before_rename(partials)
                _rename(partials, targets)


@contextlib.contextmanager
def reporting_errors(path: Path) -> Iterator[None]:
    """Turns an OSError in a block that writes `path` into a message for the user."""
    try:
        yield
    except BrokenPipeError:  # The caller was printing.
        raise
    except OSError as error:
        raise ConvnetError(f"cannot write {path}: {error.strerror or error}. Any earlier file is unharmed.") from None


@contextlib.contextmanager
def replacing_hdf5(path: Path) -> Iterator[h5py.File]:
    """Combines `replacing` and `writing_hdf5`."""
    with replacing(path) as (raw,), writing_hdf5(raw) as file:
        yield file


@contextlib.contextmanager
def writing_hdf5(raw: BinaryIO, libver: tuple[str, str] | None = ("v108", "v108")) -> Iterator[h5py.File]:
    """Writes HDF5 into a file, and raises OSError if the disk fills. HDF5 1.8's structures have checksums.

    HDF5 takes the file for empty, but any bytes that it does not overwrite stay, and the file never shrinks below them.

    HDF5 crashes if a write fails while it closes a dataset or a file. So datasets have no cache to flush, and a
    failure while the file closes is hidden from HDF5 and raised afterwards.
    """
    with _Hdf5Sink(raw.fileno()) as sink:
        file = h5py.File(sink, "w", libver=libver, rdcc_nbytes=0)
        try:
            sink.reports_errors = True
            yield file
        finally:
            sink.reports_errors = False
            with stopping.postponing_signals():
                file.close()
            if sink.error:
                raise sink.error


def check_is_file(path: Path) -> None:
    """Refuses an output path that exists and is not a regular file."""
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or a pipe"
        raise ConvnetError(f"the output '{path}' is {kind}; name a file.")


def check_can_replace(path: Path) -> None:
    """Raises the error that `replacing` would, if it could not create the path's partial file."""
    with reporting_errors(path), _partial_for(Path(os.path.realpath(path))):
        pass


def remove_abandoned_partials(folder: Path, prefix: str, suffix: str = "") -> None:
    """Removes the partial files that killed processes left for any file named `prefix`*`suffix`."""
    _remove_abandoned(folder, f"{glob.escape(prefix)}*{glob.escape(suffix)}")


def sync_folder(folder: Path) -> None:
    """Makes a folder's new names survive a power failure. Not every file system can sync a folder."""
    with contextlib.suppress(OSError), _descriptor(folder, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def lock(descriptor: int, wait: bool) -> bool:
    """Locks a file, and returns False if its file system has no locks.

    Without `wait`, it raises BlockingIOError if another process has the lock.
    """
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


class _Hdf5Sink(io.FileIO):
    """Wraps a descriptor as an unbuffered file that keeps its first error, and discards all writes after it."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "r+", closefd=False)
        self.error: OSError | None = None
        self.reports_errors = False
        self._min_size, self._is_new = os.fstat(descriptor).st_size, True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return super().seek(offset, os.SEEK_SET if whence == os.SEEK_END and self._is_new else whence)

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size, self._is_new = len(remaining), False
        try:
            while remaining and not self.error:  # h5py ignores a short write.
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        if self.error and self.reports_errors:
            self.reports_errors = False
            raise self.error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(max(self.tell() if size is None else size, self._min_size))
        except OSError as error:
            self.error = self.error or error
            return 0


def _rename(partials: Sequence[Path], targets: Sequence[Path]) -> None:
    with contextlib.ExitStack() as earlier:
        # Freeing a large file takes seconds. While the earlier files are open, that cannot come between the renames.
        for target in targets if sys.platform != "win32" and targets[1:] else ():
            with contextlib.suppress(OSError):
                earlier.enter_context(_descriptor(target, os.O_RDONLY | os.O_NONBLOCK))
        for partial, target in zip(partials, targets, strict=True):
            partial.replace(target)
    for folder in {target.parent for target in targets}:
        sync_folder(folder)


def _remove_abandoned(folder: Path, pattern: str) -> None:
    for partial in folder.glob(f"{pattern}.{'[0-9a-f]' * TAG_LENGTH}.partial"):
        with contextlib.suppress(OSError), _descriptor(partial, os.O_RDWR) as descriptor:
            # A running writer holds the lock, so that taking it raises BlockingIOError.
            if lock(descriptor, wait=False) or time.time() - partial.stat().st_mtime > MAX_PARTIAL_AGE_SECONDS:
                partial.unlink()


@contextlib.contextmanager
def _partial_for(target: Path) -> Iterator[Path]:
    """Creates a file beside `target`, which is locked while the block runs, and removed afterwards."""
    partial = Path(f"{target}.{uuid.uuid4().hex[:TAG_LENGTH]}.partial")
    try:
        with contextlib.ExitStack() as stack:
            while sys.platform != "win32" and not partial.exists():  # Another process may remove it until it is locked.
                lock(stack.enter_context(_descriptor(partial, os.O_RDWR | os.O_CREAT)), wait=True)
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
