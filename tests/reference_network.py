"""A whole network in float64, from the format's rules and in the layouts of files. It shares only the schema."""

from collections import Counter, defaultdict
from itertools import product

import numpy as np
import reference
import reference_edges
import reference_recurrent
from reference_optimizer import Optimizer
from reference_recurrent import GATES

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import enum_name

WEIGHTED = ("FC", "CONVOLUTIONAL", "LOCAL", "CONV_ONETOONE", "ADDER")
INITIAL_STATE_TYPES, FINAL_STATE_TYPES = ("INITIAL_STATE", "INITIAL_CELL"), ("FINAL_STATE", "FINAL_CELL")
PASSED_OVER = ("LINEAR", "LOGISTIC", "RECTIFIED_LINEAR", "SOFTMAX", "FRAME_SOFTMAX")
OVER_A_CHANNEL = {"axis": (0, 1, 3, 4), "keepdims": True}


def name_of(edge):
    return ":".join(
        "_".join(filter(None, end)) for end in ((edge.source, edge.source_slice), (edge.dest, edge.dest_slice))
    )


def channels_of(layer, name=""):
    """Of a slice, or of all that the layer declares."""
    first = sum(part.num_channels for part in layer.layer_slice if name and part.name.encode() < name.encode())
    count = sum(part.num_channels for part in layer.layer_slice if name in ("", part.name))
    return slice(first, first + count + (0 if name else layer.num_channels) or None)


def within(limit, norm):
    return min(limit / norm, 1) if limit > 0 and norm else 1


def takes_labels(layer):
    return enum_name(layer, "activation") == "SOFTMAX" or "HINGE" in enum_name(layer, "loss_function")


