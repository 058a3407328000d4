"""The slips of a newcomer get a line that says what to do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from installed import ROOT
from PIL import Image
from project import Project


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.makedirs("photos/cat")
    Image.fromarray(np.zeros((6, 5, 3), np.uint8)).save("photos/cat/1.jpg")
    return Project(capsys)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("predict photos/cat/1.jpg photos", "is an image; a .pbtxt file is expected here. The model comes first"),
        ("train photos net.pbtxt", "is a folder; a .pbtxt file is expected here. The model comes first"),
        ("extract photos hf:timm/resnet18 --output x.h5", "is a model, and comes before the images"),
        ("predict resnet50 photos", "like hf:timm/"),
        ("profile net.pbtxt photos", "holds image files"),
    ],
)
def test_arguments_in_the_wrong_place(project, words, advice):
    assert advice in project.run(*words.split(), status=1)


def test_several_devices_after_the_wrong_flag(project):
    assert "--devices" in project.train(device="cpu,cpu", status=1)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [("epsilon", "learning_rate", "Did you mean 'epsilon'?"), ("SOFTMAX }", "SOFTMAX", "may lack its closing brace")],
)
def test_slips_in_the_model(project, old, new, advice):
    project.edit("net.pbtxt", old, new)
    assert advice in project.train(status=1)


def test_an_existing_run_is_named_and_found_from_another_folder(project, monkeypatch):
    assert "from scratch" not in project.train()
    assert f"Starting from scratch; --resume would continue {project.newest()}." in project.train()
    monkeypatch.chdir("photos")
    assert "at step 20 already" in project.run("train", "../net.pbtxt", "../train.pbtxt", "--resume")


def test_predict_says_which_checkpoint_a_folder_gave(project):
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    project.store(images=np.ones((len(project.labels), 90)))
    project.train()
    assert f"Using {project.newest()}." in project.run("predict", "net.pbtxt", "photos", "--weights", "runs")


def test_an_imported_model_reports_on_its_run(project):
    project.train()
    project.run("import", project.newest(".pbtxt"), "--classes", 3, "--output", "tuned.pbtxt")
    assert "no checkpoint yet" in project.run("report", "tuned.pbtxt")
    shutil.rmtree("runs")
    project.run("train", "tuned.pbtxt", "train.pbtxt")
    project.run("report", "tuned.pbtxt")
    assert len(list(Path("runs").glob("*.html"))) == 1


def test_a_clone_that_was_not_built_does_not_hide_the_installed_package(project):
    for package in ("convnet", "cudamat"):
        shutil.copytree(ROOT / package, f"clone/{package}", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copy(ROOT / "run_convnet.py", "clone")

    def python(*words, **options):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDAMAT_DEVICE": "cpu"}
        return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, **options)

    assert "Saved step 20" in python("clone/run_convnet.py", "net.pbtxt", "train.pbtxt").stdout
    assert "has not been built; start Python in another folder" in python("-c", "import cudamat", cwd="clone").stderr
