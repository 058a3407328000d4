"""Random networks with a batch of data, and their loss in float64. The rate is 1, with no momentum."""

import h5py
import numpy as np
import reference

from convnet.formats.pbtxt import schema

BATCH, SIDE, CLASSES = 6, 9, 5
KINDS = ["CONVOLUTIONAL", "CONV_ONETOONE", "MAXPOOL", "MAXPOOL", "AVERAGE_POOL", "RESPONSE_NORM"]
ACTIVATIONS = ["LINEAR", "LOGISTIC", "LEAKY_RELU", "RELU6", "TANH", "GELU", "SILU", *["RECTIFIED_LINEAR"] * 6]


def classic_model(rng, engine, path):
    """Each hidden layer sums one or two edges from any earlier layers that fit."""
    model = _start(rng, engine)
    shapes, kinds = {"input": (SIDE, 3)}, {"input": "CONVOLUTIONAL"}
    for number in range(6):
        name, source = f"hidden{number}", list(shapes)[-1 - rng.integers(min(len(shapes), 2))]
        kinds[name] = kind = rng.choice(KINDS) if number else "CONVOLUTIONAL"
        if kind == "MAXPOOL" and "CONV" not in kinds[source]:  # pools leave ties, which the original counts twice
            kinds[name] = kind = "CONVOLUTIONAL"
        stride = int(rng.integers(1, 3)) if kind in ("CONVOLUTIONAL", "MAXPOOL", "AVERAGE_POOL") else 1
        side, channels = shapes[source]
        shapes[name] = (side - 1) // stride + 1, int(rng.choice([5, 40])) if "CONV" in kind else channels
        edge = model.edge.add(source=source, dest=name, edge_type=str(kind), kernel_size=3, padding=1, stride=stride)
        edge.init_bias, edge.shared_bias = 0.1, bool(rng.integers(2))
        edge.add_scale, edge.pow_scale, edge.frac_of_filters_response_norm = 0.2, 0.75, 0.5
        others = [
            other for other, shape in shapes.items() if other not in (name, source) and shape[0] == shapes[name][0]
        ]
        if others and rng.random() < 0.6:
            model.edge.add(source=str(rng.choice(others)), dest=name, edge_type="CONV_ONETOONE", has_no_bias=True)
        model.layer.add(name=name, num_channels=shapes[name][1], activation=int(rng.choice([0, 1, 2, 2])))
    return _finish(model, rng, path)


