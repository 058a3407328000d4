"""Tests which checkpoint a model runs with, and what happens when the model or the data has changed since."""

import re
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from project import MODEL, Project, assert_same, read

import convnet
from convnet.training.trainer import Trainer

RUN_V1 = Path(__file__).parents[1] / "formats" / "run_v1"
COMMANDS = {
    "extract": ("extract", "net.pbtxt", "--feature-config", "features.pbtxt"),
    "export": ("export", "net.pbtxt", "--output", "net.onnx"),
}


def outputs(project, model="net.pbtxt", **options):
    return convnet.load(model, device="cpu", **options).predict(project.images.reshape(-1, 2, 6, 5))


def abort_a_rerun(project, monkeypatch):
    with monkeypatch.context() as patch:
        train = Trainer.train
        patch.setattr(Trainer, "train", lambda *arguments: signal.raise_signal(signal.SIGTERM) or train(*arguments))
        project.train(status=128 + signal.SIGTERM)
    assert read(project.newest())["__current_iter__"] == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_an_untrained_model_is_refused_unless_random_weights_are_asked_for(project, command):
    before = set(Path().iterdir())
    assert re.search("no finished run.* --random-weights", project.run(*COMMANDS[command], status=1))
    assert set(Path().iterdir()) == before
    project.run(*COMMANDS[command], "--random-weights")
    project.train()
    assert f"Using {project.newest()}." in project.run(*COMMANDS[command])


def test_load_uses_the_newest_finished_run(project, monkeypatch, tmp_path):
    with pytest.raises(convnet.ConvnetError, match="random_weights=True"):
        outputs(project)
    project.train("--max-iter", 2)
    project.train()
    expected = outputs(project, weights=project.newest())
    assert not np.allclose(outputs(project, random_weights=True), expected)
    np.testing.assert_array_equal(outputs(project), expected)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    np.testing.assert_array_equal(outputs(project, tmp_path / "net.pbtxt"), expected)


@pytest.mark.parametrize("weights", [None, "runs"])
def test_an_aborted_rerun_does_not_hide_a_finished_run(project, monkeypatch, weights):
    project.train()
    expected = outputs(project)
    abort_a_rerun(project, monkeypatch)
    np.testing.assert_array_equal(outputs(project, weights=weights), expected)


def test_a_longer_run_resumes_from_the_finished_run_and_not_from_its_aborted_repeat(project, monkeypatch):
    project.train()
    abort_a_rerun(project, monkeypatch)
    assert "Resuming from step 20" in project.train("--resume", "--max-iter", 22)


def test_a_longer_run_does_not_resume_from_an_aborted_try_of_another_learning_rate(project, monkeypatch):
    project.train()
    project.edit("net.pbtxt", "epsilon: 0.05", "epsilon: 0.5")
    abort_a_rerun(project, monkeypatch)
    project.edit("net.pbtxt", "epsilon: 0.5", "epsilon: 0.05")
    assert "Resuming from step 20" in project.train("--resume", "--max-iter", 22)


@pytest.mark.parametrize("weights", [None, "runs"])
def test_an_aborted_rerun_does_not_hide_a_run_without_a_record(project, monkeypatch, weights):
    shutil.copytree(RUN_V1 / "runs", "runs")
    expected = outputs(project, weights=project.newest())
    abort_a_rerun(project, monkeypatch)
    np.testing.assert_array_equal(outputs(project, weights=weights), expected)


def test_the_run_of_a_deleted_copy_does_not_replace_the_models_own(project):
    project.train()
    own = project.newest()
    Path("trial.pbtxt").write_text(MODEL.replace("seed: 3", "seed: 4"))
    project.run("train", "trial.pbtxt", "train.pbtxt")
    Path("trial.pbtxt").unlink()
    for flags in ((), ("--weights", "runs")):
        assert f"Using {own}." in project.extract(*flags)
    assert f"step 20 of {own}" in project.train("--resume", "--max-iter", 21)


def test_an_unfinished_run_is_used_only_when_it_is_named(project, monkeypatch):
    abort_a_rerun(project, monkeypatch)
    assert f"{project.newest()} is at step 1 of 20" in project.extract(status=1)
    assert "Using an unfinished run" in project.extract("--weights", "runs")


