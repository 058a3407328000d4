"""Times each launch of a training step or of inference, and compares it with the device's measured roofline."""

import math
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.data.arrays import Arrays
from convnet.data.images.config import names_images
from convnet.data.synthetic import BYTE_MEAN, BYTE_STD, random_dataset, random_images
from convnet.data.text.config import names_text, train_on_text
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import unchecked_precision
from convnet.formats.pbtxt.reader import read_config
from convnet.inference.compiler import Inference
from convnet.inference.opening import ModelSource
from convnet.inference.runner import Request, Runner
from convnet.inference.slots import Slots
from convnet.ir.values import Precision
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn
from convnet.training.settings import TrainingSettings, read_model
from convnet.training.trainer import Trainer
from cudamat.ops import conv
from cudamat.ops.epilogue import pointwise
from cudamat.ops.images import Window, images
from cudamat.runtime.devices import get_device
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch, LibraryLaunch
from cudamat.runtime.memory import Buffer, Device
from cudamat.runtime.program import Program

DEFAULT_BATCH_SIZE = 128
COPY_BYTES = 256 << 20  # several times any cache
TRIAL_SECONDS, TRIALS = 0.1, 3
RESULT_AND_FILTERS = {  # their positions, or their gradients', among the arguments of a call on the CPU
    "conv_forward": (2, 1),
    "conv_input_gradient": (0, 1),
    "conv_weight_gradient": (1, 2),
    "adder_forward": (2, 1),
    "adder_input_gradient": (1, 2),
}


class Ceilings(NamedTuple):
    """Holds a device's peak arithmetic and memory throughput, per second."""

    flops: float
    bytes: float


class Cost(NamedTuple):
    """Holds the cost of one launch or several. `floor` is the time of its FLOPs or its bytes, whichever is longer."""

    layer: str
    kernel: str
    launches: int
    flops: int
    bytes: int
    seconds: float
    floor: float

    @property
    def engine(self) -> str:
        return "cudnn" if self.kernel.startswith("cudnn_") else "native"


class Profile(NamedTuple):
    """Holds a step's costs. `step_seconds` is the time of the whole step, in which launches may overlap."""

    model: schema.Model
    device: Device
    precision: Precision
    batch_size: int
    ceilings: Ceilings
    step_seconds: float
    costs: list[Cost]

    def by_kernel(self) -> list[Cost]:
        """Returns each kernel's total cost, the slowest first."""
        kernels = dict.fromkeys(cost.kernel for cost in self.costs)
        sums = [total((cost for cost in self.costs if cost.kernel == kernel), kernel) for kernel in kernels]
        return sorted(sums, key=lambda cost: -cost.seconds)


def total(costs: Iterable[Cost], kernel: str = "") -> Cost:
    return Cost._make(["", kernel, *map(sum, zip(*(cost[2:] for cost in costs), strict=True))])


