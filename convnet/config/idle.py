"""Settings that are valid but have no effect where they stand. The original passed over them; they are often slips."""

from collections.abc import Iterator

from convnet.config.defaults import DEFAULT_OF_ROLE, merged_optimizer
from convnet.config.epochs import IN_STEPS
from convnet.config.schema import Config, enum_name, for_axis, set_fields

WINDOW_FIELDS = ("kernel_size", "stride", "padding")
TYPES_WITH_WINDOWS = ("CONVOLUTIONAL", "LOCAL", "MAXPOOL", "AVERAGE_POOL")
TYPES_WITH_WEIGHTS = ("FC", "CONVOLUTIONAL", "LOCAL", "CONV_ONETOONE")
NORM_FIELDS = ("add_scale", "pow_scale", "frac_of_filters_response_norm", "response_norm_in_blocks")
TYPES_THAT_HEED = {
    **dict.fromkeys(NORM_FIELDS, ("RESPONSE_NORM",)),
    **dict.fromkeys(("dilation", "dilation_y", "dilation_x"), ("CONVOLUTIONAL",)),
    "groups": ("CONVOLUTIONAL", "CONV_ONETOONE"),
    "ceil_mode": ("MAXPOOL", "AVERAGE_POOL"),
    "average_counts_padding": ("AVERAGE_POOL",),
    "first_maximum_only": ("MAXPOOL",),
}
BATCH_NORM_FIELDS = ("bn_f", "bn_epsilon", "bn_form", "bn_frozen", "init_gamma", "gamma_optimizer", "beta_optimizer")
PHOTO_FIELDS = ("random_resized_crop", "min_crop_area", "skip_bad")
MOMENTUM_FIELDS = (
    "initial_momentum",
    "final_momentum",
    "momentum_transition_timescale",
    "nesterov_momentum",
    "momentum_form",
)
CROSS_ENTROPIES = ("CROSS_ENTROPY_MULTINOMIAL", "CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED")


def idle_settings(config: Config) -> Iterator[str]:
    """A sentence for each."""
    holder, holders_field = config, ""
    for place, message, field, value in set_fields(config):
        if message.DESCRIPTOR.name == "Optimizer":
            reason = _why_idle_in_all(_merged_from(config, holder, holders_field, field.name), field.name)
        else:  # a message's fields follow the field that holds it
            holder, holders_field = message, field.name
            reason = _why_idle(config, place, message, field.name, value)
        if reason and value != field.default_value:
            yield f"{place}{field.name} has no effect {reason}."


def _why_idle(config: Config, place: str, message: Config, field: str, value: object) -> str | None:
    match message.DESCRIPTOR.name:
        case "Edge":
            return _why_idle_in_edge(message, field, value)
        case "Layer":
            return _why_idle_in_layer(config, message, field)
        case "DataStreamConfig":
            return _why_idle_in_stream(message, field, is_validation=place.startswith("valid_dataset"))
        case "Preprocessing":
            return "with 'fit: LETTERBOX'" if field == "resize" and enum_name(message, "fit") == "LETTERBOX" else None
    if field == "validate_after_epochs" and not message.HasField("valid_dataset"):
        return "without validation data"
    if field == "reduce_lr_factor" and not (
        message.HasField("valid_dataset") and max(message.validate_after, message.validate_after_epochs) > 0
    ):
        return "without validation data and validate_after"
    return None


def _why_idle_in_edge(edge: Config, field: str, value: object) -> str | None:
    kind, is_one_pixel = enum_name(edge, "edge_type"), field.startswith("kernel_size") and value == 1
    if field.startswith(WINDOW_FIELDS) and kind not in TYPES_WITH_WINDOWS and not is_one_pixel:
        return f"with edge_type {kind}"
    if kind not in TYPES_THAT_HEED.get(field, [kind]):
        return f"with edge_type {kind}"
    is_kaiming = field == "initialization" and enum_name(edge, field).startswith("KAIMING")
    if kind not in TYPES_WITH_WEIGHTS and is_kaiming:
        return f"with edge_type {kind}"
    if kind == "IDENTITY" and field.startswith(("init", "weight_optimizer", "bias_optimizer", "scale_gradients")):
        return f"with edge_type {kind}"
    if field.startswith("pretrained_") and enum_name(edge, "initialization") != "PRETRAINED":
        return "without 'initialization: PRETRAINED'"
    return None


