"""Translates layers into the IR. A layer sums its edges, then applies batch norm, an activation and dropout."""

import functools
from collections.abc import Callable, Sequence

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import CELLS, Edge, op_for
from convnet.formats.pbtxt.layer import Layer, check_indices, check_settings, declared_channels, slice_of, slices_of
from convnet.formats.pbtxt.schema import (
    FINAL_STATE_TYPES,
    INITIAL_STATE_TYPES,
    RECURRENT_INPUT_TYPES,
    UNSUMMED_TYPES,
    edge_kind,
    edge_name,
    enum_name,
)
from convnet.ir.graph import Graph
from convnet.ir.op import Op
from convnet.ir.ops.activation import Activate
from convnet.ir.ops.add import Add
from convnet.ir.ops.batch_norm import BatchNorm
from convnet.ir.ops.concat import Concat
from convnet.ir.ops.conv import Conv
from convnet.ir.ops.gaussian_dropout import GaussianDropout
from convnet.ir.ops.one_hot import OneHot
from convnet.ir.ops.pad import Pad
from convnet.ir.ops.recurrent import STATES, Recurrent
from convnet.ir.ops.reframe import Reframe
from convnet.ir.ops.slice import Slice
from convnet.ir.ops.softmax import Softmax
from convnet.ir.values import Shape, Value, ValueType, describe_size
from convnet.support.errors import ConvnetError, concerning
from cudamat.ops.epilogue import Activation

ACTIVATIONS = {"RECTIFIED_LINEAR": Activation.RELU} | {activation.name: activation for activation in Activation}
RECURRENT_INPUTS = dict(zip(RECURRENT_INPUT_TYPES, (*STATES, "lengths"), strict=True))


