"""What the original's outputs do not show, through the commands, against a whole network in float64."""

import functools
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from awkward_models import CLASSES, CLIP, IMAGE, MODELS, SAME, layer, model_of
from google.protobuf import text_format
from project import read
from reference_network import ReferenceNetwork, channels_of, takes_labels
from scipy import stats

from convnet import parameters
from convnet.config import schema
from cudamat.runtime import memory_plan, program

BATCH, BATCHES = 6, 4
WAYS = {"fused": [], "unfused": ["--no-fuse"], "bfloat16": ["--precision", "bfloat16"]}
KINKS = "RECTIFIED_LINEAR|MAXPOOL|HINGE|max_act"  # rounding to 16 bits flips a few, each of which is a whole term


@pytest.fixture(params=WAYS)
def way(request, device_name, monkeypatch):
    """Unfused, small buffers are also treated as large ones are."""
    if request.param == "unfused":
        monkeypatch.setattr(parameters, "LARGE", 50)
        monkeypatch.setattr(program, "plan_memory", functools.partial(memory_plan.plan_memory, smallest_shared=0))
    if request.param == "bfloat16" and device_name == "cpu":
        pytest.skip("the CPU computes in float32")
    return request.param


def write(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def streams(path, names):
    return "".join(f'data_config {{ layer_name: "{n}" file_pattern: "{path}" dataset_name: "{n}" }}\n' for n in names)


def assert_close(actual, expected, tolerance, name):
    """Relative to the whole array's length."""
    assert actual.shape == expected.shape, name
    error, length = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
    assert error <= tolerance * length + 2e-7 * expected.size**0.5, name  # weights near 1 are rounded by so much


class Pair:
    """The product and the reference, with the same weights and data."""

    def __init__(self, project, device_name, layers, way="fused", batches=BATCHES):
        self._project, self._device_name, self._way = project, device_name, way
        rng, model, rows = np.random.default_rng(1), model_of(*layers), BATCH * batches
        self.reference = ReferenceNetwork(model, rng, self._noise, first_maximum_only=way == "bfloat16")
        self._tolerance = 2e-4 if way != "bfloat16" else 0.4 if re.search(KINKS, str(model)) else 0.08
        self.data, self._steps, self._batches = {}, 0, batches
        for first in self.reference.inputs:
            size = first.image_size_t * channels_of(first).stop * first.image_size_y * first.image_size_x
            self.data[first.name] = rng.standard_normal((rows, size), np.float32)
        states = self.reference.forward(self.data)
        for last in self.reference.outputs:
            shape = states[last.name].shape
            targets = rng.integers(shape[1], size=rows) if takes_labels(last) else rng.random(shape, np.float32)
            self.data[last.name] = targets
        self._start = {name: value.copy() for name, value in self.reference.weights.items()}
        write("start.h5", self._start)
        write("rows.h5", self.data)
        Path("net.pbtxt").write_text(f'pretrained_model: "start.h5"\n{text_format.MessageToString(model)}')
        Path("train.pbtxt").write_text(f"{streams('rows.h5', self.data)} batch_size: {BATCH}")

    def train_until(self, step):
        """Weights are compared by how far they have moved, which after one step is the gradient."""
        self._run("train", "net.pbtxt", "train.pbtxt", "--resume", "--max-iter", step, *WAYS[self._way])
        while self._steps < step:
            first = self._steps % self._batches * BATCH
            metrics = self.reference.step({name: x[first : first + BATCH] for name, x in self.data.items()})
            self._steps += 1
        saved = read(self._project.newest())
        assert {name for name in saved if re.search(":(weight|bias|gamma|beta|running_.*)$", name)} == set(self._start)
        for name, value in self.reference.weights.items():
            assert_close(saved[name] - self._start[name], value - self._start[name], self._tolerance, name)
        for name, optimizer in self.reference.optimizers.items():
            assert saved[f"{name}_step"] == step
            if optimizer.kind not in ("LBFGS", "ADAM"):
                assert_close(saved[f"{name}_gradient_history"], optimizer.v, self._tolerance, name)
        if self._way != "bfloat16":
            logged = np.loadtxt(self._project.newest("_train.log"), ndmin=2)[-1, 2:]
            np.testing.assert_allclose(np.sort(logged), sorted(metrics.values()), rtol=1e-3, equal_nan=False)

    def extract(self, *names):
        """By default every layer, from the newest checkpoint."""
        saved, inputs = read(self._project.newest()), [first.name for first in self.reference.inputs]
        for name, value in self.reference.weights.items():
            value[:] = saved[name]
        expected = self.reference.forward(self.data)
        features = "".join(f'feature {{ layer: "{name}" }}\n' for name in names or expected)
        source = f"input {{ {streams('rows.h5', inputs)} batch_size: {BATCH} }}"
        Path("features.pbtxt").write_text(f'output_file: "features.h5" {features} {source}')
        precision = WAYS[self._way] if self._way == "bfloat16" else []
        self._run("extract", self._project.newest(".pbtxt"), "--feature-config", "features.pbtxt", *precision)
        written = read("features.h5")
        for name in names or expected:
            assert_close(written[name], expected[name], 0.02 if precision else 1e-5, name)

    def _run(self, *arguments):
        return self._project.run(*arguments, device=self._device_name)

    def _noise(self, config, shape):
        is_input = config in self.reference.inputs
        return noise_of(self._project, self._device_name, config, shape, is_input, self._steps, self._way)


def noise_of(project, device_name, config, shape, is_input=False, step=0, way="fused"):
    """What dropout makes of ones in a layer of that name and shape. The gradient of an FC edge from it shows them."""
    cases, frames, channels, height, width = shape
    size = f"num_channels: {channels} image_size_t: {frames} image_size_y: {height} image_size_x: {width}"
    dropout = f"dropprob: {config.dropprob} gaussian_dropout: {config.gaussian_dropout}"
    first, second = (config.name, "copy") if is_input else ("ones", config.name)
    optimizer = f"epsilon: {cases} final_momentum: 0 l2_decay: 0 start_optimization_after: {step}"
    model = model_of(
        layer(first, f"{size} {dropout * is_input}"),
        layer(second, dropout * (not is_input), f"{first} IDENTITY"),
        layer("spy", f"num_channels: {cases} loss_function: SQUARED_ERROR",
              f"{second} FC has_no_bias: true initialization: CONSTANT init_wt: 0 weight_optimizer {{ {optimizer} }}"),
    )  # fmt: skip
    model.checkpoint_dir = folder = f"spy{len(list(Path().glob('spy*.h5')))}"
    write(f"{folder}.h5", {first: np.ones((cases, np.prod(shape[1:]))), "spy": np.eye(cases)})
    Path("spy.pbtxt").write_text(
        f"{model} train_dataset {{ {streams(f'{folder}.h5', [first, 'spy'])} batch_size: {cases} }}"
    )
    project.run("train", "spy.pbtxt", "--max-iter", step + 1, *WAYS[way], device=device_name)
    (path,) = Path(folder).glob("*.h5")
    return read(path)[f"{second}:spy:weight"].T.reshape(shape).astype(float)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_steps_and_features(project, device_name, way, name):
    pair = Pair(project, device_name, MODELS[name], way)
    pair.train_until(1)
    pair.train_until(5)
    pair.extract()


def test_a_layer_needs_a_tied_edge_but_not_its_owner(project, device_name):
    pair = Pair(project, device_name, MODELS["tied"])
    pair.train_until(1)
    pair.extract("a")


@pytest.mark.parametrize(
    "dropout", ["", "gaussian_dropout: true", "gaussian_dropout: true max_act_gaussian_dropout: 0.7"]
)
def test_dropout_on_an_input_and_under_each_activation(project, device_name, way, dropout):
    fields = f"num_channels: 3 dropprob: 0.4 {dropout}"
    activations = ["LINEAR", "RECTIFIED_LINEAR", "LOGISTIC", "GELU"]
    layers = [layer("in", f"{IMAGE} dropprob: 0.3 {dropout}")]
    for name in activations:
        layers.append(layer(name, f"{fields} activation: {name}", f"in {SAME}"))
        layers.append(
            layer(f"{name}_bn", f"{fields} activation: {name} batch_normalize: true", f"in {SAME} has_no_bias: true")
        )
    layers.append(layer("sum", "", *(f"{name}{end} IDENTITY" for name in activations for end in ("", "_bn"))))
    pair = Pair(project, device_name, [*layers, layer("out", CLASSES, "sum FC")], way)
    pair.train_until(1)
    pair.extract()


def with_optimizers(*weights, bias=""):
    """One for the weights of each edge, and one for the first one's bias."""
    own = [f"weight_optimizer {{ {fields} }}" for fields in weights]
    biased = f"bias_optimizer {{ {bias} }}"
    return [
        layer("in", IMAGE),
        layer("a", "num_channels: 3 activation: TANH", f"in {SAME} stride: 3 {own[0]} {biased}"),
        layer("b", "num_channels: 7 activation: TANH", f"a FC {own[1]}"),
        layer("out", CLASSES, f"b FC {own[2]}"),
    ]


@pytest.mark.parametrize(
    "optimizer",
    [
        "gradient_clip: 0.1 start_optimization_after: 2",
        "nesterov_momentum: true weight_norm_limit: 1",
        "optimizer_type: ADAGRAD_SGD adagrad_delta: 0.1",
        "optimizer_type: ADAM adam_epsilon: 0.01",
    ],
)
def test_shared_priors_over_outputs_and_over_inputs(project, device_name, way, rng, optimizer):
    priors = []
    for units in (3, 18, 7):  # the filters; an image's units; a flat layer's
        np.savetxt(f"{units}.txt", rng.choice([0, 2, 7], units), "%d")
        priors.append(
            f'{optimizer} l2_decay: 0.5 shared_prior: true shared_prior_cost: 0.3 shared_prior_file: "{units}.txt"'
        )
    Pair(project, device_name, with_optimizers(*priors, bias=priors[0]), way).train_until(6)


def test_rmsprop_applies_nesterovs_momentum_once(project, device_name, way):
    optimizer = "optimizer_type: RMSPROP_SGD rms_prop_factor: 0.6 nesterov_momentum: true"
    ramp = f"{optimizer} initial_momentum: 0.2 final_momentum: 0.9 momentum_transition_timescale: 3"
    pair = Pair(
        project, device_name, with_optimizers(optimizer, ramp, f"{ramp} start_optimization_after: 2", bias=ramp), way
    )
    pair.train_until(3)
    pair.train_until(6)


@pytest.mark.parametrize("batches", [1, BATCHES])
def test_lbfgs(project, device_name, way, batches):
    """On changing batches, some pairs curve the wrong way."""
    lbfgs = "optimizer_type: LBFGS epsilon: 0.2 l2_decay: 0.1 gradient_clip: 0.001 lbfgs_memory:"
    layers = with_optimizers(
        f"{lbfgs} 1 weight_norm_limit: 1 nesterov_momentum: true",
        f"{lbfgs} 3 epsilon_decay: INVERSE_T epsilon_decay_timescale: 2",
        f"{lbfgs} 20 start_optimization_after: 2 weight_norm_constraint: 0.9",
        bias=f"{lbfgs} 2",
    )
    pair = Pair(project, device_name, layers, way, batches)
    pair.train_until(3)
    if way != "bfloat16":  # later pairs are differences of gradients, which rounding swamps
        pair.train_until(9)
        assert batches == 1 or sum(optimizer.passed_over for optimizer in pair.reference.optimizers.values())


def test_gaussian_dropout_is_normal_and_new_for_each_unit_step_and_layer(project, device_name):
    def noise(name, step):
        config = schema.Layer(name=name, dropprob=0.4, gaussian_dropout=True)
        return (noise_of(project, device_name, config, (BATCH, 2, 5, 19, 17), step=step) - 1) / 0.4

    first = noise("a", 0)
    assert stats.kstest(first.ravel(), "norm").pvalue > 1e-4
    assert abs(first).max() > 3.3
    for other in (noise("a", 1), noise("b", 0), *(np.roll(first, 1, axis) for axis in range(5))):
        for power in (1, 2):
            assert abs(np.corrcoef(first.ravel() ** power, other.ravel() ** power)[0, 1]) < 0.04


# Each has the rows of its stored matrix, and the filters times the kernel's area.
STARTED = {
    "FC": (420, 40),
    "CONVOLUTIONAL kernel_size: 3 kernel_size_t: 2": (54, 720),
    "CONV_ONETOONE": (3, 40),
    "LOCAL kernel_size: 3": (405, 360),
}


def initial_weights(project, device_name, fields):
    """Of each edge in STARTED, as a run with no rate saves them."""
    layers = [layer("clip", CLIP), layer("image", IMAGE)]
    for number, kind in enumerate(STARTED):
        edge = f"{'image' if 'LOCAL' in kind else 'clip'} {kind} {fields} init_wt: 0.7 init_bias: 0.25"
        layers.append(layer(f"a{number}", "num_channels: 40", edge))
    model = model_of(*layers, layer("out", CLASSES, *(f"a{n} FC block_backprop: true" for n in range(len(STARTED)))))
    model.default_weight_optimizer.epsilon = model.default_bias_optimizer.epsilon = 0
    write("rows.h5", {"clip": np.ones((BATCH, 420)), "image": np.ones((BATCH, 105)), "out": np.zeros(BATCH)})
    Path("net.pbtxt").write_text(str(model))
    Path("train.pbtxt").write_text(f"{streams('rows.h5', ['clip', 'image', 'out'])} batch_size: {BATCH}")
    project.run("train", "net.pbtxt", "train.pbtxt", "--max-iter", 1, device=device_name)
    saved, names = read(project.newest()), [f"{edge.source}:{edge.dest}" for edge in model.edge[: len(STARTED)]]
    assert all((saved[f"{name}:bias"] == 0.25).all() for name in names)
    return [saved[f"{name}:weight"] for name in names]


@pytest.mark.parametrize(
    ("kind", "variance"),
    [
        ("DENSE_GAUSSIAN", lambda rows, fan_out: 1),
        ("DENSE_GAUSSIAN_SQRT_FAN_IN", lambda rows, fan_out: 1 / rows),
        ("DENSE_UNIFORM", lambda rows, fan_out: 1 / 3),
        ("DENSE_UNIFORM_SQRT_FAN_IN", lambda rows, fan_out: 1 / rows),
        ("KAIMING_NORMAL", lambda rows, fan_out: 2 / rows),
        ("KAIMING_UNIFORM", lambda rows, fan_out: 2 / rows),
        ("KAIMING_NORMAL_FAN_OUT", lambda rows, fan_out: 2 / fan_out),
    ],
)
def test_dense_initialisations(project, device_name, kind, variance):
    weights = initial_weights(project, device_name, f"initialization: {kind}")
    unit = stats.uniform(-(3**0.5), 12**0.5) if "UNIFORM" in kind else stats.norm()
    for weight, (rows, fan_out) in zip(weights, STARTED.values(), strict=True):
        assert weight.shape == (rows, 40)
        assert stats.kstest(weight.ravel() / (0.7 * variance(rows, fan_out) ** 0.5), unit.cdf).pvalue > 1e-4


def test_constant_initialisation(project, device_name):
    assert all((w == np.float32(0.7)).all() for w in initial_weights(project, device_name, "initialization: CONSTANT"))


def test_sparse_initialisation_gives_each_unit_fifteen_weights(project, device_name):
    *weights, local = initial_weights(project, device_name, "initialization: SPARSE_GAUSSIAN")
    by_position = local.reshape(15, 27, 40).transpose(1, 0, 2).reshape(27, -1)  # each has units of its own
    for weight in (*weights, by_position):
        assert ((weight != 0).sum(0) == min(15, len(weight))).all()
        assert stats.kstest(weight[weight != 0] / 0.7, "norm").pvalue > 1e-4
        assert stats.chisquare((weight != 0).sum(1)).pvalue > 1e-4
