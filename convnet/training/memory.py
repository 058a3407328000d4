"""Checks that training fits a device's memory, and names the largest part if it does not."""

import contextlib
from collections.abc import Iterator

from convnet.data.dataset import Dataset
from convnet.formats.pbtxt.network import Network
from convnet.ir.values import Precision
from convnet.support.errors import ConvnetError
from cudamat.runtime.memory import Device

BYTES_TO_TRAIN = 12  # Each weight needs its value, its velocity, and its gradient or a copy to save.


def step_bytes(network: Network, batch_size: int, precision: Precision) -> int:
    """Estimates the bytes of activations that training keeps: each layer's sum and result, and what ops add."""
    values = sum(2 * layer.shape.size for layer in network.layers.values()) + sum(
        op.saved_values for op in network.graph.ops
    )
    return batch_size * precision.dtype.itemsize * values


@contextlib.contextmanager
def fitting(dataset: Dataset, device: Device, batch_size: int, precision: Precision, origin: str) -> Iterator[None]:
    """Refuses at once what cannot fit, and explains any lack of memory inside the block."""
    network, free = dataset.network, device.free_bytes() + device.pool.cached
    layer = max(network.layers.values(), key=lambda layer: layer.shape.size)
    weight = max(network.parameters, key=lambda parameter: parameter.size)
    stream = max(dataset.streams.values(), key=lambda stream: stream.row_bytes)
    weights = BYTES_TO_TRAIN * sum(parameter.size for parameter in network.parameters)
    batch, rows = batch_size * precision.dtype.itemsize * layer.shape.size, batch_size * stream.row_bytes
    largest, lower = BYTES_TO_TRAIN * weight.size, "lower batch_size or --batch-size."
    _, remedy = max(
        (weights, f"The largest weights take {largest:,} bytes, in {weight.owner_label}; make it smaller."),
        (batch, f"A batch of {batch_size:,} takes {batch:,} bytes in {layer.label} alone; {lower}"),
        (rows, f"A batch of {batch_size:,} takes {rows:,} bytes of {stream.rows.name}; {lower}"),
    )
    if (needed := weights + max(batch, rows)) > free:
        raise ConvnetError(
            f"{origin}: it is too big for the memory of {device}: it needs at least {needed:,} bytes, and {free:,} "
            f"are free. {remedy}"
        )
    try:
        yield
    except MemoryError as error:
        raise ConvnetError(f"{origin}: {str(error).rstrip('.') or 'Out of memory'}. {remedy}") from None
