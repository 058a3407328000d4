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
def test_the_remedy_names_the_extras_packages_and_never_the_project(extra):
    _, module, pip, install, *arguments = shlex.split(extras.how_to_install(extra).split("`")[1])
    assert (module, pip, install) == ("-m", "pip", "install")
    assert set(map(Requirement, arguments)) == declared(extra)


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
    paths = re.findall(r"`([\w.]+/[\w./]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(paths) > 20 and not [path for path in paths if not (ROOT / path).exists()]


def test_the_license_and_the_notice_are_in_the_metadata():
    assert set(metadata.metadata(extras.DISTRIBUTION).get_all("License-File")) == {"LICENSE", "NOTICE"}
