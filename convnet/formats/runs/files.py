"""Creates a run's files, which are `<checkpoint_dir>/<name>_<timestamp>` with a few extensions, and writes its logs."""

import contextlib
import copy
import datetime
import os
from collections.abc import Iterable
from pathlib import Path

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import merged_optimizer
from convnet.formats.pbtxt.engines import make_portable
from convnet.formats.pbtxt.ignored import SCHEDULE_FIELDS, ignored_fields
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import INPUT_PATHS
from convnet.formats.pbtxt.writer import message_text
from convnet.formats.runs.history import HISTORY_SUFFIX, Epoch, as_lines
from convnet.formats.runs.saved import checkpoints_in
from convnet.support.atomic import remove_abandoned_partials, replacing
from convnet.support.errors import ConvnetError

TIMESTAMP = "%Y%m%d%H%M%S"
LOG_SUFFIXES = ("_train.log", "_valid.log")
RUN_SUFFIXES = (".pbtxt", ".h5", ".h5polyak", ".h5best", *LOG_SUFFIXES, HISTORY_SUFFIX)


class RunFiles:
    """Claims a new timestamp in the model's checkpoint_dir, and writes there the model as it is trained.

    That model's paths start from `base_folder`. `source` is the model file that the run belongs to.
    """

    def __init__(self, network: Network, base_folder: Path, source: Path | None) -> None:
        model, folder = network.model, Path(network.model.checkpoint_dir)
        if "/" in model.name:
            raise ConvnetError(f"the model's name '{model.name}' holds a slash; put the folder in checkpoint_dir.")
        # The newest run must sort last, even if the clock was put back.
        stamp = max([datetime.datetime.now().strftime(TIMESTAMP), *checkpoints_in(folder, model.name)])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            remove_abandoned_partials(folder, f"{model.name}_")
            while not self._claim(folder / f"{model.name}_{stamp}"):
                stamp = _one_second_after(stamp)
        except OSError as error:
            raise ConvnetError(f"cannot write in '{folder}': {error.strerror}; change checkpoint_dir.") from None
        trained = _as_trained(network, stamp)
        _rebase_paths(trained, base_folder, source)
        try:
            with replacing(self.model) as (file,):
                file.write(message_text(trained).encode())
        except ConvnetError:
            self._train_log.unlink(missing_ok=True)
            raise

    def _claim(self, prefix: Path) -> bool:
        """Claims the prefix by creating the training log, the only file that may be empty. Returns false if taken."""
        self.model, self.checkpoint, self.average, self.best, self._train_log, self._valid_log, self._history = (
            Path(f"{prefix}{suffix}") for suffix in RUN_SUFFIXES
        )
        if self.model.exists() or self.checkpoint.exists():
            return False
        try:
            self._train_log.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def log_training(self, step: int, seconds: float, metrics: Iterable[float]) -> None:
        _append(self._train_log, _log_line(step, [seconds, *metrics]))

    def log_validation(self, step: int, metrics: Iterable[float]) -> None:
        _append(self._valid_log, _log_line(step, metrics))

    def log_epochs(self, epochs: Iterable[Epoch]) -> None:
        _append(self._history, as_lines(epochs))

    def sync_history(self) -> None:
        """Puts the history on the disk, so that after a power cut it is not behind the next checkpoint."""
        with contextlib.suppress(OSError), open(self._history, "rb") as file:  # A run of no steps has none.
            os.fsync(file.fileno())


def _one_second_after(stamp: str) -> str:
    try:
        return (datetime.datetime.strptime(stamp, TIMESTAMP) + datetime.timedelta(seconds=1)).strftime(TIMESTAMP)
    except (ValueError, OverflowError):  # The user chose fourteen digits that are not a date.
        return str(int(stamp) + 1)


def _as_trained(network: Network, stamp: str) -> schema.Model:
    """Returns a copy of the model, with optimizer defaults merged into edges and layers, and the timestamp added."""
    model = copy.deepcopy(network.model)
    owners = [*network.model.edge, *network.model.layer]
    copies = dict(zip(map(id, owners), [*model.edge, *model.layer], strict=True))
    for parameter in (parameter for parameter in network.parameters if not parameter.is_statistic):
        merged = merged_optimizer(model, parameter.owner, parameter.role)
        getattr(copies[id(parameter.owner)], f"{parameter.role}_optimizer").CopyFrom(merged)
    # Otherwise editing the defaults would seem to have an effect.
    schema.clear(model, "default_weight_optimizer", "default_bias_optimizer")
    for message, field, _ in list(ignored_fields(model)):
        if field in SCHEDULE_FIELDS:  # It came from a default that this optimizer overrides, and would now be refused.
            message.ClearField(field)
    make_portable(model)
    model.timestamp.append(stamp)
    return model


def _rebase_paths(model: schema.Model, wanted: Path, source: Path | None) -> None:
    """Makes paths start from that folder, or the nearest above it that holds the run. Others become absolute.

    A run that was sent elsewhere by an absolute path does not move with its data, so all its paths are absolute.
    """
    folder = Path(os.path.abspath(model.checkpoint_dir))
    candidates = [wanted] if os.path.isabs(model.checkpoint_dir) else [wanted, *wanted.parents]
    base_folder = next(filter(folder.is_relative_to, candidates), None)
    inputs = [entry for entry in schema.set_fields(model) if entry[2].name in INPUT_PATHS and entry[3]]
    paths = [(message, field.name, Path(value).absolute()) for _, message, field, value in inputs]
    for message, name, path in [*paths, (model, "checkpoint_dir", folder)]:
        text = str(path.relative_to(base_folder) if base_folder and path.is_relative_to(base_folder) else path)
        with contextlib.suppress(UnicodeError):  # A config cannot hold every folder's name.
            setattr(message, name, f"./{text}" if text.startswith("~") else text)
    model.ClearField("trained_from")
    if source:
        with contextlib.suppress(UnicodeError):
            model.trained_from = os.path.relpath(source, os.path.realpath(folder)) if base_folder else str(source)


def _log_line(step: int, values: Iterable[float]) -> str:
    return " ".join([str(step), *(f"{value:.6g}" for value in values)]) + "\n"


def _append(path: Path, text: str) -> None:
    """Appends all of the text to a log, or nothing."""
    rest = text.encode()
    try:
        with open(path, "ab", buffering=0) as log:
            length = log.tell()
            try:
                while rest:
                    rest = rest[log.write(rest) :]
            except OSError:
                log.truncate(length)
                raise
    except OSError as error:
        raise ConvnetError(f"cannot write {path}: {error.strerror}.") from None
