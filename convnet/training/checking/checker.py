"""Chooses which gradients of an edge are checked, and gives a verdict on each."""

import functools
import math
from typing import NamedTuple

import numpy as np

from convnet.compiler.outputs import with_losses
from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.network import Network
from convnet.ir.graph import Graph
from convnet.ir.op import Op
from convnet.ir.parameters import Parameter
from convnet.ir.stores import TrainingStore
from convnet.ir.values import Value
from convnet.support.errors import ConvnetError
from convnet.support.seeds import generator_for
from convnet.training.checking.compiled import RandomBatch, WholeNetwork, input_of
from convnet.training.checking.differences import TOLERANCE, Slopes, Variable

DEFAULT_COUNT, DEFAULT_EPSILONS = 10, (1e-2, 1e-3, 1e-4)


class Finding(NamedTuple):
    """Holds the result for an edge's "weights", "bias", "source" or an operand. `indices` are in files' order."""

    part: str
    indices: np.ndarray
    elements: Slopes
    whole: Slopes
    has_ties: bool = False

    @property
    def passes(self) -> bool:
        """Applies Toronto ConvNet's rule, allowing for noise. A few elements might miss a fault, so `whole` counts."""
        is_close = self.elements.error() < TOLERANCE or self.elements.unexplained_error() < TOLERANCE
        return is_close and self.whole.unexplained_error() < TOLERANCE

    @property
    def verdict(self) -> str:
        if not self.passes:
            return "FAILED"
        if self.whole.is_lost_in_noise():
            return "passed: the gradient is 0, as far as float32 can tell"
        if self.has_ties:
            return "passed, counting tied maxima once"
        return "passed" if self.elements.error() < TOLERANCE else "passed, allowing for rounding and kinks"


def epsilons_of(edge: Edge) -> list[float]:
    for epsilon in edge.config.grad_check_epsilon:
        if not 0 < epsilon < math.inf:
            raise ConvnetError(f"{edge.label}: grad_check_epsilon is {epsilon:g}; give a positive step, such as 0.001.")
    return list(edge.config.grad_check_epsilon or DEFAULT_EPSILONS)


class Checker:
    """Checks the weights in `store`. It sets each op's gradient scale to 1, which gives true gradients."""

    def __init__(self, network: Network, store: TrainingStore, batch_size: int) -> None:
        self._network, self._store = network, store
        for edge in network.edges:
            edge.op.gradient_scale = 1
        self._batch = RandomBatch(store.device, network, batch_size)
        self._graph = with_losses(network)
        self._as_written = WholeNetwork(network, self._graph, store, self._batch)

    def why_not(self, edge: Edge) -> str | None:
        """Returns the reason, if finite differences cannot check the edge."""
        learning = {parameter for parameter in edge.used_parameters if parameter.learns}
        if edge.config.block_backprop:
            return "it has block_backprop, and so no gradient to check"
        if not edge.op.with_true_gradient():
            return f"not checked, as an {edge.kind} edge's gradients are by design not the derivatives of its result"
        if surrogate := next(filter(None, map(self._before_surrogates.get, learning)), None):
            return f"not checked, as its gradient comes through {surrogate.label}, whose gradient is no derivative"
        if edge.only_carries_values:
            return "it only carries values, so any gradient through it is checked at the weights before it"
        if len(edge.op.outputs) > 1 and not learning:
            return "not checked, as it is tied to a blocked edge; its gradient is checked at the weights before it"
        return None

    def check(self, edge: Edge) -> list[Finding]:
        parts = {("weights" if p.role == "weight" else "bias") + p.suffix: p for p in edge.used_parameters if p.learns}
        found = [self._check_parameter(edge, *part) for part in parts.items()]
        return found or [self._check_source(edge, index) for index in range(len(edge.op.inputs))]

    @functools.cached_property
    def _before_surrogates(self) -> dict[Parameter | Value, Op]:
        """Maps each parameter and value whose gradient comes through a surrogate gradient to an op that has one."""
        found: dict[Parameter | Value, Op] = {}
        for op in (op for op in reversed(self._network.graph.ops) if not op.frozen):
            later = next(filter(None, map(found.get, op.outputs)), None)
            if surrogate := later if op.with_true_gradient() else op:
                found |= dict.fromkeys([*op.inputs, *op.parameters.values()], surrogate)
        return found

    def _check_source(self, edge: Edge, index: int = 0) -> Finding:
        generator = self._generator(edge, part := f"operand {index}" if index else "source")
        variable = input_of(edge.op, self._network, self._store, generator, index)
        indices = _chosen_indices(variable, edge.config.grad_check_num_params, generator)
        slopes = variable.slopes_at(indices, epsilons_of(edge))
        return Finding(part, indices, slopes, variable.slope_along_gradient(generator))

    def _check_parameter(self, edge: Edge, part: str, parameter: Parameter) -> Finding:
        places = parameter.as_columns(np.arange(parameter.size).reshape(parameter.shape)).ravel()

        def check_in(network: WholeNetwork) -> Finding:
            variable, generator = network.variable(parameter), self._generator(edge, part)
            if (count := edge.config.grad_check_num_params) > 0:
                indices = np.arange(min(count, parameter.size))
            else:
                indices = np.flatnonzero(np.isin(places, _chosen_indices(variable, count, generator)))
            slopes = variable.slopes_at(places[indices], epsilons_of(edge))
            return Finding(part, indices, slopes, variable.slope_along_gradient(generator))

        finding = check_in(self._as_written)
        if not finding.passes and self._without_ties and (second := check_in(self._without_ties)).passes:
            return second._replace(has_ties=True)
        return finding

    @functools.cached_property
    def _without_ties(self) -> WholeNetwork | None:
        """Returns the network with true gradients in place of those that count ties, if those ops pass alone."""
        tied = [edge for edge in self._network.edges if edge.op.with_true_gradient() not in (edge.op, None)]
        if not tied or not all(edge.op.frozen or self._check_source(edge).passes for edge in tied):
            return None
        graph = Graph([op.with_true_gradient() or op for op in self._graph.ops])
        return WholeNetwork(self._network, graph, self._store, self._batch)

    def _generator(self, edge: Edge, part: str) -> np.random.Generator:
        return generator_for(self._network.model.seed, "gradient check", edge.name, part)


def _chosen_indices(variable: Variable, count: int, generator: np.random.Generator) -> np.ndarray:
    """Picks the largest for half, and the rest at random. The first few are often 0, as when they meet padding."""
    size = variable.gradient.size
    count = min(count if count > 0 else DEFAULT_COUNT, size)
    largest = np.argpartition(-abs(variable.gradient), count // 2)[: count // 2]
    others = generator.choice(size, count, replace=False)
    return np.sort([*largest, *others[~np.isin(others, largest)]][:count])
