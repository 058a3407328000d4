"""Keeps an output's unfinished files in a private folder, which outlives an interrupted run."""

import contextlib
import io
import os
import shutil
import stat
import tempfile
from pathlib import Path

from convnet.support import atomic
from convnet.support.errors import ConvnetError

PREFIX = "convnet-"  # Only files with this prefix are ever changed or removed.
JOURNAL = "journal"


class WorkFolder:
    """Opens `OUTPUT.partial` and its `journal`, for one process at a time. Call `close` at the end.

    Only its owner can enter the folder, so the files in it can have the permissions that the output will have.

    Without locks, a later process takes over: it replaces each file by a copy, so that the earlier process cannot
    write to it. `check_is_held` then fails in the earlier process.
    """

    def __init__(self, output: Path) -> None:
        target = Path(os.path.realpath(output)) if output.is_symlink() else output
        self.path, self._output = Path(f"{target}.partial"), output
        self._files: dict[str, io.FileIO] = {}
        self._is_locked = True
        try:
            while not (self._files and self._is_held()):  # A run that ends removes the journal that it had locked.
                self._close_files()
                self._create()
                self.journal = self.open(JOURNAL)
                is_locked = atomic.lock(self.journal.fileno(), wait=False)
            if not is_locked:
                self._close_files()
                self._is_locked = False
                self.journal = self.open(JOURNAL)
        except BaseException as error:
            self._close_files()
            if isinstance(error, BlockingIOError):
                raise ConvnetError(
                    f"another run is writing {output}; wait for it to end, stop it, or name another output."
                ) from None
            raise

    def path_of(self, name: str) -> Path:
        return self.path / f"{PREFIX}{name}"

    def open(self, name: str) -> io.FileIO:
        """Returns an unbuffered file of the folder, which is created if it is missing."""
        if name not in self._files:
            if (path := self.path_of(name)).is_symlink():
                raise self._in_the_way()
            if path.exists() and not self._is_locked:
                shutil.copyfile(path, copy := self.path_of(f"copy-{os.getpid()}"))
                copy.replace(path)
            if path.exists() and not os.access(path, os.W_OK):  # It already had the mode of a read-only output.
                path.chmod(path.stat().st_mode | stat.S_IWUSR)
            self._files[name] = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
        return self._files[name]

    def renew_permissions(self) -> None:
        """Gives the open files the permissions of a new file, since an earlier run may have had another umask."""
        with contextlib.suppress(OSError):  # Not every file system has permissions.
            (sample := self.path_of("new")).unlink(missing_ok=True)
            sample.touch()
            for name in self._files:
                shutil.copymode(sample, self.path_of(name))

    def remove_unused(self) -> None:
        """Removes the files that this process has not opened."""
        for path in set(self.path.glob(f"{PREFIX}*")) - set(map(self.path_of, self._files)):
            path.unlink()

    def check_is_held(self) -> None:
        """Raises an error unless the files that this process has written are still the ones in the folder."""
        if not all(map(self._is_held, self._files)):
            raise ConvnetError(
                f"{self.path} was removed, or taken over by another run that writes {self._output}; let only one run "
                "write an output."
            )

    def close(self, keep: bool) -> bool:
        """Releases the folder, and removes it unless `keep` is set. Returns whether this process still held it."""
        is_held = self._is_held()
        if is_held and not keep:
            with contextlib.suppress(OSError):  # The journal goes last, because it holds the lock.
                for path in sorted(self.path.glob(f"{PREFIX}*"), key=lambda path: path == self.path_of(JOURNAL)):
                    path.unlink()
        self._close_files()
        if is_held and not keep:
            with contextlib.suppress(OSError):  # The user may have put a file there.
                self.path.rmdir()
        return is_held

    def _create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.path.mkdir(0o700)
        except FileExistsError:
            status = self.path.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != _owner_of_new_files(self.path.parent):
                raise self._in_the_way() from None
            if any(self.path.iterdir()) and not any(self.path.glob(f"{PREFIX}*")):
                raise self._in_the_way() from None
            if status.st_mode & 0o077:
                with contextlib.suppress(OSError):  # Not every file system has permissions.
                    self.path.chmod(stat.S_IMODE(status.st_mode) & ~0o077)

    def _in_the_way(self) -> ConvnetError:
        return ConvnetError(
            f"the unfinished work on {self._output} is kept in the folder {self.path}, but something else has that "
            "name, or another user owns it; move it, or name another output."
        )

    def _is_held(self, name: str = JOURNAL) -> bool:
        try:
            return os.path.samestat(os.fstat(self._files[name].fileno()), self.path_of(name).stat())
        except OSError:
            return False

    def _close_files(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):  # Any error that matters was raised by fsync.
                self._files.popitem()[1].close()


def _owner_of_new_files(folder: Path) -> int:
    """Returns the user's id as the file system stores it, which on a network mount may not be the process's."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid
