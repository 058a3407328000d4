"""The snippets of docs/models.md work as they stand."""

import re
from pathlib import Path

from convnet.cli import main
from convnet.config import schema
from convnet.config.reader import read_config
from convnet.network import Network

PAGE = Path(__file__).resolve().parents[1] / "docs" / "models.md"


def snippets(language):
    return "".join(re.findall(f"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL))


def test_the_model_snippets_make_one_network(tmp_path):
    (tmp_path / "net.pbtxt").write_text(f'name: "net" seed: 1\n{snippets("protobuf")}')
    (output,) = Network(read_config(tmp_path / "net.pbtxt", schema.Model)).outputs
    assert str(output.shape) == "24x32x32"


def test_the_builders_network_runs_with_its_sum_fused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(snippets("python"), {})
    assert main(["profile", "small.pbtxt", "--batch-size", "2", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "layer 'branch'" in printed and "pointwise" not in printed
