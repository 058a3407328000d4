"""Writes a model of any format as a .pbtxt and a checkpoint, with a recipe for fine-tuning. See docs/importing.md."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.data.images.listing import find_labeled
from convnet.data.images.preprocessing import transform_for
from convnet.data.tables.reader import DETECTED, Columns
from convnet.formats import checkpoint
from convnet.formats.draft import Imported, plain_name
from convnet.formats.initialization import starts_untrained
from convnet.formats.pbtxt.freezing import freeze, is_fixed
from convnet.formats.pbtxt.heads import find_head, is_trained
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.new_head import with_new_head
from convnet.formats.pbtxt.preprocessing import is_image, mark_unknown, states_scale, statistics_for, takes_images
from convnet.formats.pbtxt.stripping import without_training_settings
from convnet.formats.pbtxt.writer import model_text, set_from
from convnet.inference.input_preprocessing import knows_scale, require_scale
from convnet.inference.opening import ModelSource
from convnet.ir.weights import Weights
from convnet.support.atomic import writing_hdf5
from convnet.support.errors import ConvnetError, concerning
from convnet.support.overwrite_guard import OverwriteGuard

MAX_CLASSES = 1_000_000
# Adam's steps do not depend on the gradients' scale, so the learning rate follows the weights' scale, which differs
# tenfold between checkpoints of one network. It is this fraction of their typical size; batch norm allows a larger one.
FRACTION_WITH_BATCH_NORM, FRACTION_WITHOUT = 0.008, 0.004
MAX_OUTPUT_CHANGE = 0.2  # in one step without batch norm, as a fraction of the output
MAX_EDGES_PER_BATCH_NORM = 4  # An export may fold most batch norms away, and leave one in its head.
OPTIMIZER = {"optimizer_type": "ADAMW", "epsilon_decay": "COSINE", "warmup_epochs": 0.5}
RECIPE = {
    "checkpoint_dir": "runs",
    "max_epochs": 10,
    "print_after_epochs": 1,
    "validate_after_epochs": 1,
    "default_weight_optimizer": OPTIMIZER | {"l2_decay": 0.01},
    "default_bias_optimizer": OPTIMIZER,
}
NEW_HEAD = {
    "initialization": "DENSE_GAUSSIAN_SQRT_FAN_IN",
    "init_wt": 0.1,  # Small weights keep the head's first gradients from upsetting the trained layers.
    "weight_optimizer": {"epsilon": 0.01},
    "bias_optimizer": {"epsilon": 0.01},
}
MAX_BN_F = 0.9  # With this momentum, the running statistics follow the new data within a short run.


class ImportResult(NamedTuple):
    network: Network
    model: Path
    checkpoint: Path


def import_model(
    source: ModelSource,
    output: Path | None = None,
    classes: int | str | None = None,
    freeze: str | None = None,
    columns: Columns = DETECTED,
    overwrite: bool = False,
) -> ImportResult:
    """Writes the model to `output`, and its weights beside it.

    `classes` asks for a new head: it is a count, or a folder or table of labeled images. `freeze` names the last layer
    that must not learn, and "" freezes all but the head.
    """
    count, names = (0, []) if classes is None else _count_classes(classes, columns)
    opened = source.open()
    model_path = output or Path(f"{plain_name(opened.network.model.name)}.pbtxt")
    weights_path = model_path.with_suffix(".h5")
    inputs = [*source.files(opened), classes if isinstance(classes, str) else None]
    guard = OverwriteGuard("import", [model_path, weights_path], overwrite, inputs)
    with concerning(source.name):
        _check_preprocessing(opened, has_new_head=bool(count), trains_on_images=bool(names))
        if not count:
            source.name_classes(opened.network.last_output)
        name, reference = plain_name(weights_path.stem), _reference_to(weights_path)
        network = with_recipe(opened.network, opened.weights, name, reference)
        if count:
            network = with_new_head(network, count, names, NEW_HEAD)
            set_from(network.model, {"precision": "BFLOAT16"})
        if freeze is not None:
            network = freeze_up_to(network, freeze)
    _write(network, opened.weights, f"Imported from {source.name}", guard)
    return ImportResult(network, model_path, weights_path)


def _count_classes(classes: int | str, columns: Columns) -> tuple[int, list[str]]:
    """Returns the number of classes, and their names if they are known."""
    if isinstance(classes, int):
        count, names = classes, []
    else:
        with concerning("--classes"):
            count = len(names := find_labeled(os.path.expanduser(classes), columns).classes)
    if not 2 <= count <= MAX_CLASSES:
        raise ConvnetError(f"--classes {classes}: a head needs from 2 to {MAX_CLASSES:,} classes, not {count:,}.")
    return count, names


def _check_preprocessing(opened: Imported, has_new_head: bool, trains_on_images: bool) -> None:
    for layer in opened.network.inputs:
        if trains_on_images:
            require_scale(opened, layer)
        elif has_new_head and is_image(layer) and not knows_scale(opened, layer):
            mark_unknown(layer)
        if states_scale(layer):  # These calls refuse overrides that do not fit the layer.
            statistics_for(layer, layer.config.preprocessing)
            if takes_images(layer):
                transform_for(layer, layer.config.preprocessing)


def _reference_to(weights: Path) -> str:
    """Returns the file's name without its folder, so that the model and its weights can be moved together."""
    return f"./{weights.name}" if weights.name.startswith("~") else weights.name


