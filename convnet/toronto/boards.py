"""Maps Toronto ConvNet's --board to devices."""

import os

from convnet.parallel import launcher
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from cudamat.runtime.devices import gpu_count, may_use_gpus


def single_device_for(boards: str, device: str | None) -> str | None:
    """Returns the device of a tool that runs on one board, and warns if it was given several."""
    if len(boards) > 1:
        warn(f"of the boards {boards}, only one is used: layers and edges are not placed by gpu_id.")
    return device_for(boards, device)


def device_for(boards: str, device: str | None) -> str | None:
    """Returns `device` or else the first board's. None leaves the choice to cudamat, which reports a CPU fallback."""
    if device or not boards:
        return device
    if not may_use_gpus():
        if os.environ.get("CUDAMAT_DEVICE", "").strip().lower() == "cpu":
            warn(f"running on the CPU instead of board {boards[0]}, because CUDAMAT_DEVICE is cpu.")
        return None
    if 0 < (count := gpu_count()) <= int(boards[0]):
        raise ConvnetError(f"there is no board {boards[0]}: this machine has {count} GPU(s), numbered from 0.")
    return f"cuda:{boards[0]}"


def rank_devices_for(boards: str, device: str | None) -> list[str] | None:
    """Returns a device per rank, or None if the boards do not exist or there will be no ranks."""
    has_ranks = launcher.launched_size() is not None or len(boards) > 1
    if device or not (boards and has_ranks) or int(max(boards)) >= gpu_count():
        return None
    return [f"cuda:{board}" for board in boards]
