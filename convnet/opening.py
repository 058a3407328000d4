"""Opens a trained network of any kind: ours, ONNX, Darknet's, or one from a hub."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from convnet import checkpoint, runs
from convnet.config import schema
from convnet.config.engines import check_engines, set_engine
from convnet.config.reader import read_config
from convnet.config.schema import Config
from convnet.config.writer import set_from
from convnet.data.text_config import keep_alphabet
from convnet.errors import ConvnetError, concerning
from convnet.importers.draft import Imported
from convnet.importers.hub import is_hub_name, read_hub
from convnet.initialization import initialize, starts_untrained
from convnet.input_preprocessing import inherit_from_run, with_overrides
from convnet.network import Network
from convnet.notices import warn
from convnet.weights import Weights
from cudamat.runtime.devices import get_device

MOST_SIDE = 16384
NOT_MODELS = {
    **dict.fromkeys((".h5", ".weights"), "holds only weights; name the model's file, and give this one as --weights"),
    **dict.fromkeys((".pt", ".pth", ".safetensors"), "is PyTorch's; export it as ONNX, or use hf:FOLDER for timm's"),
}


def open_model(
    name: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    input_size: int | tuple[int, int] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
) -> Imported:
    """`preprocessing` has fields of the schema's Preprocessing, which replace the model's own."""
    opened = _read(os.fspath(name), Path(weights).expanduser() if weights else None, _as_pair(input_size))
    return with_overrides(opened, preprocessing)


def open_network(name: str, weights: Path | None, input_size: tuple[int, int] | None) -> Network:
    """Without its weights, where the file allows that."""
    if (path := Path(name).expanduser()).suffix.lower() == ".pbtxt":
        model = read_config(path, schema.Model)
        if not (weights and _has_one_hot(model)):  # whose size may be that of its run's alphabet
            return _network_of(model, path, _as_pair(input_size))
    return open_model(name, weights, input_size).network


def set_precision(model: Config, precision: str | None) -> None:
    if precision:
        set_from(model, {"precision": precision})


def settle_engines(model: Config, origin: object, engine: str | None, device_name: str | None) -> None:
    """`engine`, if given, replaces those that the file `origin` names. One that cannot run is an error."""
    set_engine(model, engine, device_name)
    with concerning(origin):
        check_engines(model, device_name)


def _find_weights(model: Config, path: Path, weights: Path | None) -> Path | None:
    """The checkpoint of the model in `path`."""
    if not weights:
        return runs.own_checkpoint(model, path)
    if not weights.is_dir():
        return weights
    if saved := runs.saved_runs(model, weights):
        return saved.popitem()[1]
    raise ConvnetError(f"'{weights}' has no checkpoint named {model.name}_<timestamp>.h5; train first, or name a file.")


def _read(name: str, weights: Path | None, size: tuple[int, int] | None) -> Imported:
    path = Path(name).expanduser()
    suffix, is_from_hub = path.suffix.lower(), is_hub_name(name)
    if weights and (is_from_hub or suffix == ".onnx"):
        raise ConvnetError(f"{name} has its own weights; leave out --weights.")
    if is_from_hub:
        return read_hub(name, size)
    if suffix == ".onnx":
        from convnet.importers.onnx_model import read_onnx

        return read_onnx(path, size)
    if suffix == ".cfg":
        from convnet.importers.darknet import read_darknet

        return read_darknet(path, weights, size)
    if suffix in NOT_MODELS:
        raise ConvnetError(f"{name} {NOT_MODELS[suffix]}.")
    if name.startswith("timm/") and not os.path.exists(path):
        raise ConvnetError(f"there is no file '{name}'; for the network of that name, write hf:{name}.")
    if name.isalnum() and not os.path.exists(path):
        raise ConvnetError(f"there is no file '{name}'. A network's name is like hf:timm/resnet50.a1_in1k.")
    return _read_ours(path, weights, size)


def _read_ours(path: Path, named: Path | None, size: tuple[int, int] | None) -> Imported:
    written = read_config(path, schema.Model)
    if _has_one_hot(written) and (source := _find_weights(written, path, named)):
        keep_alphabet(written, runs.model_beside(source))
    network = _network_of(written, path, size)
    with concerning(path):
        _check_memory(network)
    model, weights = network.model, Weights(network.parameters)
    if source := _find_weights(model, path, named):
        checkpoint.load(source, weights)
        weights.origin = source
        _follow_the_run(network, source, compares_preprocessing=not size)
    else:
        with concerning(path):
            initialize(weights, model)
        _warn_of_first_weights(network, path)
    return Imported(network, weights, {}, not network.inputs[0].config.HasField("preprocessing"))


def _warn_of_first_weights(network: Network, path: Path) -> None:
    folder = runs.folder_of_runs(network.model, path)
    remedy = f"for those of its newest run, add --weights {folder}" if folder else "see --weights"
    if untrained := [parameter for parameter in network.parameters if starts_untrained(parameter, network.model)]:
        is_whole = len(untrained) == sum(parameter.is_of_edge for parameter in network.parameters)
        subject = path if is_whole else f"{path}: {untrained[0].owner_label}"
        warn(f"{subject} is untrained, so its weights are the initial ones; {remedy}.")
    elif folder:
        warn(f"{path} gives the weights that its runs start from; {remedy}.")


def _has_one_hot(model: Config) -> bool:
    return any(layer.one_hot for layer in model.layer)


def _check_memory(network: Network) -> None:
    """The host holds all the weights, whichever device runs them."""
    needed, free = 4 * sum(parameter.size for parameter in network.parameters), get_device("cpu").free_bytes()
    if needed > free:
        largest = max(network.parameters, key=lambda parameter: parameter.size)
        raise ConvnetError(
            f"its weights need {needed:,} bytes of memory, and {free:,} are free. The largest take "
            f"{4 * largest.size:,}, in {largest.owner_label}; make it smaller."
        )


def _follow_the_run(network: Network, source: Path, compares_preprocessing: bool) -> None:
    """Weights mean the classes that they were trained on, whatever the model's file says now."""
    if not (trained := runs.model_beside(source)):
        return
    for layer, names in runs.other_classes(network, trained).items():
        if layer.config.class_name:
            warn(f"{source} was trained with other classes in {layer.label} than the model names; its own are used.")
        layer.config.class_name[:] = names
    used = {config.name: config.preprocessing for config in trained.layer if config.HasField("preprocessing")}
    for layer in (layer for layer in network.inputs if layer.name in used and layer.config.HasField("preprocessing")):
        if compares_preprocessing and layer.config.preprocessing != used[layer.name]:
            warn(f"{source} was trained with another preprocessing of {layer.label} than the model has now.")
    inherit_from_run(network.model, trained, predates_records=True)


def _network_of(model: Config, path: Path, size: tuple[int, int] | None) -> Network:
    with concerning(path):
        return _resized(Network(model), size) if size else Network(model)


def _resized(network: Network, size: tuple[int, int]) -> Network:
    for layer in network.inputs:
        layer.config.image_size_y, layer.config.image_size_x = size
        if layer.config.preprocessing.resize:
            layer.config.preprocessing.resize = layer.config.preprocessing.resize * min(size) // min(layer.shape[:2])
    return Network(network.model)


def _as_pair(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and 0 < int(side) <= MOST_SIDE for side in sides):
        raise ConvnetError(f"the input size is {size}; give a side, or a height and a width, from 1 to {MOST_SIDE}.")
    return int(sides[0]), int(sides[1])
