"""Settings that are valid but have no effect where they stand. The original passed over them; they are often slips."""

from collections.abc import Iterator

from convnet.config.schema import Config, enum_name, set_fields

WINDOW_FIELDS = ("kernel_size", "stride", "padding")
TYPES_WITH_WINDOWS = ("CONVOLUTIONAL", "MAXPOOL", "AVERAGE_POOL")
NORM_FIELDS = ("add_scale", "pow_scale", "frac_of_filters_response_norm", "response_norm_in_blocks")


def idle_settings(config: Config) -> Iterator[str]:
    """A sentence for each."""
    for place, message, field, value in set_fields(config):
        if value != field.default_value and (reason := _why_idle(message, field.name, value)):
            yield f"{place}{field.name} has no effect {reason}."


def _why_idle(message: Config, field: str, value: object) -> str | None:
    if message.DESCRIPTOR.name == "Edge":
        kind, is_one_pixel = enum_name(message, "edge_type"), field.startswith("kernel_size") and value == 1
        if field.startswith(WINDOW_FIELDS) and kind not in TYPES_WITH_WINDOWS and not is_one_pixel:
            return f"with edge_type {kind}"
        if field in NORM_FIELDS and kind != "RESPONSE_NORM":
            return f"with edge_type {kind}"
        if field.startswith("pretrained_") and enum_name(message, "initialization") != "PRETRAINED":
            return "without 'initialization: PRETRAINED'"
    if field == "mean_file" and not (message.normalize or message.pixelwise_normalize):
        return "without normalize or pixelwise_normalize"
    if field == "reduce_lr_factor" and not (
        message.HasField("valid_dataset") and max(message.validate_after, message.validate_after_epochs) > 0
    ):
        return "without validation data and validate_after"
    return None
