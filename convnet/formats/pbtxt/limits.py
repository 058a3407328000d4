"""Refuses sizes far above real use, before a typo can cost time or memory. See docs/reference/limits.md."""

from google.protobuf.message import Message

from convnet.formats.pbtxt.schema import set_fields
from convnet.support.errors import ConvnetError
from cudamat.ops.images import MAX_PIXELS

MAX_CONFIG_BYTES = 16 << 20  # per config, and for all of a model's subnets, counting every inclusion
MAX_SUBNET_DEPTH = 16
MAX_STRING_LENGTH = 16_384  # ONNX optimizers make long names, by joining those of the nodes that they fuse.
MAX_VALUES = MAX_PIXELS  # per sample of a layer, or per filter
MAX_WEIGHTS = 2**44  # per edge
MAX_ENTRIES = {
    "layer": 20_000,
    "edge": 100_000,
    "layer_slice": 4096,
    "subnet": 1000,
    "data_config": 1000,
    "feature": 20_000,
    "milestones": 1000,
    "milestone_epochs": 1000,
    "grad_check_epsilon": 1000,
}
# Each limit also holds for the field's axes and sides, such as stride_y, and for a typed op's field of that name.
MAX_FIELD_VALUES = {
    "batch_size": 1 << 24,
    "image_size": 1 << 24,
    "gpu_image_size": 1 << 24,
    "patch_size": 1 << 24,
    "kernel_size": 1 << 24,
    "stride": 1 << 24,
    "padding": 16_384,
    "end_padding": 16_384,
    "output_padding": 16_384,
    "crop_padding": 16_384,
    "dilation": 16_384,
    "sample_factor": 1024,
    "raw_image_size": 16_384,
    "image_size_t": 65_536,
    "seq_length": 65_536,
    "num_stacks": 1000,
    "multiplicity": 10_000,
    "accumulate_steps": 10_000,
    "lbfgs_memory": 1000,
    "polyak_queue_size": 10_000,
    "num_channels_multiplier": 65_536,
}
_SIDES = ("y", "x", "t", "bottom", "right")
_LIMIT_BY_FIELD = {
    f"{name}_{side}": limit for name, limit in MAX_FIELD_VALUES.items() for side in _SIDES
} | MAX_FIELD_VALUES


def check_config(config: Message) -> None:
    """Raises ConvnetError if any field of a message, at any depth, is over its limit."""
    for place, _, field, value in set_fields(config):
        name = field.name
        if field.type == field.TYPE_STRING:
            for text in [value] if isinstance(value, str) else value:
                if len(text) > MAX_STRING_LENGTH:
                    raise ConvnetError(
                        f"the {name} '{text[:40]}...' is over the limit of {MAX_STRING_LENGTH:,} characters; "
                        "shorten it."
                    )
        elif name in MAX_ENTRIES:
            check_count(name, len(value), place)
        elif name in _LIMIT_BY_FIELD and not field.message_type:
            largest, limit = value if isinstance(value, int | float) else max(value), _LIMIT_BY_FIELD[name]
            if largest > limit:
                raise ConvnetError(f"{place}{name} is {largest:,}, over the limit of {limit:,}; lower it.")


def check_count(field: str, count: int, place: str = "") -> None:
    if count > MAX_ENTRIES[field]:
        raise ConvnetError(f"{place}{count:,} {field} entries are over the limit of {MAX_ENTRIES[field]:,}; use fewer.")
