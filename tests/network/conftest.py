import functools
import math

import pytest
from pairs import WAYS
from project import Project

from convnet.ir import stores
from convnet.training import autosave
from cudamat.ops import loss_scale
from cudamat.runtime import memory_plan, program


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Project(capsys)


@pytest.fixture
def no_autosave(monkeypatch):
    """Leaves only the saves that `save_after` and the end of a run ask for."""
    monkeypatch.setattr(autosave.Autosave, "is_due", lambda _: False)


@pytest.fixture
def eager_autosave(monkeypatch):
    """Saves after every validation, however slow this machine is."""
    monkeypatch.setattr(autosave, "FREE_SECONDS", math.inf)


@pytest.fixture(params=WAYS)
def way(request, device_name, monkeypatch):
    """Unfused, small buffers are also treated as large ones are."""
    monkeypatch.setattr(loss_scale, "INITIAL_GRADIENT", 16)  # At the default, an adder would skip a step.
    if request.param == "unfused":
        monkeypatch.setattr(stores, "LARGE", 50)
        monkeypatch.setattr(program, "plan_memory", functools.partial(memory_plan.plan_memory, smallest_shared=0))
    if request.param == "bfloat16" and device_name == "cpu":
        pytest.skip("the CPU computes in float32")
    return request.param
