"""`run_training` does from Python what `convnet train` does."""

import dataclasses
import logging
import signal
from pathlib import Path

import pytest
from project import assert_same, read

import convnet
from convnet.compiler.options import Options
from convnet.training.run import TrainingResult, run_training
from convnet.training.settings import TrainingSettings
from convnet.training.trainer import Trainer


def settings(device="cpu", **changes):
    paths = map(Path, ("net.pbtxt", "train.pbtxt", "valid.pbtxt"))
    return TrainingSettings(*paths, device=device, options=Options(deterministic=True), **changes)


def test_it_saves_what_the_command_does_and_prints_nothing(project, device_name, capsys):
    result = run_training(settings(device_name, max_iter=10, batch_size=4))
    assert capsys.readouterr().out == ""
    best_step = read(project.newest(".h5best"))["__current_iter__"]
    assert result == TrainingResult(True, 10, project.newest(), project.newest(".pbtxt"), best_step)
    assert convnet.load(result.model, device=device_name).predict(project.images.reshape(-1, 2, 6, 5)).shape == (43, 3)
    project.train("--max-iter", 10, "--batch-size", 4, "--deterministic", device=device_name)
    assert project.newest() != result.checkpoint
    assert_same(read(result.checkpoint), read(project.newest()))


def test_a_signal_saves_and_returns_and_the_run_resumes_exactly(project, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    expected, train = read(run_training(settings()).checkpoint), Trainer.train
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", lambda *given: signal.raise_signal(signal.SIGTERM) or train(*given))
        stopped = run_training(settings())
    assert (stopped.is_finished, stopped.step, stopped.signal) == (False, 1, signal.SIGTERM)
    resumed = run_training(settings(resume=True))
    assert f"Resuming from step 1 of {stopped.checkpoint}." in caplog.messages
    assert_same(read(resumed.checkpoint), expected)
    assert run_training(settings(resume=True)) == dataclasses.replace(resumed, best_step=None)


def test_a_mistake_raises(project):
    with pytest.raises(convnet.ConvnetError, match="no training data"):
        run_training(TrainingSettings(Path("net.pbtxt"), device="cpu"))
    assert not Path("runs").exists()
