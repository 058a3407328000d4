"""Checks the distribution's name and extras, and the install commands that the project gives."""

import re
import shlex
import subprocess
import tomllib
from importlib import metadata

import pytest
from installed import ROOT
from packaging.requirements import Requirement

from cudamat.runtime import extras

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
OWN_NAMES = {"cudamat-convnet", "cudamat_convnet", "convnet", "cudamat"}


def declared(extra):
    """Returns the extra's packages according to pyproject.toml."""
    found = set()
    for requirement in map(Requirement, EXTRAS[extra]):
        found |= set().union(*map(declared, requirement.extras)) if requirement.name in OWN_NAMES else {requirement}
    return found


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_remedy_names_the_extras_packages_and_never_the_project(extra, monkeypatch):
    monkeypatch.setattr(extras.libraries, "prefers_cuda_12", lambda: False)
    _, module, pip, install, *arguments = shlex.split(extras.how_to_install(extra).split("`")[1])
    assert (module, pip, install) == ("-m", "pip", "install")
    assert set(map(Requirement, arguments)) == declared(extra)


# What is installed with each PyTorch wheel. Its metadata pins all of NVIDIA's libraries.
PYTORCH_PINS = {
    "2.4.0": "nvidia-cuda-nvrtc-cu12==12.1.105 nvidia-cublas-cu12==12.1.3.1 nvidia-cudnn-cu12==9.1.0.70 "
    "nvidia-nccl-cu12==2.20.5",
    "2.10.0": "cuda-bindings==12.9.4 nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cublas-cu12==12.8.4.1 "
    "nvidia-cudnn-cu12==9.10.2.21 nvidia-nccl-cu12==2.27.5",
    "2.11.0": "cuda-bindings==13.0.3 nvidia-cuda-nvrtc==13.0.88 nvidia-cublas==13.1.0.3 nvidia-cudnn-cu13==9.19.0.56 "
    "nvidia-nccl-cu13==2.28.9",
}


@pytest.mark.parametrize("torch", PYTORCH_PINS)
def test_the_extras_that_suit_a_pytorch_leave_its_libraries_alone(torch):
    pins = dict(pin.split("==") for pin in PYTORCH_PINS[torch].split())
    suited = extras.CUDA_12_EXTRAS.values() if "nvidia-cublas-cu12" in pins else extras.CUDA_12_EXTRAS.keys()
    for requirement in set().union(*map(declared, suited)):
        if requirement.name.startswith("nvidia") or requirement.name in pins:
            assert pins[requirement.name] in requirement.specifier
    # These serve either CUDA: their files are in a folder of their own, and they accept both bindings.
    for requirement in declared("cuda") | declared("test"):
        assert not re.match("nvidia-(cudnn|nccl)", requirement.name)
        assert requirement.name not in pins or pins[requirement.name] in requirement.specifier


def test_every_dependency_that_the_tests_use_has_a_lower_bound():
    requirements = {*map(Requirement, PROJECT["dependencies"]), *declared("test")}
    assert not [requirement for requirement in requirements if ">=" not in str(requirement.specifier)]


def test_without_metadata_the_remedy_installs_by_path(monkeypatch):
    monkeypatch.setattr(extras, "DISTRIBUTION", "not-installed-here")
    assert "pip install '.[video]'` in the project's folder" in extras.how_to_install("video")


def test_extras_include_each_other_by_the_distributions_own_name():
    assert PROJECT["name"] == extras.DISTRIBUTION == "cudamat-convnet"
    assert {Requirement(text).name for texts in EXTRAS.values() for text in texts} & OWN_NAMES == {PROJECT["name"]}


def test_the_test_extra_lets_the_simulated_gpu_run_and_the_demo_needs_no_test_tool():
    assert declared("nvrtc") <= declared("test")
    plan = subprocess.run(["make", "--always-make", "--dry-run", "demo"], cwd=ROOT, capture_output=True, text=True)
    (extra,) = re.findall(r"set_up_venv\.py (\w+)", plan.stdout)
    assert {requirement.name for requirement in declared(extra)} == {"huggingface_hub", "safetensors", "scikit-learn"}


def test_no_file_installs_the_project_by_name():
    folders = "benchmarks", "convnet", "cudamat", "docs", "examples", "scripts"
    paths = [*ROOT.glob("*.md"), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    texts = [path.read_text() for path in paths if path.suffix in (".md", ".py", ".pyx", ".sh")]
    commands = [command for text in texts for command in re.findall(r"pip install ([^`#\n]*)", text)]
    by_name = rf"(^|[\s'\"])({'|'.join(OWN_NAMES)})(\[.*?\])?($|['\"<>=]|\s(?!@))"
    assert commands and not [command for command in commands if re.search(by_name, command)]


def test_the_paths_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`(?!\.venv)([\w.]+/[\w./]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(paths) > 20 and not [path for path in paths if not (ROOT / path).exists()]


def test_the_license_and_the_notice_are_in_the_metadata():
    assert set(metadata.metadata(extras.DISTRIBUTION).get_all("License-File")) == {"LICENSE", "NOTICE"}
