"""The product, through its commands, beside a whole network in float64."""

import re
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
from awkward_models import layer, model_of
from google.protobuf import text_format
from project import read
from reference_network import ReferenceNetwork, channels_of, name_of, takes_labels
from reference_recurrent import in_numpy

from convnet.compiler.options import Options
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.writer import set_from
from convnet.inference.compiler import Inference
from convnet.inference.opening import open_model
from convnet.support.seeds import key_for
from convnet.training.trainer import Trainer
from cudamat.runtime.gpu import DescribedGpu
from cudamat.runtime.launch import KernelLaunch

BATCH, BATCHES = 6, 4
WAYS = {"fused": [], "unfused": ["--no-fuse"]} | {name: ["--precision", name] for name in ("bfloat16", "float16")}
PARAMETER = r":((weight|bias)(_.h_l\d+(_reverse)?)?|gamma|beta|running_.*)$"
# Rounding to 16 bits flips a few of these, each of which is a whole term.
KINKS = "RECTIFIED_LINEAR|RNN_RELU|ADDER|MAXPOOL|HINGE|max_act"


def write(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def streams(path, names):
    return "".join(f'data_config {{ layer_name: "{n}" file_pattern: "{path}" dataset_name: "{n}" }}\n' for n in names)


def assert_close(actual, expected, tolerance, name):
    """Relative to the whole array's length."""
    assert actual.shape == expected.shape, name
    error, length = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
    rounding = 2e-7 * expected.size**0.5  # of weights near 1
    assert error <= tolerance * length + rounding, f"{name} is off by {error:.3g} in {length:.3g}"


class Pair:
    """The product and the reference, with the same weights and data."""

    def __init__(self, project, device_name, layers, way="fused", batches=BATCHES, recur=in_numpy, given=(), seed=1):
        """`given` has the rows of any layers that take whole numbers other than a case's label."""
        self._project, self._device_name, self._way = project, device_name, way
        rng, model, rows = np.random.default_rng(seed), model_of(*layers), BATCH * batches
        self._has_16_bits = way.endswith("16") and device_name != "cpu"  # The CPU's float16 only scales the loss.
        self.reference = ReferenceNetwork(model, rng, self._noise, self._has_16_bits, recur)
        self._tolerance = 2e-4 if not self._has_16_bits else 0.4 if re.search(KINKS, str(model)) else 0.08
        self.data, self._steps, self._batches = {}, 0, batches
        for first in self.reference.inputs:
            size = first.image_size_t * channels_of(first).stop * first.image_size_y * first.image_size_x
            self.data[first.name] = rng.standard_normal((rows, size), np.float32)
        self.data |= (given := dict(given))
        states = self.reference.forward(self.data)
        for last in self.reference.outputs:
            shape = states[last.name].shape
            targets = rng.integers(shape[1], size=rows) if takes_labels(last) else rng.random(shape, np.float32)
            self.data[last.name] = given.get(last.name, targets)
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
        assert {name for name in saved if re.search(PARAMETER, name)} == set(self._start)
        for name, value in self.reference.weights.items():
            assert_close(saved[name] - self._start[name], value - self._start[name], self._tolerance, name)
        for name, optimizer in self.reference.optimizers.items():
            assert saved[f"{name}_step"] == step
            if optimizer.kind not in ("LBFGS", "ADAM"):
                assert_close(saved[f"{name}_gradient_history"], optimizer.v, self._tolerance, name)
        if not self._has_16_bits:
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
        precision = WAYS[self._way] if self._has_16_bits else []
        self._run("extract", self._project.newest(".pbtxt"), "--feature-config", "features.pbtxt", *precision)
        written, tolerance = read("features.h5"), 0.02 if precision else 1e-5
        tolerance *= 5 if "ADDER" in str(self.reference.model) else 1  # a batch norm takes most of its result away
        for name in names or expected:
            assert_close(written[name], expected[name], tolerance, name)

    def kernels_on_a_described_gpu(self, monkeypatch):
        """Lowers training, validation and extraction in each type. Ops check their operands' types as they do."""
        gpu, kernels = DescribedGpu("sm_90a"), set()
        monkeypatch.setattr(gpu, "compile", kernels.update)
        model = read_config(Path("net.pbtxt"), schema.Model)
        for dataset in (model.train_dataset, model.valid_dataset):
            dataset.CopyFrom(read_config(Path("train.pbtxt"), schema.DatasetConfig))
        _, weights, *_ = open_model("net.pbtxt")
        for name in ("FLOAT32", "BFLOAT16"):
            set_from(model, {"precision": name})
            trainer = Trainer(model, gpu, options=Options(deterministic=True))
            network = trainer.network
            inference = Inference(network, weights, [*network.layers.values()], trainer.feed, trainer.precision)
            launches = *trainer.program.launches, *inference.program.launches
            kernels.update(launch.kernel for launch in launches if isinstance(launch, KernelLaunch))
        return kernels

    def _run(self, *arguments):
        return self._project.run(*arguments, device=self._device_name)

    def _noise(self, config, shape, stack=None):
        """Of a layer, or of what a recurrent edge passes into that stack."""
        if stack:
            key, like = key_for(self.reference.model.seed, "dropout", name_of(config), stack), schema.Layer(name="like")
            like.dropprob = config.stack_dropprob
            with mock.patch("convnet.compiler.compile.key_for", return_value=key):
                return self._noise(like, (*shape, 1, 1)).reshape(shape)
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
