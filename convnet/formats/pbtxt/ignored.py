"""Finds settings that are valid but ignored. Toronto ConvNet ignored them silently, but they are often mistakes."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import DEFAULT_OF_ROLE, merged_optimizer
from convnet.formats.pbtxt.engines import TYPES_WITH_ENGINES
from convnet.formats.pbtxt.epochs import STEP_FIELDS
from convnet.formats.pbtxt.schema import (
    FINAL_STATE_TYPES,
    MIXING_FIELDS,
    RECURRENT_TYPES,
    SAMPLE_AUGMENTATION,
    UNSUMMED_TYPES,
    edge_kind,
    enum_name,
    for_axis,
    has_trainable_weights,
    has_weights,
    op_message,
    owns_weights,
    set_fields,
)
from convnet.formats.pbtxt.ties import INHERITED, edges_by_name
from convnet.support.errors import ConvnetError

WINDOW_FIELDS = ("kernel_size", "stride", "padding")
LEARNING_FIELDS = ("weight_optimizer", "bias_optimizer", "scale_gradients")
TYPES_WITH_WINDOWS = ("CONVOLUTIONAL", "LOCAL", "ADDER", "MAXPOOL", "AVERAGE_POOL")
NORM_FIELDS = ("add_scale", "pow_scale", "frac_of_filters_response_norm", "response_norm_in_blocks")
EDGE_TYPES_USING = {
    **dict.fromkeys(NORM_FIELDS, ("RESPONSE_NORM",)),
    **dict.fromkeys(("dilation", "dilation_y", "dilation_x", "padding_mode"), ("CONVOLUTIONAL",)),
    "groups": ("CONVOLUTIONAL", "CONV_ONETOONE"),
    "engine": TYPES_WITH_ENGINES,
    "ceil_mode": ("MAXPOOL", "AVERAGE_POOL"),
    "average_counts_padding": ("AVERAGE_POOL",),
    "first_maximum_only": ("MAXPOOL",),
    "sample_factor": ("UPSAMPLE", "DOWNSAMPLE"),
    "adaptive_rate": ("ADDER",),
    **dict.fromkeys(("num_stacks", "bidirectional", "stack_dropprob"), RECURRENT_TYPES),
}
BATCH_NORM_FIELDS = ("bn_f", "bn_epsilon", "bn_form", "bn_frozen", "init_gamma", "gamma_optimizer", "beta_optimizer")
JITTER_FIELDS = ("random_rotate_max_angle", "min_scale")
DATA_TYPES_USING = {
    **dict.fromkeys(("random_resized_crop", "min_crop_area"), ("PHOTOS",)),
    **dict.fromkeys(("raw_image_size", "raw_image_size_y", "raw_image_size_x", "avg10_full_image"), ("IMAGE_RAW",)),
    **dict.fromkeys(("jitter_raw_image", *JITTER_FIELDS, "center_on_bbox"), ("IMAGE_RAW",)),
    **dict.fromkeys(("bbox_file", "context_factor"), ("IMAGE_RAW", "CROPS")),
    "skip_bad": ("PHOTOS", "IMAGE_RAW", "CROPS", "SLIDING_WINDOW", "MASKS"),
    "warp_bbox": ("CROPS",),
    "stride": ("SLIDING_WINDOW", "TEXT"),
    **dict.fromkeys(("text_start", "text_end"), ("TEXT",)),
    "noise_layer_name": ("BOUNDING_BOX",),
}
ENABLED_BY = {  # Each key is ignored unless the field that it maps to, in the same message, is set.
    **dict.fromkeys(BATCH_NORM_FIELDS, "batch_normalize"),
    **dict.fromkeys(JITTER_FIELDS, "jitter_raw_image"),
    **dict.fromkeys(("context_factor", "center_on_bbox"), "bbox_file"),
    **dict.fromkeys(("seq_length", "pick_first"), "is_sequence"),
    **dict.fromkeys(("grad_check_num_params", "grad_check_epsilon"), "grad_check"),
    **dict.fromkeys(("shared_prior_cost", "shared_prior_file"), "shared_prior"),
    "min_crop_area": "random_resized_crop",
    "gaussian_dropout": "dropprob",
    "max_act_gaussian_dropout": "gaussian_dropout",
}
MOMENTUM_FIELDS = (
    "initial_momentum",
    "final_momentum",
    "momentum_transition_timescale",
    "nesterov_momentum",
    "momentum_form",
)
PLATEAU_FIELDS = ("reduce_lr_threshold", "reduce_lr_num_steps", "reduce_lr_max")
# Ignoring one of these would silently turn off a schedule or an average, so it is an error.
SCHEDULE_FIELDS = (
    *("milestones", "milestone_epochs", "decay_factor"),
    *("reduce_lr_factor", *PLATEAU_FIELDS, "polyak_queue_size", "early_stopping"),
)
CROSS_ENTROPIES = ("CROSS_ENTROPY_MULTINOMIAL", "CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED")


class _Context:
    """Holds the facts about a whole config that decide whether a setting has an effect.

    Only a model has layers and edges.
    """

    def __init__(self, config: Message) -> None:
        layers, edges = (config.layer, config.edge) if isinstance(config, schema.Model) else ((), ())
        self.sources, self.dests = {edge.source for edge in edges}, {edge.dest for edge in edges}
        self.untied = {name: edge for name, edge in edges_by_name(edges).items() if not edge.tied_to}
        self.has_frames = any(layer.image_size_t > 1 for layer in layers)
        streams = (message for _, message, _, _ in set_fields(config) if isinstance(message, schema.DataStreamConfig))
        self.followed = {s.noise_layer_name for s in streams if enum_name(s, "data_type") == "BOUNDING_BOX"}
        self.followed |= {layer.tied_data for layer in layers if layer.name in self.followed and layer.tied_data}


def ignored_settings(config: Message) -> Iterator[str]:
    """Yields a sentence for each ignored setting, and a single one for all uses of gpu_id."""
    yield from (sentence for *_, sentence in ignored_fields(config))
    if any(field.name == "gpu_id" and value for _, _, field, value in set_fields(config)):
        yield "gpu_id has no effect: a process runs the whole network on one device."


def check_schedules(model: schema.Model) -> None:
    """Refuses a schedule that the model asks for, but that would not take effect."""
    for _, field, sentence in ignored_fields(model):
        if field in SCHEDULE_FIELDS:
            raise ConvnetError(f"{sentence} Complete the schedule, or remove {field}.")


def ignored_fields(config: Message) -> Iterator[tuple[Message, str, str]]:
    """Yields each ignored setting's message, its field name, and a sentence that explains it."""
    context, holder, holder_field = _Context(config), config, ""
    for place, message, field, value in set_fields(config):
        if isinstance(message, schema.Optimizer):
            reason = _why_ignored_in_all(_optimizers_using(config, holder, holder_field, field.name), field.name)
        elif isinstance(holder, schema.Edge) and type(message) is type(op_message(holder)):
            reason = _why_ignored_in_op(context, holder, field.name, value)
        else:  # If this field holds an optimizer or an op, that message's fields come next.
            holder, holder_field = message, field.name
            reason = _why_ignored(context, place, message, field.name, value) or _why_disabled(message, field.name)
        if reason and value != field.default_value:
            yield message, field.name, f"{place}{field.name} has no effect {reason}."


