"""Builds one of timm's ResNets from the names and shapes of its tensors. Layers are named as timm's modules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convnet.formats.draft import Draft
from convnet.support.errors import ConvnetError, suggestion

# The key is the number of blocks in each stage. Only listed names are accepted, because other variants, such as
# resnetaa50, have the same tensors and yet compute something else.
_FAMILIES = {
    (1, 1, 1, 1): "resnet10t resnet14t",
    (2, 2, 2, 2): "resnet18 resnet18d resnet26 resnet26d resnet26t",
    (3, 4, 6, 3): """resnet34 resnet34d resnet50 resnet50c resnet50d resnet50s resnet50t wide_resnet50_2
        resnext50_32x4d resnext50d_32x4d""",
    (3, 4, 23, 3): """resnet101 resnet101c resnet101d resnet101s wide_resnet101_2 resnext101_32x4d resnext101_32x8d
        resnext101_32x16d resnext101_32x32d resnext101_64x4d""",
    (3, 8, 36, 3): "resnet152 resnet152c resnet152d resnet152s",
    (3, 24, 36, 3): "resnet200 resnet200d",
}
ARCHITECTURES = {name: depths for depths, names in _FAMILIES.items() for name in names.split()}
# These arguments of timm's constructor show in the tensors, or matter only in training.
IGNORED_ARGUMENTS = """in_chans num_classes base_width cardinality stem_width stem_type avg_down drop_rate
    drop_path_rate drop_block_rate zero_init_last""".split()  # noqa: SIM905
DEFAULT_ARGUMENTS = {"global_pool": "avg", "output_stride": 32, "act_layer": "relu"}
STATISTICS = ("weight", "bias", "running_mean", "running_var")
MISMATCH = "the weights do not belong to the architecture in config.json."


def depths_of(config: dict[str, Any]) -> Sequence[int]:
    """Returns the number of blocks in each stage. It refuses a model that is not known to be a plain ResNet."""
    if "architecture" not in config:
        raise ConvnetError("it is not one of timm's models; use one such as hf:timm/resnet50.a1_in1k, or an ONNX file.")
    if (name := str(config["architecture"]).partition(".")[0]) not in ARCHITECTURES:
        raise ConvnetError(
            f"the architecture '{name}' is not supported by name; use an ONNX export of it, or a plain ResNet. "
            + suggestion(name, ARCHITECTURES)
        )
    arguments = {key: config[key] for key in DEFAULT_ARGUMENTS if key in config} | (config.get("model_args") or {})
    for key, value in arguments.items():
        if key not in IGNORED_ARGUMENTS and (key, value) not in DEFAULT_ARGUMENTS.items():
            raise ConvnetError(f"config.json sets {key} to {value!r}, which is not supported; use an ONNX export.")
    return ARCHITECTURES[name]


class ResNet:
    """Adds a ResNet's layers to a draft, and removes each tensor from `tensors` as it is used."""

    def __init__(self, draft: Draft, tensors: dict[str, np.ndarray]) -> None:
        self._draft, self._tensors = draft, tensors
        self._has_deep_stem = "conv1.0.weight" in tensors
        self.input_channels = self._peek("conv1.0.weight" if self._has_deep_stem else "conv1.weight", 4).shape[1]

    def build(self, x: str, depths: Sequence[int]) -> str:
        """Returns the last layer: the logits or, without a classifier, the pooled features."""
        draft, x = self._draft, self._stem(x)
        for stage, depth in enumerate(depths, 1):
            for block in range(depth):
                x = self._block(f"layer{stage}.{block}", x, 2 if stage > 1 and not block else 1)
            draft.alias(x, f"layer{stage}")
        x = draft.layer("average_pool", "global_pool", x)
        if "fc.weight" in self._tensors:
            x = draft.fc("fc", x, self._take("fc.weight", 2), self._take("fc.bias", 1))
        if self._tensors:
            raise ConvnetError(f"the tensor '{min(self._tensors)}' has no place in the network; {MISMATCH}")
        return x

    def _stem(self, x: str) -> str:
        if self._has_deep_stem:
            x = self._relu("conv1.2", self._norm("conv1.1", self._conv("conv1.0", x, 2)))
            x = self._relu("conv1.5", self._norm("conv1.4", self._conv("conv1.3", x)))
            self._draft.alias(x := self._conv("conv1.6", x), "conv1")
        else:
            x = self._conv("conv1", x, 2)
        x = self._relu("act1", self._norm("bn1", x))
        return self._draft.layer("max_pool", "maxpool", x, 3, stride=2, padding=1)

    def _block(self, name: str, x: str, stride: int) -> str:
        strides = (1, stride, 1) if f"{name}.conv3.weight" in self._tensors else (stride, 1)
        y = x
        for number, step in enumerate(strides, 1):
            y = self._norm(f"{name}.bn{number}", self._conv(f"{name}.conv{number}", y, step))
            if number == len(strides):
                y = self._draft.layer("add", f"{name}.sum", [y, self._shortcut(f"{name}.downsample", x, stride)])
            y = self._relu(f"{name}.act{number}", y)
        self._draft.alias(y, name)
        return y

    def _shortcut(self, name: str, x: str, stride: int) -> str:
        if f"{name}.0.weight" in self._tensors:
            x = self._norm(f"{name}.1", self._conv(f"{name}.0", x, stride))
        elif f"{name}.1.weight" in self._tensors:
            if stride > 1:
                x = self._draft.layer("average_pool", f"{name}.0", x, stride, ceil_mode=True)
            x = self._norm(f"{name}.2", self._conv(f"{name}.1", x))
        else:
            return x
        self._draft.alias(x, name)
        return x

    def _conv(self, name: str, x: str, stride: int = 1) -> str:
        filters = self._take(f"{name}.weight", 4)
        groups = max(self._draft.shapes[x].channels // filters.shape[1], 1)
        fields = {"groups": groups} if groups > 1 else {}
        return self._draft.conv(name, x, filters, None, stride=stride, padding=filters.shape[2] // 2, **fields)

    def _norm(self, name: str, x: str) -> str:
        return self._draft.batch_norm(name, x, [self._take(f"{name}.{role}", 1) for role in STATISTICS])

    def _relu(self, name: str, x: str) -> str:
        return self._draft.activation(name, x, "RELU")

    def _peek(self, key: str, rank: int) -> np.ndarray:
        if key not in self._tensors:
            raise ConvnetError(f"there is no tensor '{key}'; {MISMATCH}")
        if (tensor := self._tensors[key]).ndim != rank or not tensor.size:
            raise ConvnetError(f"the tensor '{key}' has the shape {tensor.shape}; {MISMATCH}")
        return tensor

    def _take(self, key: str, rank: int) -> np.ndarray:
        self._peek(key, rank)
        return self._tensors.pop(key)
