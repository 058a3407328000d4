"""A run's history has a dict for each epoch, and is whole after any resume."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from convnet.formats.runs.history import history_of
from convnet.training.run import run_training
from convnet.training.settings import TrainingSettings
from convnet.training.trainer import Trainer


def history(project):
    """Returns the newest run's history, without the times."""
    return [{key: value for key, value in epoch.items() if key != "seconds"} for epoch in history_of(project.newest())]


def unbroken(project):
    project.train()
    expected = history(project)
    shutil.rmtree("runs")
    return expected


@pytest.mark.parametrize("print_after", [-1, 3, 7])
def test_each_epoch_has_the_means_of_its_own_steps(project, device_name, print_after):
    project.edit("net.pbtxt", "print_after: 5", "print_after: 1")
    project.edit("net.pbtxt", "final_momentum: 0.9", "final_momentum: 0.9 epsilon_decay: LINEAR")
    project.edit("net.pbtxt", "default_bias_optimizer { epsilon: 0.05 }", "")
    lines = [
        line.split() for line in project.train("--max-iter", 18, "--deterministic", device=device_name).split("\n")
    ]
    losses, valid = ([float(line[4]) for line in lines if line[2:4] == [kind, "loss"]] for kind in ("train", "valid"))
    accuracies, logged = np.loadtxt(project.newest("_train.log"))[:, 2], np.loadtxt(project.newest("_valid.log"))
    project.edit("net.pbtxt", "print_after: 1", f"print_after: {print_after}")
    project.train("--max-iter", 18, "--deterministic", device=device_name)

    epochs = history_of(project.newest(".pbtxt"))
    assert [(epoch["epoch"], epoch["step"]) for epoch in epochs] == [(1, 5), (2, 10), (3, 15), (4, 18)]
    for index, epoch in enumerate(epochs):
        assert epoch.keys() == {"epoch", "step", "loss", "accuracy", "valid_loss", "valid_accuracy", "lr", "seconds"}
        assert epoch["loss"] == pytest.approx(np.mean(losses[5 * index : 5 * index + 5]), abs=1e-4)
        assert epoch["accuracy"] == pytest.approx(accuracies[5 * index : 5 * index + 5].mean(), abs=1e-5)
        assert epoch["valid_loss"] == pytest.approx(valid[index], abs=1e-4)
        assert epoch["lr"] == pytest.approx(0.05 * (1 - (epoch["step"] - 1) / 18), rel=1e-5)
        assert epoch["seconds"] > 0
    assert [epoch["valid_accuracy"] for epoch in epochs[:3]] == logged[:, 1].tolist()


def test_resumed_runs_have_the_whole_history_without_the_files_before_them(project):
    project.edit("net.pbtxt", "print_after: 5", "print_after: 3")
    expected = unbroken(project)
    for steps in (2, 7, 10, 20):
        earlier = list(Path("runs").glob("*"))
        project.train("--max-iter", steps, "--resume")
        assert history(project)[-1]["step"] == steps
        for path in earlier:
            path.unlink()
    assert history(project) == expected
    finished = run_training(TrainingSettings(project.newest(".pbtxt"), device="cpu"))
    assert finished.history == history_of(project.newest()) and len(finished.history) == 4


def test_an_epoch_whose_validation_was_interrupted_gets_it_on_resuming(project, monkeypatch):
    expected, validate = unbroken(project), Trainer.validate
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "validate", lambda *given: signal.raise_signal(signal.SIGTERM) or validate(*given))
        project.train(status=128 + signal.SIGTERM)
    assert "valid_loss" not in history(project)[0]
    project.train("--resume")
    assert history(project) == expected


def test_what_a_killed_run_wrote_after_its_checkpoint_is_replaced(project):
    expected = unbroken(project)
    project.train("--max-iter", 7)
    with project.newest("_history.jsonl").open("a") as file:
        file.write('{"epoch": 2, "step": 10, "loss": 9}\n[]\n{"epoch": 3, "st\0\0')
    project.train("--resume")
    assert history(project) == expected


def test_a_run_without_a_history_gets_one_from_where_it_resumes(project):
    expected = unbroken(project)
    project.train("--max-iter", 7)
    project.newest("_history.jsonl").unlink()
    assert history(project) == []
    project.train("--resume")
    assert history(project)[0]["epoch"] == 2 and history(project)[1:] == expected[2:]


def test_epochs_keep_counting_after_they_become_longer(project):
    project.train("--max-iter", 12)
    project.train("--max-iter", 30, "--resume", "--batch-size", 4)
    assert [(epoch["epoch"], epoch["step"]) for epoch in history(project)] == [(1, 5), (2, 10), (3, 20), (4, 30)]


def test_several_outputs_are_named_and_their_losses_weighted(project):
    project.edit("net.pbtxt", "edge {", 'layer { name: "aux" num_channels: 3 activation: SOFTMAX top_k: 2 } edge {')
    project.edit("net.pbtxt", "top_k", 'tied_data: "output" loss_function_weight: 0.5 top_k')
    project.edit("net.pbtxt", "edge {", 'edge { source: "conv" dest: "aux" edge_type: FC } edge {')
    project.train("--max-iter", 5)
    (epoch,) = history(project)
    assert {"output_accuracy", "aux_top2_accuracy", "valid_aux_top2_accuracy"} < epoch.keys()
    assert epoch["valid_loss"] == pytest.approx(epoch["valid_output_loss"] + epoch["valid_aux_loss"] / 2, rel=1e-5)
