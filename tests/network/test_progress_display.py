"""`show_progress` suits a terminal, a notebook and a redirected output."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from convnet.training import display
from convnet.training.run import run_training
from convnet.training.settings import TrainingSettings


@pytest.fixture
def train(project, capsys):
    project.edit("net.pbtxt", "print_after: 5", "print_after_epochs: 1")

    def run():
        paths = map(Path, ("net.pbtxt", "train.pbtxt", "valid.pbtxt"))
        run_training(TrainingSettings(*paths, device="cpu", max_iter=13), display=display.show_progress)
        return capsys.readouterr().out

    return run


def test_a_redirected_output_gets_plain_lines_by_epoch(train):
    printed = train()
    assert re.findall(r"^epoch (\d)/3  step +(\d+)  train  loss", printed, re.MULTILINE) == [("1", "5"), ("2", "10")]
    assert "epoch 3/3  step 13  valid" in printed and "\x1b" not in printed and "\r" not in printed


def test_a_terminal_gets_a_bar(train, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    printed = train()
    assert re.search(r"13/13.*━.*epoch 3/3  loss [\d.]+ ", printed) and "epoch 2/3  step 10  valid" in printed


def test_a_notebook_gets_one_html_bar_that_ends_at_the_last_step(train, monkeypatch):
    created, updates = [], []

    def create(output, raw, display_id):
        created.append(output)
        return SimpleNamespace(update=lambda output, raw: updates.append(output))

    shell = SimpleNamespace(kernel=object())
    ipython = SimpleNamespace(get_ipython=lambda: shell, display=SimpleNamespace(display=create))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setattr(display, "NOTEBOOK_SECONDS", 1e9)
    assert "epoch 2/3  step 10  valid" in train()
    assert (len(created), len(updates)) == (1, 2)
    assert re.match(r'<progress value="13" max="13".*13/13  epoch 3/3  loss', updates[-1]["text/html"])
