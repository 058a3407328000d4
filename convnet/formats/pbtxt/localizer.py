"""Finds the receptive field of each position of a localizer's output."""

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField, ReceptiveFields


def fields_of_view(network: Network, output: Layer) -> ReceptiveFields:
    """Follows each layer's first edge. Lengths are measured in patch_size, or else in the input's width."""
    if output.shape.channels != 4 or output.has_labels or not output.is_output:
        raise ConvnetError(
            f"{output.label} takes boxes, so it must be an output without class labels, and with 4 channels: xmin, "
            "ymin, xmax and ymax."
        )
    layer, fields = output, (ReceptiveField(), ReceptiveField())
    while layer.incoming:
        edge = layer.incoming[0]
        layer = network.layers[edge.config.source]
        y, x = (
            ReceptiveField(
                own.start + above.start * own.stride,
                above.stride * own.stride,
                (above.size - 1) * own.stride + own.size,
            )
            for above, own in zip(fields, edge.op.receptive_field(), strict=True)
        )
        fields = y, x
    unit = network.model.patch_size if network.model.patch_size > 0 else layer.shape.width
    if layer.stored != layer.shape:  # An FC edge read it flat.
        fields = ReceptiveField(0, 1, layer.shape.height), ReceptiveField(0, 1, layer.shape.width)
    return ReceptiveFields(output.shape.height, output.shape.width, *fields, unit)
