"""Limits on size, far above real use, so that a slip is refused before it costs time or memory. See docs/limits.md."""

from convnet.formats.pbtxt.schema import Config, set_fields
from convnet.support.errors import ConvnetError
from cudamat.ops.images import MOST_PIXELS

MOST_BYTES = 16 << 20  # of a config; and of a model's subnets together, each as often as it is included
MOST_SUBNET_DEPTH = 16
MOST_CHARACTERS = 16_384  # of a name or a path. ONNX optimisers join the names of the nodes that they fuse
MOST_VALUES = MOST_PIXELS  # of one case of a layer, or of one filter
MOST_WEIGHTS = 2**44  # of an edge
MOST_ENTRIES = {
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
MOST_NUMBERS = {  # each holds for the field's axes and sides too, such as stride_y and padding_bottom
    "batch_size": 1 << 24,
    "image_size": 1 << 24,
    "gpu_image_size": 1 << 24,
    "patch_size": 1 << 24,
    "kernel_size": 1 << 24,
    "stride": 1 << 24,
    "padding": 16_384,
    "crop_padding": 16_384,
    "dilation": 16_384,
    "sample_factor": 1024,
    "raw_image_size": 16_384,
    "image_size_t": 65_536,
    "seq_length": 65_536,
    "num_stacks": 1000,
    "multiplicity": 10_000,
    "lbfgs_memory": 1000,
    "polyak_queue_size": 10_000,
    "num_channels_multiplier": 65_536,
}
_SIDES = ("y", "x", "t", "bottom", "right")
_MOST_BY_FIELD = {f"{name}_{side}": most for name, most in MOST_NUMBERS.items() for side in _SIDES} | MOST_NUMBERS


def check_config(config: Config) -> None:
    """Any message of the schema."""
    for place, _, field, value in set_fields(config):
        name = field.name
        if field.type == field.TYPE_STRING:
            for text in [value] if isinstance(value, str) else value:
                if len(text) > MOST_CHARACTERS:
                    raise ConvnetError(
                        f"the {name} '{text[:40]}...' is over the limit of {MOST_CHARACTERS:,} characters; shorten it."
                    )
        elif name in MOST_ENTRIES:
            check_count(name, len(value), place)
        elif name in _MOST_BY_FIELD and value > _MOST_BY_FIELD[name]:
            raise ConvnetError(f"{place}{name} is {value:,}, over the limit of {_MOST_BY_FIELD[name]:,}; lower it.")


def check_count(field: str, count: int, place: str = "") -> None:
    if count > MOST_ENTRIES[field]:
        raise ConvnetError(
            f"{place}{count:,} {field} entries are over the limit of {MOST_ENTRIES[field]:,}; use fewer."
        )
