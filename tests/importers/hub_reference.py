"""Computes small networks of each family in float64, and saves their tensors as timm and transformers name them."""

import json

import numpy as np
import reference
from scipy.special import expit, ndtr

CLASSES = 4
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * ndtr(x),
    "quick_gelu": lambda x: x * expit(1.702 * x),
    "sigmoid": expit,
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


class Source:
    """Runs `network` on the images `x`, and draws each tensor as it is needed. Arrays inside are channels last."""

    def __init__(self, network, rng, size=(32, 32)):
        self._rng, self.tensors, self.config, self.processor = rng, {}, {}, None
        self.bn_epsilon, self.pads_same = 1e-5, False
        self.damping = 0.5  # It is added to each variance. Less keeps more of the signal, and of the rounding errors.
        self.x = rng.standard_normal((3, 3, *size)).astype(np.float32)
        self.y = network(self, self.x.transpose(0, 2, 3, 1).astype(np.float64))

    def write(self, folder):
        from safetensors.numpy import save_file

        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.processor:
            (folder / "preprocessor_config.json").write_text(json.dumps(self.processor))
        save_file(self.tensors, folder / "model.safetensors")
        return f"hf:{folder}"

    def timm(self, architecture, **arguments):
        settings = {"input_size": self.x.shape[1:]}
        self.config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": settings}

    def draw(self, key, *shape, mean=0, spread=0.5):
        self.tensors[key] = (mean + self._rng.uniform(-spread, spread, shape)).astype(np.float32)
        return self.tensors[key].astype(np.float64)

    def linear(self, name, x, count, bias=True, axes=()):
        inputs = x.shape[-1]
        matrix = self.draw(f"{name}.weight", count, inputs, *axes, spread=(3 / inputs) ** 0.5).reshape(count, inputs)
        return x @ matrix.T + (self.draw(f"{name}.bias", count) if bias else 0)

    def conv(self, name, x, count, size=1, stride=1, groups=1, bias=False, pads=True):
        totals = [
            max((-(-side // stride) - 1) * stride + size - side, 0) if self.pads_same else (size - 1) * pads
            for side in x.shape[1:3]
        ]
        x = np.pad(x, [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]
        depth = x.shape[3] // groups * size**2
        filters = self.draw(f"{name}.weight", count, x.shape[3] // groups, size, size, spread=(3 / depth) ** 0.5)
        y = windows.reshape(-1, groups, depth).swapaxes(0, 1) @ filters.reshape(groups, -1, depth).swapaxes(1, 2)
        return y.swapaxes(0, 1).reshape(*windows.shape[:3], count) + (self.draw(f"{name}.bias", count) if bias else 0)

    def unit(self, conv, norm, x, count, size=1, stride=1, act=None, groups=1):
        """Its batch norm gets about the statistics of its input, so that a deep network's signal does not fade."""
        y = self.conv(conv, x, count, size, stride, groups)
        mean = self.draw(f"{norm}.running_mean", count, mean=y.mean((0, 1, 2)), spread=0.1)
        variance = self.draw(f"{norm}.running_var", count, mean=y.var((0, 1, 2)) + self.damping, spread=0.1)
        self.tensors[f"{norm}.num_batches_tracked"] = np.array(7)
        return ACTIVATIONS[act](self.affine(norm, (y - mean) / np.sqrt(variance + self.bn_epsilon)))

    def affine(self, name, x):
        return x * self.draw(f"{name}.weight", x.shape[-1], mean=1) + self.draw(f"{name}.bias", x.shape[-1])

    def norm(self, name, x, epsilon):
        return self.affine(name, (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon))

    def excite(self, first, second, x, hidden, act="relu", gate="sigmoid"):
        y = ACTIVATIONS[act](self.linear(first, x.mean((1, 2), keepdims=True), hidden, axes=(1, 1)))
        return x * ACTIVATIONS[gate](self.linear(second, y, x.shape[3], axes=(1, 1)))


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def max_pool(x):
    return reference.pool(x, ((3, 3), (2, 2), (1, 1)), False)


def inverted(s, name, x, count, inner, size, stride, act, *excitation):
    """An `inner` width of 0 gives a depthwise-separable block."""
    y = s.unit(f"{name}.conv_pw", f"{name}.bn1", x, inner, act=act) if inner else x
    y = s.unit(f"{name}.conv_dw", f"{name}.bn{2 if inner else 1}", y, y.shape[3], size, stride, act, y.shape[3])
    if excitation[0]:
        y = s.excite(f"{name}.se.conv_reduce", f"{name}.se.conv_expand", y, *excitation)
    y = s.unit(*((f"{name}.conv_pwl", f"{name}.bn3") if inner else (f"{name}.conv_pw", f"{name}.bn2")), y, count)
    return x + y if stride == 1 and x.shape == y.shape else y


def tf_efficientnetv2(s, x):
    s.timm("tf_efficientnetv2_b0")
    s.bn_epsilon, s.pads_same = 1e-3, True
    x = s.unit("conv_stem", "bn1", x, 32, 3, 2, "silu")
    x = s.unit("blocks.0.0.conv", "blocks.0.0.bn1", x, 16, 3, 1, "silu")
    stages = [(2, 32, 2, 4), (2, 48, 2, 4), (3, 96, 2, 4), (5, 112, 1, 6), (8, 192, 2, 6)]
    for stage, (repeats, count, first_stride, expansion) in enumerate(stages, 1):
        for block in range(repeats):
            name, stride, inputs = f"blocks.{stage}.{block}", 1 if block else first_stride, x.shape[3]
            if stage > 2:
                x = inverted(s, name, x, count, expansion * inputs, 3, stride, "silu", inputs // 4, "silu")
            else:
                y = s.unit(f"{name}.conv_exp", f"{name}.bn1", x, expansion * inputs, 3, stride, "silu")
                x = s.unit(f"{name}.conv_pwl", f"{name}.bn2", y, count) + (x if block else 0)
    return s.linear("classifier", s.unit("conv_head", "bn2", x, 1280, act="silu").mean((1, 2)), CLASSES)


def mobilenetv3(s, x):
    s.timm("mobilenetv3_small_100")
    s.damping = 0.15
    x = s.unit("conv_stem", "bn1", x, 16, 3, 2, "hard_swish")
    stages = [  # A block has its outputs, its inner width, its kernel, its stride and its squeezed width.
        [(16, 0, 3, 2, 8)],
        [(24, 72, 3, 2, 0), (24, 88, 3, 1, 0)],
        [(40, 96, 5, 2, 24), (40, 240, 5, 1, 64), (40, 240, 5, 1, 64)],
        [(48, 120, 5, 1, 32), (48, 144, 5, 1, 40)],
        [(96, 288, 5, 2, 72), (96, 576, 5, 1, 144), (96, 576, 5, 1, 144)],
    ]
    for stage, blocks in enumerate(stages):
        for block, (*sizes, squeezed) in enumerate(blocks):
            act = "relu" if stage < 2 else "hard_swish"
            x = inverted(s, f"blocks.{stage}.{block}", x, *sizes, act, squeezed, "relu", "hard_sigmoid")
    x = s.unit("blocks.5.0.conv", "blocks.5.0.bn1", x, 576, act="hard_swish").mean((1, 2))
    return s.linear("classifier", ACTIVATIONS["hard_swish"](s.linear("conv_head", x, 1024, axes=(1, 1))), CLASSES)


def mobilenetv4(s, x):
    def step(name, y, count, size=1, stride=1, act=None, groups=1):
        return s.unit(f"{name}.conv", f"{name}.bn", y, count, size, stride, act, groups)

    s.timm("mobilenetv4_conv_small")
    x = s.unit("conv_stem", "bn1", x, 32, 3, 2, "relu")
    for name, *sizes in (("0.0", 32, 3, 2), ("0.1", 32, 1, 1), ("1.0", 96, 3, 2), ("1.1", 64, 1, 1)):
        x = s.unit(f"blocks.{name}.conv", f"blocks.{name}.bn1", x, *sizes, "relu")
    for stage, count, blocks in ((2, 96, "553 032 032 032 032 304"), (3, 128, "336 554 054 053 034 034")):
        for block, (first, middle, expansion) in enumerate(map(int, digits) for digits in blocks.split()):
            name, inputs = f"blocks.{stage}.{block}", x.shape[3]
            y = step(f"{name}.dw_start", x, inputs, first, groups=inputs) if first else x
            y = step(f"{name}.pw_exp", y, inner := inputs * expansion, act="relu")
            y = step(f"{name}.dw_mid", y, inner, middle, 1 if block else 2, "relu", inner) if middle else y
            x = step(f"{name}.pw_proj", y, count) + (x if block else 0)
    x = s.unit("blocks.4.0.conv", "blocks.4.0.bn1", x, 960, act="relu").mean((1, 2), keepdims=True)
    return s.linear("classifier", s.unit("conv_head", "norm_head", x, 1280, act="relu")[:, 0, 0], CLASSES)


def regnety(s, x):
    def step(name, y, *arguments):
        return s.unit(f"{name}.conv", f"{name}.bn", y, *arguments)

    s.timm("regnety_002")
    x = step("stem", x, 32, 3, 2, "relu")
    for stage, (count, depth) in enumerate([(24, 1), (56, 1), (152, 4), (368, 7)], 1):
        for block in range(depth):
            name = f"s{stage}.b{block + 1}"
            y = step(f"{name}.conv1", x, count, 1, 1, "relu")
            y = step(f"{name}.conv2", y, count, 3, 1 if block else 2, "relu", count // 8)
            y = step(f"{name}.conv3", s.excite(f"{name}.se.fc1", f"{name}.se.fc2", y, x.shape[3] // 4), count)
            x = np.maximum(y + (x if block else step(f"{name}.downsample", x, count, 1, 2)), 0)
    return s.linear("head.fc", x.mean((1, 2)), CLASSES)


def resnet(s, x, excites=False):
    """Computes a narrow resnet18 or seresnet18."""
    s.timm("seresnet18" if excites else "resnet18")
    x = max_pool(s.unit("conv1", "bn1", x, 8, 7, 2, "relu"))
    for stage, block in np.ndindex(4, 2):
        name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
        y = s.unit(f"{name}.conv1", f"{name}.bn1", x, 8, 3, stride, "relu")
        y = s.unit(f"{name}.conv2", f"{name}.bn2", y, 8, 3)
        y = s.excite(f"{name}.se.fc1", f"{name}.se.fc2", y, 8) if excites else y
        x = s.unit(f"{name}.downsample.0", f"{name}.downsample.1", x, 8, 1, 2) if stride > 1 else x
        x = np.maximum(x + y, 0)
    return s.linear("fc", x.mean((1, 2)), CLASSES)


def convnext(s, x, version=""):
    s.timm(f"convnext{version}_atto", dims=(widths := [8, 12, 16, 20]), depths=[1] * 4, norm_eps=0.01)
    x = s.norm("stem.1", s.conv("stem.0", x, 8, 4, 4, bias=True, pads=False), 0.01)
    for stage, count in enumerate(widths):
        name, down = f"stages.{stage}.blocks.0", f"stages.{stage}.downsample"
        if stage:
            x = s.conv(f"{down}.1", s.norm(f"{down}.0", x, 0.01), count, 2, 2, bias=True, pads=False)
        y = s.norm(f"{name}.norm", s.conv(f"{name}.conv_dw", x, count, 7, groups=count, bias=True), 0.01)
        y = ACTIVATIONS["gelu"](s.linear(f"{name}.mlp.fc1", y, 4 * count))
        if version:
            norms = np.sqrt(np.square(y).sum((1, 2), keepdims=True))
            y = y + s.affine(f"{name}.mlp.grn", y * norms / (norms.mean(3, keepdims=True) + 1e-6))
        x = x + s.linear(f"{name}.mlp.fc2", y, count) * (1 if version else s.draw(f"{name}.gamma", count))
    return s.linear("head.fc", s.norm("head.norm", x.mean((1, 2)), 0.01), CLASSES)


def transformers_resnet(s, x):
    def step(name, y, *arguments):
        return s.unit(f"resnet.{name}.convolution", f"resnet.{name}.normalization", y, *arguments)

    s.config = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 1]}
    x = max_pool(step("embedder.embedder", x, 8, 7, 2, "relu"))
    for stage, count in enumerate([16, 24]):
        name = f"encoder.stages.{stage}.layers.0"
        y = step(f"{name}.layer.0", x, count // 4, 1, 1, "relu")
        y = step(f"{name}.layer.2", step(f"{name}.layer.1", y, count // 4, 3, stage + 1, "relu"), count)
        x = np.maximum(y + step(f"{name}.shortcut", x, count, 1, stage + 1), 0)
    return s.linear("classifier.1", x.mean((1, 2)), CLASSES)
