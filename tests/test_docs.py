"""The manual's examples run, its links lead somewhere, and its references are current."""

import os
import re
import subprocess
import sys

import pytest
from installed import ROOT

DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
EXTRAS = [("hf:", "safetensors"), ("hf:", "huggingface_hub"), ("cd examples/digits", "sklearn")]
FENCED = re.compile(r"^( *)```.*?^\1```$", re.M | re.S)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(ROOT)) for page in pages])


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    slugs = [
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose(page), re.M)
    ]
    return {f"{slug}-{slugs[:at].count(slug)}".removesuffix("-0") for at, slug in enumerate(slugs)}


def links(page):
    """Yields the file and the anchor of each link within the project."""
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", re.sub("`[^`\n]*`", "code", prose(page))):
        yield (page.parent / path).resolve() if path else page, anchor


def run_examples(page):
    command = [sys.executable, ROOT / "scripts" / "run_examples.py", page]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
@each([page for page in MANUAL if "```" in page.read_text()])
def test_the_examples_run(page):
    for mention, module in EXTRAS:
        if mention in page.read_text():
            pytest.importorskip(module)
    result = run_examples(page)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("info", "code", "message"),
    [
        ("sh", "false\ntrue", "a command failed"),
        ("python", "assert False", 'page.md", line 2'),
        ("sh needs=gpu", "mpirun -n 2 convnet train net.pbtxt --device-count 2", "are refused"),
        ("sh needs=gpu", "convnet fit net.pbtxt", "no subcommand 'fit'"),
        ("sh needs=data", "python benchmarks/run.py --quickly", "has no '--quickly'"),
        ("sh needs=install", "pip install '.[hub,tpu]'", "has no 'tpu'"),
        ("sh needs=install", "make everything", "has no 'everything'"),
        ("sh needs=luck", "true", "are not known"),
        ("protobuf", "layer { channels: 3 }", "fits no message"),
        ("bash", "true", "cannot be checked"),
        ("sh", "pip --version", "mark the block with needs=install"),
    ],
)
def test_a_wrong_example_fails(tmp_path, info, code, message):
    (page := tmp_path / "page.md").write_text(f"```{info}\n{code}\n```\n")
    result = run_examples(page)
    assert result.returncode and message in result.stdout


@each(MANUAL)
def test_no_example_escapes_the_tests_by_indentation(page):
    assert not re.findall(r"\n\n {4}.*", prose(page))


@each([*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"])
def test_the_links_lead_somewhere(page):
    assert not [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))]


def test_the_readme_links_to_every_page():
    assert not set(MANUAL[1:]) - {path for path, _ in links(MANUAL[0])}


def test_the_pages_that_the_code_names_exist():
    folders = "benchmarks", "convnet", "cudamat", "examples", "proto", "scripts"
    sources = [
        path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".pyx", ".proto")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and not [name for name in named if not (ROOT / name).exists()]
