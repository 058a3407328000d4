"""`train_convnet_data_parallel`: a rank for each board or, failing that, one process with all their batches."""

import os
from argparse import Namespace

from convnet.data.images.config import names_photos, photo_streams
from convnet.data.text.config import names_text, text_streams
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.schema import Config
from convnet.parallel.ranks import ALONE, ranks_of
from convnet.support.notices import warn
from convnet.toronto import train_convnet
from convnet.toronto.boards import device_for

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def run(arguments: Namespace) -> int:
    if ranks_of(arguments) is not ALONE:
        return train_convnet.run(arguments)
    if next((os.environ[name] for name in RANK_VARIABLES if os.environ.get(name)), "0") != "0":
        return 0
    arguments.device = device_for(arguments.boards, arguments.device)
    if (boards := len(arguments.boards)) > 1:
        if (data := _config_with_a_batch_size(arguments)) is None:
            batches = "with the batch size of one"
        elif data.randomize_cpu or data.randomize_gpu:
            most = data.chunk_size // max(data.batch_size, 1) if data.chunk_size > 0 else boards
            arguments.batch_size = data.batch_size * max(min(boards, most), 1)
            batches = f"in batches of {arguments.batch_size} instead of {data.batch_size} on each"
        else:  # the original did not shard the data
            batches = "with the same batch size: the data is not shuffled, so every board would get the same rows"
        warn(f"one device does the work of the {boards} boards, {batches}.")
    return train_convnet.run(arguments)


def _config_with_a_batch_size(arguments: Namespace) -> Config | None:
    """None for photos and texts that leave the size to the trainer."""
    if names_photos(arguments.train) or names_text(read_config(arguments.model, schema.Model), arguments.train):
        return None
    data = read_config(arguments.train, schema.DatasetConfig)
    return data if data.HasField("batch_size") or not (photo_streams(data) or text_streams(data)) else None