class ReferenceNetwork:
    """The model lists each layer after its sources. Weights are drawn when they are first needed.

    `noise(layer, shape)` gives what dropout multiplies a layer by, in the step under way.
    """

    def __init__(self, model, rng, noise=None, first_maximum_only=False, recur=reference_recurrent.in_numpy):
        self._recur_with, self._adaptive_rates = recur, {}
        self.model, self._rng, self._noise, self._first_only = model, rng, noise, first_maximum_only
        self.weights, self.optimizers, self.states, self.sums = {}, {}, {}, {}
        self._layers = {layer.name: layer for layer in model.layer}
        self.inputs = [layer for layer in model.layer if all(edge.dest != layer.name for edge in model.edge)]
        self.outputs = [layer for layer in model.layer if all(edge.source != layer.name for edge in model.edge)]

    def forward(self, rows, training=False):
        self._training, self._tape, self._finals = training, [], {}
        self._gradients = defaultdict(float)  # of parameters, and of layers' states and sums
        for layer in self.model.layer:
            if layer.one_hot:
                x = np.equal.outer(rows[layer.name], np.arange(layer.num_channels)).astype(float)[..., None, None]
            elif layer in self.inputs:
                sizes = layer.image_size_t, channels_of(layer).stop, layer.image_size_y, layer.image_size_x
                x = rows[layer.name].astype(float).reshape(-1, *sizes)
            else:
                x = self._sum_edges(layer)
            self.sums[layer.name] = x = self._normalise(layer, x) if layer.batch_normalize else x
            self.states[layer.name] = self._activate(layer, x)
        return {name: x.reshape(len(x), -1) for name, x in self.states.items()}

    def step(self, rows):
        """Returns each output's metric."""
        for optimizer in self.optimizers.values():
            optimizer.look_ahead()
        self.forward(rows, training=True)
        metrics = {layer.name: self.score(layer, rows[layer.name]) for layer in self.outputs}
        for backward in reversed(self._tape):
            backward()
        gradients = {name: self._scaled_gradient(name) for name in self.optimizers}
        self.joint_norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        for name, optimizer in self.optimizers.items():
            optimizer.step(gradients[name] * within(self.model.max_gradient_norm, self.joint_norm))
        return metrics

    def _scaled_gradient(self, name):
        g = self._gradients[name] + np.zeros_like(self.weights[name])
        if rate := self._adaptive_rates.get(name):
            g = rate * g.size**0.5 * g / max(np.linalg.norm(g), 1e-12)
        return g * within(self.optimizers[name].config.max_gradient_norm, np.linalg.norm(g))

    def _parameter(self, name, shape, owner=None, centre=0.0, spread=0.2):
        """With an `owner`, it learns."""
        if name not in self.weights:
            self.weights[name] = self._rng.normal(centre, spread, shape).astype(np.float32).astype(float)
            if owner:
                role, config = name.rsplit(":", 1)[1].split("_")[0], schema.Optimizer()
                is_scale = role in ("weight", "gamma")
                config.MergeFrom(self.model.default_weight_optimizer if is_scale else self.model.default_bias_optimizer)
                config.MergeFrom(getattr(owner, f"{role}_optimizer"))
                self.optimizers[name] = Optimizer(config, self.weights[name])
        assert self.weights[name].shape == shape
        return self.weights[name]

    def _sum_edges(self, layer):
        total = None
        for edge in (edge for edge in self.model.edge if edge.dest == layer.name):
            if enum_name(edge, "edge_type") in (*INITIAL_STATE_TYPES, "LENGTHS"):
                continue
            y, channels = self._follow(edge), channels_of(layer, edge.dest_slice)
            if total is None:
                total = np.zeros((*y.shape[:2], channels_of(layer).stop or y.shape[2], *y.shape[3:]))
            total[:, :, channels] += y
        return total

    def _follow(self, edge):
        owner, kind = edge, enum_name(edge, "edge_type")
        while owner.tied_to:
            alike = (other for other in self.model.edge if other.edge_type == edge.edge_type)
            (owner,) = (other for other in alike if name_of(other) == owner.tied_to)
        x, add_gradient = self._read(edge)
        given = channels_of(self._layers[edge.dest], edge.dest_slice)
        if kind in (*WEIGHTED, *GATES):
            y, backward = (self._recur if kind in GATES else self._weigh)(
                kind, edge, owner, x, given.stop - given.start
            )
        else:
            y, backward = reference_edges.unweighted(
                "IDENTITY" if kind in FINAL_STATE_TYPES else kind, owner, x, self._first_only
            )
        if not edge.block_backprop:
            self._tape.append(lambda: add_gradient(backward(self._gradients[edge.dest, "sum"][:, :, given])))
        return y

    def _read(self, edge):
        """What an edge takes from its source, and the function that takes the gradient of that."""
        is_final = (kind := enum_name(edge, "edge_type")) in FINAL_STATE_TYPES
        source = self._finals[edge.source][FINAL_STATE_TYPES.index(kind)] if is_final else self.states[edge.source]
        taken = slice(None) if is_final else channels_of(self._layers[edge.source], edge.source_slice)

        def add_gradient(gradient):
            dx = np.zeros_like(source)
            dx[:, :, taken] = 0 if edge.block_backprop else gradient
            self._gradients[edge.source, kind if is_final else "state"] += dx

        return source[:, :, taken], add_gradient

    def _saved_as(self, owner):
        saved = (e for e in self.model.edge if enum_name(e, "edge_type") in (*WEIGHTED, *GATES) and not e.tied_to)
        collides = Counter((e.source, e.dest) for e in saved)[owner.source, owner.dest] > 1
        return name_of(owner) if collides else f"{owner.source}:{owner.dest}"

    def _recur(self, kind, edge, owner, x, channels):
        name, learner, weights = self._saved_as(owner), None if owner.block_backprop else owner, {}
        (cases, steps), hidden = x.shape[:2], channels // (1 + owner.bidirectional)
        for stack, way in product(range(owner.num_stacks), ("", "_reverse")[: 1 + owner.bidirectional]):
            for of, width in (("ih", channels if stack else x[0, 0].size), ("hh", hidden)):
                end, gates = f"_{of}_l{stack}{way}", GATES[kind] * hidden
                weight = self._parameter(f"{name}:weight{end}", (width, gates), learner, spread=0.8 * width**-0.5)
                weights[f"weight{end}"] = weight.T
                if not owner.has_no_bias:
                    weights[f"bias{end}"] = self._parameter(f"{name}:bias{end}", (gates, 1), learner)[:, 0]
        beside = {enum_name(e, "edge_type"): self._read(e) for e in self.model.edge if e.dest == edge.dest}
        state_shape = cases, 1, owner.num_stacks * channels, 1, 1

        def stacked(states):
            return np.stack([s + np.zeros(state_shape) for s in states]).reshape(2, cases, -1, hidden).swapaxes(1, 2)

        def flat(states):
            return states.swapaxes(1, 2).reshape(2, *state_shape)

        initial = stacked(beside[of][0] if of in beside else 0 for of in INITIAL_STATE_TYPES)
        lengths = beside["LENGTHS"][0].ravel().astype(int) if "LENGTHS" in beside else np.full(cases, steps)
        dropped = range(1, owner.num_stacks) if self._training and edge.stack_dropprob else ()
        masks = [self._noise(edge, (cases, steps, channels), stack) for stack in dropped]
        y, final, backward = self._recur_with(kind, x.reshape(cases, steps, -1), initial, lengths, weights, masks)
        self._finals[edge.dest] = flat(final)

        def pass_back(dy):
            of_final = stacked(self._gradients[edge.dest, of] for of in FINAL_STATE_TYPES)
            dx, of_initial, gradients = backward(dy.reshape(y.shape), of_final)
            for own, gradient in gradients.items():
                columns = gradient.T if gradient.ndim == 2 else gradient[:, None]
                self._gradients[f"{name}:{own}"] += edge.scale_gradients / cases * columns
            for of, gradient in zip(INITIAL_STATE_TYPES, flat(of_initial), strict=True):
                if of in beside:
                    beside[of][1](gradient)
            return dx.reshape(x.shape)

        return y[..., None, None], pass_back

    def _weigh(self, kind, edge, owner, x, filters):
        name, learner, is_adder = self._saved_as(owner), None if owner.block_backprop else owner, kind == "ADDER"
        self._adaptive_rates[f"{name}:weight"] = owner.adaptive_rate * is_adder

        def weight_of(shape, fan_in):
            return self._parameter(f"{name}:weight", shape, learner, spread=1 if is_adder else fan_in**-0.5)

        y, backward = reference_edges.weighted(kind, owner, x, filters, weight_of)
        is_shared = kind == "CONV_ONETOONE" or (kind in ("CONVOLUTIONAL", "ADDER") and owner.shared_bias)
        if not owner.has_no_bias and (is_shared or not is_adder):
            shape = (filters, 1, 1) if is_shared else y.shape[1:]
            y = y + self._parameter(f"{name}:bias", (np.prod(shape), 1), learner).reshape(shape)

        def pass_back(dy):
            dx, dw = backward(dy)
            scale = edge.scale_gradients / len(x)
            self._gradients[f"{name}:weight"] += scale * dw
            self._gradients[f"{name}:bias"] += scale * dy.sum((0, 1, 3, 4) if is_shared else 0).reshape(-1, 1)
            return dx

        return y, pass_back

    def _normalise(self, layer, x):
        is_standard, count = enum_name(layer, "bn_form") == "STANDARD", x[:, :, 0].size
        learner = None if layer.bn_frozen else layer
        gamma, beta, mean, spread = (
            self._parameter(f"{layer.name}:{role}", (x.shape[2], 1), owner, centre, 0.1)[..., None]
            for role, owner, centre in (
                ("gamma", learner, 1), ("beta", learner, 0), ("running_mean", None, 0),
                ("running_variance" if is_standard else "running_deviation", None, 1),
            )
        )  # fmt: skip
        if layer.bn_frozen or not self._training:
            slope, key = gamma / (np.sqrt(spread + layer.bn_epsilon) if is_standard else spread), (layer.name, "sum")
            if self._training:
                self._tape.append(lambda: self._gradients.update({key: slope * self._gradients[key]}))
            return slope * (x - mean) + beta
        mu, sigma = x.mean(**OVER_A_CHANNEL), np.sqrt(x.var(**OVER_A_CHANNEL) + layer.bn_epsilon)
        for running, now in ((mean, mu), (spread, x.var(**OVER_A_CHANNEL, ddof=1) if is_standard else sigma)):
            running += (1 - layer.bn_f) * (now[0, 0] - running)
        standard = (x - mu) / sigma

        def pass_back():
            dy = self._gradients[layer.name, "sum"]
            d_gamma, d_beta = (dy * standard).mean(**OVER_A_CHANNEL), dy.mean(**OVER_A_CHANNEL)
            scale = count / len(x) if is_standard else 1
            self._gradients[f"{layer.name}:gamma"] = scale * d_gamma.reshape(-1, 1)
            self._gradients[f"{layer.name}:beta"] = scale * d_beta.reshape(-1, 1)
            self._gradients[layer.name, "sum"] = gamma / sigma * (dy - d_beta - standard * d_gamma)

        self._tape.append(pass_back)
        return gamma * standard + beta

    def _activate(self, layer, x):
        kind = "LINEAR" if layer in self.inputs else enum_name(layer, "activation")
        if kind == "SOFTMAX":
            y, slope = reference.softmax(x.reshape(len(x), 1, 1, -1)).reshape(x.shape), 0
        elif kind == "FRAME_SOFTMAX":
            y, slope = reference.softmax(x.reshape(-1, 1, 1, x[0, 0].size)).reshape(x.shape), 0
        else:
            y, above, below = (reference.activate(kind, x + h, layer.leaky_slope) for h in (0, 1e-7, -1e-7))
            slope = x > 0 if kind == "RECTIFIED_LINEAR" else (above - below) / 2e-7
        if self._training and layer.dropprob:
            noise = self._noise(layer, x.shape)
            y, slope = y * noise, slope * noise
            if layer.gaussian_dropout and (most := layer.max_act_gaussian_dropout) > 0:
                y, slope = np.clip(y, -most, most), slope * (abs(y) < most)
        if layer in self.outputs and kind in PASSED_OVER:
            slope = 1

        def pass_back():
            self._gradients[layer.name, "sum"] = self._gradients[layer.name, "state"] * slope + np.zeros_like(x)

        self._tape.append(pass_back)
        return y

    def score(self, layer, targets):
        state, loss = self.states[layer.name], enum_name(layer, "loss_function")
        y = state.reshape(len(state), -1)
        if enum_name(layer, "activation") == "FRAME_SOFTMAX":
            return self._score_frames(layer, targets)
        if takes_labels(layer):
            is_label = np.arange(y.shape[1]) == targets[:, None]
            scores = self.sums[layer.name].reshape(y.shape) if enum_name(layer, "activation") == "SOFTMAX" else y
            margin = layer.hinge_margin if layer.HasField("hinge_margin") else 1
            excess = np.maximum(margin + scores - scores[is_label][:, None], 0) * ~is_label
            values = {
                "CLASSIFICATION_MULTINOMIAL": y.argmax(1) == targets,
                "HINGE_LINEAR": excess.sum(1),
                "HINGE_QUADRATIC": (excess**2).sum(1) / 2,
            }
            pushes = excess > 0 if loss == "HINGE_LINEAR" else excess
            gradient = pushes - is_label * pushes.sum(1, keepdims=True) if "HINGE" in loss else y - is_label
            metric = values[enum_name(layer, "performance_metric")]
        else:
            assert loss == "SQUARED_ERROR"
            gradient, metric = y - targets, ((y - targets) ** 2).sum(1) / 2
        self._gradients[layer.name, "state"] = layer.loss_function_weight * gradient.reshape(state.shape)
        return metric.mean()

    def _score_frames(self, layer, targets):
        """The gradient is that of the mean over all frames, and the metric a mean over those that count."""
        state, counts = self.states[layer.name], targets >= 0
        y = state.reshape(*targets.shape, -1)
        is_label = np.equal.outer(targets, np.arange(y.shape[2]))
        wanted = (1 - layer.label_smoothing) * is_label + layer.label_smoothing / y.shape[2]
        gradient = (y - wanted) * counts[..., None] / targets.shape[1]
        self._gradients[layer.name, "state"] = layer.loss_function_weight * gradient.reshape(state.shape)
        if enum_name(layer, "performance_metric") == "CROSS_ENTROPY_MULTINOMIAL":
            return -(wanted * np.log(y)).sum(2)[counts].mean()
        return ((y > (y * is_label).sum(2, keepdims=True)).sum(2) < layer.top_k)[counts].mean()
