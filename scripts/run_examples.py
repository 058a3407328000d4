"""Runs the examples of a Markdown page in order, in a new folder that holds the files of example_files.py.

The first line of a fenced block says what happens to it:

    sh, python        It is run. A page's Python blocks share their variables.
    sh needs=WHAT     It cannot run in a test, so only its syntax, commands, flags and extras are checked. The same
                      goes for Python. WHAT is gpu, mpi, network, install, torch, or data for a data set or a benchmark.
    protobuf          It must be valid in the schema, as a part of a model, a data or feature config, or a layer.
    protobuf file=F   It is also appended to the file F, for later blocks to use.
    csv file=F        It is appended to the file F likewise.
    text              It is output or a diagram, and is left alone.

A line `<!-- test: COMMAND -->` is run by the shell too. It can prepare a file, or put the block before it to use.
"""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from example_files import ROOT, write_data, write_hub_cache

NEEDS = ("gpu", "mpi", "network", "install", "torch", "data")
INSTALLS = re.compile(r"^\s*(sudo|make|pip|uv|conda|python3? -m (pip|venv)|git clone)\b", re.M)
BLOCK = re.compile(r"^( *)```(?P<info>[^\n]*)\n(?P<code>.*?)^\1```$|^<!-- test: (?P<hidden>.*?) -->$", re.M | re.S)


class Block(NamedTuple):
    line: int
    language: str
    options: dict[str, str]
    code: str


class ExampleError(Exception):
    """Says what is wrong with a block."""


def blocks_of(text: str) -> Iterator[Block]:
    for match in BLOCK.finditer(text):
        language, *options = ["sh"] if match["hidden"] else match["info"].split() or [""]
        code = match["hidden"] or re.sub(f"^{match[1]}", "", match["code"], flags=re.M)
        yield Block(
            text.count("\n", 0, match.start()) + 1, language, dict(o.partition("=")[::2] for o in options), code
        )


def check_command(words: list[str]) -> None:
    """Checks a command line against the project's parsers, scripts, make targets and extras, without running it."""
    from convnet.cli.dispatch import COMMANDS, TOOLS, parser_for

    for at, word in enumerate(words):
        rest = words[at + 1 :]
        if word == "convnet" and rest and (at == 0 or rest[0] in COMMANDS):
            word, *rest = rest
            if word not in COMMANDS | TOOLS:
                raise ExampleError(f"convnet has no subcommand '{word}'")
        elif word not in TOOLS:
            _check_reference(word, rest)
            continue
        try:
            parser_for(word, word).parse_intermixed_args(rest)
        except SystemExit as stop:
            if stop.code:
                raise ExampleError(f"the arguments of `{shlex.join(words)}` are refused") from None
        return


def _check_reference(word: str, rest: list[str]) -> None:
    """Checks the flags of a script of the project, the targets of make, or the extras of a requirement."""
    if re.fullmatch(r"(benchmarks|examples|scripts)/[\w/-]+\.(py|sh)", word):
        source = (script := ROOT / word).read_text()
        siblings = (script.with_name(f"{name}.py") for name in re.findall(r"^(?:from|import) (\w+)", source, re.M))
        source += "".join(path.read_text() for path in siblings if path.exists())
        unknown = [flag for flag in re.findall(r"--[a-z][\w-]*", " ".join(rest)) if f'"{flag}"' not in source]
    elif word == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
        unknown = [target for target in rest if "=" not in target and target not in targets]
    elif extras := re.match(r"(?:\.|[\w./*-]*convnet[\w.*-]*)\[([\w,-]+)\]", word):
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        unknown = [extra for extra in extras[1].split(",") if extra not in declared]
    else:
        return
    if unknown:
        raise ExampleError(f"`{word}` has no '{unknown[0]}'")


def check_protobuf(code: str) -> None:
    from google.protobuf import text_format

    from convnet.formats.pbtxt import schema

    errors = []
    for message in (schema.Model, schema.DatasetConfig, schema.FeatureExtractorConfig, schema.Layer):
        try:
            text_format.Parse(code, message())
        except text_format.ParseError as error:
            errors.append(str(error))
        else:
            return
    raise ExampleError(f"it fits no message of the schema: {'; '.join(errors)}")


def run_block(block: Block, page: Path, variables: dict[str, Any]) -> None:
    language, options, code = block[1:]
    needs = options.get("needs")
    if set(options) - {"needs" if language in ("sh", "python") else "file"} or needs not in (None, *NEEDS):
        raise ExampleError(f"the options {options} are not known")
    if language == "sh":
        if not needs and (found := INSTALLS.search(code)):
            raise ExampleError(f"`{found[0]}` would change this machine; mark the block with needs=install")
        if subprocess.call(["bash", "-n" if needs else "-e", "-o", "pipefail", "-c", code], stdin=subprocess.DEVNULL):
            raise ExampleError("a command failed")
        for command in re.split(r"\n|&&| \| ", code.replace("\\\n", " ")) if needs else ():
            check_command(shlex.split(command.partition(" > ")[0], comments=True))
    elif language == "python":
        compiled = compile("\n" * block.line + code, page, "exec")  # Tracebacks then give the page's lines.
        if not needs:
            exec(compiled, variables)
    elif language == "protobuf":
        check_protobuf(code)
    elif language != "text" and not (language == "csv" and options):
        raise ExampleError(f"a block of '{language}' cannot be checked; see `run_examples.py --help`")
    if "file" in options:
        with open(options["file"], "a") as file:
            file.write(code)


def check_architectures(text: str) -> None:
    """Checks that timm's models are supported, since the examples run on a stand-in."""
    from convnet.formats.hub.timm_layout import named

    for name in re.findall(r"hf:timm/([a-z][\w.-]+)", text):
        named(name)


def run_page(page: Path, device: str) -> None:
    text, variables = page.read_text(), {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.update(PATH=path, CUDAMAT_DEVICE=device, HF_HUB_CACHE=f"{folder}/.hub", HF_HUB_OFFLINE="1")
        write_data(Path(folder))
        write_hub_cache(Path(folder, ".hub"), text)
        check_architectures(text)
        for block in blocks_of(text):
            try:
                run_block(block, page, variables)
            except ExampleError as error:
                sys.exit(f"error: {page}:{block.line}: {error}.")
            finally:
                sys.stdout.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path, metavar="PAGE.md")
    parser.add_argument("--device", default="cpu", metavar="D", help="cpu, cuda or cuda:N (default: cpu)")
    arguments = parser.parse_args()
    run_page(arguments.page.resolve(), arguments.device)
