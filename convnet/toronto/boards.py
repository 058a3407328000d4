"""What the original's --board means here."""

import os
from argparse import Namespace

from convnet.parallel import launcher
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from cudamat.runtime.devices import gpu_count, may_use_gpus


def choose_devices(arguments: Namespace) -> None:
    """Turns a tool's `board` into its `device`, or its `boards` into the `devices` of ranks."""
    if "boards" in arguments:
        arguments.devices = _rank_devices_for(arguments.boards, arguments.device)
        return
    if len(arguments.board) > 1:
        warn(f"of the boards {arguments.board}, only one is used: layers and edges are not placed by gpu_id.")
    arguments.device = device_for(arguments.board, arguments.device)


def device_for(boards: str, device: str | None) -> str | None:
    """`device` wins. None leaves the choice to cudamat, which says so where it falls back on the CPU."""
    if device or not boards:
        return device
    if not may_use_gpus():
        if os.environ.get("CUDAMAT_DEVICE", "").strip().lower() == "cpu":
            warn(f"running on the CPU instead of board {boards[0]}, because CUDAMAT_DEVICE is cpu.")
        return None
    if 0 < (count := gpu_count()) <= int(boards[0]):
        raise ConvnetError(f"there is no board {boards[0]}: this machine has {count} GPU(s), numbered from 0.")
    return f"cuda:{boards[0]}"


def _rank_devices_for(boards: str, device: str | None) -> list[str] | None:
    """None unless there are those boards, and can be such ranks."""
    has_ranks = launcher.launched_size() is not None or len(boards) > 1
    if device or not (boards and has_ranks) or int(max(boards)) >= gpu_count():
        return None
    return [f"cuda:{board}" for board in boards]