def _why_disabled(message: Message, field: str) -> str | None:
    return f"without {ENABLED_BY[field]}" if field in ENABLED_BY and not getattr(message, ENABLED_BY[field]) else None


def _why_ignored(context: _Context, place: str, message: Message, field: str, value: object) -> str | None:
    if field in (*SAMPLE_AUGMENTATION, *MIXING_FIELDS) and place.startswith(("valid_dataset", "input")):
        return "except in training"
    match message:
        case schema.DatasetConfig() if field == "mix_probability" and not (message.mixup or message.cutmix):
            return "without mixup or cutmix"
        case schema.Edge():
            return _why_ignored_in_edge(context, message, field, value)
        case schema.Layer():
            return _why_ignored_in_layer(context, message, field)
        case schema.DataStreamConfig() if field.startswith("raw_image_size") and _places_boxes(context, message):
            return None
        case schema.DataStreamConfig():
            return _why_ignored_in_stream(message, field, is_validation=place.startswith("valid_dataset"))
        case schema.Preprocessing():
            return "with 'fit: LETTERBOX'" if field == "resize" and enum_name(message, "fit") == "LETTERBOX" else None
        case schema.Model():
            return _why_ignored_in_model(message, field)
    return None


def _why_ignored_in_model(model: schema.Model, field: str) -> str | None:
    watches_metric = field == "early_stopping" or (field == "reduce_lr_factor" and model.reduce_lr_factor < 1)
    if (watches_metric or field == "validate_after_epochs") and not model.HasField("valid_dataset"):
        return "without validation data"
    if watches_metric and max(model.validate_after, model.validate_after_epochs) <= 0:
        return "without validate_after or validate_after_epochs"
    if field in PLATEAU_FIELDS and not model.HasField("reduce_lr_factor"):
        return "without a reduce_lr_factor below 1"
    if field == "polyak_queue_size" and not model.HasField("polyak_after"):
        return "without polyak_after"
    return None


