"""`train_convnet_data_parallel`: a rank for each board or, failing that, one process with all their batches."""

import os
from argparse import Namespace

from convnet.config import schema
from convnet.config.reader import read_config
from convnet.notices import warn
from convnet.parallel.ranks import ALONE, ranks_of
from convnet.tools import train_convnet
from convnet.tools.boards import device_for

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def run(arguments: Namespace) -> int:
    if ranks_of(arguments) is not ALONE:
        return train_convnet.run(arguments)
    if next((os.environ[name] for name in RANK_VARIABLES if os.environ.get(name)), "0") != "0":
        return 0
    arguments.device = device_for(arguments.boards, arguments.device)
    if (boards := len(arguments.boards)) > 1:
        data = read_config(arguments.train, schema.DatasetConfig)
        if data.randomize_cpu or data.randomize_gpu:
            most = data.chunk_size // max(data.batch_size, 1) if data.chunk_size > 0 else boards
            arguments.batch_size = data.batch_size * max(min(boards, most), 1)
            batches = f"in batches of {arguments.batch_size} instead of {data.batch_size} on each"
        else:  # the original did not shard the data
            batches = "with the same batch size: the data is not shuffled, so every board would get the same rows"
        warn(f"one device does the work of the {boards} boards, {batches}.")
    return train_convnet.run(arguments)
