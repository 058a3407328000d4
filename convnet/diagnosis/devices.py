"""Checks the NVIDIA driver, and each device by a trial."""

import os
from collections.abc import Iterator
from pathlib import Path

from convnet.diagnosis.findings import Finding, State
from convnet.diagnosis.isolation import isolated
from convnet.diagnosis.trial import run_trial
from convnet.support.exceptions import ConvnetError
from cudamat.runtime import devices, libraries
from cudamat.runtime.errors import OldGpuError
from cudamat.runtime.gpu import Gpu

PCI_DEVICES, NVIDIA, DISPLAY_CLASS = Path("/sys/bus/pci/devices"), "0x10de", "0x03"
INSTALL_DRIVER = f"install NVIDIA's driver, release {devices.OLDEST_DRIVER_RELEASE} or later"


def check_devices(asked: str | None) -> Iterator[Finding]:
    """Checks the `asked` device, or else all. An unusable GPU fails if it was asked for, or would stop a run."""
    driver, gpus = isolated(_check_driver) if (asked or "").lower() != "cpu" else (None, 0)
    if driver:
        yield driver
    for name in [asked] if asked else ["cpu", *(f"cuda:{index}" for index in range(gpus))]:
        try:
            yield isolated(_check_device, name, bool(asked), CONVNET_MPI="off")  # Under a launcher, each checks alone.
        except ConvnetError as error:
            yield Finding(State.FAILED, name, str(error))


def _check_driver() -> tuple[Finding, int]:
    """Returns the driver's finding, and the number of GPUs that it offers."""
    if not (version := libraries.driver_version()):
        if _has_nvidia_card():
            remedy = f"{INSTALL_DRIVER}; a container must be started with the GPU, as by `docker run --gpus all`"
            return Finding(State.WARNING, "driver", "there is an NVIDIA card, but no driver", remedy), 0
        return Finding(State.ABSENT, "driver", "for an NVIDIA GPU", f"if there is one, {INSTALL_DRIVER}"), 0
    facts = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    if not (problem := devices.gpu_problem()):
        return Finding(State.OK, "driver", facts), devices.gpu_count()
    remedy = ""  # In other cases, the problem states the remedy.
    if "offers no GPU" in problem:
        is_chosen = "CUDA_VISIBLE_DEVICES" in os.environ
        remedy = (
            "check CUDA_VISIBLE_DEVICES" if is_chosen else "see what `nvidia-smi` says; a new driver needs a restart"
        )
    return Finding(State.WARNING, "driver", f"{facts}, but {problem.removesuffix('.')}", remedy), 0


def _check_device(name: str, is_asked: bool) -> Finding:
    try:
        device = devices.get_device(name)
    except OldGpuError as error:
        return Finding(State.FAILED if is_asked else State.WARNING, name, str(error))
    facts = f"{device.free_bytes() / 2**30:,.1f} GiB free"
    if isinstance(device, Gpu):
        facts = f"{device.chip.name}, compute capability {device.chip.capability / 10}, {facts}"
    run_trial(name)
    return Finding(State.OK, name, f"{facts}; it multiplies matrices, trains a small network, and runs it")


def _has_nvidia_card() -> bool:
    try:
        cards = [card for card in PCI_DEVICES.iterdir() if (card / "class").read_text().startswith(DISPLAY_CLASS)]
        return any((card / "vendor").read_text().strip() == NVIDIA for card in cards)
    except OSError:
        return False
