"""Compiles a network for training on a device, with its data."""

import contextlib
import copy
from collections.abc import Callable
from typing import NamedTuple

from convnet.compiler.compile import Context, Mode, compile
from convnet.compiler.optimizers import rules_for
from convnet.compiler.options import DEFAULT_OPTIONS, Options
from convnet.compiler.outputs import MetricAccumulator, Score, scoring_of, with_losses
from convnet.compiler.priors import priors_for
from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.data.fingerprint import fingerprint
from convnet.data.text.config import name_characters
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.definition import definition_of
from convnet.formats.pbtxt.epochs import convert_epochs
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import scales_loss, unchecked_precision
from convnet.formats.runs.record import RunRecord
from convnet.ir.stores import TrainingStore
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError, concerning
from convnet.training import memory
from convnet.training.validation import Validation
from cudamat.ops.batches import count_step
from cudamat.ops.loss_scale import LossScale
from cudamat.runtime.memory import Device
from cudamat.runtime.program import Program


class Origins(NamedTuple):
    """Holds the names by which errors call the model and its two datasets, which are their files."""

    model: str = "the model"
    train: str = "train_dataset"
    valid: str = "valid_dataset"


class Trainer:
    """Runs training steps on the model's own data. The weights start as zeros: initialize `store`, or load it.

    `model` is a copy of the one given, with its lengths in epochs turned into steps, and its texts' alphabet.
    `chunking` is the feed's in the run that this one resumes. Every rank makes a trainer, and calls the same methods.

    A step is one update. `program` is the whole step or, with accumulated gradients, its part for each batch.
    """

    def __init__(
        self,
        model: schema.Model,
        device: Device,
        origins: Origins | None = None,
        options: Options = DEFAULT_OPTIONS,
        chunking: tuple[int, int] | None = None,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        self.model = model = copy.deepcopy(model)
        self.ranks = ranks
        if ranks.ranks_on_device > 1:  # Ranks on one GPU would spoil each other's timings, and cache those.
            options = options._replace(deterministic=True)
        self.device, self.precision = device, unchecked_precision(device, model)
        self._origins = origins = origins or Origins()
        with concerning(origins.model):
            name_characters(model)
            self.network = network = Network(model)
            _check_trainable(network)
            _check_recipe(model)
        layers = network.inputs + network.outputs
        with concerning(origins.train):
            dataset = Dataset(
                network,
                model.train_dataset,
                layers,
                is_for_training=True,
                may_skip=True,
                ranks=ranks,
                batches_per_step=model.accumulate_steps,
            )
        self._dataset, self.preparation = dataset, dataset.describe_preprocessing()
        self.steps_per_epoch, self.logs_by_epoch = dataset.steps_per_epoch, model.print_after_epochs > 0
        batch_size = min(dataset.config.batch_size, dataset.rows)
        self.has_images, self.can_validate = dataset.has_images, model.HasField("valid_dataset")
        with memory.fitting(dataset, device, batch_size, self.precision, origins.model):
            with concerning(origins.model):
                convert_epochs(model, dataset.steps_per_epoch)
                rules, priors = rules_for(network), priors_for(model, network.parameters, device)
                gradient = max(abs(scoring_of(layer).gradient_scale) for layer in network.outputs)
                loss_scale = LossScale(device, gradient) if scales_loss(device, model) else None
                self.store = TrainingStore(
                    device, rules, self.precision, priors, model.accumulate_steps, model.ema_decay, loss_scale
                )
            with concerning(origins.train):
                reserved = memory.step_bytes(network, batch_size, self.precision)
                self.feed = feed = Feed(device, dataset, chunking=chunking, reserved=reserved)
            self.accumulators = [MetricAccumulator(device, layer, feed.batch_size, ranks) for layer in network.outputs]
            with concerning(origins.model):
                context = Context(network, self.store, feed, self.precision, options, self.accumulators)
                self.program, self._step = self._compile_step(context)
            if self.can_validate:
                self._validation = Validation(network, self.store, self.precision, origins.valid, options, ranks)

    def _compile_step(self, context: Context) -> tuple[Program, Callable[[], None]]:
        compiled, store = compile(with_losses(self.network), context, Mode.TRAINING), self.store
        for parameter in store.parameters:
            if parameter.learns and parameter not in compiled.parameter_gradients:  # No loss depends on it.
                store.gradient(parameter).memory.allocate()
                store.gradient(parameter).zero()
        batches, counter, results = self.feed.batches_per_step, self.feed.step, store.batch_results()
        begin, update = store.begin_step(), store.finish_step()
        if batches == 1:
            both_passes = self.ranks.with_all_reduce([*compiled.launches, *count_step(counter)], results)
            step = Program([*begin, *both_passes, *update])
            return step, step
        batch = Program([*compiled.launches, *store.accumulate_gradients(counter), *count_step(counter)])
        all_reduce = self.ranks.all_reduce_after(batch.launches, results)
        programs = [Program(begin), *[batch] * batches, Program([*all_reduce, *update])]

        def accumulating_step() -> None:
            for program in programs:
                program()

        return batch, accumulating_step

    def train(self, steps: int) -> None:
        """Queues that many steps, and does not wait for them."""
        self.feed.run(self._step, steps, self.ranks.barrier)

    def skipped_steps(self) -> int:
        """Returns how many of this trainer's steps loss scaling has skipped, after waiting for the device."""
        return int(self.store.loss_scale.skipped_steps.download()[0]) if self.store.loss_scale else 0

    def validate(self, while_scoring: contextlib.AbstractContextManager[None] | None = None) -> list[Score]:
        return self._validation.run(while_scoring or contextlib.nullcontext())

    def record(self) -> RunRecord:
        """Returns what this run's checkpoints say of it. Call it before the first step, while nothing else reads."""
        datasets = {"train_dataset": (self._dataset, self._origins.train)}
        if self.can_validate:
            datasets["valid_dataset"] = self._validation.dataset, self._origins.valid
        data = {}
        for field, (dataset, origin) in datasets.items():
            with concerning(origin):
                data[field] = fingerprint(dataset)
        return RunRecord(definition_of(self.model), data)

    def close(self) -> None:
        """Stops any processes that decode images, without waiting for the trainer to be collected."""
        self.feed.close()
        if self.can_validate:
            self._validation.feed.close()


def _check_recipe(model: schema.Model) -> None:
    if model.accumulate_steps < 1:
        raise ConvnetError(f"accumulate_steps is {model.accumulate_steps}; it counts batches, so it must be 1 or more.")
    if model.early_stopping < 0:
        raise ConvnetError(f"early_stopping is {model.early_stopping}; it counts validations, or is 0 for no stop.")
    if not 0 <= model.ema_decay < 1:
        raise ConvnetError(f"ema_decay is {model.ema_decay:g}; it must be below 1, such as 0.999, or 0 for no average.")
    if model.ema_decay and model.polyak_after > 0:
        raise ConvnetError("ema_decay and polyak_after are two ways to average the weights; remove one.")


def _check_trainable(network: Network) -> None:
    model = network.model
    if not model.HasField("train_dataset"):
        raise ConvnetError(
            "there is no training data; name a data config or a folder after the model, or add train_dataset to it."
        )
    if not any(parameter.learns for parameter in network.parameters):
        raise ConvnetError("nothing can learn: every edge has block_backprop, or no weights.")
    for layer in network.outputs:
        scoring_of(layer)
    for layer in network.layers.values():
        if layer.has_softmax and layer.config.dropprob:
            raise ConvnetError(f"{layer.label}: a softmax cannot have dropout; remove dropprob.")
