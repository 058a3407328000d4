"""Fits a network to its data: gives it the task's head, an input size and the default recipe."""

import copy
import zlib
from typing import NamedTuple

import numpy as np

from convnet.data.contents import Contents
from convnet.data.labeled import read_targets
from convnet.formats.draft import Imported, plain_name
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.decoder import with_decoder
from convnet.formats.pbtxt.epochs import STEP_FIELDS
from convnet.formats.pbtxt.freezing import freeze
from convnet.formats.pbtxt.heads import find_head, is_trained
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.new_head import OUTPUT_FIELDS, with_new_head
from convnet.formats.pbtxt.preprocessing import stretch_images, takes_images
from convnet.formats.pbtxt.target_scale import can_be_standardized, has_linear_edges
from convnet.formats.pbtxt.tasks import stated_task
from convnet.formats.pbtxt.writer import set_from
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from convnet.support.notices import note
from convnet.support.tasks import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION
from convnet.training import fine_tuning
from convnet.training.starter import recipe as starter

LABEL_SMOOTHING = 0.1
LR_WITHOUT_BATCH_NORM = 0.001  # from scratch
DECODER_LR = 0.002
# A step of Adam moves a head's output by about lr * fan-in, and a head that overshoots upsets the backbone's gradients.
HEAD_STEP, MAX_HEAD_LR = 1.28, 0.01
FRACTION_WITH_LAYER_NORM = 0.002  # of the weights' typical size, as in `fine_tuning`
MAX_EDGES_PER_LAYER_NORM = 6


class Adapted(NamedTuple):
    """Holds a model that lacks only its data, and the `weights` that its pretrained_model stands for."""

    model: schema.Model
    weights: Weights | None = None


def states_learning_rate(model: schema.Model) -> bool:
    return any(
        field.name == "epsilon" and message.DESCRIPTOR.name == "Optimizer"
        for _, message, field, _ in schema.set_fields(model)
    )


def states_length(model: schema.Model) -> bool:
    return model.HasField("max_iter") or model.HasField("max_epochs")


def for_fine_tuning(opened: Imported, contents: Contents, freezes: bool | str | None) -> Adapted:
    """Replaces a trained network's head, and gives it the recipe for fine-tuning."""
    old, digest = opened.network, 0
    for name in sorted(opened.weights):  # The name tells one source of weights from another.
        digest = zlib.crc32(np.ascontiguousarray(opened.weights[name]).data, digest)
    network = fine_tuning.with_recipe(old, opened.weights, plain_name(old.model.name), f"pretrained-{digest:08x}.h5")
    for part in (*network.model.edge, *network.model.layer):  # An earlier run's choice of frozen layers does not last.
        part.ClearField("block_backprop" if isinstance(part, schema.Edge) else "bn_frozen")
    network = _with_head(network, contents)
    has_attention = any(edge.kind == "ATTENTION" for edge in network.edges)
    if has_attention and freezes is False:
        raise ConvnetError("attention has no backward pass, so a transformer's backbone must stay frozen.")
    if has_attention and freezes is None:
        note("Attention has no backward pass, so the backbone stays frozen, and only the new layers learn.")
    is_frozen = freezes in (True, "") or (has_attention and freezes is None)
    _set_learning_rates(network, opened.weights, contents.task, is_frozen)
    if is_frozen:
        renewed = {edge.dest for edge in network.model.edge if edge.HasField("initialization")}
        freeze(network.model, network.layers.keys() - renewed)
    set_from(network.model, {"precision": "BFLOAT16", "load_best": True})
    _set_defaults(network, contents.task, smooths=True)
    return Adapted(network.model, fine_tuning.inherited_weights(network, opened.weights))


def from_scratch(model: schema.Model, contents: Contents) -> Adapted:
    """Completes an untrained model. It keeps all that it states, and gets a head only if it has none."""
    network = Network(copy.deepcopy(model))
    if _has_head(network, contents.task):
        _name_output(network.last_output, contents)
        network = Network(network.model)
    else:
        network = _with_head(network, contents)
    model, recipe = network.model, schema.Model(load_best=True)
    set_from(recipe, starter.RECIPE)
    if has_optimizer := states_learning_rate(model):
        schema.clear(recipe, "default_weight_optimizer", "default_bias_optimizer")
    elif not any(layer.batch_normalize for layer in model.layer):
        recipe.default_weight_optimizer.epsilon = recipe.default_bias_optimizer.epsilon = LR_WITHOUT_BATCH_NORM
    for in_epochs, in_steps in STEP_FIELDS.items():
        if hasattr(model, in_steps) and model.HasField(in_steps):
            recipe.ClearField(in_epochs)
    _set_defaults(network, contents.task, smooths=not has_optimizer)
    recipe.MergeFrom(model)
    return Adapted(recipe)


