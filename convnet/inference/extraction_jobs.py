"""Tracks the progress of an extraction from images or from a dataset, and tells whether saved progress still holds."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence

from convnet.data.dataset import Dataset
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import input_paths
from convnet.formats.pbtxt.schema import enum_name
from convnet.inference.feature_record import Record, Recorder, stated_fields
from convnet.inference.file_stamps import FileStamps
from convnet.inference.journal import Progress
from convnet.inference.saved_rows import START, Setting
from convnet.support.hdf5 import numeric_dataset, open_hdf5


class _RecordedJob:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._precisions = recorder, list[str]()

    def settings(self) -> dict[str, Setting]:
        return self._recorder.settings()

    def resume(self, kept: Sequence[Progress]) -> Progress:
        """Takes over an earlier run's progress, and returns the point from which to continue."""
        for progress in kept:
            self._use(progress.precision)
        return kept[-1] if kept else START

    def record(self) -> Record:
        """Returns the output's record. If the precision changed during the run, it names each one."""
        return self._recorder.record(", ".join(dict.fromkeys(self._precisions)))

    def _use(self, precision: str) -> str:
        """Returns the precision in use. A batch without rows has none of its own."""
        if precision and [precision] != self._precisions[-1:]:
            self._precisions.append(precision)
        return self._precisions[-1] if self._precisions else ""


class ImageJob(_RecordedJob):
    """Is the `Job` of a list of images. It can resume after any batch."""

    unit, is_resumable = "images", True

    def __init__(self, recorder: Recorder, paths: Sequence[str], stamps: FileStamps, may_skip: bool) -> None:
        super().__init__(recorder)
        self.paths, self.total, self._stamps, self._may_skip = paths, len(paths), stamps, may_skip
        self._done, self._skipped = 0, dict[int, str]()

    def change_in(self, first: int, progress: Progress) -> str:
        if progress.inputs > self.total or progress.stamp != self._stamp(first, progress.inputs):
            where = f" from {self.paths[first]} on" if first < self.total else ""
            return f"the images{where} are not the same, or have changed"
        if progress.skipped and not self._may_skip:
            return f"{self.paths[progress.skipped[0][0]]} was skipped, and this run has no --skip-bad"
        return ""

    def resume(self, kept: Sequence[Progress]) -> Progress:
        start = super().resume(kept)
        self._done, self._skipped = start.inputs, {at: problem for own in kept for at, problem in own.skipped}
        return start

    def add(self, read: Sequence[str], skipped: Sequence[tuple[str, str]], precision: str) -> Callable[[], Progress]:
        """Counts the next batch. Its progress is returned as a function, because the stamp may have to be awaited."""
        first, end, precision = self._done, self._done + len(read) + len(skipped), self._use(precision)
        problems: list[tuple[int, str]] = []
        for at in range(first, end) if skipped else ():
            position = at - first - len(problems)
            if position == len(read) or read[position] != self.paths[at]:
                problems.append((at, skipped[len(problems)][1]))
        self._done = end
        self._skipped.update(problems)
        return lambda: Progress(end, self._stamp(first, end), precision, problems)

    def outcome(self) -> tuple[Sequence[str], list[tuple[str, str]]]:
        """Returns each row's image, and the skipped images with their problems."""
        skipped = [(self.paths[at], problem) for at, problem in self._skipped.items()]
        names = [path for at, path in enumerate(self.paths) if at not in self._skipped] if skipped else self.paths
        return names, skipped

    def _stamp(self, first: int, end: int) -> str:
        # The last batch may be short. It is marked, so that more images do not continue from the middle of a batch.
        return self._stamps.stamp(first, end) + "." * (end == self.total)


class DatasetJob(_RecordedJob, contextlib.AbstractContextManager["DatasetJob"]):
    """Is the `Job` of a feature config. A change to any of its files outdates all rows."""

    unit = "samples"

    def __init__(
        self, recorder: Recorder, config: schema.FeatureExtractorConfig, dataset: Dataset, started: int
    ) -> None:
        super().__init__(recorder)
        self.total, self._config = dataset.rows, stated_fields(config)
        self._config.pop("output_file", None)
        # These decide the batches, and so the order of views and the random crops.
        self._order = [dataset.ranks.count, dataset.network.model.seed]
        files = [path for path in input_paths(config) if path and not os.path.isdir(path)] + dataset.decoded_paths()
        self.is_resumable = True
        for stream in dataset.streams.values():
            if enum_name(stream.config, "data_type") == "HDF5":
                with open_hdf5(stream.config.file_pattern, allow_external=True) as file:
                    stored = numeric_dataset(file, stream.config.dataset_name)
                    files.append(stored.file.filename)  # An external link leads to another file.
                    self.is_resumable &= not (stored.is_virtual or stored.external)
        self._stamps, self._file_count = FileStamps(files, started), len(files)

    def settings(self) -> dict[str, Setting]:
        return super().settings() | {
            "feature_config": Setting(self._config, "another feature config, or another batch size"),
            "order": Setting(self._order, "another seed, or another number of devices"),
        }

    def change_in(self, first: int, progress: Progress) -> str:
        return "" if progress.stamp == self._stamp else "the data's files are not the same, or have changed"

    def add(self, samples: int, precision: str) -> Callable[[], Progress]:
        """Returns a function that gives the progress after so many samples in all."""
        precision = self._use(precision)
        return lambda: Progress(samples, self._stamp, precision)

    def record(self) -> Record:
        return super().record() | {"feature_config": self._config}

    def __exit__(self, *error: object) -> None:
        self._stamps.__exit__(*error)

    @functools.cached_property
    def _stamp(self) -> str:
        return self._stamps.stamp(0, self._file_count)
