"""Builds any of our networks as a PyTorch module, from the layers that a user of PyTorch would choose."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import Edge, window_of
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.ops.recurrent import Recurrent
from convnet.ir.parameters import Parameter
from convnet.support.errors import ConvnetError
from cudamat.ops.images import Window

try:
    import torch
    from torch import Tensor, nn
    from torch.nn import functional
except ImportError:
    sys.exit("error: this needs PyTorch: pip install '.[benchmarks]' in the project's folder.")

Function = Callable[[Tensor], Tensor]

ACTIVATIONS = {"LOGISTIC": nn.Sigmoid, "RELU6": nn.ReLU6, "TANH": nn.Tanh, "GELU": nn.GELU, "SILU": nn.SiLU}
ACTIVATIONS |= {"ELU": nn.ELU, "SELU": nn.SELU, "HARD_TANH": nn.Hardtanh}
DARKNET_ACTIVATIONS: dict[str, Function] = {
    "RAMP": lambda x: x.relu() + 0.1 * x,
    "LOGGY": lambda x: (x / 2).tanh(),
    "LHTAN": lambda x: 0.999 * x.clamp(0, 1) + 0.001 * x,
    "PLSE": lambda x: 0.115 * x.clamp(-4, 4) + 0.01 * x + 0.5,
    "STAIR": lambda x: (x / 2).floor() + (x - x.floor()) * (x.floor() % 2),
}
FOLDED_LOSSES = {  # These take their activation's input.
    "SOFTMAX": "CROSS_ENTROPY_MULTINOMIAL",
    "FRAME_SOFTMAX": "CROSS_ENTROPY_MULTINOMIAL",
    "SOFTMAX_DIST": "CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED",
    "LOGISTIC": "CROSS_ENTROPY_BINARY",
}


class TorchNetwork(nn.Module):
    """Computes each output's mean training loss from the inputs, (samples, channels, height, width), and targets.

    A one_hot input is (samples, frames) indices. Within, each frame is a sample of its own.
    `tensors` has the counterpart of each of our parameters that is not a running statistic.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.tensors: dict[Parameter, nn.Parameter] = {}
        layers = list(network.layers.values())
        self.layers = nn.ModuleList(_Layer(network, layer, self.tensors) for layer in layers)
        self.input_names = [layer.name for layer in network.inputs]
        self.losses = [(layer.name, _loss_of(layer)) for layer in network.outputs]
        self.loss_weights = [layer.config.loss_function_weight for layer in network.outputs]
        last_readers = {edge.config.source: layer for layer in layers for edge in layer.incoming}
        self.finished = [[name for name, last in last_readers.items() if last is layer] for layer in layers]
        for parameter, tensor in self.tensors.items():
            tensor.requires_grad_(parameter.learns)
            if parameter.learns and (scale := _gradient_scale(network, parameter)) != 1:
                tensor.register_hook(lambda gradient, scale=scale: gradient * scale)

    def forward(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
        states = dict(zip(self.input_names, inputs, strict=True))
        for layer, finished in zip(self.layers, self.finished, strict=True):
            states[layer.name] = layer(states)
            for name in finished:  # Keeping them would take more memory than a module written by hand.
                del states[name]
        return [loss(states[name], target) for (name, loss), target in zip(self.losses, targets, strict=True)]

    def objective(self, losses: Sequence[Tensor]) -> Tensor:
        terms = [loss if weight == 1 else weight * loss for loss, weight in zip(losses, self.loss_weights, strict=True)]
        return sum(terms[1:], terms[0])

    def shaped_like(self, parameter: Parameter, values: np.ndarray) -> Tensor:
        """Converts values from the layout of our files to that of the parameter's counterpart, on its device."""
        tensor = self.tensors[parameter]
        return torch.from_numpy(values).to(tensor.device).T.reshape(tensor.shape)


class _Layer(nn.Module):
    def __init__(self, network: Network, layer: Layer, tensors: dict[Parameter, nn.Parameter]) -> None:
        super().__init__()
        config, self.name = layer.config, layer.name
        self.edges = nn.ModuleList(_Edge(network, edge, tensors) for edge in layer.incoming)
        ranges = _slices(config)
        self.widths = {name: part.stop - part.start for name, part in ranges.items()}
        self.own_width = layer.frame.channels - sum(self.widths.values())
        stages: list[nn.Module] = []
        if config.one_hot:
            stages.append(_OneHot(layer.classes))
        elif layer.is_input and layer.stored_frames > 1:
            stages.append(_Formula(lambda x: x.reshape(-1, *layer.frame.channels_first)))
        elif (
            layer.frames > 1
            and not layer.is_input
            and layer.activation != "FRAME_SOFTMAX"
            and (layer.is_output or layer.has_softmax)
        ):
            raise ConvnetError(f"{layer.label}: a loss or softmax over frames has no counterpart in PyTorch here.")
        if config.batch_normalize:
            kind = _FrozenNorm if config.bn_frozen else nn.BatchNorm2d
            stages.append(norm := kind(layer.frame.channels, config.bn_epsilon, 1 - config.bn_f))
            # The running divisor of Toronto ConvNet's form includes the epsilon already.
            if config.bn_frozen and enum_name(config, "bn_form") == "ORIGINAL":
                norm.running_var -= config.bn_epsilon
            nn.init.constant_(norm.weight, config.init_gamma)
            by_role = {"gamma": norm.weight, "beta": norm.bias}
            tensors |= {p: by_role[p.role] for p in layer.parameters if not p.is_statistic}
        if not (layer.is_output and layer.activation in FOLDED_LOSSES):
            stages += _activation(layer)
        self.stages = nn.Sequential(*stages, *([nn.Dropout(config.dropprob)] if config.dropprob else []))

    def forward(self, states: dict[str, Tensor]) -> Tensor:
        return self.stages(self._sum(states) if len(self.edges) else states[self.name])

    def _sum(self, states: dict[str, Tensor]) -> Tensor:
        sums: dict[str, Tensor] = {}
        for edge in self.edges:
            y = edge(states[edge.source])
            sums[edge.dest_slice] = sums[edge.dest_slice] + y if edge.dest_slice in sums else y
        if list(sums) == [""]:
            return sums[""]
        parts = [(sums.get(name), width) for name, width in self.widths.items()] + [(None, self.own_width)]
        joined = torch.cat(
            [y.new_zeros(len(y), width, *y.shape[2:]) if part is None else part for part, width in parts if width], 1
        )
        return joined + sums[""] if "" in sums else joined


class _FrozenNorm(nn.BatchNorm2d):
    """Normalizes by statistics that keep their initial values."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class _Formula(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.forward = function


class _OneHot(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("classes", torch.arange(classes, dtype=torch.float32))

    def forward(self, indices: Tensor) -> Tensor:
        return (indices.reshape(-1, 1) == self.classes).to(self.classes.dtype)[:, :, None, None]


class _Edge(nn.Module):
    def __init__(self, network: Network, edge: Edge, tensors: dict[Parameter, nn.Parameter]) -> None:
        super().__init__()
        config, kind = edge.config, edge.kind
        self.source, self.dest_slice, self.is_blocked = config.source, config.dest_slice, config.block_backprop
        self.channels = _slices(network.layers[config.source].config).get(config.source_slice)
        self.operation: Function
        if not edge.op.is_per_frame:
            raise ConvnetError(f"{edge.label}: a window over frames has no counterpart in PyTorch here.")
        if isinstance(edge.op, Recurrent) and edge.parameters:
            self.operation = _Recurrent(edge, tensors)
        elif kind == "ADDER" and edge.parameters:
            self.operation = _Adder(edge, tensors)
        elif kind == "LOCAL":
            self.operation = _Local(edge, tensors)
        elif edge.parameters:
            self.operation = _Weighted(edge, tensors)
        elif kind in ("MAXPOOL", "AVERAGE_POOL"):
            self.operation = _pool(edge, is_max=kind == "MAXPOOL")
        elif kind == "RESPONSE_NORM":
            self.operation = _response_norm(edge)
        elif kind == "IDENTITY":
            self.operation = nn.Identity()
        else:
            raise ConvnetError(f"{edge.label}: {kind} has no counterpart in PyTorch here.")

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.channels is None else x[:, self.channels]
        return self.operation(x.detach() if self.is_blocked else x)


class _Weighted(nn.Module):
    def __init__(self, edge: Edge, tensors: dict[Parameter, nn.Parameter]) -> None:
        super().__init__()
        weight, bias = [*edge.parameters, None][:2]
        assert weight
        (filters, height, width, channels), kind = weight.shape, edge.kind
        is_shared = bias is not None and bias.size == filters
        is_by_frame = edge.op.y.frames > 1 and kind == "CONV_ONETOONE" and edge.op.x.shape == (1, 1, channels)
        self.is_flat = kind == "FC" or is_by_frame
        if bias and not is_shared and edge.op.y.frames > 1:
            raise ConvnetError(f"{edge.label}: a bias for each frame has no counterpart in PyTorch here.")
        self.pad: Function = nn.Identity()
        if self.is_flat:
            self.product = nn.Linear(height * width * channels, filters, is_shared)
        else:
            geometry = {}
            if kind == "CONVOLUTIONAL":
                window = window_of(edge.config, edge.op.x.shape)
                geometry = {"stride": window.stride, "padding": window.padding, "dilation": window.dilation}
                if ends := window.end_padding:
                    top, left = geometry.pop("padding")
                    self.pad = nn.ZeroPad2d((left, ends[1], top, ends[0]))
            groups = edge.config.groups
            self.product = nn.Conv2d(
                channels * groups, filters, (height, width), groups=groups, bias=is_shared, **geometry
            )
        self.bias = nn.Parameter(torch.zeros(filters, *bias.shape[1:3])) if bias and not is_shared else None
        tensors[weight] = self.product.weight
        if bias:
            tensors[bias] = self.product.bias if is_shared else self.bias

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x.flatten(1))[:, :, None, None] if self.is_flat else self.product(self.pad(x))
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _Recurrent(nn.Module):
    def __init__(self, edge: Edge, tensors: dict[Parameter, nn.Parameter]) -> None:
        super().__init__()
        config, self.frames = edge.config, edge.op.y.frames
        relu = functools.partial(nn.RNN, nonlinearity="relu")
        self.cells = {"LSTM": nn.LSTM, "GRU": nn.GRU, "RNN_TANH": nn.RNN, "RNN_RELU": relu}[edge.kind](
            edge.op.x.shape.size,
            edge.shape.channels // (1 + config.bidirectional),
            config.num_stacks,
            bias=not config.has_no_bias,
            batch_first=True,
            dropout=config.stack_dropprob,
            bidirectional=config.bidirectional,
        )
        tensors |= {parameter: getattr(self.cells, parameter.role + parameter.suffix) for parameter in edge.parameters}

    def forward(self, x: Tensor) -> Tensor:
        return self.cells(x.flatten(1).unflatten(0, (-1, self.frames)))[0].flatten(0, 1)[:, :, None, None]


class _Distances(torch.autograd.Function):
    """Computes minus the L1 distance of patches, (samples, 1, taps, positions), from filters, (filters, taps, 1).

    The gradients are AdderNet's: clipped for the patches, and for the filters scaled to the root mean square `rate`.
    """

    @staticmethod
    def forward(context: Any, patches: Tensor, filters: Tensor, rate: float) -> Tensor:
        context.save_for_backward(patches, filters)
        context.rate = rate
        return -(patches - filters).abs().sum(2)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        patches, filters = context.saved_tensors
        excess, dy = filters - patches, dy.unsqueeze(2)
        dw = -(dy * excess).sum((0, 3)).unsqueeze(2)
        if context.rate:
            dw = context.rate * math.sqrt(dw.numel()) * dw / dw.norm().clamp(min=1e-12)
        return (dy * excess.clamp(-1, 1)).sum(1, keepdim=True), dw, None


class _Adder(nn.Module):
    def __init__(self, edge: Edge, tensors: dict[Parameter, nn.Parameter]) -> None:
        super().__init__()
        self.window, self.shape, self.rate = (
            window_of(edge.config, edge.op.x.shape),
            edge.shape.channels_first,
            edge.config.adaptive_rate,
        )
        filters, *taps = edge.parameters[0].shape
        self.weight = nn.Parameter(torch.randn(filters, math.prod(taps), 1))
        self.bias = nn.Parameter(torch.rand(filters, 1, 1)) if edge.parameters[1:] else None
        tensors.update(zip(edge.parameters, (self.weight, self.bias), strict=False))

    def forward(self, x: Tensor) -> Tensor:
        y = _Distances.apply(_patches(x, self.window).unsqueeze(1), self.weight, self.rate).reshape(-1, *self.shape)
        return y if self.bias is None else y + self.bias


def _patches(x: Tensor, window: Window) -> Tensor:
    (top, left), (bottom, right) = window.padding, window.padding_after
    if not window.end_padding:
        return functional.unfold(x, window.size, padding=window.padding, stride=window.stride)
    return functional.unfold(functional.pad(x, (left, right, top, bottom)), window.size, stride=window.stride)


class _Local(nn.Module):
    def __init__(self, edge: Edge, tensors: dict[Parameter, nn.Parameter]) -> None:
        super().__init__()
        self.window, (height, width, filters) = window_of(edge.config, edge.op.x.shape), edge.shape
        self.shape, taps = (filters, height, width), edge.op.x.shape.channels * math.prod(self.window.size)
        self.weight = nn.Parameter(torch.randn(filters, height * width, taps) / taps**0.5)
        self.bias = nn.Parameter(torch.zeros(self.shape)) if edge.parameters[1:] else None
        tensors.update(zip(edge.parameters, (self.weight, self.bias), strict=False))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.einsum("ntp,fpt->nfp", _patches(x, self.window), self.weight).reshape(-1, *self.shape)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def _pool(edge: Edge, is_max: bool) -> Function:
    window, image, counts_padding = (
        window_of(edge.config, edge.op.x.shape),
        edge.op.x.shape[:2],
        edge.config.average_counts_padding,
    )
    size = tuple(given if given > 0 else whole for given, whole in zip(window.size, image, strict=True))
    stride, before, after = window.stride, window.padding, window.padding_after
    if not is_max and size == image and before == after == (0, 0):
        return nn.AdaptiveAvgPool2d(1)
    if before == after and all(2 * padding <= side for padding, side in zip(before, size, strict=True)):
        if is_max:
            return nn.MaxPool2d(size, stride, before, ceil_mode=window.ceil)
        return nn.AvgPool2d(size, stride, before, window.ceil, counts_padding)

    # PyTorch's pools take no other padding, so the image is padded to just what the windows cover.
    bottom, right = ((edge.shape[i] - 1) * stride[i] + size[i] - before[i] - image[i] for i in (0, 1))
    if is_max:
        return nn.Sequential(
            nn.ConstantPad2d((before[1], right, before[0], bottom), -math.inf), nn.MaxPool2d(size, stride)
        )

    def average(x: Tensor) -> Tensor:
        counted = functional.pad(
            x.new_ones(1, 1, *image), (before[1], after[1], before[0], after[0]), value=counts_padding
        )
        counted = functional.pad(counted, (0, right - after[1], 0, bottom - after[0]))
        padded = functional.pad(x, (before[1], right, before[0], bottom))
        return functional.avg_pool2d(padded, size, stride) / functional.avg_pool2d(counted, size, stride)

    return average


def _response_norm(edge: Edge) -> Function:
    config, channels = edge.config, edge.op.x.shape.channels
    size = int(np.float32(config.frac_of_filters_response_norm) * np.float32(channels))
    scale, power = config.add_scale, config.pow_scale

    def in_blocks(x: Tensor) -> Tensor:
        return torch.cat([part * (1 + scale * part.square().sum(1, True)) ** -power for part in x.split(size, 1)], 1)

    return in_blocks if config.response_norm_in_blocks else nn.LocalResponseNorm(size, scale * size, power)


def _activation(layer: Layer) -> list[nn.Module]:
    if layer.activation == "LINEAR":
        return []
    if layer.activation == "RECTIFIED_LINEAR":
        kinds = [edge.kind for edge in layer.incoming]
        return [nn.ReLU(inplace=layer.config.batch_normalize or len(kinds) > 1 or kinds == ["CONVOLUTIONAL"])]
    if layer.activation == "LEAKY_RELU":
        return [nn.LeakyReLU(layer.config.leaky_slope)]
    if layer.has_softmax:
        return [nn.Flatten(), nn.Softmax(1), nn.Unflatten(1, layer.frame.channels_first)]
    if layer.activation in DARKNET_ACTIVATIONS:
        return [_Formula(DARKNET_ACTIVATIONS[layer.activation])]
    return [ACTIVATIONS[layer.activation]()]


def _loss_of(layer: Layer) -> Callable[[Tensor, Tensor], Tensor]:
    loss, smoothing = enum_name(layer.config, "loss_function"), layer.config.label_smoothing
    # Our gradient skips an output's ReLU or logistic, so with another loss it is no function's true gradient.
    if loss != FOLDED_LOSSES.get(layer.activation, "SQUARED_ERROR") or layer.activation == "RECTIFIED_LINEAR":
        raise ConvnetError(f"{layer.label}: {loss} after {layer.activation} has no counterpart in PyTorch.")
    if loss == "SQUARED_ERROR":
        return lambda y, t: functional.mse_loss(y.flatten(1), t, reduction="sum") / (2 * len(t))
    if loss == "CROSS_ENTROPY_BINARY":
        return lambda x, t: (
            (functional.binary_cross_entropy_with_logits(x.flatten(1), t, reduction="none") * (t >= 0)).sum(1).mean()
        )
    labeled = layer.has_labels
    return lambda x, t: functional.cross_entropy(x.flatten(1), t.flatten() if labeled else t, label_smoothing=smoothing)


def _gradient_scale(network: Network, parameter: Parameter) -> float:
    if parameter.belongs_to_edge:
        is_adaptive = enum_name(edge := parameter.owner, "edge_type") == "ADDER" and edge.adaptive_rate
        return 1 if is_adaptive and parameter.role == "weight" else edge.scale_gradients
    shape = network.layers[parameter.owner.name].shape
    return 1 / (shape.height * shape.width) if enum_name(parameter.owner, "bn_form") == "ORIGINAL" else 1


def _slices(layer: schema.Layer) -> dict[str, slice]:
    ranges, start = {}, 0
    for part in sorted(layer.layer_slice, key=lambda part: part.name):
        ranges[part.name] = slice(start, start + part.num_channels)
        start += part.num_channels
    return ranges
