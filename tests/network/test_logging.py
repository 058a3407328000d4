"""The library reports through `logging`. Programs run in their own processes, since pytest installs handlers."""

import logging
import subprocess
import sys

import pytest

from convnet.cli import main

PROGRAM = """
import logging, sys, convnet
from convnet.support.notices import log_progress, warn
{}
convnet.load("net.pbtxt", device="cpu")
warn("100%s \\x1b[2J")
log_progress("step \\x07")
"""
WARNING = r"100%s \x1b[2J"


@pytest.mark.parametrize(
    ("setup", "stdout", "stderr"),
    [
        ("", [], ["Using RUN.", f"warning: {WARNING}"]),
        ("logging.getLogger('convnet').setLevel(logging.WARNING)", [], [f"warning: {WARNING}"]),
        ("logging.getLogger('convnet').setLevel(logging.ERROR)", [], []),
        ("logging.disable()", [], []),
        ("logging.basicConfig()", [], [f"WARNING:convnet:{WARNING}"]),
        (
            "logging.basicConfig(stream=sys.stdout, level=logging.INFO)",
            ["INFO:convnet:Using RUN.", f"WARNING:convnet:{WARNING}", r"INFO:convnet.progress:step \x07"],
            [],
        ),
        ("logging.getLogger('convnet').addHandler(logging.StreamHandler(sys.stdout))", [WARNING], []),
    ],
)
def test_a_program_gets_each_message_once_and_escaped(project, setup, stdout, stderr):
    project.train("--max-iter", 1)
    project.edit("net.pbtxt", "max_iter: 20", "max_iter: 1")
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(setup)], capture_output=True, text=True, check=True)
    lines = [text.replace(str(project.newest()), "RUN").splitlines() for text in (done.stdout, done.stderr)]
    assert lines == [stdout, stderr]


def test_the_command_line_prints_the_records_itself_and_restores_the_loggers(project, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    assert main(["train", "net.pbtxt", "train.pbtxt", "--skip-bad", "--device", "cpu"]) == 0
    stdout, stderr = capsys.readouterr()
    assert stdout.count("Saved step 20") == 1 and stderr == "warning: --skip-bad has no effect without images.\n"
    assert not [record for record in caplog.records if record.name.startswith("convnet")]
    for logger in map(logging.getLogger, ("convnet", "convnet.progress")):
        assert (logger.handlers, logger.propagate, logger.level) == ([], True, logging.NOTSET)


def test_a_terminal_gets_a_bar_with_whole_lines_above_it(project, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "70"}.items():
        monkeypatch.setenv(name, value)
    printed = project.train()
    assert "20/20" in printed and printed.count("\x1b[?25l") == printed.count("\x1b[?25h") == 1
    assert f"Saved step 20 in {project.newest()}; {project.newest('.pbtxt').name} beside it loads it.\n" in printed
