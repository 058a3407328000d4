"""Opens a trained network of any kind: ours, ONNX, Darknet's, or one from a hub."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from convnet.formats import checkpoint
from convnet.formats.draft import Imported
from convnet.formats.hub.files import is_hub_name
from convnet.formats.initialization import initialize, starts_untrained
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.engines import check_engines, set_engine
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.preprocessing import rescale
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.formats.pbtxt.target_scale import fold_target_scale
from convnet.formats.pbtxt.writer import set_from
from convnet.formats.runs.weight_choice import best_of, choose_run, newest_run_in, refuse_random_weights
from convnet.inference.input_preprocessing import bind_to_run, inherit_from_pretrained, with_overrides
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, concerning
from cudamat.runtime.devices import get_device, open_in_background

MAX_SIDE = 16384
AUTO = "auto"
PRECISIONS = (AUTO, *map(str.lower, schema.Model.Precision.keys()))
NOT_MODELS = {
    **dict.fromkeys(
        (".h5", ".h5best", ".h5polyak", ".weights"),
        "holds only weights; name the model's file, and give this one as --weights",
    ),
    **dict.fromkeys((".pt", ".pth", ".safetensors"), "is PyTorch's; export it as ONNX, or use hf:FOLDER for timm's"),
}


@dataclass(frozen=True)
class ModelSource:
    """Names a model, and holds what the user overrides in it. The fields are as in `convnet.load`."""

    name: str
    weights: Path | None = None
    input_size: int | tuple[int, int] | None = None
    preprocessing: Mapping[str, Any] | None = None
    random_weights: bool = False
    precision: str | None = None
    engine: str | None = None

    def open(self) -> Imported:
        if self.precision and str(self.precision).lower() not in PRECISIONS:
            raise ConvnetError(f"precision cannot be {self.precision!r}: the choices are {', '.join(PRECISIONS)}.")
        opened = open_model(self.name, self.weights, self.input_size, self.preprocessing, self.random_weights)
        opened.network.has_auto_precision = is_auto(self.precision) if self.precision else is_foreign(self.name)
        if not opened.network.has_auto_precision:
            set_precision(opened.network.model, self.precision)
        return opened

    def open_on(self, device: str | None) -> Imported:
        """Opens the model while the device starts up, and checks that the model's engines can run there."""
        open_in_background(device)
        opened = self.open()
        select_engines(opened.network.model, self.name, self.engine, device)
        return opened

    def files(self, opened: Imported) -> list[str | Path | None]:
        """Returns the files that the model may have been read from, which no output may replace."""
        beside = f"{self.name}.data", f"{os.path.splitext(self.name)[0]}.weights"
        return [self.name, *beside, self.weights, opened.weights.origin, *input_paths(opened.network.model)]

    def name_classes(self, layer: Layer) -> None:
        """Gives the scores of a network from the Hub their class names, if those are available."""
        if not is_hub_name(self.name):
            return
        from convnet.formats.hub.model import class_names

        if len(names := class_names(self.name)) == layer.shape.size:
            layer.config.class_name.extend(names)


def is_foreign(name: str) -> bool:
    """Returns whether the model is in another framework's format, which brings its own weights."""
    return is_hub_name(name) or Path(name).suffix.lower() in (".onnx", ".cfg")


def is_model_file(name: str) -> bool:
    """Returns whether the name can only mean a .pbtxt, whatever its file extension."""
    suffix = Path(name).suffix.lower()
    is_other = is_foreign(name) or suffix in NOT_MODELS or os.path.isdir(name)
    return not is_other and (suffix == ".pbtxt" or os.path.exists(name))


def open_model(
    name: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    input_size: int | tuple[int, int] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    random_weights: bool = False,
) -> Imported:
    """Reads a model and its weights. `preprocessing` has fields of Preprocessing, which replace the model's own.

    With `random_weights`, a .pbtxt gets the weights that training would start from.
    """
    name, path = os.fspath(name), Path(weights).expanduser() if weights else None
    if random_weights and (path or is_foreign(name)):
        raise ConvnetError("--random-weights is for a .pbtxt that is given no --weights; leave it out.")
    opened = _read(name, path, as_pair(input_size), random_weights)
    return with_overrides(opened, preprocessing)


def open_network(name: str, weights: Path | None, input_size: tuple[int, int] | None) -> Network:
    """Returns a .pbtxt as it is written or, given `weights`, with the preprocessing and the alphabet of their run."""
    if (path := Path(name).expanduser()).suffix.lower() == ".pbtxt" and not weights:
        return _network_of(read_config(path, schema.Model), path, as_pair(input_size))
    return open_model(name, weights, input_size).network


def is_auto(precision: str | None) -> bool:
    return str(precision).lower() == AUTO


def set_precision(model: schema.Model, precision: str | None) -> None:
    """Writes a precision into the model. That cannot be `auto`, which needs fixed weights to check."""
    if is_auto(precision):
        raise ConvnetError("the precision auto is for inference; to train, use bfloat16, float16, tf32 or float32.")
    if precision:
        set_from(model, {"precision": precision})


