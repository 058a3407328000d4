"""Implements `convnet doctor`."""

from argparse import Namespace

from convnet.diagnosis.checks import diagnose
from convnet.diagnosis.findings import State
from convnet.support.terminal import say

STATE_WIDTH, SUBJECT_WIDTH = 8, 9


def run(arguments: Namespace) -> int:
    failed = []
    for state, subject, facts, remedy in diagnose(arguments.device):
        say(f"{state.value:{STATE_WIDTH}} {subject:{SUBJECT_WIDTH}} {facts}", flush=True)
        if remedy:
            say(f"{'':{STATE_WIDTH}} {'':{SUBJECT_WIDTH}} -> {remedy}", flush=True)
        failed += [subject] * (state is State.FAILED)
    say("", f"Failed: {', '.join(failed)}." if failed else "Nothing failed.")
    return int(bool(failed))
