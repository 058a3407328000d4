"""A network compiled for training on a device, with its data."""

import copy
from typing import NamedTuple

from convnet import compiler
from convnet.config.epochs import convert_epochs
from convnet.config.schema import Config, enum_name
from convnet.data.dataset import Dataset
from convnet.data.feed import Feed
from convnet.errors import ConvnetError, concerning
from convnet.network import Network
from convnet.optimizers import rule_for
from convnet.options import USUAL, Options
from convnet.outputs import Score, Tally, scoring_of
from convnet.parameters import TrainingStore
from convnet.precision import precision_on
from cudamat.runtime.memory import Device


class Origins(NamedTuple):
    """What errors call the model and its two datasets: their files."""

    model: str = "the model"
    train: str = "train_dataset"
    valid: str = "valid_dataset"


class Trainer:
    """Its weights start as zeros: initialise `store`, or load a checkpoint into it. The data is the model's own.

    `model` is a copy of the one given, with its lengths in epochs turned into steps.
    """

    def __init__(self, model: Config, device: Device, origins: Origins | None = None, options: Options = USUAL) -> None:
        self.model = model = copy.deepcopy(model)
        self.device, self.precision = device, precision_on(device, model)
        origins = origins or Origins()
        with concerning(origins.model):
            self.network = network = Network(model)
            _check_trainable(network)
        with concerning(origins.train):
            dataset = Dataset(network, model.train_dataset, network.inputs + network.outputs, is_for_training=True)
        self.steps_per_epoch = dataset.steps_per_epoch
        with concerning(origins.model):
            convert_epochs(model, self.steps_per_epoch)
            rules = {parameter: rule_for(model, parameter) for parameter in network.parameters}
        self.store = TrainingStore(device, rules, self.precision)
        self.feed, self.tallies = self._open(dataset, origins.train)
        with concerning(origins.model):
            self.program = compiler.training_step(network, self.store, self.feed, self.precision, self.tallies, options)
        self.can_validate = model.HasField("valid_dataset")
        if self.can_validate:
            with concerning(origins.valid):
                dataset = Dataset(network, _in_order(model.valid_dataset), network.inputs + network.outputs)
            self._valid_feed, self._valid_tallies = self._open(dataset, origins.valid)
            self._validation = compiler.validation_step(
                network, self.store, self._valid_feed, self.precision, self._valid_tallies, options
            )

    def train(self, steps: int) -> None:
        """Queues so many steps, and does not wait for them."""
        self.feed.run(self.program, steps)

    def validate(self) -> list[Score]:
        """For each output, over the whole batches of the validation data."""
        feed, steps = self._valid_feed, self._valid_feed.rows // self._valid_feed.batch_size
        for tally in self._valid_tallies:
            tally.reset()
        feed.seek(0)
        feed.run(self._validation, steps)
        return [tally.mean(steps) for tally in self._valid_tallies]

    def _open(self, dataset: Dataset, origin: str) -> tuple[Feed, list[Tally]]:
        with concerning(origin):
            feed = Feed(self.device, dataset)
        return feed, [Tally(self.device, layer, feed.batch_size) for layer in self.network.outputs]


def _in_order(dataset: Config) -> Config:
    """A copy without the settings that would score some rows twice and others never, or shift them into padding."""
    plain = copy.deepcopy(dataset)
    for field in ("chunk_size", "max_reuse_count", "randomize_cpu", "randomize_gpu"):
        plain.ClearField(field)
    for stream in plain.data_config:
        if stream.crop_padding:
            stream.ClearField("can_translate")
    return plain


def _check_trainable(network: Network) -> None:
    model = network.model
    if enum_name(model, "precision") == "FLOAT16":
        raise ConvnetError("FLOAT16 is for extraction only, as small gradients vanish in it; train in BFLOAT16.")
    if not model.HasField("train_dataset"):
        raise ConvnetError("there is no training data; name a data config after the model, or add train_dataset to it.")
    if not any(parameter.learns for parameter in network.parameters):
        raise ConvnetError("nothing can learn: every edge has block_backprop, or no weights.")
    for layer in network.outputs:
        scoring_of(layer)
