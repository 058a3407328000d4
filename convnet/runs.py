"""A run's files, `<checkpoint_dir>/<name>_<timestamp>` with a few endings: finding old ones, and starting new ones."""

import contextlib
import copy
import datetime
import os
import re
from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format

from convnet.config import schema
from convnet.config.defaults import merged_optimizer
from convnet.config.reader import INPUT_PATHS, read_config
from convnet.config.schema import Config
from convnet.errors import ConvnetError
from convnet.files import remove_abandoned_partials, replacing
from convnet.layer import Layer
from convnet.network import Network

TIMESTAMP = "%Y%m%d%H%M%S"


def own_checkpoint(model: Config, model_path: Path) -> Path | None:
    """That of the model's last timestamp, or None if it has no timestamps."""
    if not model.timestamp:
        return None
    name = _checkpoint_name(model)
    folders = [Path(model.checkpoint_dir), model_path.parent, model_path.parent / model.checkpoint_dir]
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


def model_beside(checkpoint: Path) -> Config | None:
    """The model as that checkpoint's run trained it, unless the two were parted."""
    try:
        model = read_config(checkpoint.with_suffix(".pbtxt"), schema.Model)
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
        if layer and len(names) == layer.shape.size and names != list(layer.config.class_name)
    }


def find_from_home(model: Config, model_path: Path) -> None:
    """Points a saved model's relative paths at where its run started, which is its folder less `checkpoint_dir`."""
    if not model.timestamp or (Path(model.checkpoint_dir) / _checkpoint_name(model)).is_file():
        return
    folder, own = Path(os.path.abspath(model_path.parent)).parts, Path(model.checkpoint_dir).parts
    if Path(model.checkpoint_dir).is_absolute() or folder[len(folder) - len(own) :] != own:
        return
    home = Path(*folder[: len(folder) - len(own)])
    for _, message, field, value in schema.set_fields(model):
        if field.name in INPUT_PATHS and value and os.path.exists(home / value):
            setattr(message, field.name, str(home / value))
    model.checkpoint_dir = str(model_path.parent)


class RunFiles:
    """Claims a new timestamp in `folder`, and writes there the model as it is trained."""

    def __init__(self, network: Network, folder: Path) -> None:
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
        text = text_format.MessageToString(_as_trained(network, stamp), as_utf8=True)
        try:
            with replacing(self.model) as (file,):
                file.write(text.encode())
        except ConvnetError:
            self._train_log.unlink(missing_ok=True)
            raise

    def _claim(self, prefix: Path) -> bool:
        """By making the log, the only file that may be empty."""
        self.model, self.checkpoint, self.average, self._train_log, self._valid_log = (
            Path(f"{prefix}{ending}") for ending in (".pbtxt", ".h5", ".h5polyak", "_train.log", "_valid.log")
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
    model.timestamp.append(stamp)
    _give_a_home(model)
    return model


def _give_a_home(model: Config) -> None:
    """Makes paths start from a folder that `find_from_home` finds. Where none can be found, they become absolute."""
    given, working = Path(model.checkpoint_dir), Path.cwd()
    folder = Path(os.path.abspath(given))
    home = next((path for path in (working, *working.parents) if folder.is_relative_to(path)), None)
    if given.is_absolute() and home != working:
        home = None
    for _, message, field, value in schema.set_fields(model):
        if field.name in INPUT_PATHS and value:
            path = Path(value).absolute()
            with contextlib.suppress(UnicodeError):  # a folder's name that a config cannot hold
                setattr(message, field.name, _from(home, path))
    if home:
        model.checkpoint_dir = _from(home, folder)


def _from(home: Path | None, path: Path) -> str:
    name = str(path.relative_to(home) if home and path.is_relative_to(home) else path)
    return f"./{name}" if name.startswith("~") else name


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
