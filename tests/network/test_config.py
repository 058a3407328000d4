import subprocess
import sys
from pathlib import Path

import pytest
from project import MODEL

from convnet.config import schema
from convnet.config.reader import read_config
from convnet.errors import ConvnetError

ROOT = Path(__file__).resolve().parents[2]


def test_the_shipped_descriptor_is_that_of_the_proto(tmp_path):
    pytest.importorskip("grpc_tools", reason="needs protoc, which the extra `dev` installs")
    subprocess.run([sys.executable, ROOT / "scripts" / "build_schema.py", tmp_path / "schema.desc"], check=True)
    assert (tmp_path / "schema.desc").read_bytes() == (ROOT / "convnet" / "config" / "schema.desc").read_bytes()


SAVED = {
    "BOM": MODEL.encode("utf-8-sig"),
    "UTF-16": MODEL.encode("utf-16"),
    "UTF-16 without a BOM": MODEL.encode("utf-16-be"),
    "CRLF": MODEL.replace("\n", "\r\n").encode(),
    "CR, with a comment": ("# it's a net\n" + MODEL).replace("\n", "\r").encode(),
    "a comment in Latin-1": ("# réseau\n" + MODEL).encode("latin-1"),
    "no-break spaces": MODEL.replace(" ", "\u00a0").rstrip().encode(),
    "letter case": MODEL.replace("SOFTMAX", "softmax").replace("MAXPOOL", "MaxPool").replace("true", "TRUE").encode(),
    "semicolons": MODEL.replace(" }", "; }").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(project, how):
    Path("saved.pbtxt").write_bytes(SAVED[how])
    assert read_config("saved.pbtxt", schema.Model) == read_config("net.pbtxt", schema.Model)


def test_strings_are_left_alone_and_never_guessed(project):
    text = MODEL.replace('"net"', '"activation: é\u00a0# x"')
    Path("net.pbtxt").write_text(text, "utf-8")
    assert read_config("net.pbtxt", schema.Model).name == "activation: é\u00a0# x"
    Path("net.pbtxt").write_text(text, "latin-1")
    with pytest.raises(ConvnetError, match="line 1: this is not UTF-8"):
        read_config("net.pbtxt", schema.Model)


def test_a_path_is_tried_from_the_working_directory_and_then_from_its_config(project):
    Path("données").mkdir()
    Path("données/data.h5").touch()
    config = Path("train.pbtxt").rename("données/train.pbtxt")
    assert read_config(config, schema.DatasetConfig).data_config[0].file_pattern == "data.h5"
    Path("data.h5").unlink()
    assert read_config(config, schema.DatasetConfig).data_config[0].file_pattern == "données/data.h5"
