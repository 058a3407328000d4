"""What each position of a localizer's output sees of its input."""

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import FieldsOfView, Sight


def fields_of_view(network: Network, output: Layer) -> FieldsOfView:
    """Through each layer's first edge. Lengths are measured in patch_size, or else in the input's width."""
    if output.shape.channels != 4 or output.has_labels or not output.is_output:
        raise ConvnetError(
            f"{output.label} takes boxes, so it must be an output without class labels, and with 4 channels: xmin, "
            "ymin, xmax and ymax."
        )
    layer, sights = output, (Sight(), Sight())
    while layer.incoming:
        edge = layer.incoming[0]
        layer = network.layers[edge.config.source]
        y, x = (
            Sight(
                own.start + above.start * own.stride,
                above.stride * own.stride,
                (above.size - 1) * own.stride + own.size,
            )
            for above, own in zip(sights, edge.sights(), strict=True)
        )
        sights = y, x
    unit = network.model.patch_size if network.model.patch_size > 0 else layer.shape.width
    if layer.stored != layer.shape:  # an FC edge saw it flat
        sights = Sight(0, 1, layer.shape.height), Sight(0, 1, layer.shape.width)
    return FieldsOfView(output.shape.height, output.shape.width, *sights, unit)