def select_engines(model: schema.Model, origin: object, engine: str | None, device_name: str | None) -> None:
    """Replaces the engines that the file `origin` names by `engine`, if given, and refuses any that cannot run."""
    set_engine(model, engine, device_name)
    with concerning(origin):
        check_engines(model, device_name)


def _read(name: str, weights: Path | None, size: tuple[int, int] | None, random_weights: bool) -> Imported:
    path = Path(name).expanduser()
    suffix, is_from_hub = path.suffix.lower(), is_hub_name(name)
    if weights and (is_from_hub or suffix == ".onnx"):
        raise ConvnetError(f"{name} has its own weights; leave out --weights.")
    if is_from_hub:
        from convnet.formats.hub.model import read_hub

        return read_hub(name, size)
    if suffix == ".onnx":
        from convnet.formats.onnx.model import read_onnx

        return read_onnx(path, size)
    if suffix == ".cfg":
        from convnet.formats.darknet.model import read_darknet

        return read_darknet(path, weights, size)
    if path.is_dir() and (run := newest_run_in(path)):
        return _read_pbtxt(run.model_path, weights or best_of(run).checkpoint, size, random_weights)
    if (path / "config.json").is_file():
        raise ConvnetError(f"'{name}' is a folder of timm's or transformers' files; write hf:{name}.")
    if suffix in NOT_MODELS:
        raise ConvnetError(f"{name} {NOT_MODELS[suffix]}.")
    if name.startswith("timm/") and not os.path.exists(path):
        raise ConvnetError(f"there is no file '{name}'; for the network of that name, write hf:{name}.")
    if name.isalnum() and not os.path.exists(path):
        raise ConvnetError(f"there is no file '{name}'. A network's name is like hf:timm/resnet50.a1_in1k.")
    return _read_pbtxt(path, weights, size, random_weights)


def _read_pbtxt(path: Path, named: Path | None, size: tuple[int, int] | None, random_weights: bool) -> Imported:
    model = read_config(path, schema.Model)
    if run := None if random_weights else choose_run(model, path, named):
        run = best_of(run) if model.load_best and not (named and named.is_file()) else run
        bind_to_run(model, path, run)
    else:
        inherit_from_pretrained(model)
    network = _network_of(model, path, size)
    with concerning(path):
        _check_memory(network)
    weights = Weights(network.parameters)
    untrained = [parameter for parameter in network.parameters if starts_untrained(parameter, model)]
    if run:
        checkpoint.load(run.checkpoint, weights)
        weights.origin = run.checkpoint
    elif untrained and not random_weights:
        is_whole = len(untrained) == sum(parameter.belongs_to_edge for parameter in network.parameters)
        raise refuse_random_weights(model, path, "it" if is_whole else untrained[0].owner_label)
    else:
        with concerning(path):
            initialize(weights, model)
    with concerning(path):
        fold_target_scale(network, weights)
    return Imported(network, weights, {})


def _check_memory(network: Network) -> None:
    """Refuses weights that do not fit in host memory, which holds them all whichever device runs them."""
    needed, free = 4 * sum(parameter.size for parameter in network.parameters), get_device("cpu").free_bytes()
    if needed > free:
        largest = max(network.parameters, key=lambda parameter: parameter.size)
        raise ConvnetError(
            f"its weights need {needed:,} bytes of memory, and {free:,} are free. The largest take "
            f"{4 * largest.size:,}, in {largest.owner_label}; make it smaller."
        )


def _network_of(model: schema.Model, path: Path, size: tuple[int, int] | None) -> Network:
    with concerning(path):
        return resized(Network(model), size) if size else Network(model)


def resized(network: Network, size: tuple[int, int]) -> Network:
    """Changes the size of the inputs in the network's model, and returns the network that this makes."""
    for layer in network.inputs:
        layer.config.image_size_y, layer.config.image_size_x = size
        rescale(layer.config.preprocessing, layer.shape[:2], size)
    remedy = "Leave out --input-size or, for an imported model, give it to `convnet import`."
    try:
        changed = Network(network.model)
    except ConvnetError as error:
        raise ConvnetError(f"the network cannot take a {size[0]}x{size[1]} input: {error} {remedy}") from None
    sources = {op.label: op.x.shape for op in network.graph.ops if op.picks_fixed_pixels}
    for op in changed.graph.ops:
        if op.picks_fixed_pixels and op.x.shape[:2] != sources[op.label][:2]:
            raise ConvnetError(
                f"{op.label} picks fixed pixels of a {sources[op.label]} source, which would become {op.x.shape}. "
                f"{remedy}"
            )
    return changed


def as_pair(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and 0 < int(side) <= MAX_SIDE for side in sides):
        raise ConvnetError(f"the input size is {size}; give a side, or a height and a width, from 1 to {MAX_SIDE}.")
    return int(sides[0]), int(sides[1])