class Translation:
    """Builds `graph` a layer at a time. Each layer must come after those that it reads."""

    def __init__(self, patch_size: int = 0, saved_name: Callable[[schema.Edge], str] = edge_name) -> None:
        """Takes the model's default input size, and a function that names an edge in checkpoints."""
        self.graph = Graph()
        self.layers: dict[str, Layer] = {}
        self._patch_size, self._saved_name = patch_size, saved_name

    def add_layer(self, config: schema.Layer, entering: Sequence[schema.Edge], leaving: Sequence[schema.Edge]) -> None:
        """Adds the ops of a layer and of the edges that enter it. A layer that no edge leaves is an output."""
        with concerning(label := f"layer '{config.name}'"):
            check_settings(config)
        edges = self._add_edges(config, entering, is_output=not leaving)
        with concerning(label):
            if not entering and not leaving:
                raise ConvnetError("no edge enters or leaves it; connect it, or remove it.")
            summed = [edge for edge in edges if edge.is_summed]
            frame = _common_shape(config, summed) if edges else self._input_shape(config)
            frames = summed[0].op.y.frames if edges else max(config.image_size_t, 1)
            shape = frame._replace(channels=frames * frame.channels)
            needs_geometry = bool(edges) or config.batch_normalize or config.one_hot
            needs_geometry |= any(edge.source_slice or edge_kind(edge) != "FC" for edge in leaving)
            stored = shape if needs_geometry else Shape(1, 1, shape.size)
            layer = self.layers[config.name] = Layer(config, shape, stored, not leaving, edges, frames)
            check_indices(layer)
            has_lengths = any(edge_kind(edge) == "LENGTHS" for edge in leaving)
            self._add_stages(layer, self._sum(layer, summed) if edges else self._input(layer, has_lengths))

    def _add(self, layer: Layer, op: Op, *inputs: Value, dtype: ValueType | None = None) -> Value:
        op.name, op.label = layer.name, layer.label
        y = self.graph.add(op, *inputs, dtype=dtype)
        y.name = f"{layer.name}/{type(op).__name__.lower()}"
        return y

    def _reframed(self, layer: Layer, x: Value, frames: int) -> Value:
        return x if x.frames == frames else self._add(layer, Reframe(frames=frames), x)

    def _input(self, layer: Layer, has_lengths: bool) -> Value:
        if layer.config.one_hot:
            layer.data = Value(f"{layer.name}/indices", layer.row, dtype=ValueType.FLOAT32)
            return self._add(layer, OneHot(classes=layer.classes), layer.data, dtype=ValueType.COMPUTE)
        layer.data = Value(layer.name, layer.stored, dtype=ValueType.FLOAT32 if has_lengths else ValueType.COMPUTE)
        return self._reframed(layer, layer.data, layer.stored_frames)

    def _sum(self, layer: Layer, edges: list[Edge]) -> Value:
        """Sums the edges into each slice, concatenates the slices, and adds the edges into the whole layer."""
        slices, terms = slices_of(layer.config), dict[str, list[Value]]()
        for edge in edges:
            terms.setdefault(edge.config.dest_slice, []).append(edge.op.y)
        total = functools.partial(functools.reduce, lambda first, second: self._add(layer, Add(), first, second))
        if fed := [name for name in slices if name in terms]:
            concat = Concat(starts=[slices[name].start for name in fed], channels=layer.frame.channels)
            terms.setdefault("", []).append(self._add(layer, concat, *(total(terms[name]) for name in fed)))
        return total(terms[""])

    def _add_stages(self, layer: Layer, x: Value) -> None:
        config, frames = layer.config, layer.stored_frames
        if config.batch_normalize:
            norm = BatchNorm(
                epsilon=config.bn_epsilon,
                decay=config.bn_f,
                is_standard=enum_name(config, "bn_form") == "STANDARD",
                uses_running_statistics=config.bn_frozen,
            )
            x = self._add(layer, norm, x, dtype=ValueType.FLOAT32 if layer.is_output else ValueType.COMPUTE)
            layer.parameters = [*norm.parameters.values()]
            norm.parameters["gamma"].fill = config.init_gamma
            for parameter in layer.parameters:
                parameter.owner = config
        layer.logits = x if layer.activation == "FRAME_SOFTMAX" else self._reframed(layer, x, 1)
        softmax = Softmax(axis="CHANNELS" if layer.has_masks else None)
        y = self._add(layer, softmax, layer.logits) if layer.has_softmax else self._activated(layer, x)
        layer.value, layer.by_frame = self._reframed(layer, y, 1), self._reframed(layer, y, frames)
        layer.value.name = layer.name
        if layer.is_output:
            layer.data = Value(f"{layer.name}/targets", Shape(1, 1, layer.row.size), dtype=ValueType.FLOAT32)

    def _activated(self, layer: Layer, x: Value) -> Value:
        config, function = layer.config, ACTIVATIONS[layer.activation]
        dropout = 0.0 if config.gaussian_dropout else config.dropprob
        if function is not Activation.LINEAR or dropout:
            slope = config.leaky_slope if function is Activation.LEAKY_RELU else 0.0
            x = self._add(layer, Activate(function=function, slope=slope, dropout=dropout), x)
        if config.gaussian_dropout and config.dropprob:
            x = self._add(layer, GaussianDropout(std=config.dropprob, limit=config.max_act_gaussian_dropout), x)
        return x

    def _add_edges(self, dest: schema.Layer, configs: Sequence[schema.Edge], is_output: bool) -> list[Edge]:
        """Returns the edges that are summed, and then those that give one of those its further inputs."""
        presets = [self._add_edge(config, dest) for config in configs if edge_kind(config) in RECURRENT_INPUT_TYPES]
        operands = [self._add_edge(config, dest) for config in configs if edge_kind(config) == "OPERAND"]
        summed = [config for config in configs if edge_kind(config) not in UNSUMMED_TYPES]
        # The ops' order decides how 16-bit gradients round: edges into the whole layer come first, then each slice's.
        order = sorted(range(len(summed)), key=lambda index: summed[index].dest_slice)
        added = {index: self._add_edge(summed[index], dest, presets, operands) for index in order}
        edges = [added[index] for index in range(len(summed))]
        is_float32 = is_output or (dest.batch_normalize and any(edge.op.needs_float32 for edge in edges))
        for edge in edges:
            edge.op.y.dtype = ValueType.FLOAT32 if is_float32 else ValueType.COMPUTE
        for preset in presets:
            with concerning(preset.label):
                self._check_preset(preset, presets, _recurrent_among(edges, dest.name))
        if operands and (count := sum(any(edge.op.operand_counts) for edge in edges)) != 1:
            raise ConvnetError(
                f"{operands[0].label}: it needs exactly one edge into layer '{dest.name}' whose op takes an operand, "
                f"such as binary, but that layer has {count}."
            )
        return edges + presets + operands

    def _add_edge(
        self, config: schema.Edge, dest: schema.Layer, presets: Sequence[Edge] = (), operands: Sequence[Edge] = ()
    ) -> Edge:
        source, kind = self.layers[config.source], edge_kind(config)
        with concerning(label := f"edge '{edge_name(config)}'"):
            x = source.by_frame
            if kind in FINAL_STATE_TYPES:
                _check_state(recurrent := _recurrent_among(source.incoming, source.name), kind)
                x = recurrent.outputs[1 + FINAL_STATE_TYPES.index(kind)]
                if config.source_slice:
                    raise ConvnetError("a final state has no slices; give it a layer of its own, and slice that.")
            if name := config.source_slice:
                kept = slice_of(source.config, name)
                part = Slice(
                    start=(kept.start, 0, 0), size=(len(kept), 0, 0), name=f"{source.name}[{name}]", label=label
                )
                x = self.graph.add(part, x)
            channels = len(slice_of(dest, config.dest_slice)) if config.dest_slice else declared_channels(dest)
            op, inputs = op_for(config, x, channels), [x]
            if isinstance(op, Recurrent):
                op.other_inputs = [RECURRENT_INPUTS[preset.kind] for preset in presets]
                inputs += [preset.op.y for preset in presets]
            elif any(op.operand_counts):
                inputs += _operands_of(op, x, operands)
            elif isinstance(op, Conv) and kind == "CONVOLUTIONAL" and config.padding_mode:
                inputs = [self._padded(op, x, enum_name(config, "padding_mode"))]
            self.graph.add(op, *inputs)
        for parameter in op.parameters.values():
            parameter.owner, parameter.owner_name = config, self._saved_name(config)
            parameter.fill = config.init_wt if parameter.role == "weight" else config.init_bias
        return Edge(config, op)

    def _padded(self, conv: Conv, x: Value, mode: str) -> Value:
        """Moves a convolution's padding into an op of its own, because convolutions pad only with zeros."""
        before, after = (0, *conv.window.padding), (0, *conv.window.padding_after)
        conv.window = conv.window._replace(padding=(0, 0), end_padding=None)
        return self.graph.add(Pad(before=before, after=after, mode=mode, name=f"{conv.name}/pad", label=conv.label), x)

    def _check_preset(self, preset: Edge, presets: list[Edge], recurrent: Recurrent) -> None:
        if any(other is not preset and other.kind == preset.kind for other in presets):
            raise ConvnetError(f"layer '{preset.config.dest}' has another {preset.kind} edge; remove one.")
        _check_state(recurrent, preset.kind)
        source, channels, what = self.layers[preset.config.source], 1, "a sample's number of frames"
        if preset.kind in INITIAL_STATE_TYPES:
            channels, what = recurrent.state_channels, f"{recurrent.hidden} for each stack and direction"
        if (preset.op.y.frames, preset.shape) != (1, Shape(1, 1, channels)):
            raise ConvnetError(
                f"its source is {describe_size(preset.shape, preset.op.y.frames)}, but {recurrent.label} takes "
                f"{channels}x1x1: {what}. Give layer '{source.name}' num_channels: {channels}, and no other size."
            )
        if preset.kind == "LENGTHS":
            source.longest = min(recurrent.x.frames, source.longest or recurrent.x.frames)

    def _input_shape(self, config: schema.Layer) -> Shape:
        height, width = (size if size > 0 else self._patch_size for size in (config.image_size_y, config.image_size_x))
        if min(height, width, declared_channels(config)) < 1:
            raise ConvnetError(
                "no edge enters it, so as an input it needs positive num_channels, image_size_y and image_size_x."
            )
        return Shape(height, width, declared_channels(config))


