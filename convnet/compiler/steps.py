"""Compiles a network into programs: a training step, or a validation step."""

from collections.abc import Sequence

from convnet.compiler import passes
from convnet.compiler.forward import ForwardPass
from convnet.compiler.options import USUAL, Options
from convnet.compiler.outputs import Tally
from convnet.data.device.feed import Feed
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import Precision
from convnet.ir.nodes.graph import Graph
from convnet.ir.parameters import ParameterStore, TrainingStore
from convnet.parallel.ranks import ALONE, Ranks
from cudamat.ops import batches
from cudamat.runtime.launch import Launch
from cudamat.runtime.program import Program
from cudamat.runtime.tuning import tuned


def training_step(
    network: Network,
    store: TrainingStore,
    feed: Feed,
    precision: Precision,
    tallies: Sequence[Tally],
    options: Options = USUAL,
    ranks: Ranks = ALONE,
) -> Program:
    forward = ForwardPass(network, store, feed, Graph(store.device, precision, training=True))
    for tally in tallies:
        forward.score(tally)
    forward.graph.add_backward_pass()
    written = {buffer for node in forward.graph.nodes for buffer in node.outputs}
    for tensor in store.optimizer.tensors:
        if tensor.gradient and tensor.gradient not in written:  # no loss depends on it
            tensor.gradient.memory.allocate()
            tensor.gradient.zero()
    schedules, update = store.optimizer.begin_step(), store.optimizer.finish_step()
    passes_over_batch = ranks.averaging(_launches(forward, options, update), store.batch_results())
    return Program([*schedules, *passes_over_batch, *update])


def validation_step(
    network: Network,
    store: ParameterStore,
    feed: Feed,
    precision: Precision,
    tallies: Sequence[Tally],
    options: Options = USUAL,
) -> Program:
    forward = ForwardPass(network, store, feed, Graph(store.device, precision, training=False))
    for tally in tallies:
        forward.score(tally)
    return Program(_launches(forward, options))


def _launches(forward: ForwardPass, options: Options, after: Sequence[Launch] = ()) -> list[Launch]:
    """Those that come before the ones `after`. Validation is not worth the time that tuning takes."""
    read_later = {buffer.memory for launch in after for buffer in launch.reads}
    results = [out for node in forward.graph.nodes for out in node.outputs if out.memory in read_later]
    nodes = passes.prune(forward.graph.nodes, results)
    nodes = passes.fuse(nodes, results) if options.fuse else nodes
    is_tuned = forward.graph.training and not options.deterministic
    launches = tuned(forward.graph.device, lambda: passes.lower(nodes)) if is_tuned else passes.lower(nodes)
    return [*launches, *batches.count_step(forward.feed.step)]
