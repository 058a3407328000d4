"""A run saves by itself after validations and by the clock, and keeps the weights that validated best."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from project import ROWS, assert_same, read

from convnet.formats import checkpoint
from convnet.training import autosave


@pytest.fixture
def saved_steps(monkeypatch):
    steps, save = [], checkpoint.save
    monkeypatch.setattr(checkpoint, "save", lambda *given: steps.append(given[2].iteration) or save(*given))
    return steps


def simulate(seconds, save_seconds, validation_period=None, weight_bytes=0):
    """Returns the times at which a run of that length starts to save. It looks at the clock once a second."""
    now, times = 0.0, []
    policy = autosave.Autosave(weight_bytes, lambda: now)
    for second in itertools.count(1):
        if (now := now + 1) > seconds:
            return times
        if validation_period and second % validation_period == 0:
            policy.record_validation()
        if policy.is_due():
            times.append(now)
            with policy.saving():
                now += save_seconds


def test_each_validation_is_followed_by_a_save(project, eager_autosave, saved_steps):
    project.train()
    assert saved_steps == [5, 10, 15, 20]


def test_a_run_without_validation_saves_by_the_clock(project, eager_autosave, saved_steps, monkeypatch):
    project.run("train", "net.pbtxt", "train.pbtxt")
    straight = read(project.newest())
    saved_steps.clear()
    monkeypatch.setattr(autosave, "MAX_SECONDS", 0)
    project.run("train", "net.pbtxt", "train.pbtxt")
    assert {5, 10, 15, 20} <= set(saved_steps)
    assert_same(read(project.newest()), straight)


@pytest.mark.parametrize("validation_period", [None, 1, 60])
@pytest.mark.parametrize("save_seconds", [0.01, 0.5, 5])
def test_saving_takes_under_two_percent_and_little_work_is_at_risk(save_seconds, validation_period):
    times = simulate(20_000, save_seconds, validation_period)
    assert len(times) * save_seconds < 0.02 * 20_000
    assert times[0] <= 20
    # A slow second save waits until 1% of the run pays for it and for the first.
    assert np.diff([*times, 20_000]).max() < max(700, 200 * save_seconds)


def test_a_large_model_first_saves_by_the_clock():
    assert simulate(30, 1, validation_period=1) == [1]
    assert simulate(30, 1, validation_period=1, weight_bytes=1 << 30) == [20]


def test_a_cheap_save_follows_every_validation():
    assert len(simulate(1000, 0.01, validation_period=10)) == 99


@pytest.fixture
def worsening(project):
    """Validation labels that contradict the training labels make its loss rise as training goes on."""
    project.store(other=(project.labels + 1) % 3)
    project.edit("valid.pbtxt", '"labels"', '"other"')
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL")
    return project


def test_the_best_weights_are_kept_beside_the_latest(worsening, device_name):
    printed = worsening.train(device=device_name)
    steps, losses = np.loadtxt(worsening.newest("_valid.log")).T
    best = worsening.newest(".h5best")
    assert read(best)["__current_iter__"] == steps[losses.argmin()] < 20
    assert f"--weights {best}" in printed
    worsening.extract("--weights", best, device=device_name)
    probabilities = read("features.h5")["output"][np.arange(ROWS), (worsening.labels + 1) % 3]
    assert -np.log(probabilities).mean() == pytest.approx(losses.min(), rel=1e-4)


def test_the_best_accuracy_is_the_highest(project):
    project.edit("net.pbtxt", "validate_after: 5", "validate_after: 1")
    project.train()
    accuracy = dict(np.loadtxt(project.newest("_valid.log")))
    assert accuracy[read(project.newest(".h5best"))["__current_iter__"]] == max(accuracy.values()) > accuracy[1]


def test_a_resumed_run_keeps_the_best_of_the_run_before(worsening):
    worsening.train()
    straight = read(worsening.newest(".h5best"))
    worsening.train("--max-iter", 10)
    worsening.train("--resume")
    assert worsening.newest(".h5best").stem == worsening.newest().stem
    assert_same(read(worsening.newest(".h5best")), straight)


def test_a_run_without_validation_has_no_best(project):
    project.run("train", "net.pbtxt", "train.pbtxt")
    assert not list(Path("runs").glob("*.h5best"))
