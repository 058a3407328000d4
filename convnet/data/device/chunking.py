"""Decides whether a dataset stays resident on a device or is streamed, and in what chunks."""

from typing import NamedTuple

from convnet.data.dataset import Dataset
from convnet.data.order import Order
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from cudamat.ops.images import ceil_div
from cudamat.runtime.memory import Device

CHUNK_BYTES = 1 << 30  # the largest training chunk, if the config gives no size
IN_ORDER_BYTES = 16 << 20  # the largest chunk that is read in order
STREAMED_RUN_BYTES = 256 << 10  # Shorter reads at random offsets are slow.
DECODED_ROWS = 128  # The rows in a decoded chunk. SMALL_SLOTS of these keep every core busy.
SMALL_SLOTS, LARGE_SLOTS = 4, 2
# A chunk_size asks for bounded memory. Data this small stays resident anyway, so short steps never wait for the disk.
ALWAYS_HELD_ON_GPU, ALWAYS_HELD_ON_CPU = 1 << 30, 16 << 20


class Chunking(NamedTuple):
    """Holds the settings of an order that depend on free memory. A checkpoint records them, for an exact resume."""

    chunk_size: int
    run_length: int


AS_CONFIGURED = Chunking(0, 0)


class Plan(NamedTuple):
    """Holds an order, whose batch spans all ranks, and how many chunks the device holds. 0 `slots` means all rows."""

    order: Order
    slots: int
    chunking: Chunking = AS_CONFIGURED


def plan_in_order(dataset: Dataset, device: Device, budget: int, is_reused: bool) -> Plan:
    """Plans one pass over the rows as they are stored, within a `budget` of device bytes."""
    batch_size, row_bytes = min(dataset.config.batch_size, dataset.rows) * dataset.ranks.count, dataset.row_bytes
    batches = ceil_div(dataset.rows, batch_size)
    if is_reused and _can_hold(dataset, device, budget):
        return Plan(Order(dataset.rows, batch_size, batches * batch_size), 0)
    max_rows = min(IN_ORDER_BYTES // row_bytes, DECODED_ROWS if dataset.is_decoded else dataset.rows + batch_size)
    chunks = ceil_div(batches, steps := min(max(max_rows // batch_size, 1), batches))
    slots = min(_slot_count(steps * batch_size * row_bytes, budget, SMALL_SLOTS), chunks)
    return Plan(Order(dataset.rows, batch_size, steps * batch_size), slots)


def plan_training(dataset: Dataset, device: Device, budget: int, previous: Chunking | None) -> Plan:
    """Plans the config's order within a `budget` of device bytes, keeping a `previous` chunking that still fits."""
    config, rows, batch_size, row_bytes = dataset.config, dataset.rows, dataset.combined_batch_size, dataset.row_bytes
    chunk_size = config.chunk_size if 0 < config.chunk_size < rows else rows
    run_length = max(config.random_access_chunk_size, 1) if config.randomize_cpu else 0
    shuffles, is_resident = config.randomize_gpu, _can_hold(dataset, device, budget)
    if chunk_size < batch_size:
        limit = f"the data has only {rows} rows" if chunk_size == rows else f"chunk_size is only {chunk_size}"
        raise ConvnetError(f"{dataset.batch_description}, but {limit}; lower batch_size.")
    if _is_decoded_each_epoch(dataset) and chunk_size == rows:
        chunk_size = max(min(DECODED_ROWS, rows) // batch_size, 1) * batch_size
        run_length = run_length or int(config.randomize_gpu)
        # A chunk may span two epochs, which shuffling would mix.
        shuffles = shuffles and config.max_reuse_count > 0
    if not (shuffles or config.drop_last):  # The remainder would be the same rows in every epoch.
        chunk_size -= chunk_size % batch_size

    def fits(chunking: Chunking) -> bool:
        return is_resident or (chunking.chunk_size or chunk_size) * row_bytes <= budget

    chunking = AS_CONFIGURED
    if not fits(chunking):
        size = max(min(budget // LARGE_SLOTS, CHUNK_BYTES) // row_bytes // batch_size, 1) * batch_size
        # Shuffling within our chunks alone would leave sorted data sorted.
        mixing = max(min(STREAMED_RUN_BYTES // row_bytes, size // 256), 1) * config.randomize_gpu
        chunking = Chunking(size, run_length or mixing)
    if previous and previous != chunking:
        if fits(previous) and previous.chunk_size <= chunk_size and previous.chunk_size % batch_size == 0:
            chunking = previous
        else:
            warn("the data cannot be read in the same chunks as before, so its order is not that of an unbroken run.")
    if chunking.chunk_size:
        chunk_size, run_length = chunking
    passes = 1 + max(config.max_reuse_count, 0)
    order = Order(rows, batch_size, chunk_size, passes, run_length, shuffles, dataset.network.model.seed)
    max_slots = SMALL_SLOTS if dataset.is_decoded and chunk_size <= 4 * DECODED_ROWS else LARGE_SLOTS
    return Plan(order, 0 if is_resident else _slot_count(chunk_size * row_bytes, budget, max_slots), chunking)


def _is_decoded_each_epoch(dataset: Dataset) -> bool:
    return dataset.has_images or dataset.is_random


def _can_hold(dataset: Dataset, device: Device, budget: int) -> bool:
    if 0 < dataset.config.chunk_size < dataset.rows:
        budget = min(budget, ALWAYS_HELD_ON_GPU if device.is_gpu else ALWAYS_HELD_ON_CPU)
    # Images with masks are few and slow to decode, so they stay on the device unless their crops are random.
    is_constant = not dataset.is_random and (dataset.has_masks or not dataset.has_images)
    return is_constant and dataset.rows * dataset.row_bytes <= budget


def _slot_count(chunk_bytes: int, budget: int, max_slots: int) -> int:
    return min(max(budget // chunk_bytes, 1), max_slots)
