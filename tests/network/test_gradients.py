"""Whole compiled steps on random graphs, against central differences of a float64 forward pass."""

import numpy as np
import pytest
from engines import ENGINES
from random_models import classic_model, modern_model, reference_loss

from convnet.compiler.options import Options
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.ir import stores
from convnet.training.trainer import Trainer
from cudamat.runtime import memory_plan, program


def one_step(model, device, fuse=True):
    """The weights before it, its loss, its gradients, and how many launches it has."""
    trainer = Trainer(model, device, options=Options(fuse=fuse, deterministic=True))
    initialize(trainer.store, model)
    before = {p.name: trainer.store.read(p).value.astype(float) for p in trainer.network.parameters}
    trainer.train(1)
    gradients = {p.name: trainer.store.read(p).velocity for p in trainer.network.parameters if p.learns}
    return before, trainer.accumulators[0].mean().loss, gradients, len(trainer.program.launches)


def lengths_of(gradients):
    """With a floor, as a shift just before a batch norm has no gradient but rounding."""
    lengths = {name: float(np.linalg.norm(gradient)) for name, gradient in gradients.items()}
    return {name: max(length, max(lengths.values()) / 1000) for name, length in lengths.items()}


@pytest.fixture(autouse=True)
def small_buffers_are_treated_as_large(monkeypatch):
    monkeypatch.setattr(stores, "LARGE", 1000)
    monkeypatch.setattr(
        program, "plan_memory", lambda *arguments: memory_plan.plan_memory(*arguments, smallest_shared=0)
    )


# Batch norm over so few values magnifies bfloat16's rounding. Float16 takes the same paths, and rounds less.
CASES = [(classic_model, e) for e in ENGINES if e.dtype.name != "float16"]
CASES += [(modern_model, e) for e in ENGINES if e.dtype.name != "bfloat16"]
each_kind = pytest.mark.parametrize(
    ("random_model", "engine"), CASES, indirect=["engine"], ids=[f"{kind.__name__}-{e}" for kind, e in CASES]
)


@each_kind
@pytest.mark.parametrize("seed", range(6))
def test_loss_and_gradients(engine, tmp_path, random_model, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "data.h5"
    model = random_model(rng, engine, path)
    weights, loss, gradients, _ = one_step(model, engine.device)
    # Rounding flips a few ReLUs and maxima, each of which moves the gradient by a whole term.
    tolerance = 0.15 if engine.dtype.itemsize == 2 else 0.1 if engine.tf32 else 2e-4
    assert loss == pytest.approx(reference_loss(model, weights, path), rel=tolerance / 10)
    for name, length in lengths_of(gradients).items():
        gradient = gradients[name]
        for direction in (gradient / length, rng.standard_normal(gradient.shape)):
            ahead, behind = (
                reference_loss(model, weights | {name: weights[name] + h * direction}, path) for h in (1e-7, -1e-7)
            )
            assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2e-7, abs=2 * tolerance * length), (
                name
            )


@each_kind
@pytest.mark.parametrize("seed", range(3))
def test_fusion_saves_launches_and_changes_no_result(engine, tmp_path, random_model, seed):
    model = random_model(np.random.default_rng(seed), engine, tmp_path / "data.h5")
    for layer in model.layer[:-1:2]:
        layer.dropprob = 0.5
    (_, loss, gradients, launches), (_, plain_loss, plain, plain_launches) = (
        one_step(model, engine.device, fuse) for fuse in (True, False)
    )
    tolerance = 0.15 if engine.dtype.itemsize == 2 else 0.05 if engine.tf32 else 1e-4
    assert launches < plain_launches
    assert loss == pytest.approx(plain_loss, rel=tolerance / 10)
    for name, length in lengths_of(plain).items():
        assert np.linalg.norm(gradients[name] - plain[name]) < tolerance * length, name


@pytest.mark.parametrize("engine", [e for e in ENGINES if e.dtype.itemsize == 4 and not e.tf32], indirect=True, ids=str)
def test_the_backward_pass_drops_the_units_that_the_forward_pass_dropped(engine, tmp_path):
    """Masks depend on the seed and the step alone, so the loss of step 0 is a smooth function of the weights."""
    model = classic_model(np.random.default_rng(1), engine, tmp_path / "data.h5")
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


@pytest.mark.parametrize("engine", [e for e in ENGINES if e.dtype.itemsize == 4 and not e.tf32], indirect=True, ids=str)
def test_weights_before_a_frozen_edge_get_no_gradient(engine, tmp_path):
    model = modern_model(np.random.default_rng(0), engine, tmp_path / "data.h5")
    model.edge[-2].block_backprop = True
    weights, _, gradients, _ = one_step(model, engine.device)
    assert any(weights[name].size >= stores.LARGE for name in gradients)
    flat = model.layer[-2].name
    assert {name for name, gradient in gradients.items() if gradient.any()} == {
        f"{flat}:{role}" for role in ("gamma", "beta", "output:weight", "output:bias")
    }
