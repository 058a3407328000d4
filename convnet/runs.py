"""A run's files, `<checkpoint_dir>/<name>_<timestamp>` with a few endings: finding old ones, and starting new ones."""

import contextlib
import copy
import datetime
import os
import re
from collections.abc import Iterable
from pathlib import Path

from convnet.config import schema
from convnet.config.defaults import merged_optimizer
from convnet.config.engines import make_portable
from convnet.config.reader import INPUT_PATHS, read_config
from convnet.config.schema import Config
from convnet.config.writer import message_text
from convnet.errors import ConvnetError
from convnet.files import remove_abandoned_partials, replacing
from convnet.layer import Layer
from convnet.network import Network

TIMESTAMP = "%Y%m%d%H%M%S"
LOG_ENDINGS = ("_train.log", "_valid.log")
ENDINGS = (".pbtxt", ".h5", ".h5polyak", *LOG_ENDINGS)


def folders_for(model: Config, model_path: Path) -> list[Path]:
    """Where the files of its timestamps may be, the likeliest first."""
    return [Path(model.checkpoint_dir), model_path.parent, model_path.parent / model.checkpoint_dir]


def own_checkpoint(model: Config, model_path: Path) -> Path | None:
    """That of the model's last timestamp, or None if it has no timestamps."""
    if not model.timestamp:
        return None
    name = _checkpoint_name(model)
    folders = folders_for(model, model_path)
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise ConvnetError(
        f"{model_path}: its last timestamp names the checkpoint {name}, which is not in '{folders[0]}' or "
        "beside the model. If that run stopped before it saved, remove the timestamp, or train with --resume."
    )


def saved_runs(model: Config, folder: Path) -> dict[str, Path]:
    """The model's checkpoints in `folder` by timestamp, oldest first."""
    pattern = re.compile(re.escape(model.name) + r"_(\d{14})\.h5")
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {match[1]: path for path in paths if (match := pattern.fullmatch(path.name))}


def folder_of_runs(model: Config, model_path: Path) -> Path | None:
    """Its checkpoint_dir, from the working directory or else from the model's folder, if that has any checkpoints."""
    folders = Path(model.checkpoint_dir), model_path.parent / model.checkpoint_dir
    return next((folder for folder in folders if saved_runs(model, folder)), None)


def model_beside(checkpoint: Path) -> Config | None:
    """The model as that checkpoint's run trained it, unless the two were parted."""
    try:
        model = read_config(checkpoint.parent / f"{checkpoint.stem}.pbtxt", schema.Model)
    except ConvnetError:
        return None
    find_from_home(model, checkpoint)
    return model if model.timestamp else None


def other_classes(network: Network, trained: Config) -> dict[Layer, list[str]]:
    """The layers whose class names are not those that they were `trained` with, and those names."""
    pairs = ((network.layers.get(config.name), list(config.class_name)) for config in trained.layer)
    return {
        layer: names
        for layer, names in pairs
        if layer and len(names) == layer.classes and names != list(layer.config.class_name)
    }


def find_from_home(model: Config, model_path: Path) -> Path:
    """Points a saved model's relative paths at its home, where its run started: its folder, less `checkpoint_dir`.

    Returns that home, or else the working directory.
    """
    own, folder = Path(model.checkpoint_dir), Path(os.path.abspath(model_path.parent))
    home = Path(*folder.parts[: len(folder.parts) - len(own.parts)])
    if (
        not model.timestamp
        or own.is_absolute()
        or home / own != folder
        or os.path.isfile(own / _checkpoint_name(model))
    ):
        return Path.cwd()
    for _, message, field, value in schema.set_fields(model):
        if field.name in INPUT_PATHS and value and os.path.exists(home / value):
            setattr(message, field.name, str(home / value))
    model.checkpoint_dir = str(model_path.parent)
    return home


