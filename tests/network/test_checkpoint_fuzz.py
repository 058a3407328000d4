"""A damaged checkpoint gives a result or a clear error. CONVNET_TEST_FUZZ gives the number of cases of each kind."""

import faulthandler
import os
import re
import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
from project import assert_same, read

from convnet.cli import main

CASES = int(os.environ.get("CONVNET_TEST_FUZZ", "8"))
VICTIM = Path("runs/net_20200101000000.h5")
COMMANDS = [
    ["train", "net.pbtxt", "train.pbtxt", "valid.pbtxt", "--resume", "--max-iter", "8"],
    ["train", "tuned.pbtxt", "train.pbtxt", "valid.pbtxt", "--max-iter", "1"],
    ["extract", "net.pbtxt", "--feature-config", "features.pbtxt", "--weights", str(VICTIM)],
]
ODD_VALUES = [
    *(-1, 0, 2**31 - 1, 2**40, np.uint64(2**64 - 1), 1.5, np.nan, True, 1j, "seven", np.bytes_(b"\xff\xfe")),
    *(np.arange(3), np.zeros(0), np.ones((1, 1), np.int8), h5py.Empty("i4"), np.zeros(2, "i4,f4"), ["a", "b"]),
]


@pytest.fixture(params=["ours", "Toronto ConvNet's"])
def sound(request, project):
    """Returns the bytes of a checkpoint of step 7."""
    state = "polyak_after: 2 polyak_queue_size: 2 reduce_lr_factor: 0.5 reduce_lr_num_steps: 2 reduce_lr_max: 1"
    project.edit("net.pbtxt", "seed: 3", f"seed: 3 {state}")
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")
    project.edit("net.pbtxt", "epsilon: 0.05 }", "epsilon: 0.05 optimizer_type: ADAGRAD_SGD }")
    project.edit("net.pbtxt", "edge_type: FC", "weight_optimizer { optimizer_type: LBFGS lbfgs_memory: 1 }")
    project.edit("net.pbtxt", "num_channels: 4", "num_channels: 64")  # Some datasets then have chunks.
    pretrained = f'edge {{ initialization: PRETRAINED pretrained_model: "{VICTIM}"'
    Path("tuned.pbtxt").write_text(Path("net.pbtxt").read_text().replace("edge {", pretrained))
    project.train("--max-iter", 7)
    if request.param == "ours":
        return project.newest().read_bytes()
    with h5py.File("old.h5", "w", libver="earliest") as file:
        for name, value in read(project.newest()).items():
            if name.startswith(("input:", "pool:", "__current_iter", "__lr_reduce")):
                (file if np.ndim(value) else file.attrs)[name] = value
    return Path("old.h5").read_bytes()


def spoil_bytes(rng):
    data = bytearray(VICTIM.read_bytes())
    used, kind = np.flatnonzero(data), rng.integers(5)
    if kind == 0:
        del data[rng.integers(len(data)) :]
    for place in np.minimum(rng.choice(used, 2 ** rng.integers(4)) + rng.integers(3), len(data) - 1) if kind else ():
        if kind == 1:
            data[place : place + 8] = rng.choice([0, 255]).astype(np.uint8).tobytes() * len(data[place : place + 8])
        else:
            data[place] ^= 1 << rng.integers(8)
    VICTIM.write_bytes(data)


def spoil_structure(rng):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    with h5py.File(VICTIM, "a") as file:
        if rng.random() < 0.4:
            name = pick([*file.attrs, "__format_version__", "__owes_validation__"])
            file.attrs.pop(name, None)
            if rng.random() < 0.9:
                file.attrs[name] = pick(ODD_VALUES)
            return
        name = pick([*file])
        old = file[name][()]
        del file[name]
        replacements = [
            *(old[1:], old.T, old.ravel(), old[None], -old, old * np.nan, old * 1e30, old.astype(float) * 1e300),
            *(old.astype(kind) for kind in (">f8", "f2", "u1", "?", "c8", "S4", np.longdouble)),
            *(h5py.SoftLink(target) for target in ("/", "/nowhere", f"/{name}", f"/{pick([*file])}")),
            *(h5py.ExternalLink(target, name) for target in ("missing.h5", "net.pbtxt", VICTIM.name)),
            *(pick(ODD_VALUES), np.dtype("f4")),
        ]
        pick(
            [
                *[lambda: file.update({name: pick(replacements)})] * 8,
                lambda: file.create_dataset(name, pick([(2**40, 4), (2**31, 2**31), (2**29,)]), "f4", chunks=True),
                lambda: file.create_dataset(name, old.shape, pick([h5py.vlen_dtype("f4"), h5py.ref_dtype, "(9,)f4"])),
                lambda: file.create_dataset(name, old.shape, "f4", external=[("missing.bin", 0, old.size * 4)]),
                lambda: file.create_group(name),
                lambda: file.update({name.encode() + b"\xff": old}),
            ]
        )()


def outcomes(capsys):
    """Returns each command's status, its warnings and errors, and its HDF5 files."""
    for command in COMMANDS:
        faulthandler.dump_traceback_later(120, exit=True, file=2)  # A hang inside HDF5 ends no other way.
        try:
            status, errors = main([*command, "--device", "cpu"]), capsys.readouterr().err
        finally:
            faulthandler.cancel_dump_traceback_later()
        assert re.fullmatch(r"(warning: .*\n)*" + r"error: .*(net_\d+\.h5|finite|overflowed).*\n" * status, errors), (
            errors
        )
        made = [path for path in Path("runs").iterdir() if path != VICTIM] + [*Path().glob("features.h5")]
        yield status, errors, [read(path) for path in made if path.suffix == ".h5"]
        for path in made:
            path.unlink()


@pytest.mark.parametrize("spoil", [spoil_bytes, spoil_structure])
def test_a_damaged_checkpoint_gives_a_result_or_a_clear_error(sound, spoil, capsys):
    shutil.rmtree("runs")
    VICTIM.parent.mkdir()
    VICTIM.write_bytes(sound)
    expected, refusals = list(outcomes(capsys)), 0
    assert not any(status for status, _, _ in expected)
    has_checksums = spoil is spoil_bytes and "__format_version__" in read(VICTIM)
    for seed in range(CASES):
        VICTIM.write_bytes(sound)
        with np.errstate(all="ignore"):
            spoil(np.random.default_rng(seed)) if seed else VICTIM.write_bytes(sound[: len(sound) // 2])
        try:
            for (status, errors, result), (_, expected_errors, right) in zip(outcomes(capsys), expected, strict=True):
                refusals += status
                if has_checksums and errors == expected_errors:  # Nothing may change unannounced.
                    assert_same(result[0], right[0])
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert refusals


@pytest.mark.parametrize("size", [0, 3, 16, 2**31])
def test_a_wrong_size_in_the_index_of_chunks_is_refused(project, size):
    project.edit("net.pbtxt", "num_channels: 4", "num_channels: 64")
    project.train("--max-iter", 1)
    with h5py.File(project.newest()) as file:
        chunk = file["input:conv:weight"].id.get_chunk_info(0)
    data = bytearray(project.newest().read_bytes())
    entry = data.index(struct.pack("<II3QQ", chunk.size, 0, 0, 0, 0, chunk.byte_offset))
    data[entry : entry + 4] = struct.pack("<I", size)
    project.newest().write_bytes(data)
    assert "the index of its chunks is wrong" in project.extract("--weights", "runs", status=1)
