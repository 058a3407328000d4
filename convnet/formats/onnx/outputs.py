"""Gives an ONNX graph's outputs their layers and shapes, and makes layers answer to the names in the file."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from convnet.formats.draft import Imported, plain_name
from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.inputs import Input
from convnet.formats.onnx.tensors.batches import Batched, repeated_sample
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError, concerning


class _Output(NamedTuple):
    config: schema.Layer  # Its name may still change.
    shape: tuple[int, ...]
    batch_place: tuple[int, int] | None


class Outputs:
    """Collects the outputs of a graph whose nodes have all been converted."""

    def __init__(self, views: Views, inputs: Sequence[Input]) -> None:
        self._views, self._draft, self._inputs = views, views.draft, inputs
        self._outputs: dict[str, _Output] = {}

    def add(self, name: str, value: object) -> None:
        """Gives an output a layer. A layer has only one shape, so a reshaped tensor gets a new one."""
        views, view = self._views, value.view if isinstance(value, Batched) else value
        with concerning(f"output '{name}'"):
            if (sample := repeated_sample(value, views.batch)) is not None:
                value = view = views.constant(name, sample)
            if not isinstance(view, View):
                raise ConvnetError(
                    "it is a shape, indices, or a constant without a batch axis; export the model without it."
                )
            place = _batch_place(value) if isinstance(value, Batched) else None
            if place and view.size > 1 and view.shape[place[0]] > 1 and any(own.overrides_size for own in self._inputs):
                raise ConvnetError("it has several rows for each sample, as when a Reshape is for the file's own size.")
            layer = views.existing_layer(view) or (views.layer(view) if view.order else views.stored(view))
        is_taken = layer in (*map(self.layer, self._outputs), *(given.layer for given in self._inputs))
        has_default_shape = value is view and view.shape == self._draft.shapes[layer].result_shape
        if is_taken or not (has_default_shape or layer == plain_name(view.name)):
            layer = self._draft.layer("add", view.name, [layer])
        self._outputs[name] = _Output(self._draft.configs[layer], view.shape, place)

    def layer(self, name: str) -> str:
        return self._outputs[name].config.name

    def name_layers(self, nodes: Sequence[Node], values: Mapping[str, object]) -> None:
        """Drops unused layers, and lets a tensor's name, or else a node's, mean only a layer that holds its values."""
        draft, inputs = self._draft, [given.layer for given in self._inputs]
        draft.keep_only([*map(self.layer, self._outputs), *inputs])
        owners = {name: config for config in draft.configs.values() for name in (config.name, *config.alias)}
        holders = {name: self._holders(name, values.get(name)) for node in nodes for name in node.outputs}
        for node in nodes:
            generated = {node.result, plain_name(node.result)} - holders.keys()
            for name, tensor in [*((own, own) for own in node.outputs), *((own, node.outputs[0]) for own in generated)]:
                owner = owners.pop(name, None)
                if owner and owner.name not in inputs and not any(owner is own for own in holders[tensor]):
                    draft.release(name, owner.name)
        for name, tensor in [*zip(holders, holders, strict=True), *((node.name, node.outputs[0]) for node in nodes)]:
            if holders[tensor]:
                draft.alias(holders[tensor][0].name, name)

    def _holders(self, name: str, value: object) -> list[schema.Layer]:
        if name in self._outputs:
            return [self._outputs[name].config]
        view = value.view if isinstance(value, Batched) else value
        layers = self._views.layers_with(view) if isinstance(view, View) else []
        return [self._draft.configs[layer] for layer in layers if layer in self._draft.configs]

    def finish(self, last: str) -> Imported:
        """Builds the network, whose main output is the layer `last`."""
        shapes = {given.layer: given.shape for given in self._inputs}
        shapes |= {output.config.name: output.shape for output in self._outputs.values()}
        return self._draft.finish(last, shapes)._replace(
            channels_last=frozenset(given.layer for given in self._inputs if given.is_channels_last),
            batch_places={config.name: place for config, _, place in self._outputs.values() if place},
        )


def _batch_place(x: Batched) -> tuple[int, int]:
    """Returns where an output has the batch. In a file for one sample, that is an axis of one element, or axis 0."""
    if x.axis is None:
        return x.shape.index(1) if 1 in x.shape else 0, 1
    return x.axis, x.outer
