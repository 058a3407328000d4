"""Chooses the device: the requested one, else CUDAMAT_DEVICE, else the first GPU, else the CPU."""

import contextlib
import functools
import logging
import os
import re
import threading

from cudamat.runtime import libraries
from cudamat.runtime.errors import DeviceError, ForkError, OldGpuError
from cudamat.runtime.extras import how_to_install
from cudamat.runtime.host import Cpu
from cudamat.runtime.memory import Device

OLDEST_DRIVER, OLDEST_DRIVER_RELEASE = 12000, 525

_open_lock = threading.RLock()


def get_device(name: str | None = None) -> Device:
    """Opens `cpu`, `cuda` or `cuda:N`, once per process. It is an error if a requested GPU is missing."""
    requested = name or os.environ.get("CUDAMAT_DEVICE", "").strip()
    with _open_lock:
        if not requested:
            return _best_device()
        match = re.fullmatch(r"cpu|cuda(?::(\d{1,6}))?", requested.lower())
        if not match:
            several = " For several, convnet has --devices." * ("," in requested)
            origin = "" if name else " in CUDAMAT_DEVICE"
            raise DeviceError(f"Unknown device '{requested}'{origin}; use cpu, cuda or cuda:N.{several}")
        if match[0] == "cpu":
            return _cpu()
        try:
            return _gpu(int(match[1] or 0))
        except DeviceError as error:
            raise type(error)(f"Cannot use {requested}: {error} The device 'cpu' needs no GPU.") from None


def open_in_background(name: str | None = None) -> None:
    """Starts opening the device in a thread if it may be a GPU, which is slow. `get_device` reports any error."""

    def attempt() -> None:
        with contextlib.suppress(DeviceError):
            if (name or "").lower().startswith("cuda") or (not name and may_use_gpus()):
                get_device(name)

    threading.Thread(target=attempt, name="cudamat-opening").start()


def may_use_gpus(name: str | None = None) -> bool:
    """Returns whether `get_device(name)` would try a GPU first, without opening one."""
    if name:
        return name.lower() != "cpu"
    requested = os.environ.get("CUDAMAT_DEVICE", "").strip().lower()
    return requested.startswith("cuda") if requested else gpu_problem() is None


def gpu_count() -> int:
    """Returns how many GPUs matrices may use, without opening one."""
    if not may_use_gpus() or gpu_problem():
        return 0
    from cudamat.runtime.driver import call

    return call("cuDeviceGetCount")


@functools.cache
def _best_device() -> Device:
    try:
        return _gpu(0)
    except DeviceError as error:
        # A usable GPU that failed to open must not be mistaken for a missing one.
        if gpu_problem() is None and not isinstance(error, OldGpuError):
            raise type(error)(f"Cannot use cuda:0: {error} CUDAMAT_DEVICE=cpu runs without it.") from None
        logging.getLogger("cudamat").warning("cudamat: running on the CPU, because %s", error)
        return _cpu()


@functools.cache
def _cpu() -> Device:
    return Cpu()


@functools.cache
def _gpu(index: int) -> Device:
    if problem := gpu_problem():
        raise DeviceError(problem)
    from cudamat.runtime.driver import call
    from cudamat.runtime.gpu import CudaGpu

    if index >= (count := call("cuDeviceGetCount")):
        raise DeviceError(f"this machine has {count} GPU(s), numbered from 0.")
    if emulated := os.environ.get("CUDAMAT_EMULATE", "").strip().lower():
        from cudamat.runtime.emulation import EmulatedGpu

        return EmulatedGpu(index, emulated)
    return CudaGpu(index)


@functools.cache
def gpu_problem() -> str | None:
    """Returns why this machine cannot run our kernels, or None if it can."""
    if not (version := libraries.driver_version()):
        return "no NVIDIA driver is installed."
    if version < OLDEST_DRIVER:
        return f"the NVIDIA driver is too old: install release {OLDEST_DRIVER_RELEASE} or later."
    try:
        from cudamat.runtime import compiler
        from cudamat.runtime.driver import call, cu

        if (needed := max(cu.CUDA_VERSION // 1000, compiler.version()[0])) > version // 1000:
            return (
                f"the CUDA libraries are for CUDA {needed}, and the NVIDIA driver for CUDA {version // 1000}: "
                f"update the driver, or {how_to_install('cuda')}."
            )
        call("cuInit", 0)
    except (ImportError, OSError, RuntimeError):
        return f"the CUDA libraries are not installed: {how_to_install('cuda')}."
    except ForkError:  # The GPU is there, so this is no reason to run on the CPU unasked.
        return None
    except DeviceError as error:
        return f"the NVIDIA driver offers no GPU: {error}."
    return None
