"""Writes model files from Python, for networks too long to type. See docs/guides/models.md."""

import copy
from collections import deque
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import fraction_for
from convnet.formats.pbtxt.layer import declared_channels
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import complete
from convnet.formats.pbtxt.schema import RECURRENT_INPUT_TYPES, UNSUMMED_TYPES, edge_kind, enum_name
from convnet.formats.pbtxt.translation import Translation
from convnet.formats.pbtxt.writer import model_text, set_from
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError, concerning, suggestion
from convnet.support.overwrite_guard import OverwriteGuard

_LAYER_FIELDS, _EDGE_FIELDS = schema.Layer.DESCRIPTOR.fields_by_name, schema.Edge.DESCRIPTOR.fields_by_name


class Builder:
    """Builds a model. Each method adds the layer `name` and its edges, and returns that name for use as a source.

    Further keywords are fields of the schema: of `Model` in the constructor, and of `Layer` or `Edge` in the methods. A
    message is given as a dict, and an enum's value by its name, in any letter case. A window also takes
    `padding="same"`. `optimizer` is the default for both weights and biases. The attribute `model` is the `Model` so
    far, and may be edited.

    The builder's defaults differ from the schema's, and it writes them into the file:

    - The weights of `conv` and `fc` start as `KAIMING_NORMAL`, except into a softmax.
    - A convolution's bias is shared, and there is no bias before batch norm.
    - Batch norm is `STANDARD`, with a `bn_f` of 0.9.
    """

    def __init__(self, name: str, *, optimizer: Mapping[str, Any] | None = None, **fields: Any) -> None:
        """Starts a model. `optimizer` is the default for both weights and biases."""
        self.model = schema.Model()
        self._channels: dict[str, int] = {}  # A layer has 0 here if only `shape_of` can tell its channels.
        self._untranslated: deque[tuple[schema.Layer, list[schema.Edge]]] = deque()
        with concerning(f"model '{name}'"):
            if optimizer:
                set_from(self.model, {"default_weight_optimizer": optimizer, "default_bias_optimizer": optimizer})
            set_from(self.model, {"name": name, "seed": 1} | fields)
        self._translation = Translation(self.model.patch_size)

    def input(self, name: str, channels: int, height: int = 1, width: int = 1, **fields: Any) -> str:
        """Adds an input layer."""
        return self._add(name, [], {"num_channels": channels, "image_size_y": height, "image_size_x": width} | fields)

    def conv(self, name: str, source: str, channels: int, kernel_size: int, **fields: Any) -> str:
        """Adds a convolution with `channels` filters."""
        edge = {"source": source, "edge_type": "CONVOLUTIONAL", "kernel_size": kernel_size}
        return self._add(name, [edge], {"num_channels": channels} | fields)

    def adder(self, name: str, source: str, channels: int, kernel_size: int, **fields: Any) -> str:
        """Adds an adder layer, which has L1 distances in place of a convolution's products."""
        edge = {"source": source, "edge_type": "ADDER", "kernel_size": kernel_size}
        return self._add(name, [edge], {"num_channels": channels} | fields)

    def recurrent(self, name: str, source: str, channels: int, cell: str = "LSTM", **fields: Any) -> str:
        """Adds a recurrent layer. `cell` is the edge_type: LSTM, GRU, RNN_TANH or RNN_RELU.

        The keywords `initial_state`, `initial_cell` and `lengths` name the sources of edges of those types.
        """
        given = {kind: fields.pop(kind.lower(), None) for kind in RECURRENT_INPUT_TYPES}
        others = [{"source": layer, "edge_type": kind} for kind, layer in given.items() if layer]
        return self._add(name, [{"source": source, "edge_type": cell}, *others], {"num_channels": channels} | fields)

    def fc(self, name: str, source: str, channels: int, **fields: Any) -> str:
        """Adds a fully connected layer of `channels` units."""
        return self._add(name, [{"source": source, "edge_type": "FC"}], {"num_channels": channels} | fields)

    def max_pool(self, name: str, source: str, kernel_size: int | None = None, **fields: Any) -> str:
        """Adds a max pool. The stride defaults to the window's size, and the window to the whole image."""
        return self._add(name, [_pool(source, "MAXPOOL", kernel_size)], fields)

    def average_pool(self, name: str, source: str, kernel_size: int | None = None, **fields: Any) -> str:
        """Adds an average pool. The stride defaults to the window's size, and the window to the whole image."""
        return self._add(name, [_pool(source, "AVERAGE_POOL", kernel_size)], fields)

    def response_norm(
        self, name: str, source: str, size: int, alpha: float = 1e-4, beta: float = 0.75, **fields: Any
    ) -> str:
        """Computes x * (1 + alpha / size * the sum of x^2 over `size` channels)^-beta."""
        with concerning(f"layer '{name}'"):
            channels = self._count_channels(source, fields.get("source_slice", ""))
            if not 1 <= size <= channels or size % 1:
                raise ConvnetError(
                    f"size is {size}; it must be a whole number from 1 to the source's {channels} channels."
                )
            fraction = fraction_for(size, channels)
        edge = {"edge_type": "RESPONSE_NORM", "add_scale": alpha / size, "pow_scale": beta}
        return self._add(name, [edge | {"source": source, "frac_of_filters_response_norm": fraction}], fields)

    def batch_norm(self, name: str, source: str, **fields: Any) -> str:
        """Adds a batch norm as a layer of its own. Any other layer takes `batch_normalize=True`."""
        return self.add(name, [source], batch_normalize=True, **fields)

    def dropout(self, name: str, source: str, dropprob: float, **fields: Any) -> str:
        """Adds dropout as a layer of its own. Any other layer takes `dropprob`."""
        return self.add(name, [source], dropprob=dropprob, **fields)

    def add(self, name: str, sources: Sequence[str], **fields: Any) -> str:
        """Adds the sum of the sources, as for a residual connection."""
        return self._add(name, _identities(name, sources), fields)

    def concat(self, name: str, sources: Sequence[str], **fields: Any) -> str:
        """Concatenates the channels of the sources, in the order given."""
        edges, slices = _identities(name, sources), []
        for index, edge in enumerate(edges):
            edge["dest_slice"] = f"{index:0{len(str(len(edges) - 1))}}_{edge['source']}"  # Slices lie in order of name.
            with concerning(f"layer '{name}'"):
                channels = self._count_channels(edge["source"], fields.get("source_slice", ""))
            slices.append({"name": edge["dest_slice"], "num_channels": channels})
        return self._add(name, edges, {"layer_slice": slices} | fields)

    def multiply(self, name: str, sources: Sequence[str], **fields: Any) -> str:
        """Multiplies two layers element by element. An axis of one element is broadcast, as a gate's pixel is."""
        return self.op(name, sources, "binary", **fields)

    def layer_scale(self, name: str, source: str, initial: float = 1e-6, **fields: Any) -> str:
        """Multiplies each channel by a learned factor."""
        defaults = {"weight_shape": [0, 1, 1], "initialization": "CONSTANT", "init_wt": initial}
        return self.op(name, source, "binary", **defaults | fields)

    def prelu(self, name: str, source: str, **fields: Any) -> str:
        """Adds a leaky ReLU with a learned slope for each channel."""
        return self.op(name, source, "binary", **{"function": "PRELU", "weight_shape": [0, 1, 1]} | fields)

    def op(self, name: str, source: str | Sequence[str], kind: str, **fields: Any) -> str:
        """Adds a typed op, such as "slice" or "pad". Keywords are fields of the op's message, or of Layer or Edge.

        A list of sources gives the op its operands. A single number may stand for a list of one.
        """
        if kind not in schema.OP_FIELDS:
            raise ConvnetError(f"layer '{name}': there is no op '{kind}'. {suggestion(kind, sorted(schema.OP_FIELDS))}")
        own = getattr(schema.Edge(), kind).DESCRIPTOR.fields_by_name
        attributes = {field: fields.pop(field) for field in own if field in fields}
        for field, value in attributes.items():
            if isinstance(value, Real) and hasattr(getattr(getattr(schema.Edge(), kind), field), "extend"):
                attributes[field] = [value]
        first, *others = _identities(name, [source] if isinstance(source, str) else source)
        operands = [other | {"edge_type": "OPERAND"} for other in others]
        return self._add(name, [{"source": first["source"], kind: attributes}, *operands], fields)

    def shape_of(self, name: str) -> Shape:
        """Returns the `height`, `width` and `channels` of one frame of a layer."""
        if self.model.subnet:
            raise ConvnetError(f"with subnets, the shape of '{name}' is not known yet; give it num_channels.")
        while self._untranslated:
            self._translation.add_layer(*self._untranslated[0], leaving=[schema.Edge(edge_type="IDENTITY")])
            self._untranslated.popleft()
        return self._translation.layers[name].frame

    def text(self, comment: str = "") -> str:
        """Returns the file, which has a line for each layer, and under it one for each edge that enters it."""
        return model_text(self.model, comment)

    def write(self, path: str | Path, comment: str = "", *, overwrite: bool = False) -> None:
        """Checks the network's shapes and limits, with any subnets in it, and saves `text`.

        Without `overwrite`, it refuses to replace a file that was edited since it wrote it, or that it did not write.
        """
        with concerning(f"model '{self.model.name}'"):
            complete(model := copy.deepcopy(self.model), Path(path))
            Network(model)
        path, text = Path(path), self.text(comment).encode()
        overwrite = overwrite or (path.is_file() and path.stat().st_size == len(text) and path.read_bytes() == text)
        with OverwriteGuard("Builder.write", [path], overwrite, option="overwrite=True").replacing() as (file,):
            file.write(text)

    def _add(self, name: str, edge_fields: Sequence[Mapping[str, Any]], fields: Mapping[str, Any]) -> str:
        layer, edges = schema.Layer(), [schema.Edge() for _ in edge_fields]
        if fields.get("padding") == "same":
            fields = {**fields, "padding": None, "padding_same": True}
        known = {*_LAYER_FIELDS, *(_EDGE_FIELDS if edges else ())}
        with concerning(f"layer '{name}'"):
            if unknown := [field for field in fields if field not in known]:
                raise ConvnetError(f"it has no field '{unknown[0]}'. {suggestion(unknown[0], sorted(known))}")
            set_from(layer, {"name": name} | {field: fields[field] for field in fields if field in _LAYER_FIELDS})
            if name in self._channels:
                raise ConvnetError("there is a layer of that name already; choose another.")
            if layer.batch_normalize:
                _set_unless_given(layer, bn_form="STANDARD", bn_f=0.9)
            for edge, own in zip(edges, edge_fields, strict=True):
                given = {field: fields[field] for field in fields if field in _EDGE_FIELDS}
                set_from(edge, {"dest": name, **own} | ({} if own.get("edge_type") in UNSUMMED_TYPES else given))
                if edge_kind(edge) in ("CONVOLUTIONAL", "FC"):
                    _complete_weighted(edge, layer)
                elif edge_kind(edge) == "ADDER":
                    _clear_defaults(edge)
            read = [self._channels_read(e.source, e.source_slice) for e in edges if not self._is_included(e.source)]
        is_typed_op = any(edge.WhichOneof("op") for edge in edges)
        self._channels[name] = declared_channels(layer) or (0 if is_typed_op else max(read, default=0))
        self._untranslated.append((layer, edges))
        self.model.layer.append(layer)
        self.model.edge.extend(edges)
        return name

    def _is_included(self, name: str) -> bool:
        """Returns whether a name may be that of a subnet's layer, which only `write` can tell."""
        return name not in self._channels and any(name.startswith(f"{subnet.name}_") for subnet in self.model.subnet)

    def _count_channels(self, source: str, slice_name: str) -> int:
        return self._channels_read(source, slice_name) or self.shape_of(source).channels

    def _channels_read(self, source: str, slice_name: str) -> int:
        if self._is_included(str(source)):
            raise ConvnetError(f"the channels of a subnet's '{source}' are not known yet; `add` it with num_channels.")
        if source not in self._channels:
            raise ConvnetError(f"there is no layer '{source}' yet. {suggestion(str(source), self._channels)}")
        if not slice_name:
            return self._channels[source]
        (layer,) = (layer for layer in self.model.layer if layer.name == source)
        slices = {part.name: part.num_channels for part in layer.layer_slice}
        if slice_name not in slices:
            raise ConvnetError(f"layer '{source}' has no slice '{slice_name}'. {suggestion(slice_name, slices)}")
        return slices[slice_name]


