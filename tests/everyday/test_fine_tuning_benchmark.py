"""Runs our side of the fine-tuning benchmark, at a tiny size."""

import pytest
from shapes import draw
from test_benchmarks import figures_of

OPTIONS = "--device", "cpu", "--epochs", 1, "--batch-size", 4, "--steps", 3, "--per-class", 4


@pytest.fixture
def folders(tmp_path):
    for name in ("train", "test"):
        draw(15).write(name, by_class=True)
    return tmp_path / "train", tmp_path / "test"


def test_our_side(folders, backbone, tmp_path):
    model = backbone.replace("hf:", f"hf:{tmp_path}/")
    (result,) = figures_of("fine_tuning.py", *folders, "--models", model, "--parts", "frozen", "recipe", *OPTIONS)
    assert round(15 * result["frozen_accuracy"], 2) in range(16) and result["step_ms"] > 0 < result["recipe_step_ms"]
