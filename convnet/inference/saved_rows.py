"""Finds which of an interrupted extraction's rows are still valid, and saves further rows after them."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from convnet.inference import journal
from convnet.inference.journal import Entry, Header, Position, Progress
from convnet.inference.row_writer import Region, RowWriter, write_at
from convnet.support import atomic, stopping
from convnet.support.notices import note
from convnet.support.work_folder import WorkFolder

READ_BYTES = 8 << 20
MAX_ROOM_FACTOR = 2  # Room that is left over between layers stays in the output, so there may not be much more.
START = Progress(0, "", "")


class Setting(NamedTuple):
    """Holds a JSON value that the rows depend on. `change` completes "they were made with", as in "other weights"."""

    value: Any
    change: str


class Job(Protocol):
    """Describes the work whose rows are saved."""

    @property
    def total(self) -> int:
        """Returns the number of inputs."""

    @property
    def unit(self) -> str:
        """Returns what the inputs are called, such as "images"."""

    @property
    def is_resumable(self) -> bool:
        """Returns whether a change of the inputs can be detected."""

    def settings(self) -> Mapping[str, Setting]:
        """Returns all that the rows depend on, apart from the input files. It may have to wait for a digest."""

    def change_in(self, first: int, progress: Progress) -> str:
        """Says why the rows for the inputs from `first` up to `progress` are outdated, or returns "" if they hold."""


class Layout(NamedTuple):
    """Gives each layer's file, by its number, and its width. `offsets` places layers of the given numbers of rows."""

    files: Sequence[int]
    widths: Sequence[int]
    offsets: Callable[[Sequence[int]], list[int]]