def modern_model(rng, engine, path):
    """A chain of blocks with batch norm: residual, pooled, joined from slices, or grouped. Then a flat layer."""
    model = _start(rng, engine)

    def layer(channels, norm=True, **fields):
        fields = {"activation": str(rng.choice(ACTIVATIONS)), "init_gamma": 1.5, "leaky_slope": 0.2} | fields
        name = f"hidden{len(model.layer) - 1}"
        model.layer.add(name=name, num_channels=channels, batch_normalize=norm, bn_form="STANDARD", **fields)
        return name

    def conv(source, dest, size=3, **fields):
        fields = {"padding": size // 2, "has_no_bias": True} | fields
        model.edge.add(source=source, dest=dest, edge_type="CONVOLUTIONAL", kernel_size=size, **fields)
        return dest

    channels = int(rng.choice([6, 16, 40]))
    strides = iter([2])  # once only: in a tiny layer, one ReLU that rounding flips would swamp every gradient
    last = conv("input", layer(channels))
    for block in rng.permutation(["residual", "projected", "pooled", "joined", "grouped"])[:4]:
        if block in ("residual", "projected"):
            stride = next(strides, 1) if block == "projected" else 1
            body = conv(conv(last, layer(channels), stride=stride), layer(channels, activation="LINEAR"))
            skip = conv(last, layer(channels, activation="LINEAR"), 1, stride=stride) if block == "projected" else last
            last = layer(channels, False)
            for source in (body, skip):
                model.edge.add(source=source, dest=last, edge_type="IDENTITY")
        elif block == "pooled":
            last = conv(last, layer(channels, activation="RECTIFIED_LINEAR"))
            for stride in (next(strides, 1), 1)[: rng.integers(1, 3)]:  # a pool of a pool is full of ties
                window = {"kernel_size": 3, "stride": stride, "padding": 1, "first_maximum_only": True}
                source, last = last, layer(0, False, activation="LINEAR")
                model.edge.add(source=source, dest=last, edge_type="MAXPOOL", **window)
        elif block == "joined":
            slices = [{"name": "a", "num_channels": channels}, {"name": "b", "num_channels": 3}]
            side, joined = conv(last, layer(8), 1), layer(0, layer_slice=slices)
            model.edge.add(source=last, dest=joined, dest_slice="a", edge_type="IDENTITY")
            conv(side, joined, dest_slice="b")
            last = conv(joined, layer(channels), source_slice="b")
            model.edge.add(source=joined, source_slice="a", dest=last, edge_type="IDENTITY")
        else:
            last = conv(last, layer(channels), groups=int(rng.choice([2, channels])), dilation=2, padding=2)
    model.edge.add(source=last, dest=layer(11, activation="SILU"), has_no_bias=True)
    return _finish(model, rng, path)


def _start(rng, engine):
    precision = "TF32" if engine.tf32 else engine.dtype.name.upper()
    model = schema.Model(name="random", seed=int(rng.integers(99)), precision=precision)
    model.default_weight_optimizer.epsilon = model.default_bias_optimizer.epsilon = 1
    model.layer.add(name="input", num_channels=3, image_size_y=SIDE, image_size_x=SIDE)
    return model


def _finish(model, rng, path):
    model.layer.add(name="output", num_channels=CLASSES, activation="SOFTMAX")
    for loose in sorted({layer.name for layer in model.layer[:-1]} - {edge.source for edge in model.edge}):
        model.edge.add(source=loose, dest="output")
    with h5py.File(path, "w") as file:
        file["input"], file["output"] = rng.standard_normal((BATCH, 3 * SIDE * SIDE)), rng.integers(CLASSES, size=BATCH)
    model.train_dataset.batch_size = BATCH
    for name in ("input", "output"):
        model.train_dataset.data_config.add(layer_name=name, file_pattern=str(path), dataset_name=name)
    return model


def reference_loss(model, weights, path):
    with h5py.File(path) as file:
        x, labels = reference.unflat(file["input"][()], (BATCH, SIDE, SIDE, 3)), file["output"][()]
    states = reference_layers(model, weights, x)
    return -np.log(states["output"][np.arange(BATCH), 0, 0, labels]).mean()


def reference_layers(model, weights, x, is_training=True):
    """NHWC, by name. `weights` are laid out as in a checkpoint."""
    states = {"input": x}
    for layer in model.layer[1:]:
        sums = {}
        for edge in (edge for edge in model.edge if edge.dest == layer.name):
            x = states[edge.source + edge.source_slice]
            sums[edge.dest_slice] = sums.get(edge.dest_slice, 0) + _reference_edge(edge, x, weights)
        total = np.concatenate([sums[name] for name in sorted(sums)], 3)
        if layer.batch_normalize:
            gamma, beta = (weights[f"{layer.name}:{role}"].T for role in ("gamma", "beta"))
            standard = (
                reference.standardise(total, layer.bn_epsilon) if is_training else _as_before(layer, total, weights)
            )
            total = gamma * standard + beta
        states[layer.name] = rest = reference.activate(schema.enum_name(layer, "activation"), total, layer.leaky_slope)
        for part in layer.layer_slice:
            states[layer.name + part.name], rest = np.split(rest, [part.num_channels], 3)
    return states


def _as_before(layer, x, weights):
    centred = x - weights[f"{layer.name}:running_mean"].T
    if schema.enum_name(layer, "bn_form") == "ORIGINAL":
        return centred / weights[f"{layer.name}:running_deviation"].T
    return centred / np.sqrt(weights[f"{layer.name}:running_variance"].T + layer.bn_epsilon)


def _reference_edge(edge, x, weights):
    kind = schema.enum_name(edge, "edge_type")
    size, stride, padding, dilation = ((n, n) for n in (edge.kernel_size, edge.stride, edge.padding, edge.dilation))
    window = size, stride, padding, None, dilation
    if kind == "IDENTITY":
        return x
    if "POOL" in kind:
        return reference.pool(x, window, kind == "AVERAGE_POOL")
    if kind == "RESPONSE_NORM":
        return reference.response_norm(x, x.shape[3] // 2, edge.add_scale, edge.pow_scale, False)
    if kind != "CONVOLUTIONAL":
        window = (x.shape[1:3] if kind == "FC" else (1, 1), (1, 1), (0, 0))
    weight, bias = (weights.get(f"{edge.source}:{edge.dest}:{role}") for role in ("weight", "bias"))
    filters = reference.unflat(weight.T, (None, *window[0], x.shape[3] // edge.groups))
    groups = zip(np.split(x, edge.groups, 3), np.split(filters, edge.groups), strict=True)
    y = np.concatenate([reference.conv(*group, window) for group in groups], 3)
    return y if bias is None else y + (bias.T if bias.size == y.shape[3] else reference.unflat(bias.T, y.shape))