def _operands_of(op: Op, x: Value, edges: Sequence[Edge]) -> list[Value]:
    if len(edges) not in op.operand_counts:
        counts = " or ".join(map(str, op.operand_counts))
        raise ConvnetError(f"its layer has {len(edges)} edges of the type OPERAND, but its op takes {counts}.")
    for edge in edges:
        if edge.op.y.frames != x.frames:
            raise ConvnetError(f"its source has {x.frames} frames, but that of {edge.label} has {edge.op.y.frames}.")
    return [edge.op.y for edge in edges]


def _recurrent_among(edges: list[Edge], layer: str) -> Recurrent:
    found = [edge.op for edge in edges if isinstance(edge.op, Recurrent)]
    if len(found) != 1:
        raise ConvnetError(
            f"it needs exactly one recurrent edge into layer '{layer}', which has {len(found)}; those are "
            f"{', '.join(CELLS)}."
        )
    return found[0]


def _check_state(op: Recurrent, kind: str) -> None:
    if kind.endswith("_CELL") and "cell" not in op.states:
        cell = next(name for name, cell in CELLS.items() if cell is op.cell)
        raise ConvnetError(f"only an LSTM has a cell, and {op.label} is {cell}; use {kind[:-4]}STATE.")


def _common_shape(config: schema.Layer, edges: list[Edge]) -> Shape:
    first, slices, declared = edges[0], slices_of(config), declared_channels(config)
    for edge in edges:
        name = edge.config.dest_slice
        wanted = len(slices[name]) if name else declared
        if wanted and edge.shape.channels != wanted:
            whose = f" of the slice '{name}'" if name else ", with the slices'," if slices else ""
            raise ConvnetError(
                f"num_channels{whose} is {wanted}, but {edge.label} gives {edge.shape.channels}; make them equal."
            )
        is_as_large = (edge.op.y.frames, *edge.shape[:2]) == (first.op.y.frames, *first.shape[:2])
        if not is_as_large or (not declared and edge.shape != first.shape):
            remedy = "change a kernel, stride or padding"
            if is_as_large:
                remedy = "match their channels with a 1x1 convolution, or join them with a layer_slice for each"
            raise ConvnetError(
                f"{first.label} gives {describe_size(first.shape, first.op.y.frames)}, but {edge.label} gives "
                f"{describe_size(edge.shape, edge.op.y.frames)}; "
                f"edges into one layer are {'joined' if slices else 'summed'}, so {remedy}."
            )
    if "" not in (fed := {edge.config.dest_slice for edge in edges}):
        if unfed := [name for name in slices if name not in fed]:
            raise ConvnetError(f"no edge enters its slice '{unfed[0]}'; add one with that dest_slice, or remove it.")
        if config.num_channels > 0:
            raise ConvnetError("num_channels adds channels beside its slices, but no edge enters those; remove it.")
    return first.shape._replace(channels=declared or first.shape.channels)