class SavedRows:
    """Holds the rows of an output in its work folder. `kept` lists the progress that an earlier run has left.

    What an earlier run saved is discarded only when the first new row arrives, so a command that fails before then
    loses nothing.
    """

    def __init__(self, folder: WorkFolder, job: Job, layout: Layout, capacities: Sequence[int]) -> None:
        self._folder, self._job, self._layout = folder, job, layout
        self.capacities, offsets = list(capacities), layout.offsets(capacities)
        folder.journal.seek(0)
        data = folder.journal.readall()
        self._had_work = bool(data)
        header, entries = journal.decode(data)
        reason = self._keep_valid(header, entries, offsets) if data else ""
        if header and entries and header.offsets != offsets:
            self.capacities, offsets = header.capacities, header.offsets
        self.kept = [entry.progress for entry, _ in entries]
        nothing = Entry(START, [0] * len(offsets), [0] * len(offsets))
        last, self._position = entries[-1] if entries else (nothing, Position())
        self._regions = self._open_regions(offsets)
        self._report_start(reason)
        self.writer = RowWriter(self._regions, folder.journal, last, self._position, self._begin)

    @property
    def is_worth_keeping(self) -> bool:
        has_own_rows = self._job.is_resumable and any(self.writer.last.rows)
        return has_own_rows or (self._had_work and not self.writer.has_begun)

    def finish(self) -> list[Path]:
        """Waits for the last rows, and returns the files, which end after them and have room for their headers."""
        self.writer.close()
        self.writer.raise_any_error()
        self._folder.check_is_held()
        self._folder.renew_permissions()
        for region, rows, capacity in zip(self._regions, self.writer.rows, self.capacities, strict=True):
            if self._is_last_in_its_file(region):
                region.file.truncate(region.offset_of(rows))
            elif self.kept:  # The gap before the next layer may hold rows that were discarded.
                for first in range(region.offset_of(rows), end := region.offset_of(capacity), READ_BYTES):
                    write_at(region.file, first, bytes(min(READ_BYTES, end - first)))
        return [self._folder.path_of(file_name(number)) for number in dict.fromkeys(self._layout.files)]

    def report_stop(self) -> None:
        if self._job.is_resumable and any(self.writer.last.rows):
            note(
                f"The rows of {self.writer.last.progress.inputs:,} of the {self._job.total:,} {self._job.unit} are "
                f"saved in {self._folder.path}. Run the command again to resume, or remove that folder."
            )

    def _keep_valid(self, header: Header | None, entries: list[tuple[Entry, Position]], offsets: list[int]) -> str:
        """Removes the entries from the first invalid one on, and returns why. A torn last line needs no reason."""
        if not header:
            return "its journal is damaged, or of another version"
        if reason := self._change_since(header, offsets):
            entries.clear()
            return reason
        regions, layers = self._open_regions(header.offsets), len(offsets)
        previous = Entry(START, [0] * layers, [0] * layers)
        for number, (entry, _) in enumerate(entries):
            reason = self._job.change_in(previous.progress.inputs, entry.progress)
            if reason or not _is_intact(regions, previous, entry):
                del entries[number:]
                return reason or "the saved rows are incomplete or damaged"
            previous = entry
        return "" if entries else "no complete batch was saved"

    def _change_since(self, header: Header, offsets: list[int]) -> str:
        settings = self._job.settings()
        for name, setting in settings.items():
            if header.settings.get(name) != json.loads(json.dumps(setting.value)):
                return f"the saved rows were made with {setting.change}"
        if not self._job.is_resumable:
            return "the saved rows were made with other data"
        if header.offsets == offsets:
            return ""
        rooms = zip(self.capacities, header.capacities, strict=True)
        has_room = all(needed <= room <= MAX_ROOM_FACTOR * needed for needed, room in rooms)
        if has_room and self._layout.offsets(header.capacities) == header.offsets:
            return ""
        return f"the saved file was laid out for another number of {self._job.unit}"

    def _open_regions(self, offsets: Sequence[int]) -> list[Region]:
        files = (self._folder.open(file_name(number)) for number in self._layout.files)
        return [Region(*fields) for fields in zip(files, offsets, self._layout.widths, strict=True)]

    def _is_last_in_its_file(self, region: Region) -> bool:
        return all(other.offset <= region.offset for other in self._regions if other.file is region.file)

    def _report_start(self, reason: str) -> None:
        if self.kept:
            done = f"{self.kept[-1].inputs:,} of the {self._job.total:,} {self._job.unit} are done"
            rest = f" The rest is computed again, because {reason}." if reason else ""
            note(f"Resuming from {self._folder.path}: {done}.{rest}")
        elif reason:
            note(f"Starting again instead of resuming from {self._folder.path}, because {reason}.")

    def _begin(self) -> Header | None:
        """Discards what is not kept, and returns the header of a new journal."""
        self._folder.journal.truncate(self._position.length)
        if self.kept:
            return None
        self._folder.remove_unused()
        for region in self._regions:
            if os.fstat(region.file.fileno()).st_size:  # On ext4, truncating to nothing would make `close` flush.
                region.file.truncate(0)
        for folder in (self._folder.path, self._folder.path.parent):
            atomic.sync_folder(folder)
        settings = {name: setting.value for name, setting in self._job.settings().items()}
        return Header(settings, self.capacities, [region.offset for region in self._regions])


@contextlib.contextmanager
def saving_rows(output: Path, job: Job, layout: Layout, capacities: Sequence[int]) -> Iterator[SavedRows]:
    """Yields the output's saved rows. If the block fails they stay, and otherwise their folder is removed."""
    folder = WorkFolder(output)
    try:
        saved = SavedRows(folder, job, layout, capacities)
    except BaseException:
        folder.close(keep=bool(os.fstat(folder.journal.fileno()).st_size))
        raise
    try:
        yield saved
    except BaseException:
        with stopping.postponing_signals():  # A library may have turned a signal into this error, so it is sent again.
            saved.writer.close()
            is_published = not folder.path_of(file_name(0)).exists()
            if folder.close(keep=saved.is_worth_keeping and not is_published) and not is_published:
                saved.report_stop()
        raise
    folder.close(keep=False)


def file_name(number: int) -> str:
    return f"rows-{number}"


def _is_intact(regions: Sequence[Region], previous: Entry, entry: Entry) -> bool:
    """Returns whether the rows between two entries have their checksums."""
    for layer, region in enumerate(regions):
        checksum, end = previous.checksums[layer], region.offset_of(entry.rows[layer])
        at = region.file.seek(region.offset_of(previous.rows[layer]))
        while at < end and (data := region.file.read(min(READ_BYTES, end - at))):
            checksum, at = zlib.crc32(data, checksum), at + len(data)
        if at < end or checksum != entry.checksums[layer]:
            return False
    return True