def _why_ignored_in_edge(context: _Context, edge: schema.Edge, field: str, value: object) -> str | None:
    kind, op = edge_kind(edge), edge.WhichOneof("op")
    with_kind = f"with the op {op}" if op else f"with edge_type {kind}"
    is_one_pixel = field.startswith("kernel_size") and value == 1
    if field == op:
        return None
    if op and field in ("has_no_bias", "shared_bias"):  # A typed op's own attributes decide its parameters.
        return with_kind
    if field.startswith(WINDOW_FIELDS) and kind not in TYPES_WITH_WINDOWS and not is_one_pixel:
        return with_kind
    if kind not in EDGE_TYPES_USING.get(field, [kind]) or (field == "dest_slice" and kind in UNSUMMED_TYPES):
        return with_kind
    owner = context.untied.get(edge.tied_to)
    if owner is not None and field.startswith(INHERITED) and value != getattr(owner, field):
        return f"on a tied edge, which follows '{edge.tied_to}'"
    if field == "stack_dropprob" and edge.num_stacks == 1 and not edge.tied_to:
        return "unless num_stacks is 2 or more"
    if field in ("init_bias", "bias_optimizer") and kind == "ADDER" and not (edge.shared_bias or edge.tied_to):
        return "without shared_bias, which gives an ADDER edge its bias"
    if field in ("kernel_size_t", "stride_t") and not context.has_frames and not is_one_pixel:
        return "unless an input layer has an image_size_t"
    is_kaiming = field == "initialization" and enum_name(edge, field).startswith("KAIMING")
    is_pretrained = enum_name(edge, "initialization") == "PRETRAINED"
    loads_batch_norm = field == "initialization" and is_pretrained  # It loads the destination's batch norm too.
    is_initializer = field.startswith("init") and not loads_batch_norm
    # Toronto ConvNet's files may set these fields on its own edge types, such as pools, so those get no warning.
    is_new_kind = bool(op) or kind in ("IDENTITY", *UNSUMMED_TYPES, *FINAL_STATE_TYPES)
    if (is_kaiming or (is_initializer and is_new_kind)) and not has_weights(edge):
        return with_kind
    if field in LEARNING_FIELDS and is_new_kind and not has_trainable_weights(edge):
        return with_kind
    if field.startswith("pretrained_") and not is_pretrained:
        return "without 'initialization: PRETRAINED'"
    return None


def _why_ignored_in_op(context: _Context, edge: schema.Edge, field: str, value: object) -> str | None:
    owner = context.untied.get(edge.tied_to)
    if owner is not None and edge_kind(owner) == edge_kind(edge) and value != getattr(op_message(owner), field):
        return f"on a tied edge, which follows '{edge.tied_to}'"
    return None


def _why_ignored_in_layer(context: _Context, layer: schema.Layer, field: str) -> str | None:
    scores = {enum_name(layer, "loss_function"), enum_name(layer, "performance_metric")}
    if field == "hinge_margin" and not any(score.startswith("HINGE") for score in scores):
        return "without the loss HINGE_LINEAR or HINGE_QUADRATIC"
    if field == "leaky_slope" and enum_name(layer, "activation") != "LEAKY_RELU":
        return "without 'activation: LEAKY_RELU'"
    if field == "activation" and layer.name not in context.dests:
        return "on an input layer"
    if field in ("preprocessing", "image_size_t") and layer.name in context.dests:
        return "except on an input layer"
    is_cross_entropy = enum_name(layer, "loss_function").startswith("CROSS_ENTROPY")
    if field == "class_weight" and (layer.name in context.sources or not is_cross_entropy):
        return "except on an output layer whose loss is a cross-entropy"
    if field not in ("label_smoothing", "top_k"):
        return None
    if enum_name(layer, "activation") == "PIXEL_SOFTMAX" and layer.name not in context.sources:
        return "with 'activation: PIXEL_SOFTMAX'" if field == "top_k" else None
    if enum_name(layer, "activation") not in ("SOFTMAX", "FRAME_SOFTMAX") or layer.name in context.sources:
        return "except on an output layer with 'activation: SOFTMAX' or FRAME_SOFTMAX"
    if field == "top_k":
        return None if "CLASSIFICATION_MULTINOMIAL" in scores else "without the metric CLASSIFICATION_MULTINOMIAL"
    return None if scores.intersection(CROSS_ENTROPIES) else "without the loss CROSS_ENTROPY_MULTINOMIAL"


