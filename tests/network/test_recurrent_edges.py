"""Networks with recurrent edges, through the commands, against PyTorch and against NumPy in float64."""

import numpy as np
import pytest
from awkward_models import REGRESSION, layer
from pairs import BATCH, Pair
from reference_recurrent import GATES, in_numpy, in_torch

STEPS, LENGTHS = 4, np.array([2, 4, 1, 3, 4, 2])
BOTH = "num_stacks: 2 bidirectional: true"


@pytest.fixture(params=[in_numpy, in_torch], ids=["numpy", "torch"])
def recur(request):
    if request.param is in_torch:
        pytest.importorskip("torch", reason="needs PyTorch to compare with")
    return request.param


def looked_up(name, channels, frames=1):
    """Each frame of each case has a row of weights to itself, so their gradient is the layer's, unit by unit."""
    keys = layer(f"{name}_key", f"num_channels: {BATCH * frames} image_size_t: {frames} one_hot: true")
    layers = keys + layer(name, f"num_channels: {channels}", f"{name}_key CONV_ONETOONE has_no_bias: true")
    return layers, {f"{name}_key": np.arange(BATCH * frames).reshape(BATCH, frames)}


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    ("fields", "uses"),
    [
        ("", "y"),
        (BOTH, "y"),
        (BOTH, "lengths final"),
        (BOTH, "lengths initial y final"),
    ],
)
def test_outputs_final_states_and_every_gradient(project, device_name, way, recur, cell, fields, uses):
    """`uses` names what the edge is given, and what the loss depends on."""
    states, channels = ["STATE", "CELL"][: 1 + (cell == "LSTM")], 10 if fields else 5
    sources, given = looked_up("x", 3, STEPS)
    edges = [f"x {cell} {fields}"]
    if "lengths" in uses:
        sources, given = sources + layer("lengths", "num_channels: 1"), given | {"lengths": LENGTHS}
        edges.append("lengths LENGTHS")
    for state in states * ("initial" in uses):
        layers, rows = looked_up(f"first_{state}", 2 * channels)
        sources, given = sources + layers, given | rows
        edges.append(f"first_{state} INITIAL_{state}")
    results = [layer("y", REGRESSION, f"cells IDENTITY block_backprop: {'y' not in uses}")]
    results += [
        layer(state, REGRESSION, f"cells FINAL_{state} block_backprop: {'final' not in uses}") for state in states
    ]
    layers = [sources, layer("cells", f"num_channels: {channels}", *edges), *results]
    pair = Pair(project, device_name, layers, way, 1, recur, given)
    assert pair.reference.optimizers.keys() == pair.reference.weights.keys()
    pair.train_until(1)
    assert all(
        abs(own.v - 0.02 * own.config.l2_decay * own.w).max() > 1e-6 for own in pair.reference.optimizers.values()
    )
    pair.extract()