def _write(network: Network, source: Weights, comment: str, guard: OverwriteGuard) -> None:
    kept = {parameter.name for parameter in network.parameters if not starts_untrained(parameter, network.model)}
    weights = Weights([parameter for parameter in source.parameters if parameter.name in kept])
    weights.update(source)
    with guard.replacing() as (text, raw):
        text.write(model_text(network.model, comment).encode(errors="replace"))
        with writing_hdf5(raw) as file:
            checkpoint.write_weights(file, weights)


def with_recipe(network: Network, weights: Weights, name: str, checkpoint: str) -> Network:
    """Returns a copy that takes all its weights from `checkpoint`, and has the recipe as its only training settings."""
    model = without_training_settings(network.model)
    set_from(model, {"name": name, "pretrained_model": checkpoint} | RECIPE)
    model.default_weight_optimizer.epsilon = model.default_bias_optimizer.epsilon = _learning_rate(network, weights)
    for layer in model.layer:
        if layer.batch_normalize:
            layer.bn_f = min(layer.bn_f, MAX_BN_F)
    return Network(model)


def freeze_up_to(network: Network, last: str) -> Network:
    """Returns the network with the layer `last` and those before it frozen or, if that is empty, all but the head."""
    if last:
        frozen = network.behind([network.layer(last)])
    elif head := find_head(network):
        frozen = [layer for layer in network.layers.values() if layer not in head.layers]
    else:
        raise ConvnetError(
            "the network has no head to leave free; add one with --classes, or name a layer to --freeze."
        )
    freeze(network.model, {layer.name for layer in frozen})
    network = Network(network.model)
    if not count_trainable(network):
        raise ConvnetError(f"--freeze {last} leaves nothing to learn; name an earlier layer.")
    return network


def count_trainable(network: Network) -> int:
    """Returns the number of weights that training would change."""
    return sum(
        parameter.size
        for parameter in network.parameters
        if parameter.learns and not is_fixed(getattr(parameter.owner, f"{parameter.role}_optimizer"))
    )


def _learning_rate(network: Network, weights: Weights) -> float:
    """Returns the learning rate, to two digits.

    A step of Adam moves every weight by about that much, which can change an edge's output by lr * sqrt(fan-in) / its
    weights' root mean square. Without batch norm, as in an export that folded it, the changes of all edges add up.
    """
    filters = [weights[edge.used_parameters[0].name] for edge in network.edges if is_trained(edge)]
    sizes = np.array([np.sqrt(np.square(values, dtype=np.float64).mean()) for values in filters])
    fan_ins, sizes = np.array([values[0].size for values in filters])[sizes > 0], sizes[sizes > 0]
    batch_norms = sum(bool(layer.parameters) for layer in network.layers.values())
    if not sizes.size:
        return FRACTION_WITHOUT
    if len(filters) <= MAX_EDGES_PER_BATCH_NORM * batch_norms:
        lr = FRACTION_WITH_BATCH_NORM * np.median(sizes)
    else:
        lr = min(FRACTION_WITHOUT * np.median(sizes), MAX_OUTPUT_CHANGE / (np.sqrt(fan_ins) / sizes).sum())
    return float(f"{lr:.2g}")