def _why_idle_in_layer(model: Config, layer: Config, field: str) -> str | None:
    if field in BATCH_NORM_FIELDS and not layer.batch_normalize:
        return "without batch_normalize"
    if field == "leaky_slope" and enum_name(layer, "activation") != "LEAKY_RELU":
        return "without 'activation: LEAKY_RELU'"
    if field == "activation" and all(edge.dest != layer.name for edge in model.edge):
        return "on an input layer"
    if field == "preprocessing" and any(edge.dest == layer.name for edge in model.edge):
        return "except on an input layer"
    if field not in ("label_smoothing", "top_k"):
        return None
    if enum_name(layer, "activation") != "SOFTMAX" or any(edge.source == layer.name for edge in model.edge):
        return "except on an output layer with 'activation: SOFTMAX'"
    scores = {enum_name(layer, "loss_function"), enum_name(layer, "performance_metric")}
    if field == "top_k":
        return None if "CLASSIFICATION_MULTINOMIAL" in scores else "without the metric CLASSIFICATION_MULTINOMIAL"
    return None if scores.intersection(CROSS_ENTROPIES) else "without the loss CROSS_ENTROPY_MULTINOMIAL"


def _why_idle_in_stream(stream: Config, field: str, is_validation: bool) -> str | None:
    if field in PHOTO_FIELDS and enum_name(stream, "data_type") != "PHOTOS":
        return "without 'data_type: PHOTOS'"
    if field == "min_crop_area" and not stream.random_resized_crop:
        return "without random_resized_crop"
    if field == "mean_file" and not (stream.normalize or stream.pixelwise_normalize):
        return "without normalize or pixelwise_normalize"
    if field == "can_translate" and stream.crop_padding and is_validation:
        return "in validation, where a padded image is cut at its centre"
    # Only a stream that gives its size can be smaller than its layer, and show its padding at the centre.
    has_size = any(for_axis(stream, "image_size", axis) for axis in "yx")
    if field == "crop_padding" and not (stream.can_translate or has_size or is_validation):
        return "without can_translate"
    return None


def _merged_from(model: Config, holder: Config, holders_field: str, field: str) -> list[Config]:
    """The optimizers in use that take `field` from that one. A default that none takes it from stands for itself."""
    if holder.DESCRIPTOR.name != "Model":
        return [merged_optimizer(model, holder, holders_field.removesuffix("_optimizer"))]
    edges = [edge for edge in model.edge if enum_name(edge, "edge_type") in TYPES_WITH_WEIGHTS]
    layers = [layer for layer in model.layer if layer.batch_normalize]
    owners = {"weight": edges, "bias": [e for e in edges if not e.has_no_bias], "gamma": layers, "beta": layers}
    return [
        merged_optimizer(model, owner, role)
        for role, default in DEFAULT_OF_ROLE.items()
        for owner in owners[role]
        if default == holders_field
        and all(own.name != field for own, _ in getattr(owner, f"{role}_optimizer").ListFields())
    ] or [getattr(model, holders_field)]


def _why_idle_in_all(optimizers: list[Config], field: str) -> str | None:
    reasons = [_why_idle_in_optimizer(optimizer, IN_STEPS.get(field, field)) for optimizer in optimizers]
    return reasons[0] if all(reasons) else None


def _why_idle_in_optimizer(optimizer: Config, field: str) -> str | None:
    kind, decay = enum_name(optimizer, "optimizer_type"), enum_name(optimizer, "epsilon_decay")
    if field.startswith("adam_") and not kind.startswith("ADAM"):
        return "without 'optimizer_type: ADAM' or ADAMW"
    if field in MOMENTUM_FIELDS and kind.startswith("ADAM"):
        return f"with optimizer_type {kind}"
    if field == "milestones" and decay != "MILESTONES":
        return "without 'epsilon_decay: MILESTONES'"
    if (field, decay) in (("epsilon_decay_timescale", "MILESTONES"), ("decay_factor", "COSINE")):
        return f"with epsilon_decay {decay}"
    return None
