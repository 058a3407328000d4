"""Runs all the checks, in order."""

import os
from collections.abc import Iterator

from convnet.diagnosis.findings import Finding, State, guarded
from convnet.diagnosis.package import check_package


def diagnose(device: str | None = None) -> Iterator[Finding]:
    """Checks the installation, and `device` or else CUDAMAT_DEVICE or else every device."""
    yield from (basics := list(guarded("convnet", check_package)))
    if not any(finding.state is State.FAILED for finding in basics):
        yield from guarded("convnet", lambda: _check_machine(device or os.environ.get("CUDAMAT_DEVICE", "").strip()))


def _check_machine(device: str) -> Iterator[Finding]:
    """Runs the checks whose modules can be imported only if the package is sound."""
    from convnet.diagnosis import devices, libraries, resources

    yield from guarded("settings", resources.check_settings)
    yield from guarded("threads", resources.check_threads)
    yield from guarded("cache", resources.check_cache)
    yield from guarded("libraries", lambda: libraries.check_libraries(device))
    yield from guarded("devices", lambda: devices.check_devices(device))
