"""Which gradients of an edge are checked, and the verdict on each."""

import functools
import math
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.edges.adder import Adder
from convnet.formats.pbtxt.edges.base import Edge
from convnet.formats.pbtxt.edges.pool import MaxPool
from convnet.formats.pbtxt.edges.recurrent import Carrier, Recurrent
from convnet.formats.pbtxt.network import Network
from convnet.ir.parameters import Parameter, TrainingStore
from convnet.support.errors import ConvnetError
from convnet.support.seeds import generator_for
from convnet.training.checking.compiled import RandomBatch, WholeNetwork, source_of
from convnet.training.checking.differences import TOLERANCE, Slopes, Variable

USUAL_COUNT, USUAL_EPSILONS = 10, (1e-2, 1e-3, 1e-4)


class Finding(NamedTuple):
    """Of an edge's "weights", "bias" or "source". The `indices` of a parameter's elements are flat, in files' order."""

    part: str
    indices: np.ndarray
    elements: Slopes
    whole: Slopes
    has_ties: bool = False

    @property
    def passes(self) -> bool:
        """The original's rule, or that of what noise cannot explain. A few elements might miss a fault of the whole."""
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
    return list(edge.config.grad_check_epsilon or USUAL_EPSILONS)


class Checker:
    """`store` has the weights. It sets every scale_gradients of the network to 1, which gives true gradients."""

    def __init__(self, network: Network, store: TrainingStore, batch_size: int) -> None:
        self._network, self._store = network, store
        for edge in network.edges:
            edge.config.scale_gradients = 1
        self._batch = RandomBatch(store.device, network, batch_size)
        self._as_written = WholeNetwork(network, store, self._batch)

    def why_not(self, edge: Edge) -> str | None:
        """If differences cannot check it."""
        learning = {parameter for parameter in edge.used_parameters if parameter.learns}
        if edge.config.block_backprop:
            return "it has block_backprop, and so no gradient to check"
        if isinstance(edge, Adder):
            return "not checked, as an ADDER edge's gradients are by design not the derivatives of its result"
        if learning & self._behind_adders:
            return "not checked, as its gradient comes through an ADDER edge, and so is no derivative"
        if isinstance(edge, Carrier):
            return "it only carries values, so any gradient through it is checked at the weights before it"
        if isinstance(edge, Recurrent) and not learning:
            return "not checked, as it is tied to a blocked edge; its gradient is checked at the weights before it"
        return None

    def check(self, edge: Edge) -> list[Finding]:
        parts = {("weights" if p.role == "weight" else "bias") + p.suffix: p for p in edge.used_parameters if p.learns}
        return [self._check_parameter(edge, *part) for part in parts.items()] or [self._check_source(edge)]

    @functools.cached_property
    def _behind_adders(self) -> set[Parameter]:
        layers, parameters = set[str](), set[Parameter]()
        for edge in reversed(self._network.edges):
            if not edge.config.block_backprop and (isinstance(edge, Adder) or edge.config.dest in layers):
                layers.add(edge.config.source)
                parameters.update(edge.used_parameters)
        return parameters

    def _check_source(self, edge: Edge) -> Finding:
        generator = self._generator(edge, "source")
        variable = source_of(edge, self._store, generator)
        indices = _telling(variable, edge.config.grad_check_num_params, generator)
        slopes = variable.slopes_at(indices, epsilons_of(edge))
        return Finding("source", indices, slopes, variable.slope_along_gradient(generator))

    def _check_parameter(self, edge: Edge, part: str, parameter: Parameter) -> Finding:
        places = parameter.as_columns(np.arange(parameter.size).reshape(parameter.shape)).ravel()

        def check_in(network: WholeNetwork) -> Finding:
            variable, generator = network.variable(parameter), self._generator(edge, part)
            if (count := edge.config.grad_check_num_params) > 0:
                indices = np.arange(min(count, parameter.size))
            else:
                indices = np.flatnonzero(np.isin(places, _telling(variable, count, generator)))
            slopes = variable.slopes_at(places[indices], epsilons_of(edge))
            return Finding(part, indices, slopes, variable.slope_along_gradient(generator))

        finding = check_in(self._as_written)
        if not finding.passes and self._without_ties and (second := check_in(self._without_ties)).passes:
            return second._replace(has_ties=True)
        return finding

    @functools.cached_property
    def _without_ties(self) -> WholeNetwork | None:
        """Each tied maximum gets the whole gradient, which is no derivative. The pools must be right on their own."""
        pools = [e for e in self._network.edges if isinstance(e, MaxPool) and not e.config.first_maximum_only]
        if not pools or not all(self._check_source(pool).passes for pool in pools):
            return None
        for pool in pools:
            pool.config.first_maximum_only = True
        network = WholeNetwork(self._network, self._store, self._batch)
        for pool in pools:
            pool.config.first_maximum_only = False
        return network

    def _generator(self, edge: Edge, part: str) -> np.random.Generator:
        return generator_for(self._network.model.seed, "gradient check", edge.name, part)


def _telling(variable: Variable, count: int, generator: np.random.Generator) -> np.ndarray:
    """Half are the largest, and half at random. The first few are often idle, such as those that meet padding."""
    size = variable.gradient.size
    count = min(count if count > 0 else USUAL_COUNT, size)
    largest = np.argpartition(-abs(variable.gradient), count // 2)[: count // 2]
    others = generator.choice(size, count, replace=False)
    return np.sort([*largest, *others[~np.isin(others, largest)]][:count])
