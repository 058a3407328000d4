"""Compiles a graph of ops into launches, for training, validation, inference, reports and the gradient checker."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from convnet.compiler import passes
from convnet.compiler.options import DEFAULT_OPTIONS, Options
from convnet.compiler.outputs import MetricAccumulator
from convnet.compiler.overflow import OverflowProbes
from convnet.data.batches import Batches
from convnet.formats.pbtxt.engines import engines_of
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.graph import Graph
from convnet.ir.nodes import Node
from convnet.ir.parameters import Parameter
from convnet.ir.stores import ParameterStore
from convnet.ir.tape import Tape
from convnet.ir.values import Precision, Value
from convnet.support.seeds import key_for
from cudamat.ops.augmentation import Augmentation, draw_mix, gather, mix_buffer
from cudamat.ops.boxes import box_targets
from cudamat.ops.conv_chains import chain_convolutions
from cudamat.ops.epilogue import Dropout
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer, Memory
from cudamat.runtime.program import Program
from cudamat.runtime.tuning import Topic, tuned


class Mode(Enum):
    TRAINING = auto()  # The forward pass has dropout and batch statistics, and the backward pass follows it.
    TRAINING_FORWARD = auto()  # The forward pass is the same, and there is no backward pass.
    EVALUATION = auto()  # The forward pass is that of inference, with weights that may change between runs.
    INFERENCE = auto()  # The weights never change, so whatever depends on them alone is computed once.


class Context(NamedTuple):
    """Holds what a graph is compiled against. `network` has the seed, the engines, and the layers that take data."""

    network: Network
    store: ParameterStore
    batches: Batches
    precision: Precision
    options: Options = DEFAULT_OPTIONS
    accumulators: Sequence[MetricAccumulator] = ()  # There is one for each loss op of the graph.
    probes: OverflowProbes | None = None


class Compiled(NamedTuple):
    launches: list[Launch]
    results: dict[Value, Buffer]
    input_gradients: dict[Value, Buffer]  # It has those of the values that were given.
    parameter_gradients: dict[Parameter, Buffer]  # It has those of the learning parameters that a gradient reaches.

    def program(self, *after: Launch) -> Program:
        """Plans the memory and compiles the kernels. All of the buffers here hold their values after a run."""
        kept = [*self.results.values(), *self.input_gradients.values(), *self.parameter_gradients.values()]
        return Program([*self.launches, *after], kept)


def compile(
    graph: Graph,
    context: Context,
    mode: Mode,
    results: Collection[Value] = (),
    given: Mapping[Value, Buffer] | None = None,
    output_gradients: Mapping[Value, Buffer] | None = None,
) -> Compiled:
    """Returns the launches that compute the losses, the `results` and, in training, the gradients.

    Values that are `given` are neither computed nor loaded. `output_gradients` start the backward pass, as losses do.
    """
    tape, given = _new_tape(graph, context, mode), given or {}
    buffers = _lower(graph, context, tape, results, given)
    if mode is Mode.TRAINING:
        tape.gradients |= {buffers[value]: gradient for value, gradient in (output_gradients or {}).items()}
        tape.add_backward_pass()
    kept = {value: buffers[value] for value in results}
    of_inputs = {value: tape.gradients[buffer] for value, buffer in given.items() if buffer in tape.gradients}
    of_parameters = {p: context.store.gradient(p) for p in tape.parameter_gradients if p.learns}
    keep = [*kept.values(), *of_inputs.values(), *of_parameters.values()]

    def add_probes(nodes: Sequence[Node]) -> list[Node]:
        return context.probes.added_to(nodes, tape, buffers) if context.probes else list(nodes)

    nodes = passes.prune(tape.nodes, keep)
    nodes = passes.fuse(nodes, keep, add_probes) if context.options.fuse else add_probes(nodes)
    if mode is Mode.INFERENCE:
        nodes = passes.concatenate_in_place(nodes, keep)
        launches = tuned(context.store.device, lambda: passes.lower(nodes), [Topic.ENGINES])
        launches = _run_constant_part(launches, {context.store.value(p).memory for p in graph.parameter_uses()})
        launches = chain_convolutions(launches, keep) if context.options.fuse else launches
    elif mode is Mode.TRAINING and not context.options.deterministic:
        launches = tuned(context.store.device, lambda: passes.lower(nodes))
    else:  # Nothing else runs long enough to repay the time that tuning takes.
        launches = passes.lower(nodes)
    return Compiled(launches, kept, of_inputs, of_parameters)


def _new_tape(graph: Graph, context: Context, mode: Mode) -> Tape:
    model, batches = context.network.model, context.batches

    def dropout(probability: float, *names: object) -> Dropout:
        return Dropout(probability, key_for(model.seed, "dropout", *names, *batches.noise_names), batches.step)

    return Tape(
        context.store,
        context.precision,
        batches.batch_size,
        training=mode in (Mode.TRAINING, Mode.TRAINING_FORWARD),
        dropout=dropout,
        engines=engines_of(model, context.store.device.is_gpu),
        totals={accumulator.layer.name: accumulator.totals for accumulator in context.accumulators},
        shared={parameter for parameter, uses in graph.parameter_uses().items() if uses > 1},
    )


def _lower(
    graph: Graph, context: Context, tape: Tape, results: Collection[Value], given: Mapping[Value, Buffer]
) -> dict[Value, Buffer]:
    """Adds the forward pass to the tape, and returns the buffer of each value."""
    buffers = dict(given)
    layers = {layer.data: layer for layer in context.network.inputs + context.network.outputs}
    if tape.training and (mixing := context.batches.mixing):
        tape.label, mix = "mixing", mix_buffer(context.store.device)
        tape.mix = tape.call([], [mix], lambda: draw_mix(mixing, context.batches.step, mix))

    def buffer_of(value: Value) -> Buffer:
        if value not in buffers:
            buffers[value] = _load(tape, context.batches, layers[value])
        return buffers[value]

    for op in (op for op in graph.ops if op.y not in given):
        inputs, recorded = [*map(buffer_of, op.inputs)], len(tape.records)
        tape.label = op.label
        buffers.update(zip(op.outputs, op.lower(tape, inputs), strict=True))
        if op.frozen:
            del tape.records[recorded:]
    for value in results:
        buffer_of(value)
    return buffers


def _load(tape: Tape, batches: Batches, layer: Layer) -> Buffer:
    """Adds the node that gathers a batch of an input's data, or of an output's targets, which its loss mixes."""
    tape.label, y = layer.label, tape.buffer_for(layer.data)
    if fields := None if layer.is_input else batches.fields_of_view(layer):
        return tape.call([], [y], lambda: box_targets(batches.source(layer), fields, y))
    augmentation = batches.augmentation(layer) if tape.training else Augmentation()
    mix = tape.mix if layer.is_input else None
    return tape.emit([mix], y, lambda out, epilogue: gather(batches.source(layer), augmentation, mix, out, epilogue))


def _run_constant_part(launches: Sequence[Launch], weights: set[Memory]) -> list[Launch]:
    """Runs, once, the launches that depend on the weights alone. Returns the others."""
    fixed, constant, others = set(weights), [], []
    writers = Counter(memory for launch in launches for memory in {buffer.memory for buffer in launch.writes})
    for launch in launches:
        written = {buffer.memory for buffer in launch.writes}
        read = {buffer.memory for buffer in launch.reads} - written
        # Where several launches each write a part of a buffer, the other parts may depend on the input.
        if read and read <= fixed and all(writers[memory] == 1 for memory in written):
            fixed |= written
            constant.append(launch)
        else:
            others.append(launch)
    for memory in fixed:
        memory.allocate()
    if constant:
        Program(constant)()
        constant[0].device.synchronize()
    return others or constant[-1:]  # A program needs a launch, even if its results are constant.
