"""Feature files record what made them."""

import json
import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
from extractions import LAYERS

from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.version import installed_version


def attributes(path="out/f.h5"):
    with h5py.File(path) as file:
        return dict(file.attrs)


def records():
    stored = json.loads(Path("out/f.provenance.json").read_text())
    assert stored["format_version"] == 1
    return stored["files"]


def test_both_formats_have_the_same_record(extractions):
    flags = "--layers", "conv", "--pool", "max", "--ten-crop", "--std", 0.229, "--precision", "bfloat16"
    extractions.go(*flags)
    extractions.go(*flags, output="out/f.npy")
    record, stored = records()["f.npy"], attributes()
    structured = {name: json.loads(stored[name]) for name in ("layers", "input_shape", "preprocessing")}
    assert stored | structured == record
    assert all(re.fullmatch("[0-9a-f]{64}", record.pop(f"{name}_sha256")) for name in ("network", "weights"))
    defaults = {"fit": "CROP", "resize": 0, "interpolation": "BILINEAR", "bgr": False, "bit_depth": 0}
    assert record == {
        "format_version": 1,
        "convnet_version": installed_version(),
        "model": "net.pbtxt",
        "weights": "random",
        "input_shape": {"input": [3, 6, 5]},
        "preprocessing": {"input": defaults | {"crop_rounds_down": False, "mean": [0.5], "std": [0.229]}},
        "layers": ["conv"],
        "pool": "max",
        "views": 10,
        "precision_requested": "bfloat16",
        "precision": "float32",
    }


def test_each_digest_follows_its_own_subject(extractions):
    def digests(*edit):
        if edit:
            extractions.edit("net.pbtxt", *edit)
        extractions.go()
        return np.array([attributes()["network_sha256"], attributes()["weights_sha256"]])

    first = digests()
    assert list(digests("epsilon: 0.05", "epsilon: 0.5") == first) == [True, True]
    assert list(digests("mean: 0.5", "mean: 0.4") == first) == [True, True]
    assert list(digests("RECTIFIED_LINEAR", "TANH") == first) == [False, True]
    extractions.edit("net.pbtxt", "TANH", "RECTIFIED_LINEAR")
    assert list(digests("seed: 3", "seed: 4") == first) == [True, False]


def test_only_the_paths_that_were_typed_are_recorded(extractions, tmp_path):
    extractions.edit("net.pbtxt", '"runs"', f'"{tmp_path}/runs"')
    extractions.edit("features.pbtxt", "data.h5", f"{tmp_path}/data.h5")
    unused = 'data_config { layer_name: "output" file_pattern: "https://me:secret@example.invalid/a?token=secret" }'
    extractions.edit("features.pbtxt", "batch_size", f"{unused} batch_size")
    extractions.train("--max-iter", 1)
    name = extractions.newest().name
    for flags, origin in [((), name), (("--weights", "runs"), f"runs/{name}")]:
        extractions.run("extract", "net.pbtxt", "--feature-config", "features.pbtxt", *flags)
        record = attributes("features.h5")
        assert record["weights"] == origin and tmp_path.name not in str(record) and "secret" not in str(record)
    assert json.loads(record["feature_config"])["input"]["data_config"][0]["file_pattern"] == "data.h5"


def test_each_npy_file_keeps_the_record_of_its_own_run(extractions):
    extractions.go(*LAYERS, output="out/f.npy")
    extractions.go("--layers", "conv,input", "--pool", "max", output="out/f.npy")
    pools = {"f.conv.npy": "max", "f.input.npy": "max", "f.pool.npy": "none", "f.output.npy": "none"}
    assert {name: record["pool"] for name, record in records().items()} == pools
    assert all(record["layers"] == [name.split(".")[1]] for name, record in records().items())
    os.remove("out/f.pool.npy")
    np.save("out/f.output.npy", [1])
    assert "out/f.output.npy was changed or copied" in extractions.go(output="out/f.npy")
    assert records().keys() == {"f.conv.npy", "f.input.npy", "f.npy"}
    os.remove(extractions.paths[0])
    extractions.go("--overwrite", output="out/f.npy")
    assert records().keys() == {"f.npy"}


def test_files_without_a_record_are_still_ours_and_get_no_false_one(extractions):
    names = [Path("out", name) for name in ("f.conv.npy", "f.pool.npy", "f.filenames.txt", "f.skipped.txt")]
    with OverwriteGuard("extract", names, False, group="f.npy").replacing() as files:
        np.save(files[0], [1])
        np.save(files[1], [2])
        files[2].write("".join(f"{path}\n" for path in extractions.paths).encode())
    extractions.go("--layers", "conv,output", output="out/f.npy")
    assert records().keys() == {"f.conv.npy", "f.output.npy"} and np.load("out/f.pool.npy") == [2]


def test_names_that_are_not_utf8_and_layers_in_groups(extractions):
    odd = os.fsdecode(b"caf\xe9")
    extractions.edit("net.pbtxt", '"conv" num', '"conv" alias: "a/b" alias: "a/b/c" num')
    shutil.copy("net.pbtxt", f"{odd}.pbtxt")
    extractions.draw(f"photos/{odd}\n.png", 0)
    words = "extract", f"{odd}.pbtxt", "photos", "--random-weights", "--layers"
    extractions.run(*words, "a/b,pool", "--output", "f.h5")
    extractions.run(*words, "conv", "--output", "f.npy")
    with h5py.File("f.h5") as file:
        assert (file.attrs["model"], file["filenames"].asstr()[-1]) == ("caf\\xe9.pbtxt", "photos/caf\\xe9\n.png")
        np.testing.assert_array_equal(file["a/b"], np.load("f.npy"))
    assert Path("f.filenames.txt").read_bytes().endswith(b"\nphotos/caf\xe9\\n.png\n")
    assert "HDF5 reads its name as a path" in extractions.run(*words, "a/b,a/b/c", "--output", "g.h5", status=1)
    assert not list(Path().glob("g.*"))
