"""A run's files, `<checkpoint_dir>/<name>_<timestamp>` with four endings: finding old ones, and starting new ones."""

import copy
import datetime
import re
from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format

from convnet.config import schema
from convnet.config.defaults import merged_optimizer
from convnet.config.reader import read_config
from convnet.config.schema import Config
from convnet.errors import ConvnetError
from convnet.layer import Layer
from convnet.network import Network

TIMESTAMP = "%Y%m%d%H%M%S"


def own_checkpoint(model: Config, model_path: Path) -> Path | None:
    """That of the model's last timestamp, or None if it has no timestamps."""
    if not model.timestamp:
        return None
    name = f"{model.name}_{model.timestamp[-1]}.h5"
    folders = [Path(model.checkpoint_dir), model_path.parent, model_path.parent / model.checkpoint_dir]
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise ConvnetError(
        f"{model_path}: its last timestamp names the checkpoint {name}, which is not in '{folders[0]}' or "
        "beside the model. If that run stopped before it saved, remove the timestamp."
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
    return model if model.timestamp else None


def other_classes(network: Network, trained: Config) -> dict[Layer, list[str]]:
    """The layers whose class names are not those that they were `trained` with, and those names."""
    pairs = ((network.layers.get(config.name), list(config.class_name)) for config in trained.layer)
    return {
        layer: names
        for layer, names in pairs
        if layer and len(names) == layer.shape.size and names != list(layer.config.class_name)
    }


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
            while not self._claim(folder / f"{model.name}_{stamp}"):
                stamp = _one_second_after(stamp)
            self.model.write_text(text_format.MessageToString(_as_trained(network, stamp), as_utf8=True), "utf-8")
        except OSError as error:
            raise ConvnetError(f"cannot write in '{folder}': {error.strerror}; change checkpoint_dir.") from None

    def _claim(self, prefix: Path) -> bool:
        self.model, self.checkpoint, self._train_log, self._valid_log = (
            Path(f"{prefix}{ending}") for ending in (".pbtxt", ".h5", "_train.log", "_valid.log")
        )
        if self.checkpoint.exists():
            return False
        try:
            self.model.touch(exist_ok=False)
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


def _as_trained(network: Network, stamp: str) -> Config:
    """A copy of the model, with optimizer defaults merged into its edges and layers, and the timestamp appended."""
    model = copy.deepcopy(network.model)
    names = {parameter.name for parameter in network.parameters}
    owners = [(edge, f"{edge.source}:{edge.dest}", role) for edge in model.edge for role in ("weight", "bias")]
    owners += [(layer, layer.name, role) for layer in model.layer for role in ("gamma", "beta")]
    for owner, name, role in owners:
        if f"{name}:{role}" in names:
            getattr(owner, f"{role}_optimizer").CopyFrom(merged_optimizer(model, owner, role))
    for role in ("weight", "bias"):
        model.ClearField(f"default_{role}_optimizer")  # or editing it would seem to change the rates
    model.timestamp.append(stamp)
    return model


def _append(path: Path, step: int, values: Iterable[float]) -> None:
    with open(path, "a") as log:
        print(step, *(f"{value:.6g}" for value in values), file=log)