class RunFiles:
    """Claims a new timestamp in `folder`, and writes there the model as it is trained, with paths from `home`."""

    def __init__(self, network: Network, folder: Path, home: Path | None = None) -> None:
        model = network.model
        if "/" in model.name:
            raise ConvnetError(f"the model's name '{model.name}' holds a slash; put the folder in checkpoint_dir.")
        # The newest run must sort last, even if the clock was put back.
        stamp = max([datetime.datetime.now().strftime(TIMESTAMP), *saved_runs(model, folder)])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            remove_abandoned_partials(folder, f"{model.name}_")
            while not self._claim(folder / f"{model.name}_{stamp}"):
                stamp = _one_second_after(stamp)
        except OSError as error:
            raise ConvnetError(f"cannot write in '{folder}': {error.strerror}; change checkpoint_dir.") from None
        trained = _as_trained(network, stamp)
        _give_a_home(trained, home or Path.cwd())
        try:
            with replacing(self.model) as (file,):
                file.write(message_text(trained).encode())
        except ConvnetError:
            self._train_log.unlink(missing_ok=True)
            raise

    def _claim(self, prefix: Path) -> bool:
        """By making the log, the only file that may be empty."""
        self.model, self.checkpoint, self.average, self._train_log, self._valid_log = (
            Path(f"{prefix}{ending}") for ending in ENDINGS
        )
        if self.model.exists() or self.checkpoint.exists():
            return False
        try:
            self._train_log.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def log_training(self, step: int, seconds: float, metrics: Iterable[float]) -> None:
        _append(self._train_log, step, [seconds, *metrics])

    def log_validation(self, step: int, metrics: Iterable[float]) -> None:
        _append(self._valid_log, step, metrics)


def _one_second_after(stamp: str) -> str:
    try:
        return (datetime.datetime.strptime(stamp, TIMESTAMP) + datetime.timedelta(seconds=1)).strftime(TIMESTAMP)
    except (ValueError, OverflowError):  # fourteen digits that someone chose
        return str(int(stamp) + 1)


def _checkpoint_name(model: Config) -> str:
    return f"{model.name}_{model.timestamp[-1]}.h5"


def _as_trained(network: Network, stamp: str) -> Config:
    """A copy of the model, with optimizer defaults merged into its edges and layers, and the timestamp appended."""
    model = copy.deepcopy(network.model)
    owners = [*network.model.edge, *network.model.layer]
    copies = dict(zip(map(id, owners), [*model.edge, *model.layer], strict=True))
    for parameter in (parameter for parameter in network.parameters if not parameter.is_statistic):
        merged = merged_optimizer(model, parameter.owner, parameter.role)
        getattr(copies[id(parameter.owner)], f"{parameter.role}_optimizer").CopyFrom(merged)
    for role in ("weight", "bias"):
        model.ClearField(f"default_{role}_optimizer")  # or editing it would seem to change the rates
    make_portable(model)
    model.timestamp.append(stamp)
    return model


def _give_a_home(model: Config, wanted: Path) -> None:
    """Makes paths start from that folder, or the nearest above it that holds the run. Others become absolute.

    A run that was sent elsewhere by an absolute path does not move with its data, so it has no home.
    """
    folder = Path(os.path.abspath(model.checkpoint_dir))
    candidates = [wanted] if os.path.isabs(model.checkpoint_dir) else [wanted, *wanted.parents]
    home = next(filter(folder.is_relative_to, candidates), None)
    inputs = [entry for entry in schema.set_fields(model) if entry[2].name in INPUT_PATHS and entry[3]]
    paths = [(message, field.name, Path(value).absolute()) for _, message, field, value in inputs]
    for message, name, path in [*paths, (model, "checkpoint_dir", folder)]:
        text = str(path.relative_to(home) if home and path.is_relative_to(home) else path)
        with contextlib.suppress(UnicodeError):  # a config cannot hold every folder's name
            setattr(message, name, f"./{text}" if text.startswith("~") else text)


def _append(path: Path, step: int, values: Iterable[float]) -> None:
    """A whole line or nothing."""
    line = " ".join([str(step), *(f"{value:.6g}" for value in values)]).encode() + b"\n"
    try:
        with open(path, "ab", buffering=0) as log:
            length = log.tell()
            try:
                while line:
                    line = line[log.write(line) :]
            except OSError:
                log.truncate(length)
                raise
    except OSError as error:
        raise ConvnetError(f"cannot write {path}: {error.strerror}.") from None
