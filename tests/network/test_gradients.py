"""Whole compiled steps on random graphs, against central differences of a float64 forward pass."""

import h5py
import numpy as np
import pytest
import reference
from engines import ENGINES

from convnet.config import schema
from convnet.initialization import initialize
from convnet.options import Options
from convnet.training.trainer import Trainer
from cudamat.runtime import memory_plan, program

BATCH, SIDE, CLASSES = 6, 7, 5
KINDS = ["CONVOLUTIONAL", "CONV_ONETOONE", "MAXPOOL", "MAXPOOL", "AVERAGE_POOL", "RESPONSE_NORM"]
SAME_SIZE = ((3, 3), (1, 1), (1, 1))
HALVING = ((3, 3), (2, 2), (1, 1))


def random_model(rng, engine, path):
    """Each hidden layer sums one or two edges from any earlier layers that fit. The rate is 1, with no momentum."""
    precision = "TF32" if engine.tf32 else engine.dtype.name.upper()
    model = schema.Model(name="random", seed=int(rng.integers(99)), precision=precision)
    model.default_weight_optimizer.epsilon = model.default_bias_optimizer.epsilon = 1
    model.layer.add(name="input", num_channels=3, image_size_y=SIDE, image_size_x=SIDE)
    shapes, kinds = {"input": (SIDE, 3)}, {"input": "CONVOLUTIONAL"}
    for number in range(6):
        name, source = f"hidden{number}", list(shapes)[-1 - rng.integers(min(len(shapes), 2))]
        kinds[name] = kind = rng.choice(KINDS) if number else "CONVOLUTIONAL"
        if kind == "MAXPOOL" and "CONV" not in kinds[source]:  # pools leave ties, where there is no true gradient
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
    model.layer.add(name="output", num_channels=CLASSES, activation="SOFTMAX")
    for loose in sorted(shapes.keys() - {edge.source for edge in model.edge}):
        model.edge.add(source=loose, dest="output")
    with h5py.File(path, "w") as file:
        file["input"], file["output"] = rng.standard_normal((BATCH, 3 * SIDE * SIDE)), rng.integers(CLASSES, size=BATCH)
    model.train_dataset.batch_size = BATCH
    for name in ("input", "output"):
        model.train_dataset.data_config.add(layer_name=name, file_pattern=str(path), dataset_name=name)
    return model


def reference_loss(model, weights, path):
    with h5py.File(path) as file:
        states, labels = {"input": reference.unflat(file["input"][()], (BATCH, SIDE, SIDE, 3))}, file["output"][()]
    for layer in model.layer[1:]:
        total = sum(
            reference_edge(edge, states[edge.source], weights) for edge in model.edge if edge.dest == layer.name
        )
        activations = [lambda x: x, reference.logistic, lambda x: np.maximum(x, 0), reference.softmax]
        states[layer.name] = activations[layer.activation](total)
    return -np.log(states["output"][np.arange(BATCH), 0, 0, labels]).mean()


