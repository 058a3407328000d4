"""`convnet doctor`."""

import os
from argparse import Namespace
from collections.abc import Iterator

from convnet.diagnosis.findings import Finding, State, guarded
from convnet.diagnosis.package import check_package
from convnet.support.terminal import say

STATE_WIDTH, SUBJECT_WIDTH = 8, 9


def run(arguments: Namespace) -> int:
    failed = []
    for state, subject, facts, remedy in _findings(arguments.device or os.environ.get("CUDAMAT_DEVICE", "").strip()):
        say(f"{state.value:{STATE_WIDTH}} {subject:{SUBJECT_WIDTH}} {facts}", flush=True)
        if remedy:
            say(f"{'':{STATE_WIDTH}} {'':{SUBJECT_WIDTH}} -> {remedy}", flush=True)
        failed += [subject] * (state is State.FAILED)
    say("", f"Failed: {', '.join(failed)}." if failed else "Nothing failed.")
    return int(bool(failed))


def _findings(device: str) -> Iterator[Finding]:
    yield from (basics := list(guarded("convnet", check_package)))
    if not any(finding.state is State.FAILED for finding in basics):
        yield from guarded("convnet", lambda: _later_findings(device))


def _later_findings(device: str) -> Iterator[Finding]:
    """These need the package to be sound."""
    from convnet.diagnosis import devices, libraries, resources

    yield from guarded("settings", resources.check_settings)
    yield from guarded("threads", resources.check_threads)
    yield from guarded("cache", resources.check_cache)
    yield from guarded("libraries", libraries.check_libraries)
    yield from guarded("devices", lambda: devices.check_devices(device))
