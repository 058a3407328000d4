"""Small models with recurrent edges. Each lists its layers after their sources."""

import numpy as np
from awkward_models import CLASSES, REGRESSION, SAME, SLICES, layer, model_of

STEPS, BOTH = 4, "num_stacks: 2 bidirectional: true"
SEQUENCE = layer("in", f"num_channels: 3 image_size_t: {STEPS}")
COUNTED = layer("lengths", "num_channels: 1")
TAGS = "num_channels: 5 activation: FRAME_SOFTMAX"
MODELS = {
    "after a convnet": [
        layer("in", f"num_channels: 3 image_size_y: 5 image_size_x: 4 image_size_t: {STEPS + 1}"),
        layer("a", "num_channels: 3 activation: TANH", f"in {SAME} kernel_size_t: 2"),
        layer("b", "", "a AVERAGE_POOL kernel_size: 2 stride_y: 2"),
        layer("cells", "num_channels: 5 batch_normalize: true bn_form: STANDARD", "b GRU scale_gradients: 0.5"),
        layer("last", "batch_normalize: true activation: TANH", "cells FINAL_STATE"),
        layer("out", CLASSES, "cells FC", "last FC"),
    ],
    "dropout between stacks": [
        SEQUENCE,
        layer("cells", "num_channels: 10", "in LSTM num_stacks: 3 bidirectional: true stack_dropprob: 0.4"),
        layer("out", CLASSES, "cells FC"),
    ],
    "no biases, summed, into an output": [
        SEQUENCE,
        layer("a", "num_channels: 5 activation: TANH", "in GRU has_no_bias: true", "in CONV_ONETOONE"),
        layer("out", f"num_channels: 5 {REGRESSION}", "a LSTM has_no_bias: true", "a IDENTITY"),
        layer("lone", TAGS, "a GRU"),
    ],
    "tied encoder and decoder": [
        SEQUENCE,
        COUNTED,
        layer("short", "", "in AVERAGE_POOL kernel_size_t: 2 stride_t: 2"),
        layer("encoder", "num_channels: 10", f"in LSTM {BOTH}", "lengths LENGTHS"),
        layer("state", "", "encoder FINAL_STATE"),
        layer("cell", "activation: TANH", "encoder FINAL_CELL"),
        layer(
            "decoder",
            "num_channels: 10",
            "state INITIAL_STATE",
            'short LSTM tied_to: "in:encoder" scale_gradients: 2',
            "cell INITIAL_CELL",
        ),
        layer("out", CLASSES, "decoder FC"),
    ],
    "blocked": [
        SEQUENCE,
        layer("first", "num_channels: 5"),
        layer("a", "num_channels: 3", "in CONV_ONETOONE"),
        layer("start", "num_channels: 5 activation: TANH", "first FC"),
        layer("b", "num_channels: 5", "a GRU block_backprop: true", "start INITIAL_STATE"),
        layer("c", "num_channels: 5", "a GRU", "start INITIAL_STATE block_backprop: true"),
        layer("d", "num_channels: 5", 'a GRU tied_to: "a:c" block_backprop: true', "first INITIAL_STATE"),
        layer("last", "", "b FINAL_STATE", "c FINAL_STATE", "d FINAL_STATE"),
        layer("out", CLASSES, "b FC", "c FC", "d FC", "last FC", "start FC"),
    ],
    "sliced": [
        SEQUENCE,
        layer("a", f"{SLICES} activation: TANH", "in>b2 RNN_TANH", "in>b10 GRU"),
        layer("start", SLICES, "in FC"),
        layer("b", SLICES, "a/b10>b2 LSTM", "a/b2>b10 CONV_ONETOONE", "start/b2 INITIAL_CELL"),
        layer("last", SLICES, "b>b2 FINAL_CELL", "start/b10>b10 IDENTITY"),
        layer("out", CLASSES, "b FC", "last FC"),
    ],
    "started, with lengths": [
        SEQUENCE,
        COUNTED,
        layer("first", "num_channels: 20"),
        layer("cells", "num_channels: 10", f"in RNN_RELU {BOTH}", "first INITIAL_STATE", "lengths LENGTHS"),
        layer("last", REGRESSION, "cells FINAL_STATE"),
        layer("out", CLASSES, "cells FC"),
    ],
    "one frame": [
        layer("in", "num_channels: 3"),
        layer("cells", "num_channels: 5", "in LSTM"),
        layer("out", TAGS, "cells FC"),
    ],
    "tagger": [
        layer("words", f"num_channels: 7 image_size_t: {STEPS} one_hot: true"),
        COUNTED,
        layer("cells", "num_channels: 10", f"words GRU {BOTH}", "lengths LENGTHS"),
        layer("out", f"{TAGS} label_smoothing: 0.2 top_k: 2 loss_function_weight: 3", "cells CONV_ONETOONE"),
        layer(
            "lone",
            f"{TAGS} performance_metric: CROSS_ENTROPY_MULTINOMIAL",
            "cells CONV_ONETOONE",
            "words CONV_ONETOONE",
        ),
    ],
}


def whole_numbers(layers, rows):
    """Some lengths are 0, and some words and targets -1."""
    rng, given = np.random.default_rng(2), {}
    model = model_of(*layers)
    for own in model.layer:
        if own.one_hot or "FRAME_SOFTMAX" in str(own):
            given[own.name] = rng.integers(
                -1, own.num_channels, (rows, max(first.image_size_t for first in model.layer))
            )
    return given | ({"lengths": 2 * np.arange(rows) % (STEPS + 1)} if COUNTED in layers else {})