def test_two_projects_with_one_name_and_one_run_folder_keep_their_own_runs(project):
    for folder, seed in (("a", 1), ("b", 2)):
        Path(folder).mkdir()
        Path(folder, "net.pbtxt").write_text(MODEL.replace("seed: 3", f"seed: {seed}"))
    project.run("train", "a/net.pbtxt", "train.pbtxt")
    first = project.newest()
    for weights in (None, "runs"):
        with pytest.raises(convnet.ConvnetError, match=r"is of .*a/net\.pbtxt"):
            outputs(project, "b/net.pbtxt", weights=weights)
    assert "starting from scratch" in project.run("train", "b/net.pbtxt", "train.pbtxt", "--resume")
    for weights in (None, "runs"):
        own = outputs(project, "a/net.pbtxt", weights=weights)
        np.testing.assert_array_equal(own, outputs(project, "a/net.pbtxt", weights=first))
        assert not np.allclose(own, outputs(project, "b/net.pbtxt", weights=weights))


def test_a_project_does_not_use_the_runs_in_the_working_directory(project, monkeypatch, capsys, tmp_path):
    project.train()
    Path("other").mkdir()
    monkeypatch.chdir("other")
    other = Project(capsys)
    other.edit("net.pbtxt", "seed: 3", "seed: 4")
    other.train()
    expected = outputs(other)
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(outputs(other, "other/net.pbtxt"), expected)


def test_a_moved_or_renamed_project_keeps_its_run(project, monkeypatch):
    project.train()
    expected = outputs(project)
    shutil.copytree(".", "../copy of " + Path.cwd().name)
    monkeypatch.chdir("../copy of " + Path.cwd().name)
    np.testing.assert_array_equal(outputs(project), expected)
    Path("net.pbtxt").rename("final.pbtxt")
    np.testing.assert_array_equal(outputs(project, "final.pbtxt"), expected)


EDITS = [
    ("RECTIFIED_LINEAR", "TANH", "layer 'conv': activation is TANH, but was RECTIFIED_LINEAR"),
    ("MAXPOOL", "AVERAGE_POOL", "edge 'conv:pool': edge_type is AVERAGE_POOL, but was MAXPOOL"),
    ("kernel_size: 3", "kernel_size: 3 stride: 2 padding: 2", "edge 'input:conv': stride is 2, but was 1"),
    ("image_size_y: 6 image_size_x: 5", "image_size_y: 5 image_size_x: 6", "image_size_y is 5, but was 6"),
    ('"pool" dropprob', '"pool" batch_normalize: true dropprob', "layer 'pool': batch_normalize is true"),
    ('["a", "b", "c"]', '["b", "a", "c"]', "class_name 0 (from 0) is 'b', but was 'a'"),
    ("edge {", 'edge { source: "input" dest: "output" }\nedge {', "edge 'input:output' was added"),
]


@pytest.mark.parametrize(("old", "new", "difference"), EDITS, ids=[edit[1][:25] for edit in EDITS])
def test_a_model_that_was_edited_since_training_is_refused(project, old, new, difference):
    project.edit("net.pbtxt", "SOFTMAX", 'SOFTMAX class_name: ["a", "b", "c"]')
    project.train("--max-iter", 2)
    shutil.copyfile(project.newest(), "moved.h5")
    project.edit("net.pbtxt", old, new)
    for flags in ((), ("--weights", "runs"), ("--weights", "moved.h5")):
        assert difference in project.extract(*flags, status=1)
    assert difference in project.train("--resume", status=1)


def test_edits_that_leave_the_network_as_it_was_are_accepted(project):
    project.train()
    expected = outputs(project)
    project.edit("net.pbtxt", "dropprob: 0.1", "dropprob: 0.3")
    project.edit("net.pbtxt", "epsilon: 0.05", "epsilon: 0.01")
    project.edit("net.pbtxt", "kernel_size: 3", "kernel_size_y: 3 kernel_size_x: 3 stride: 1")
    project.edit("net.pbtxt", "max_iter: 20", "max_iter: 22")
    np.testing.assert_array_equal(outputs(project), expected)
    assert "Resuming from step 20" in project.train("--resume")


