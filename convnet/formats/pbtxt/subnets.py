"""Inlines a model's subnets as layers and edges, so that no other module has to handle subnets."""

import copy
import os
from collections.abc import Callable
from pathlib import Path

from convnet.formats.pbtxt import limits, schema
from convnet.formats.pbtxt.schema import edge_name, enum_name, has_trainable_weights, owns_weights, saved_names
from convnet.formats.pbtxt.ties import edges_by_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError, concerning, suggestion


def expand_subnets(model: schema.Model, path: Path, read: Callable[[Path], schema.Model]) -> None:
    """Inlines the subnets of `model`, which came from `path`. `read` returns another file's model, unexpanded."""
    if model.subnet:
        _Expansion(read).expand(model, [path])
        limits.check_config(model)


class _Expansion:
    """Expands subnets, and counts every inclusion at any depth against the limits.

    Otherwise a few files that each include the next one twice would take exponential time.
    """

    def __init__(self, read: Callable[[Path], schema.Model]) -> None:
        self._read = read
        self._models: dict[Path, schema.Model] = {}
        self._count = self._bytes = 0

    def expand(self, model: schema.Model, chain: list[Path]) -> None:
        """Inlines the subnets of `model`. `chain` lists the files that include the model, and then its own file."""
        for subnet in model.subnet:
            with concerning(f"subnet '{subnet.name}'"):
                inner = self._copy_of(path := Path(subnet.model_file), chain)
                with concerning(path):
                    self.expand(inner, [*chain, path])
                _include(inner, subnet, model)
                limits.check_count("layer", len(model.layer), "with it, ")
                limits.check_count("edge", len(model.edge), "with it, ")
        names = {layer.name: None for layer in model.layer}  # A subnet may be merged with a later subnet's layer.
        for name, merge in ((subnet.name, merge) for subnet in model.subnet for merge in subnet.merge_layer):
            if merge.net_layer not in names:
                raise ConvnetError(
                    f"subnet '{name}': merge_layer: the outer model has no layer '{merge.net_layer}'. "
                    + suggestion(merge.net_layer, names)
                )
        model.ClearField("subnet")

    def _copy_of(self, path: Path, chain: list[Path]) -> schema.Model:
        if path not in self._models:
            self._models[path] = self._read(path)
        if any(os.path.exists(outer) and path.samefile(outer) for outer in chain):
            raise ConvnetError(f"a model includes itself, {' -> '.join(map(str, [*chain, path]))}; remove one subnet.")
        if len(chain) > limits.MAX_SUBNET_DEPTH:
            raise ConvnetError(f"subnets are nested over the limit of {limits.MAX_SUBNET_DEPTH} deep; nest fewer.")
        self._count, self._bytes = self._count + 1, self._bytes + self._models[path].ByteSize()
        limits.check_count("subnet", self._count, "with it, ")
        if self._bytes > limits.MAX_CONFIG_BYTES:
            raise ConvnetError(
                f"with it, the subnets are over the limit of {limits.MAX_CONFIG_BYTES >> 20} MiB; use fewer."
            )
        return copy.deepcopy(self._models[path])


def _include(inner: schema.Model, subnet: schema.Subnet, model: schema.Model) -> None:
    """Moves the layers and edges of `inner` into `model`."""
    if subnet.num_channels_multiplier < 1:
        raise ConvnetError(f"num_channels_multiplier is {subnet.num_channels_multiplier}; it must be 1 or more.")
    names, dropped = _new_names(inner, subnet)
    _set_pretrained_sources(inner, subnet.parameters_file)
    for layer in inner.layer:
        if layer.name not in dropped:
            with concerning(f"layer '{layer.name}'"):
                _adapt_layer(layer, subnet, names)
            model.layer.append(layer)
    by_old_name, kept = edges_by_name(inner.edge), []
    for edge in inner.edge:
        for end in (edge.source, edge.dest):
            if end not in names:
                raise ConvnetError(f"edge '{edge_name(edge)}': there is no layer '{end}'. {suggestion(end, names)}")
        edge.source, edge.dest = names[edge.source], names[edge.dest]
        if edge.source and edge.dest:
            kept.append(edge)
    for edge in kept:
        with concerning(f"edge '{edge_name(edge)}'"):
            _adapt_edge(edge, subnet, by_old_name.get(edge.tied_to, edge))
    model.edge.extend(kept)


