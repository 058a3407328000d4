"""Keeps a device one batch ahead of the host, so that it does not wait while results are read and saved."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from convnet.data.device.rows import DeviceRows
from convnet.inference.fork_safety import without_forks
from convnet.inference.precision_choice import AnyInference
from convnet.inference.slots import Slots
from convnet.support.errors import ConvnetError

Tag = TypeVar("Tag")
Rows = np.ndarray | DeviceRows
Arrays = list[np.ndarray]


def jobs_for(
    slots: Slots, inference: AnyInference, batches: Iterable[tuple[Tag, Rows, int]]
) -> Iterator[Callable[[], tuple[Tag, Arrays]]]:
    """Yields a job for each batch, which is a tag, its rows and the number of the first. A job returns the tag with the
    layers' arrays, or with none for no rows. Call each job before asking for the next.
    """

    def finish(tag: Tag, rows: Rows, first: int, queued: Callable[[], Arrays | None] | None) -> tuple[Tag, Arrays]:
        if not len(rows):
            return tag, []
        with without_forks():
            if queued and (arrays := queued()):
                return tag, arrays
            slots.fill(rows)
            return tag, inference.compute(len(rows), first)

    waiting: list[Callable[[], tuple[Tag, Arrays]]] = []
    try:
        for number, (tag, rows, first) in enumerate(batches):
            queued = None
            with without_forks():
                if number and len(rows) and inference.can_queue:  # A lone batch is quicker without the queue.
                    slots.fill(rows)
                    queued = inference.queue(len(rows), first)
            waiting.append(functools.partial(finish, tag, rows, first, queued))
            while len(waiting) > bool(queued):
                yield waiting.pop(0)
    except ConvnetError:  # The batch before an unreadable image still counts.
        yield from waiting
        raise
    yield from waiting