def _places_boxes(context: _Context, stream: schema.DataStreamConfig) -> bool:
    """Returns whether bounding boxes refer to the stream's stored rows.

    Boxes that name no layer refer to the only input.
    """
    return enum_name(stream, "data_type") != "VIDEO_RAW" and not context.followed.isdisjoint(("", stream.layer_name))


def _why_ignored_in_stream(stream: schema.DataStreamConfig, field: str, is_validation: bool) -> str | None:
    kind = enum_name(stream, "data_type")
    if kind not in (kinds := DATA_TYPES_USING.get(field, [kind])):
        return f"without 'data_type: {kinds[0]}'" + "".join(f" or {other}" for other in kinds[1:])
    if field == "boundary_file" and not stream.is_sequence and kind != "VIDEO_RAW":
        return "without is_sequence"
    if field == "context_factor" and stream.warp_bbox and kind == "CROPS":
        return "with warp_bbox"
    if field == "mean_file" and not (stream.normalize or stream.pixelwise_normalize):
        return "without normalize or pixelwise_normalize"
    if field == "can_translate" and stream.crop_padding and is_validation:
        return "in validation, where a padded image is cropped at its center"
    # Only a stream that gives its size can be smaller than its layer, and show its padding at the center.
    has_size = any(for_axis(stream, "image_size", axis) for axis in "yx")
    if field == "crop_padding" and not (stream.can_translate or has_size or is_validation):
        return "without can_translate"
    return None


def _optimizers_using(model: Any, holder: Any, holder_field: str, field: str) -> list[schema.Optimizer]:
    """Returns the merged optimizers that take `field` from the optimizer in `holder_field` of `holder`.

    If no parameter takes the field from a model's default optimizer, that default is returned alone.
    """
    if not isinstance(holder, schema.Model):
        return [merged_optimizer(model, holder, holder_field.removesuffix("_optimizer"))]
    edges = [edge for edge in model.edge if owns_weights(edge)]
    layers = [layer for layer in model.layer if layer.batch_normalize]
    owners = {"weight": edges, "bias": [e for e in edges if not e.has_no_bias], "gamma": layers, "beta": layers}
    return [
        merged_optimizer(model, owner, role)
        for role, default in DEFAULT_OF_ROLE.items()
        for owner in owners[role]
        if default == holder_field
        and all(own.name != field for own, _ in getattr(owner, f"{role}_optimizer").ListFields())
    ] or [getattr(model, holder_field)]


def _why_ignored_in_all(optimizers: list[schema.Optimizer], field: str) -> str | None:
    reasons = [_why_ignored_in_optimizer(optimizer, STEP_FIELDS.get(field, field)) for optimizer in optimizers]
    return reasons[0] if all(reasons) else None


def _why_ignored_in_optimizer(optimizer: schema.Optimizer, field: str) -> str | None:
    kind, decay = enum_name(optimizer, "optimizer_type"), enum_name(optimizer, "epsilon_decay")
    if field.startswith("adam_") and not kind.startswith("ADAM"):
        return "without 'optimizer_type: ADAM' or ADAMW"
    if field in MOMENTUM_FIELDS and kind.startswith(("ADAM", "LBFGS")):
        return f"with optimizer_type {kind}"
    if field == "milestones" and decay != "MILESTONES":
        return "without 'epsilon_decay: MILESTONES'"
    if (field, decay) == ("epsilon_decay_timescale", "MILESTONES"):
        return f"with epsilon_decay {decay}"
    if field == "decay_factor" and decay not in ("EXPONENTIAL_STEP", "MILESTONES"):
        return "without 'epsilon_decay: EXPONENTIAL_STEP' or MILESTONES"
    if field == "lbfgs_memory" and kind != "LBFGS":
        return "without 'optimizer_type: LBFGS'"
    if (field == "shared_prior" and kind in ("RMSPROP_SGD", "LBFGS")) or (field, kind) == ("gradient_clip", "LBFGS"):
        return f"with optimizer_type {kind}"
    return _why_disabled(optimizer, field)