def _new_names(inner: schema.Model, subnet: schema.Subnet) -> tuple[dict[str, str], set[str]]:
    """Returns each layer's new name by its old name and aliases, and the layers that are merged or removed.

    A removed layer's new name is "".
    """
    by_alias = {name: layer.name for layer in inner.layer for name in (*layer.alias, layer.name)}
    replacements = [("merge_layer", merge.subnet_layer, merge.net_layer) for merge in subnet.merge_layer]
    dropped: dict[str, str] = {}
    for field, name, replacement in [*replacements, *(("remove_layer", name, "") for name in subnet.remove_layer)]:
        if name not in by_alias:
            raise ConvnetError(f"{field}: {subnet.model_file} has no layer '{name}'. {suggestion(name, by_alias)}")
        if dropped.setdefault(by_alias[name], replacement) != replacement:
            raise ConvnetError(f"{field}: its layer '{name}' is merged already; merge a layer once, or remove it.")
    return {name: dropped.get(layer, f"{subnet.name}_{layer}") for name, layer in by_alias.items()}, set(dropped)


def _set_pretrained_sources(inner: schema.Model, parameters_file: str) -> None:
    """Records each edge's checkpoint and its name there, before the edge is renamed.

    An edge without weights needs this too, because the batch norm of its destination is loaded through it.
    """
    reinitialized = {edge.dest for edge in inner.edge if edge.HasField("initialization")}
    saved_name = saved_names(inner.edge)
    for edge in inner.edge:
        inherits = not edge.HasField("initialization") and (owns_weights(edge) or edge.dest not in reinitialized)
        if parameters_file or (inner.pretrained_model and inherits):
            set_from(edge, {"initialization": "PRETRAINED", "pretrained_model": parameters_file or None})
            edge.ClearField("pretrained_edge_name")
        elif edge.pretrained_model or enum_name(edge, "initialization") != "PRETRAINED":
            continue
        edge.pretrained_model = edge.pretrained_model or inner.pretrained_model
        edge.pretrained_edge_name = edge.pretrained_edge_name or saved_name(edge)


def _adapt_layer(layer: schema.Layer, subnet: schema.Subnet, names: dict[str, str]) -> None:
    """Renames a layer and applies the subnet's settings to it.

    A `tied_data` that names none of the subnet's layers refers to the outer model, as in Toronto ConvNet.
    """
    layer.name, layer.alias[:] = names[layer.name], [f"{subnet.name}_{alias}" for alias in layer.alias]
    if layer.tied_data and names.get(layer.tied_data, layer.name) != layer.name:
        if not names[layer.tied_data]:
            raise ConvnetError(f"its tied_data '{layer.tied_data}' is removed; remove both layers, or neither.")
        layer.tied_data = names[layer.tied_data]
    if subnet.num_channels_multiplier > 1:
        parts: list[schema.Layer | schema.LayerSlice] = [layer, *layer.layer_slice]
        for part in (part for part in parts if part.num_channels > 0):
            set_from(part, {"num_channels": part.num_channels * subnet.num_channels_multiplier})
        schema.clear(layer, "class_name", "mask_value")
    if layer.batch_normalize and subnet.block_backprop:
        layer.bn_frozen = True
    if layer.batch_normalize and subnet.start_optimization_after:
        for optimizer in (layer.gamma_optimizer, layer.beta_optimizer):
            optimizer.start_optimization_after = subnet.start_optimization_after
    _offset_gpu_id(layer, subnet)


def _adapt_edge(edge: schema.Edge, subnet: schema.Subnet, owner: schema.Edge) -> None:
    """Applies the subnet's settings to an edge. `owner` is the subnet's edge that it is tied to, or else itself."""
    if owner is not edge:
        if not (owner.source and owner.dest):
            raise ConvnetError(f"it is tied to '{edge.tied_to}', which remove_layer drops; remove both, or neither.")
        edge.tied_to = edge_name(owner)
    if subnet.block_backprop:
        edge.block_backprop = True
    if has_trainable_weights(edge) and not edge.tied_to:
        for optimizer in (edge.weight_optimizer, edge.bias_optimizer):
            optimizer.start_optimization_after = subnet.start_optimization_after
    _offset_gpu_id(edge, subnet)


def _offset_gpu_id(config: schema.Layer | schema.Edge, subnet: schema.Subnet) -> None:
    if subnet.gpu_id_offset:
        set_from(config, {"gpu_id": config.gpu_id + subnet.gpu_id_offset})
