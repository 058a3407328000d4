"""The docs' snippets work as they stand, and the reference is whole."""

import re
from pathlib import Path

import numpy as np
import pytest

import convnet
import cudamat
from convnet.cli import main
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from cudamat.matrix import storage

DOCS = Path(__file__).resolve().parents[1] / "docs"


def snippets(language, page="guides/models.md"):
    return "".join(re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


def test_the_model_snippets_make_one_network(tmp_path):
    (tmp_path / "net.pbtxt").write_text(f'name: "net" seed: 1\n{snippets("protobuf")}')
    (output,) = Network(read_config(tmp_path / "net.pbtxt", schema.Model)).outputs
    assert str(output.shape) == "24x32x32"


def test_the_sequence_snippet_is_a_tagger(tmp_path):
    (tmp_path / "net.pbtxt").write_text(f'name: "net" seed: 1\n{snippets("protobuf", "guides/sequences.md")}')
    network = Network(read_config(tmp_path / "net.pbtxt", schema.Model))
    assert network.last_output.size_in_words == "20 frames of 12x1x1"
    assert "words:read:bias_hh_l1_reverse" in {parameter.name for parameter in network.parameters}


def test_the_builders_network_runs_with_its_sum_fused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(snippets("python"), {})
    assert main(["profile", "small.pbtxt", "--batch-size", "2", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "layer 'branch'" in printed and "pointwise" not in printed


def test_the_blocks_of_the_ops_page_make_a_classifier(tmp_path, monkeypatch, device_name):
    monkeypatch.chdir(tmp_path)
    exec(snippets("python", "reference/ops.md"), {})
    net = convnet.load("blocks.pbtxt", random_weights=True, device=device_name)
    probabilities = net.predict(np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32))
    assert probabilities.shape == (2, 10) and np.ptp(probabilities, axis=0).max() > 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("page", ["cudamat/guide.md", "cudamat/numpy.md"])
def test_the_matrix_snippets_compute_something(device, page):
    storage.use_device(device)
    exec(snippets("python", page), names := {})
    assert names["weights"].manhattan_norm() > 0


def test_every_public_name_of_cudamat_is_documented():
    modules = cudamat, cudamat.learn, cudamat.cudamat_conv, cudamat.cudamat_conv_gemm, cudamat.gpu_lock2
    names = {name for module in modules for name in module.__all__}
    names |= {name for name in dir(cudamat.CUDAMatrix) if not name.startswith("_")}
    code = " ".join(re.findall("`[^`\n]+`", "".join(page.read_text() for page in DOCS.glob("**/cudamat.md"))))
    assert not names - set(re.findall(r"\w+", code))
