"""Lets one process do the work of `train_convnet_data_parallel`'s boards."""

from pathlib import Path

from convnet.data.images.config import image_streams, names_images
from convnet.data.text.config import names_text, text_streams
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.support.notices import warn


def single_process_batch_size(model: Path, train: Path, boards: int) -> int | None:
    """Returns the batch size that gives the gradient that the boards would average, or None to keep the data's own."""
    batch_size = None
    if (data := _config_with_batch_size(model, train)) is None:
        batches = "with the batch size of one"
    elif data.randomize_cpu or data.randomize_gpu:
        max_batches = data.chunk_size // max(data.batch_size, 1) if data.chunk_size > 0 else boards
        batch_size = data.batch_size * max(min(boards, max_batches), 1)
        batches = f"in batches of {batch_size} instead of {data.batch_size} on each"
    else:  # Toronto ConvNet did not shard the data.
        batches = "with the same batch size: the data is not shuffled, so every board would get the same rows"
    warn(f"one device does the work of the {boards} boards, {batches}.")
    return batch_size


def _config_with_batch_size(model: Path, train: Path) -> schema.DatasetConfig | None:
    """Returns the data config, or None for images and texts that leave the batch size to the trainer."""
    if names_images(train) or names_text(read_config(model, schema.Model), train):
        return None
    data = read_config(train, schema.DatasetConfig)
    return data if data.HasField("batch_size") or not (image_streams(data) or text_streams(data)) else None
