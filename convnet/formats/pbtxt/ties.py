"""Resolves each tied edge to its owner, which is the untied edge whose weights and settings it uses."""

import copy
from collections.abc import Sequence

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import edge_kind, edge_name, op_message
from convnet.support.errors import ConvnetError, concerning, suggestion

# A tied edge takes from its owner every field whose name has one of these prefixes, and a typed op's attributes.
INHERITED = (
    *("kernel_size", "stride", "padding", "dilation", "groups", "shared_bias", "has_no_bias", "sample_factor"),
    *("add_scale", "pow_scale", "frac_of_filters_response_norm", "response_norm_in_blocks"),
    *("ceil_mode", "average_counts_padding", "first_maximum_only", "num_stacks", "bidirectional", "adaptive_rate"),
)


def edges_by_name(edges: Sequence[schema.Edge]) -> dict[str, schema.Edge]:
    """Returns the edges by name. If two share a name, as in a residual block, the kind that is tied to wins."""
    ties = {(edge.tied_to, edge_kind(edge)) for edge in edges}
    return {
        edge_name(edge): edge for edge in sorted(edges, key=lambda edge: (edge_name(edge), edge_kind(edge)) in ties)
    }


def owners_of(edges: Sequence[schema.Edge]) -> dict[str, schema.Edge]:
    """Maps each name in a tied_to to the untied edge that it leads to."""
    by_name = edges_by_name(edges)
    owners: dict[str, schema.Edge] = {}
    for edge in edges:
        with concerning(f"edge '{edge_name(edge)}'"):
            owner, visited = edge, dict[str, None]()
            while name := owner.tied_to:
                if name not in by_name:
                    raise ConvnetError(f"tied_to names no edge: '{name}'. {suggestion(name, by_name)}")
                if name in visited:
                    raise ConvnetError(f"tied_to goes round in a circle, through '{name}'; leave one edge untied.")
                owner, visited[name] = owners.get(name, by_name[name]), None
            if edge_kind(owner) != edge_kind(edge):
                raise ConvnetError(
                    f"it is {edge_kind(edge)}, but is tied to an edge that is {edge_kind(owner)}; "
                    f"repeat that {'edge_type' if op_message(owner) is None else 'op'}."
                )
        owners |= dict.fromkeys(visited, owner)
    return owners


def with_settings_of(owner: schema.Edge, tied: schema.Edge) -> schema.Edge:
    """Returns a copy of a tied edge that has its owner's shared settings."""
    merged = copy.deepcopy(tied)
    for name in merged.DESCRIPTOR.fields_by_name:
        if name.startswith(INHERITED):
            setattr(merged, name, getattr(owner, name)) if owner.HasField(name) else merged.ClearField(name)
    if field := owner.WhichOneof("op"):
        getattr(merged, field).CopyFrom(op_message(owner))
    return merged
