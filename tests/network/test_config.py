import re
import subprocess
import sys
from pathlib import Path

import pytest
from project import MODEL

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.support.errors import ConvnetError, concerning

ROOT = Path(__file__).resolve().parents[2]


def test_the_shipped_descriptor_is_that_of_the_proto(tmp_path):
    pytest.importorskip("grpc_tools", reason="needs protoc, which the extra `dev` installs")
    subprocess.run([sys.executable, ROOT / "scripts" / "build_schema.py", tmp_path], check=True)
    shipped = Path(schema.__file__).parent
    assert (tmp_path / "schema.desc").read_bytes() == (shipped / "schema.desc").read_bytes()
    # The stubs' layout depends on protoc's version, but the fields that they declare do not.
    fields = [re.findall(r"^ +(\w+): ", (folder / "messages.pyi").read_text(), re.M) for folder in (tmp_path, shipped)]
    assert fields[0] == fields[1] and "batch_size" in fields[0]


SAVED = {
    "BOM": MODEL.encode("utf-8-sig"),
    "UTF-16": MODEL.encode("utf-16"),
    "CRLF": MODEL.replace("\n", "\r\n").encode(),
    "CR, with a comment": ("# it's a net\n" + MODEL).replace("\n", "\r").encode(),
    "a comment in Latin-1": ("# réseau\n" + MODEL).encode("latin-1"),
    "no-break spaces": MODEL.replace(" ", "\u00a0").rstrip().encode(),
    "letter case": MODEL.replace("SOFTMAX", "softmax").replace("MAXPOOL", "MaxPool").replace("true", "TRUE").encode(),
    "semicolons": MODEL.replace(" }", "; }").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_common_encodings_and_spellings_are_accepted(project, how):
    Path("saved.pbtxt").write_bytes(SAVED[how])
    assert read_config("saved.pbtxt", schema.Model) == read_config("net.pbtxt", schema.Model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_strings_are_left_alone(project, encoding):
    Path("net.pbtxt").write_text(MODEL.replace('"net"', '"activation: é\u00a0# x"'), encoding)
    assert read_config("net.pbtxt", schema.Model).name == "activation: é\u00a0# x"


def test_utf_16_without_a_byte_order_mark_is_named(project):
    Path("net.pbtxt").write_text(MODEL, "utf-16-be")
    with pytest.raises(ConvnetError, match="UTF-16 without a byte order mark; save it as UTF-8"):
        read_config("net.pbtxt", schema.Model)


def test_a_path_starts_from_the_working_directory_or_its_config_and_must_not_fit_both(project):
    def data_path():
        return read_config(config, schema.DatasetConfig).data_config[0].file_pattern

    Path("données").mkdir()
    config = Path("train.pbtxt").rename("données/train.pbtxt")
    assert data_path() == "data.h5"
    Path("données/data.h5").symlink_to("../data.h5")
    assert Path(data_path()).samefile("data.h5")
    Path("données/data.h5").unlink()
    Path("données/data.h5").touch()
    with pytest.raises(ConvnetError, match=r"line 1: .*'data.h5' names both .*données/data.h5, .* working directory"):
        data_path()
    Path("data.h5").unlink()
    assert data_path() == "données/data.h5"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"new\train.h5", "new/train.h5"),
        (r"new\\train.h5", "new/train.h5"),
        (r".\2019\users\x1.h5", "./2019/users/x1.h5"),
        (r"données\a b.h5", "données/a b.h5"),
        (r"donn\303\251es/a.h5", "données/a.h5"),
        (r"back\\slash.h5", "back\\slash.h5"),
    ],
)
def test_a_path_may_have_the_backslashes_of_windows_or_protobufs_escapes(project, written, meant):
    Path(meant).parent.mkdir(parents=True, exist_ok=True)
    Path(meant).touch()
    project.edit("train.pbtxt", "data.h5", written)
    assert read_config("train.pbtxt", schema.DatasetConfig).data_config[0].file_pattern == meant


def test_an_output_path_may_have_windows_backslashes(project):
    project.edit("net.pbtxt", '"runs"', r'"runs\new"')
    assert read_config("net.pbtxt", schema.Model).checkpoint_dir == "runs/new"


def test_a_file_that_is_yet_to_be_written_goes_where_its_folder_is(project):
    Path("set/cache").mkdir(parents=True)
    project.edit("train.pbtxt", '"images"', '"images" boundary_file: "cache/clips.txt"')
    config = Path("train.pbtxt").rename("set/train.pbtxt")
    assert read_config(config, schema.DatasetConfig).data_config[0].boundary_file == "set/cache/clips.txt"


LAID_OUT = """name: "layer { name: 'b' }" # layer { name: "b" }
layer: [{ name: "a" },
  < name: 'b' alias: ["x", "y"]
    dropprob: 2 >]
edge { source: "a" dest: "b" dest_slice: "s"
  weight_optimizer {
    milestones: [1, 2] epsilon: -1e-3 } }
layer { name: "c" } layer { name: "c" }
"""


@pytest.mark.parametrize(
    ("problem", "place"),
    [
        ("layer 'a': it is", ", line 2"),
        ("layer 'b' needs", ", line 3"),
        ("layer 'b': dropprob is 2", ", line 4"),
        ("edge 'a:b_s': it is", ", line 5"),
        ("edge 'a:b': weight_optimizer: epsilon is", ", line 7"),
        ("layer 'c': it is", ""),
        ("the edges form a cycle", ""),
    ],
)
def test_an_error_gets_its_line_only_where_one_fits(project, problem, place):
    Path("net.pbtxt").write_text(LAID_OUT)
    with pytest.raises(ConvnetError, match=f"^net.pbtxt{place}: {problem}$"), concerning("net.pbtxt"):
        raise ConvnetError(problem)


def test_layers_are_in_torontos_breadth_first_order():
    """The columns of the logs follow this order. Each pair of letters is an edge."""
    edges = [schema.Edge(source=source, dest=dest) for source, dest in ("ce", "ad", "ac", "bf", "df", "bg", "ah")]
    layers = [schema.Layer(name=name, num_channels=1) for name in "hgfedcba"]
    assert "".join(Network(schema.Model(layer=layers, edge=edges)).layers) == "bagdchfe"