def standardize_targets(model: schema.Model) -> None:
    """Gives a regression the mean and the standard deviation of its training targets."""
    output = (network := Network(model)).last_output
    if can_be_standardized(output) and not output.config.target_std:
        values = read_targets(network, model.train_dataset).astype(np.float64)
        std = values.std(axis=0).astype(np.float32)
        set_from(output.config, {"target_mean": values.mean(axis=0), "target_std": np.where(std > 0, std, 1)})


def _has_head(network: Network, task: str) -> bool:
    """Returns whether an untrained network's last layer can be the task's output."""
    output = network.last_output
    if task == SEGMENTATION:
        is_scores = output.activation in ("LINEAR", "LOGISTIC", "SOFTMAX", "PIXEL_SOFTMAX")
        return is_scores and output.shape[:2] == network.inputs[0].shape[:2]
    if output.shape[:2] != (1, 1) or stated_task(output):
        return output.shape[:2] == (1, 1)
    can_be_scaled = task != REGRESSION or has_linear_edges(output)
    return output.activation == "LINEAR" and can_be_scaled and bool(find_head(network))


def _with_head(network: Network, contents: Contents) -> Network:
    if contents.task == SEGMENTATION:
        return with_decoder(network, contents.outputs, contents.names, {})
    return with_new_head(network, contents.outputs, contents.names, fine_tuning.HEAD_INITIALIZATION, contents.task)


def _set_learning_rates(network: Network, weights: Weights, task: str, is_frozen: bool) -> None:
    """Gives the new layers their learning rate, and raises the backbone's if layer norms keep it stable."""
    model, new = network.model, [edge for edge in network.edges if edge.config.HasField("initialization")]
    filters = [edge.used_parameters[0] for edge in network.edges if edge not in new and is_trained(edge)]
    if sum(edge.kind == "LAYER_NORM" for edge in network.edges) * MAX_EDGES_PER_LAYER_NORM >= len(filters) > 0:
        size = np.median([np.sqrt(np.square(weights[own.name], dtype=np.float64).mean()) for own in filters])
        lr = max(float(f"{FRACTION_WITH_LAYER_NORM * size:.2g}"), model.default_weight_optimizer.epsilon)
        model.default_weight_optimizer.epsilon = model.default_bias_optimizer.epsilon = lr
    if task == SEGMENTATION:
        lr = DECODER_LR
    elif is_frozen and task != REGRESSION:  # A squared error grows without bound when the head overshoots.
        lr = MAX_HEAD_LR
    else:
        fan_in = sum(edge.used_parameters[0].size // edge.shape.channels for edge in new)
        lr = min(float(f"{HEAD_STEP / fan_in:.2g}"), MAX_HEAD_LR)
    for edge in new:
        for parameter in (*edge.parameters, *network.layers[edge.config.dest].parameters):
            if not parameter.is_statistic:
                getattr(parameter.owner, f"{parameter.role}_optimizer").epsilon = lr


def _name_output(output: Layer, contents: Contents) -> None:
    """Makes the model's own output solve the task, and gives it the data's names."""
    units, config = output.shape.channels, output.config
    has_loss = config.HasField("loss_function") or output.has_labels or output.has_masks
    if stated_task(output) != contents.task or not has_loss:
        set_from(config, {"loss_function": None, "performance_metric": None} | OUTPUT_FIELDS[contents.task])
    if config.class_name:
        return
    are_indices = contents.task != REGRESSION and all(name.isdecimal() and int(name) < units for name in contents.names)
    if contents.outputs == units:
        config.class_name.extend(contents.names)
    elif not (contents.names and are_indices):
        kind = {REGRESSION: "values for each image", MULTILABEL: "tags"}.get(contents.task, "classes")
        other = ", or give --task multilabel and targets of 0 and 1" * (
            contents.outputs == 2 and units == 1 and contents.task == CLASSIFICATION
        )
        raise ConvnetError(
            f"the data has {contents.outputs} {kind}, but {output.label} has {units} channels; make them equal{other}."
        )


def _set_defaults(network: Network, task: str, smooths: bool) -> None:
    output = network.last_output.config
    if task == CLASSIFICATION and smooths and not output.HasField("label_smoothing"):
        output.label_smoothing = LABEL_SMOOTHING
    for layer in filter(takes_images, network.inputs) if task != CLASSIFICATION else ():
        settings = layer.config.preprocessing
        if network.model.pretrained_model or not (settings.HasField("fit") or settings.resize or settings.box):
            stretch_images(settings)  # A crop would hide a part of what the targets describe.
