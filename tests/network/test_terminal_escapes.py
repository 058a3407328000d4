"""Names cannot control the terminal, or forge a line of output."""

import json
import os
import shutil
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from writers import Writers

from convnet.cli import main
from convnet.support.console import counting_bar
from convnet.support.notices import log_progress
from convnet.support.terminal import escape, shell_command

HOSTILE = "a\x1b]0;title\x07\x9b2J\u202e\r\nforged[red]b"
SHOWN = r"a\x1b]0;title\x07\x9b2J\u202e\r\nforged[red]b"
IN_A_CONFIG = "".join(f"\\{byte:03o}" for byte in HOSTILE.encode())


def assert_escaped(printed):
    assert SHOWN in printed
    assert not set("\x1b\x07\x9b\u202e\r") & set(printed) and "\nforged" not in printed


@pytest.fixture
def writers(project, monkeypatch):
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    return Writers(project)


def test_exactly_the_characters_that_control_a_terminal_are_escaped():
    explicit_bidi = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    for character in map(chr, range(0x10000)):
        is_control = (
            unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
            or unicodedata.bidirectional(character) in explicit_bidi
            or unicodedata.name(character, "") in ("LEFT-TO-RIGHT MARK", "RIGHT-TO-LEFT MARK", "ARABIC LETTER MARK")
        )
        assert escape(character) == (character.encode("unicode_escape").decode() if is_control else character)
    assert escape("a\tb\n\x1b", keep="\n\t") == "a\tb\n\\x1b"


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_printed_command_gives_the_shell_the_same_words():
    words = [HOSTILE, "it's \\n $(x) é\n7", "plain word", os.fsdecode(b"\xe9\x9b"), ""]
    command = shell_command(["printf", "%s\\0", *words])
    assert command.isprintable()
    assert subprocess.check_output(["bash", "-c", command]).split(b"\0")[:-1] == [*map(os.fsencode, words)]


def test_layer_names(writers):
    Path("net.pbtxt").write_text(Path("net.pbtxt").read_text().replace('"conv"', f'"{IN_A_CONFIG}" '))
    shutil.rmtree("runs")
    assert_escaped(writers.project.train())
    for words in (
        ["layers", "net.pbtxt"],
        ["profile", "net.pbtxt", "--batch-size", 2],
        ["run_grad_check", 0, "net.pbtxt", "out.h5", 2],
        ["run_convnet", "net.pbtxt", writers.project.newest(), "data.h5"],
        ["export", "net.pbtxt", "--weights", "runs", "--layers", HOSTILE, "--output", "out.onnx"],
    ):
        assert_escaped(writers.run(*words))
    assert_escaped(writers.extract("features.h5", "--layers", HOSTILE))
    assert_escaped(writers.extract("features.h5", "--layers", "?", status=1))


def test_file_names(writers, capsys):
    Path(f"photos/{HOSTILE}.png").write_text("not an image")
    assert_escaped(writers.extract("out.h5", status=1))
    assert_escaped(writers.extract("out.h5", "--skip-bad"))
    for name, suffix in (("compute_mean", ".h5"), ("test_data_handler", ".png"), ("show_plots", ".html")):
        assert_escaped(writers.run(*writers.command(name)[0], "--output", HOSTILE + suffix))
    with pytest.raises(SystemExit):
        main(["layers", "net.pbtxt", HOSTILE])
    assert_escaped(capsys.readouterr().err)


def test_show_results(writers):
    np.savetxt("scores.txt", [[1, 0]])
    Path("class_names_CLS.txt").write_text("a\x1b[2Jb\nc\n")
    assert r"a\x1b[2Jb" in writers.run("show_results", "scores.txt")


def test_a_progress_bar_keeps_its_own_escapes(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with counting_bar(2):
        log_progress(HOSTILE)
    printed = capsys.readouterr().out
    assert SHOWN in printed and "\x1b[?25l" in printed and "\x1b]0;" not in printed


def test_predictions_are_escaped_but_json_is_exact(writers):
    os.rename("photos/0.png", path := f"{HOSTILE}.png")
    writers.project.edit("net.pbtxt", "SOFTMAX", f'SOFTMAX class_name: ["{IN_A_CONFIG}", "b", "c"]')
    writers.project.train("--max-iter", 1)
    words = "predict", "net.pbtxt", path, "--weights", writers.project.newest()
    assert_escaped(printed := writers.run(*words))
    assert printed.count(SHOWN) == 2
    result = json.loads(writers.run(*words, "--json").splitlines()[0])
    assert result["file"] == path and HOSTILE in [entry["name"] for entry in result["classes"]]