def test_undoing_an_edit_returns_to_the_run_before_it(project):
    project.train()
    expected = outputs(project)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")
    project.train()
    project.edit("net.pbtxt", "TANH", "RECTIFIED_LINEAR")
    np.testing.assert_array_equal(outputs(project), expected)


CHANGES = {
    "fewer rows": lambda project: project.store(images=project.images[:30], labels=project.labels[:30]),
    "one label": lambda project: project.store(labels=np.r_[project.labels[:-1], (project.labels[-1] + 1) % 3]),
    "another order": lambda project: project.store(images=project.images[::-1], labels=project.labels[::-1]),
    "another scale": lambda project: project.store(images=project.images / 255),
}


@pytest.mark.parametrize("change", CHANGES)
def test_resuming_on_changed_data_needs_a_flag(project, change):
    project.train("--max-iter", 5)
    CHANGES[change](project)
    assert re.search("training data has changed .* --allow-changed-data", project.train("--resume", status=1))
    assert "data has changed" in project.run("train", project.newest(".pbtxt"), "--max-iter", 9, status=1)
    project.train("--resume", "--allow-changed-data", "--max-iter", 7)
    assert "Resuming from step 7" in project.train("--resume")


def test_resuming_with_another_normalization_is_refused(project):
    project.train("--max-iter", 5)
    project.edit("train.pbtxt", '"images"', '"images" normalize_local: true')
    assert "gives layer 'input' other values" in project.train("--resume", status=1)


def test_data_that_was_only_moved_and_compressed_is_the_same_data(project):
    project.train()
    straight = read(project.newest())
    shutil.rmtree("runs")
    project.train("--max-iter", 5)
    with h5py.File("moved.h5", "w") as file:
        for name, values in read("data.h5").items():
            file.create_dataset(name, data=values, compression="gzip")
    Path("data.h5").unlink()
    for config in map(Path, ("train.pbtxt", "valid.pbtxt")):
        config.write_text(config.read_text().replace("data.h5", "moved.h5"))
    project.train("--resume")
    assert_same(read(project.newest()), straight)


def test_resuming_on_a_bare_folder_keeps_the_runs_augmentation(project):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(9, 8, 8, 3), dtype=np.uint8)):
        Path("photos", "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{'abc'[index % 3]}/{index}.png")
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    stream = 'data_config {{ layer_name: "{}" file_pattern: "photos" data_type: PHOTOS {} }} '.format
    mirrored = stream("input", "random_resized_crop: true can_flip: true") + stream("output", "")
    Path("mirrored.pbtxt").write_text(mirrored + "randomize_gpu: true")
    project.run("train", "net.pbtxt", "mirrored.pbtxt", "--max-iter", 4)
    straight = read(project.newest())
    project.run("train", "net.pbtxt", "mirrored.pbtxt", "--max-iter", 2)
    project.run("train", "net.pbtxt", "photos", "--max-iter", 4, "--resume")
    assert_same(read(project.newest()), straight)
    assert "mirroring" not in project.run("train", "net.pbtxt", "photos", "--max-iter", 1)


def test_a_run_without_a_record_opens_and_resumes(project):
    """tests/formats/run_v1 was saved at step 7 by a release that recorded neither network nor data.

    step_20.h5 is where that release took it. Never write them again.
    """
    shutil.copytree(RUN_V1 / "runs", "runs")
    saved = read(project.newest())
    np.testing.assert_array_equal(outputs(project), outputs(project, project.newest(".pbtxt")))
    assert (outputs(project).argmax(axis=1) == project.labels).sum() == 33  # as that release predicts
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")
    assert "activation is TANH" in project.extract(status=1)
    project.edit("net.pbtxt", "TANH", "RECTIFIED_LINEAR")
    assert "warning" not in project.train("--resume")
    resumed = read(project.newest())
    for name, expected in read(RUN_V1 / "step_20.h5").items():
        np.testing.assert_allclose(resumed[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
    assert_same(read(min(Path("runs").glob("*.h5"))), saved)
