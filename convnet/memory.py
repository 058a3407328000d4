"""Whether training a network fits a device's memory, and what in it is largest if not."""

import contextlib
from collections.abc import Iterator

from convnet.errors import ConvnetError
from convnet.network import Network
from convnet.precision import Precision
from cudamat.runtime.memory import Device

BYTES_TO_TRAIN = 12  # for each weight: itself, its velocity and its gradient, or a copy to save


def step_bytes(network: Network, batch_size: int, precision: Precision) -> int:
    """Roughly what training keeps of the activations: each layer's sum, and its result."""
    return 2 * batch_size * precision.dtype.itemsize * sum(layer.shape.size for layer in network.layers.values())


@contextlib.contextmanager
def fitting(network: Network, device: Device, batch_size: int, precision: Precision, origin: str) -> Iterator[None]:
    """Refuses at once what cannot fit, and explains any lack of memory inside the block."""
    layer = max(network.layers.values(), key=lambda layer: layer.shape.size)
    weight = max(network.parameters, key=lambda parameter: parameter.size, default=None)
    weights = BYTES_TO_TRAIN * sum(parameter.size for parameter in network.parameters)
    batch, free = batch_size * precision.dtype.itemsize * layer.shape.size, device.free_bytes() + device.pool.cached
    remedy = (
        f"A batch of {batch_size:,} takes {batch:,} bytes in {layer.label} alone; lower batch_size or --batch-size."
    )
    if weight and weights > batch:
        remedy = f"The largest weights take {BYTES_TO_TRAIN * weight.size:,} bytes, in {weight.owner_label}; make it smaller."
    if weights + batch > free:
        raise ConvnetError(
            f"{origin}: it is too big for the memory of {device}: it needs at least {weights + batch:,} bytes, and {free:,} are "
            f"free. {remedy}"
        )
    try:
        yield
    except MemoryError as error:
        raise ConvnetError(f"{origin}: {str(error) or 'Out of memory.'} {remedy}") from None
