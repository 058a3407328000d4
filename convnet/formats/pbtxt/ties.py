"""Which edge a tied one takes after."""

import copy
from collections.abc import Sequence

from convnet.formats.pbtxt.schema import Config, edge_name, enum_name
from convnet.support.errors import ConvnetError, concerning, suggestion

# Every field whose name starts so comes from the owner.
INHERITED = (
    *("kernel_size", "stride", "padding", "dilation", "groups", "shared_bias", "has_no_bias", "sample_factor"),
    *("add_scale", "pow_scale", "frac_of_filters_response_norm", "response_norm_in_blocks"),
    *("ceil_mode", "average_counts_padding", "first_maximum_only", "num_stacks", "bidirectional", "adaptive_rate"),
)


def edges_by_name(edges: Sequence[Config]) -> dict[str, Config]:
    """A residual block's two edges share a name. It then means the one of the type that is tied to it."""
    ties = {(edge.tied_to, edge.edge_type) for edge in edges}
    return {edge_name(edge): edge for edge in sorted(edges, key=lambda edge: (edge_name(edge), edge.edge_type) in ties)}


def owners_of(edges: Sequence[Config]) -> dict[str, Config]:
    """By each name that a tied_to holds: the untied edge that it leads to."""
    by_name = edges_by_name(edges)
    owners: dict[str, Config] = {}
    for edge in edges:
        with concerning(f"edge '{edge_name(edge)}'"):
            owner, passed = edge, dict[str, None]()
            while name := owner.tied_to:
                if name not in by_name:
                    raise ConvnetError(f"tied_to names no edge: '{name}'. {suggestion(name, by_name)}")
                if name in passed:
                    raise ConvnetError(f"tied_to goes round in a circle, through '{name}'; leave one edge untied.")
                owner, passed[name] = owners.get(name, by_name[name]), None
            if owner.edge_type != edge.edge_type:
                kinds = [enum_name(each, "edge_type") for each in (edge, owner)]
                raise ConvnetError(
                    f"it is {kinds[0]}, but is tied to an edge that is {kinds[1]}; repeat that edge_type."
                )
        owners |= dict.fromkeys(passed, owner)
    return owners


def with_settings_of(owner: Config, tied: Config) -> Config:
    merged = copy.deepcopy(tied)
    for name in merged.DESCRIPTOR.fields_by_name:
        if name.startswith(INHERITED):
            setattr(merged, name, getattr(owner, name)) if owner.HasField(name) else merged.ClearField(name)
    return merged