def reference_edge(edge, x, weights):
    kind, window = schema.enum_name(edge, "edge_type"), HALVING if edge.stride == 2 else SAME_SIZE
    if "POOL" in kind:
        return reference.pool(x, window, kind == "AVERAGE_POOL")
    if kind == "RESPONSE_NORM":
        return reference.response_norm(x, x.shape[3] // 2, edge.add_scale, edge.pow_scale, False)
    if kind != "CONVOLUTIONAL":
        window = (x.shape[1:3] if kind == "FC" else (1, 1), (1, 1), (0, 0))
    weight, bias = (weights.get(f"{edge.source}:{edge.dest}:{role}") for role in ("weight", "bias"))
    y = reference.conv(x, reference.unflat(weight.T, (None, *window[0], x.shape[3])), window)
    return y if bias is None else y + (bias.T if bias.size == y.shape[3] else reference.unflat(bias.T, y.shape))


def one_step(model, device, fuse=True):
    """The weights before it, its loss, its gradients, and how many launches it has."""
    trainer = Trainer(model, device, options=Options(fuse=fuse))
    initialize(trainer.store, model.seed)
    before = {p.name: trainer.store.read(p).value.astype(float) for p in trainer.network.parameters}
    trainer.train(1)
    gradients = {p.name: trainer.store.read(p).velocity for p in trainer.network.parameters}
    return before, trainer.tallies[0].mean(1).loss, gradients, len(trainer.program.launches)


@pytest.fixture(autouse=True)
def small_buffers_share_memory_too(monkeypatch):
    monkeypatch.setattr(
        program, "plan_memory", lambda *arguments: memory_plan.plan_memory(*arguments, smallest_shared=0)
    )


for_training = pytest.mark.parametrize(
    "engine", [e for e in ENGINES if e.dtype.name != "float16"], indirect=True, ids=str
)


@for_training
@pytest.mark.parametrize("seed", range(8))
def test_loss_and_gradients(engine, tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "data.h5"
    model = random_model(rng, engine, path)
    weights, loss, gradients, _ = one_step(model, engine.device)
    # Rounding flips a few ReLUs and maxima, each of which moves the gradient by a whole term.
    tolerance = 0.15 if engine.dtype.itemsize == 2 else 0.05 if engine.tf32 else 2e-4
    assert loss == pytest.approx(reference_loss(model, weights, path), rel=tolerance / 10)
    for name, gradient in gradients.items():
        length = float(np.linalg.norm(gradient))
        for direction in (gradient / length, rng.standard_normal(gradient.shape)):
            ahead, behind = (
                reference_loss(model, weights | {name: weights[name] + h * direction}, path) for h in (1e-7, -1e-7)
            )
            assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2e-7, abs=2 * tolerance * length), (
                name
            )


@pytest.mark.parametrize("engine", [e for e in ENGINES if e.tier in ("", "fma")], indirect=True, ids=str)
@pytest.mark.parametrize("seed", range(8, 12))
def test_fusion_saves_launches_and_changes_no_result(engine, tmp_path, seed):
    model = random_model(np.random.default_rng(seed), engine, tmp_path / "data.h5")
    for layer in model.layer[:-1:2]:
        layer.dropprob = 0.5
    (_, loss, gradients, launches), (_, plain_loss, plain, plain_launches) = (
        one_step(model, engine.device, fuse) for fuse in (True, False)
    )
    tolerance = 0.15 if engine.dtype.itemsize == 2 else 1e-5
    assert launches < plain_launches
    assert loss == pytest.approx(plain_loss, rel=tolerance / 10)
    for name, gradient in gradients.items():
        assert np.linalg.norm(gradient - plain[name]) < tolerance * np.linalg.norm(plain[name]), name


@pytest.mark.parametrize("engine", [e for e in ENGINES if e.dtype.itemsize == 4 and not e.tf32], indirect=True, ids=str)
def test_the_backward_pass_drops_the_units_that_the_forward_pass_dropped(engine, tmp_path):
    """Masks depend on the seed and the step alone, so the loss of step 0 is a smooth function of the weights."""
    model = random_model(np.random.default_rng(1), engine, tmp_path / "data.h5")
    for number, layer in enumerate(model.layer[1:-1]):
        layer.dropprob, layer.activation = 0.3, number % 2
    for edge in model.edge:
        edge.edge_type = schema.Edge.AVERAGE_POOL if edge.edge_type == schema.Edge.MAXPOOL else edge.edge_type
    _, _, gradients, _ = one_step(model, engine.device)
    losses = []
    for shift in (0.02, -0.02):
        model.edge[0].init_bias = 0.1 + shift
        losses.append(one_step(model, engine.device)[1])
    assert gradients["input:hidden0:bias"].sum() == pytest.approx((losses[0] - losses[1]) / 0.04, rel=0.01)
