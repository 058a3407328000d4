"""Defines what a checkpoint records of the run that made it: the network's definition, and fingerprints of the data."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf import text_format

from convnet.formats import checkpoint
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.writer import model_text
from convnet.support.hdf5 import DamagedFile

NETWORK, DATA = "__network__", "__data__"


class Fingerprint(NamedTuple):
    """Identifies a dataset by its number of rows and a digest for each layer that it feeds."""

    rows: int
    digests: dict[str, str]
    steps_per_epoch: int  # This follows the batch size, so it is no part of the identity.

    def difference_from(self, old: "Fingerprint") -> str | None:
        if self.rows != old.rows:
            return f"it has {self.rows:,} rows, but had {old.rows:,}"
        changed = (name for name, digest in self.digests.items() if old.digests.get(name, digest) != digest)
        return next((f"it gives layer '{name}' other values" for name in changed), None)


class RunRecord(NamedTuple):
    """Holds a run's record. `data` has the fingerprints of "train_dataset" and of any "valid_dataset"."""

    network: schema.Model
    data: dict[str, Fingerprint]

    def datasets(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the checkpoint's datasets, which hold UTF-8 text. They name no path and no time."""
        data = json.dumps({field: own._asdict() for field, own in self.data.items()}, sort_keys=True)
        for name, text in ((NETWORK, model_text(self.network)), (DATA, data)):
            yield name, np.frombuffer(text.encode(), np.uint8)


def read_record(path: Path) -> RunRecord | None:
    """Returns None for a checkpoint that has no record, such as Toronto ConvNet's."""
    with checkpoint.opened(path) as file:
        network, data = (checkpoint.read_notes(file, name, np.uint8) for name in (NETWORK, DATA))
    if network is None or data is None:
        return None
    try:
        fingerprints = {
            field: Fingerprint(int(own["rows"]), dict(own["digests"]), int(own["steps_per_epoch"]))
            for field, own in dict(json.loads(data.tobytes())).items()
        }
        return RunRecord(text_format.Parse(network.tobytes().decode(), schema.Model()), fingerprints)
    except (text_format.ParseError, ValueError, KeyError, TypeError, RecursionError):
        raise DamagedFile(f"the record of its run in {path} cannot be read; the file is damaged.") from None