def profile_model(settings: TrainingSettings) -> Profile:
    """Profiles the model on one batch of `settings.train`, or else of random data."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = _one_batch_trainer(settings, Path(folder))
        trainer.train(1)
        result = _profile(trainer.model, trainer.program, trainer.precision, trainer.feed.batch_size)
    if not all(math.isfinite(accumulator.mean().loss) for accumulator in trainer.accumulators):
        warn("the loss is not finite, which may change the times; normalize the data, or lower init_wt.")
    return result


def profile_inference(source: ModelSource, device_name: str | None, batch_size: int | None) -> Profile:
    """Profiles the forward pass that feature extraction runs, on one batch of random images."""
    network, weights, *_ = source.open_on(device_name)
    layer = Runner(network, weights, device_name).input_of(Request((network.last_output,)))
    if layer.config.one_hot:
        raise ConvnetError(f"inference is profiled on images, but {layer.label} is one_hot; leave out --inference.")
    images = random_images(layer, batch_size or DEFAULT_BATCH_SIZE)
    program = run_once(network, weights, device_name, images).program
    return _profile(network.model, program, unchecked_precision(program.device, network.model), len(images))


def run_once(network: Network, weights: Weights, device_name: str | None, images: np.ndarray) -> Inference:
    """Compiles the network's last output for a batch of random bytes, and runs it in the model's precision."""
    device, layers = get_device(device_name), (network.last_output,)
    layer = Runner(network, weights, device_name).input_of(Request(layers))
    scaling = np.full(layer.shape.channels, BYTE_MEAN), np.full(layer.shape.channels, BYTE_STD)
    slots = Slots(device, layer, len(images), scaling)
    inference = Inference(network, weights, layers, slots, unchecked_precision(device, network.model))
    slots.fill(images)
    inference.compute(len(images))  # This refuses values that are not finite.
    return inference


def _one_batch_trainer(settings: TrainingSettings, folder: Path) -> Trainer:
    """Returns a trainer that repeats one batch, and learns nothing. Any random data is written into `folder`."""
    model, device, data = read_model(settings), get_device(settings.device), settings.train
    assert not isinstance(data, Arrays)
    dataset, is_config = model.train_dataset, False
    if data and names_text(model, data):
        train_on_text(model, data, has_validation=True)
    elif data and names_images(data):
        raise ConvnetError(f"'{data}' holds image files, whose decoding is not timed; leave it out.")
    elif data:
        dataset, is_config = read_config(data, schema.DatasetConfig), True
    own_size = dataset.batch_size if is_config or dataset.HasField("batch_size") else DEFAULT_BATCH_SIZE
    batch_size = settings.batch_size or own_size
    if not data:
        with concerning(settings.model):
            dataset = random_dataset(Network(model), batch_size, int(batch_size > 0), folder)
    model.train_dataset.CopyFrom(dataset)
    model.train_dataset.batch_size = model.train_dataset.max_dataset_size = batch_size
    for _, message, field, _ in list(schema.set_fields(model)):
        if field.name in ("valid_dataset", "max_epochs", "minimum_epsilon", "accumulate_steps"):
            message.ClearField(field.name)
    model.max_iter = 2**31 - 1  # A schedule may need an end.
    trainer = Trainer(model, device, settings.origins, settings.options)
    with concerning(settings.model):
        initialize(trainer.store, model)
    trainer.store.optimizer.scale_learning_rates(0)
    return trainer


def _profile(model: schema.Model, program: Program, precision: Precision, batch_size: int) -> Profile:
    """Profiles a program. Any learning rates must be 0, as an update is repeated with one gradient."""
    device, costs = program.device, []
    ceilings = measure_ceilings(device, precision)
    # Tensor cores cannot take distances, so an adder's term counts as a multiply-add in float32.
    needs_float32 = precision != Precision() and "adder" in map(_kernel_name, program.launches)
    float32 = measure_ceilings(device, Precision()) if needs_float32 else ceilings
    step_seconds = _time_step(program)
    # Temporaries share memory, so only in the program's order does each launch find its true inputs.
    for launch in program.launches:
        flops, moved = _flops(launch), _bytes_moved(launch)
        floor = max(flops / (float32 if _kernel_name(launch) == "adder" else ceilings).flops, moved / ceilings.bytes)
        costs.append(Cost(launch.label, _kernel_name(launch), 1, flops, moved, device.time_launches([launch]), floor))
    return Profile(model, device, precision, batch_size, ceilings, step_seconds, costs)


def measure_ceilings(device: Device, precision: Precision) -> Ceilings:
    """Times a large convolution and a large copy. The operands are random, as zeros let a GPU run faster."""
    batch_size, channels = (device.chip.multiprocessors, 512) if isinstance(device, Gpu) else (16, 256)
    x, y = (_random_images(device, (batch_size, 16, 16, channels), precision) for _ in range(2))
    filters = _random_images(device, (channels, 3, 3, channels), precision)
    convolution = conv.forward(x, filters, y, Window((3, 3), padding=(1, 1)), tf32=precision.tf32)
    shape = (COPY_BYTES // (1024 * precision.dtype.itemsize), 1, 1, 1024)
    source, copy = (device.zeros(shape, precision.dtype) for _ in range(2))
    flops = 2 * math.prod(y.shape) * math.prod(filters.shape[1:])
    return Ceilings(flops / _best_time(convolution), 2 * COPY_BYTES / _best_time(pointwise(source, copy)))


def _random_images(device: Device, shape: tuple[int, ...], precision: Precision) -> Buffer:
    buffer = images(device, shape, precision.dtype)
    buffer.upload(np.resize(np.random.default_rng(0).standard_normal(100_003, np.float32), shape))
    return buffer


def _best_time(launches: list[Launch]) -> float:
    program = Program(launches)
    return min(program.device.time_launches(program.launches) for _ in range(TRIALS))


def _time_step(program: Program) -> float:
    def mean_of(steps: int) -> float:
        program.device.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            program()
        program.device.synchronize()
        return (time.perf_counter() - began) / steps

    steps = math.ceil(TRIAL_SECONDS / mean_of(1))
    return statistics.median(mean_of(steps) for _ in range(TRIALS))


def _flops(launch: Launch) -> int:
    """Returns a launch's FLOPs. On the CPU, each of a convolution's three passes is one call with the same count."""
    if isinstance(launch, HostLaunch) and (positions := RESULT_AND_FILTERS.get(_kernel_name(launch))):
        result, filters = (launch.arguments[position].shape for position in positions)
        return 2 * math.prod(result) * math.prod(filters[1:])
    return launch.flops


def _bytes_moved(launch: Launch) -> int:
    """Returns the bytes that a launch reads and writes. Each operand counts once."""
    return sum(nbytes for _, _, nbytes in {(b.memory, b.offset, b.nbytes) for b in launch.reads + launch.writes})


def _kernel_name(launch: Launch) -> str:
    if isinstance(launch, KernelLaunch):
        return launch.kernel.name
    function = launch.function if isinstance(launch, HostLaunch | LibraryLaunch) else None
    return getattr(function, "__name__", type(launch).__name__)
