"""RNN_RELU, RNN_TANH, GRU and LSTM edges, and those that carry their states and lengths."""

import math

from convnet.formats.pbtxt.edges.base import Edge, Shape, describe_size
from convnet.formats.pbtxt.edges.identity import Copy, Surroundings
from convnet.formats.pbtxt.schema import FINALS, INITIALS
from convnet.ir.nodes import slices
from convnet.ir.nodes.activations import activate
from convnet.ir.nodes.recurrence import Share, add_sweep
from convnet.ir.parameters import Draw, Parameter
from convnet.support.errors import ConvnetError
from cudamat.ops.epilogue import PLAIN, Activation
from cudamat.ops.images import Window
from cudamat.ops.recurrent import Cell, States, Sweep
from cudamat.runtime.memory import Buffer

CELLS = {"RNN_RELU": Cell.RELU, "RNN_TANH": Cell.TANH, "GRU": Cell.GRU, "LSTM": Cell.LSTM}


class Recurrent(Copy):
    """Its parameters have PyTorch's names. States have `hidden` channels for each direction of each stack in turn.

    `shares` go in that order too.
    """

    def describe(self) -> str:
        config = self.config
        stacks, both = f" x{config.num_stacks}" * (config.num_stacks > 1), " both ways" * config.bidirectional
        return self.type_name.lower().replace("_", " ") + stacks + both

    def resolve(self, channels: int) -> Shape:
        config, self.cell, self.directions = self.config, CELLS[self.type_name], 1 + self.config.bidirectional
        if not channels or channels % self.directions:
            even = ", and an even number, as each direction gives half" * config.bidirectional
            raise ConvnetError(f"layer '{config.dest}' needs num_channels{even}.")
        if config.num_stacks < 1 or not 0 <= config.stack_dropprob < 1:
            raise ConvnetError("num_stacks must be 1 or more, and stack_dropprob at least 0 and below 1.")
        self.hidden, self.state_channels = channels // self.directions, config.num_stacks * channels
        self.window, self.finals = Window(self.source[:2]), FINALS[: 1 + (self.cell is Cell.LSTM)]
        self.shares = [
            (
                self._share(f"_ih_l{stack}{direction}", Shape(1, 1, channels) if stack else self.source),
                self._share(f"_hh_l{stack}{direction}", Shape(1, 1, self.hidden)),
            )
            for stack in range(config.num_stacks)
            for direction in ("", "_reverse")[: self.directions]
        ]
        self.parameters = self.used_parameters
        self.kept_values = (4 + 2 * self.cell.gates) * self.frames * self.state_channels
        self.flops = 2 * self.frames * sum(share.weight.size for pair in self.shares for share in pair)
        return Shape(1, 1, channels)

    @property
    def used_parameters(self) -> list[Parameter]:
        return [parameter for pair in self.shares for share in pair for parameter in filter(None, share)]

    def tie_to(self, owner: Edge) -> None:
        assert isinstance(owner, Recurrent)
        if (self.source, self.shape) != (owner.source, owner.shape):
            raise ConvnetError(
                f"it goes from {self.source} to {self.shape}, but {owner.label}, to which it is tied, from "
                f"{owner.source} to {owner.shape}; give their layers the same frames' sizes."
            )
        self.shares, self.parameters = owner.shares, []

    def check_state(self, kind: str) -> None:
        if kind.endswith("_CELL") and self.cell is not Cell.LSTM:
            raise ConvnetError(f"only an LSTM has a cell, and {self.label} is {self.type_name}; use {kind[:-4]}STATE.")

    def prepare(self, around: Surroundings, x: Buffer) -> Buffer:
        graph, config, label, hidden = around.graph, self.config, self.label, self.hidden
        scale, finals = config.scale_gradients / (x.shape[0] // self.frames), []
        for stack in range(config.num_stacks):
            if stack and graph.training and config.stack_dropprob:
                x = activate(
                    graph, label, x, Activation.LINEAR, 0, around.dropout(config.stack_dropprob, self.name, stack)
                )
            parts: list[tuple[Buffer, int]] = []
            for number in range(stack * self.directions, (stack + 1) * self.directions):
                channels = range(number * hidden, (number + 1) * hidden)
                given = (around.beside.get((config.dest, kind)) for kind in INITIALS)
                initial = States(*(state and slices.take(graph, label, state, channels) for state in given))
                sweep = Sweep(self.cell, self.frames, bool(parts), around.beside.get((config.dest, "LENGTHS")))
                y, final = add_sweep(graph, around.store, label, sweep, self.shares[number], x, initial, scale)
                parts.append((y, hidden))
                finals.append(final)
            x = slices.join(graph, label, parts) if config.bidirectional else parts[0][0]
        for kind, states in zip(self.finals, zip(*finals, strict=True), strict=False):
            joined = slices.join(graph, label, [(state, hidden) for state in states])
            around.beside[config.dest, kind] = (
                graph.pointwise(label, joined, PLAIN) if config.block_backprop else joined
            )
        return x

    def _share(self, suffix: str, source: Shape) -> Share:
        gates, usual = self.cell.gates * self.hidden, Draw(False, 1 / math.sqrt(self.hidden))
        weight = Parameter(self.config, "weight", (gates, *source), self.saved_as, suffix=suffix, usual=usual)
        bias = Parameter(self.config, "bias", (1, 1, 1, gates), self.saved_as, suffix=suffix, usual=usual)
        return Share(weight, None if self.config.has_no_bias else bias)


class Carrier(Copy):
    """Takes states or lengths to or from the recurrent edge that enters a layer."""

    def describe(self) -> str:
        return self.type_name.lower().replace("_", " ")

    def resolve(self, channels: int) -> Shape:
        return self.source


class Preset(Carrier):
    """INITIAL_STATE, INITIAL_CELL or LENGTHS. It adds nothing to its layer's sum."""

    is_summed = False

    def check_for(self, recurrent: Recurrent) -> None:
        recurrent.check_state(self.type_name)
        channels, what = recurrent.state_channels, f"{recurrent.hidden} for each stack and direction"
        if self.type_name == "LENGTHS":
            channels, what = 1, "a case's number of frames"
        if (self.frames, self.shape) != (1, Shape(1, 1, channels)):
            size = describe_size(self.shape, self.frames)
            raise ConvnetError(
                f"its source is {size}, but {recurrent.label} takes {channels}x1x1: {what}. Give "
                f"layer '{self.config.source}' num_channels: {channels}, and no other size."
            )


class Final(Carrier):
    """FINAL_STATE or FINAL_CELL. Its `source` is the shape of those."""

    def prepare(self, around: Surroundings, x: Buffer) -> Buffer:
        return around.beside[self.config.source, self.type_name]


def recurrent_among(edges: list[Edge], layer: str) -> Recurrent:
    found = [edge for edge in edges if isinstance(edge, Recurrent)]
    if len(found) != 1:
        raise ConvnetError(
            f"it needs exactly one recurrent edge into layer '{layer}', which has {len(found)}; those are "
            f"{', '.join(CELLS)}."
        )
    return found[0]
