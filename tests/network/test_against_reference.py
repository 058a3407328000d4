"""What the original's outputs do not show, through the commands, against a whole network in float64."""

from pathlib import Path

import numpy as np
import pytest
from awkward_models import CLASSES, CLIP, IMAGE, MODELS, SAME, layer, model_of
from pairs import BATCH, BATCHES, Pair, noise_of, streams, write
from project import read
from scipy import stats

from convnet.formats.pbtxt import schema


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
    if not way.endswith("16"):  # later pairs are differences of gradients, which rounding swamps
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
    """Of each edge in STARTED, as a run that has yet to update them saves them."""
    layers = [layer("clip", CLIP), layer("image", IMAGE)]
    for number, kind in enumerate(STARTED):
        edge = f"{'image' if 'LOCAL' in kind else 'clip'} {kind} {fields} init_wt: 0.7 init_bias: 0.25"
        layers.append(layer(f"a{number}", "num_channels: 40", edge))
    model = model_of(*layers, layer("out", CLASSES, *(f"a{n} FC block_backprop: true" for n in range(len(STARTED)))))
    model.default_weight_optimizer.start_optimization_after = model.default_bias_optimizer.start_optimization_after = 9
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