def _pool(source: str, kind: str, size: int | None) -> dict[str, Any]:
    return {"source": source, "edge_type": kind} | ({} if size is None else {"kernel_size": size, "stride": size})


def _identities(name: str, sources: Sequence[str]) -> list[dict[str, Any]]:
    if isinstance(sources, str) or not sources:
        raise ConvnetError(f"layer '{name}': give its sources as a list of one or more layers.")
    return [{"source": source, "edge_type": "IDENTITY"} for source in sources]


def _complete_weighted(edge: schema.Edge, layer: schema.Layer) -> None:
    if "SOFTMAX" not in enum_name(layer, "activation"):  # Kaiming's gain would make a softmax overconfident.
        _set_unless_given(edge, initialization="KAIMING_NORMAL")
    if layer.batch_normalize:
        _set_unless_given(edge, has_no_bias=True)
    if edge_kind(edge) == "CONVOLUTIONAL" and not edge.has_no_bias:
        _set_unless_given(edge, shared_bias=True)
    _clear_defaults(edge)


def _clear_defaults(edge: schema.Edge) -> None:
    for field, default in (("stride", 1), ("padding", 0)):
        if getattr(edge, field) == default:
            edge.ClearField(field)


def _set_unless_given(message: Message, **fields: Any) -> None:
    set_from(message, {name: value for name, value in fields.items() if not message.HasField(name)})
