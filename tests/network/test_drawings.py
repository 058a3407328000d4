"""Networks drawn in SVG and for Graphviz, and users' names in both."""

import itertools
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from google.protobuf import text_encoding
from pages import report, section, text

from convnet.cli import main
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
NAMES = ["<script>alert(1)</script>", '"><img src=x onerror=1>', "a\\N\\", "caf\u00e9 &lt; '\u732b'", "two\nlines"]
BRANCHED = """\
name: "net" seed: 1
layer { name: "clip" num_channels: 3 image_size_y: 6 image_size_x: 5 image_size_t: 4 }
layer { name: "time" num_channels: 2 }
layer { name: "both" layer_slice { name: "a" num_channels: 2 } layer_slice { name: "b" num_channels: 2 } }
layer { name: "again" num_channels: 2 }
edge { source: "clip" dest: "time" edge_type: CONVOLUTIONAL kernel_size: 3 kernel_size_t: 4 shared_bias: true }
edge { source: "time" dest: "both" dest_slice: "a" edge_type: CONV_ONETOONE }
edge { source: "time" dest: "both" dest_slice: "b" edge_type: IDENTITY }
edge { source: "both" source_slice: "b" dest: "again" edge_type: CONV_ONETOONE tied_to: "time:both_a" }
"""


def quoted(name):
    return f'"{text_encoding.CEscape(name, as_utf8=True)}"'


def graphviz_lines(model):
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    assert main(["pbtxt2dot", model, "net.dot"]) == 0
    drawn = subprocess.run(["dot", "-Tsvg", "net.dot"], capture_output=True, check=True)
    assert not drawn.stderr
    return [line.text for line in ElementTree.fromstring(drawn.stdout).findall(".//{*}text")]


def svg_lines(model):
    return [line.text for line in section(report(model), "Network").iter("text")]


@pytest.fixture
def oddly_named(project):
    for path in map(Path, ("net.pbtxt", "train.pbtxt", "valid.pbtxt")):
        written = path.read_text().replace("SOFTMAX", f"SOFTMAX class_name: [{', '.join(map(quoted, NAMES[:3]))}]")
        for old, new in zip(("input", "conv", "pool", "output", "net"), [*NAMES[1:], "<i>&"], strict=True):
            written = written.replace(f'"{old}"', quoted(new))
        path.write_text(written, "utf-8")
    return project


def test_names_stay_text_in_the_page(oddly_named):
    oddly_named.train("--max-iter", 1)
    page = report()
    assert page.findtext("head/title") == page.findtext("body/h1") == "<i>&"
    assert set(NAMES[1:]) <= {line.text for line in section(page, "Network").iter("text")}
    assert {name.text for name in section(page, "Worst mistakes").iter("b")} == set(NAMES[:3])
    assert f"{NAMES[1]}:{NAMES[2]}" in text(section(page, "Filters"))


def test_names_stay_text_for_graphviz(oddly_named):
    assert {*NAMES[1:4], "two", "lines"} <= set(graphviz_lines("net.pbtxt"))


@pytest.mark.parametrize("lines_of", [svg_lines, graphviz_lines])
def test_frames_slices_and_ties_are_labelled(project, lines_of):
    Path("branched.pbtxt").write_text(BRANCHED)
    wanted = {"4 frames of 3x6x5", "4x4x3", "slices 2 | 2", "into a", "into b", "from b", "tied to time:both_a"}
    assert wanted <= set(lines_of("branched.pbtxt"))


def test_pbtxt2dot_spares_other_files(project, capsys):
    for output in ("net.pbtxt", "data.h5"):
        assert main(["pbtxt2dot", "net.pbtxt", output]) == 1 and "would be lost" in capsys.readouterr().err


def tangle(rng):
    pairs = {(int(rng.integers(max(dest - 9, 0), dest)), dest) for dest in range(1, 300) for _ in range(2)}
    layers = (f'layer {{ name: "{"n" * (index % 23)}{index}" num_channels: 1 }}' for index in range(300))
    edges = (f'edge {{ source: "{"n" * (a % 23)}{a}" dest: "{"n" * (b % 23)}{b}" }}' for a, b in sorted(pairs))
    Path("tangle.pbtxt").write_text("\n".join(['name: "tangle" seed: 1', *layers, *edges]))
    return "tangle.pbtxt"


@pytest.mark.parametrize("name", ["cifar10/resnet20.pbtxt", "imagenet/inception-v3.pbtxt", None])
def test_every_part_is_drawn_apart_and_every_edge_joins_its_layers(project, rng, name):
    path = shutil.copy(EXAMPLES / name, ".") if name else tangle(rng)
    model, svg = read_config(path, schema.Model), section(report(path), "Network").find(".//svg")
    boxes, layers = [], {}
    for group in svg.iter("g"):
        x, y, width, height = (float(group.find("rect").get(key)) for key in ("x", "y", "width", "height"))
        boxes.append((x, y, x + width, y + height))
        if group.get("class").startswith("layer"):
            layers[group.findtext("text")] = boxes[-1]
    _, _, right, bottom = map(float, svg.get("viewbox").split())
    assert all(box[0] >= 0 and box[1] >= 0 and box[2] <= right and box[3] <= bottom for box in boxes)
    assert not any(
        a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for a, b in itertools.combinations(boxes, 2)
    )

    def layer_at(x, y, side):
        (found,) = (name for name, box in layers.items() if box[0] < x < box[2] and abs(box[side] - y) < 0.2)
        return found

    joined = []
    for wire in svg.findall("path"):
        numbers = [*map(float, wire.get("d").translate(dict.fromkeys(b"MVC", " ")).split())]
        joined.append((layer_at(*numbers[:2], 3), layer_at(numbers[-3], numbers[-1], 1)))
    assert sorted(joined) == sorted((edge.source, edge.dest) for edge in model.edge)
