"""A user's folder: a small model, its data and configs, and the commands that they would run in it."""

from pathlib import Path

import h5py
import numpy as np

from convnet.cli import main

MODEL = """\
name: "net" seed: 3 max_iter: 20 print_after: 5 validate_after: 5 checkpoint_dir: "runs"
default_weight_optimizer { epsilon: 0.05 final_momentum: 0.9 }
default_bias_optimizer { epsilon: 0.05 }
layer { name: "input" num_channels: 2 image_size_y: 6 image_size_x: 5 }
layer { name: "conv" num_channels: 4 activation: RECTIFIED_LINEAR }
layer { name: "pool" dropprob: 0.1 }
layer { name: "output" num_channels: 3 activation: SOFTMAX }
edge { source: "input" dest: "conv" edge_type: CONVOLUTIONAL kernel_size: 3 shared_bias: true }
edge { source: "conv" dest: "pool" edge_type: MAXPOOL kernel_size: 2 }
edge { source: "pool" dest: "output" edge_type: FC }
"""
IMAGES = 'data_config { layer_name: "input" file_pattern: "data.h5" dataset_name: "images" }\n'
LABELS = 'data_config { layer_name: "output" file_pattern: "data.h5" dataset_name: "labels" }\n'
ROWS = 43


class Project:
    def __init__(self, capsys):
        self._capsys, rng = capsys, np.random.default_rng(0)
        self.labels = rng.integers(3, size=ROWS)
        self.images = (rng.standard_normal((3, 60))[self.labels] + rng.standard_normal((ROWS, 60))).astype(np.float32)
        self.store(images=self.images, labels=self.labels)
        Path("net.pbtxt").write_text(MODEL)
        Path("train.pbtxt").write_text(IMAGES + LABELS + "batch_size: 8 randomize_gpu: true\n")
        Path("valid.pbtxt").write_text(IMAGES + LABELS + "batch_size: 10\n")
        Path("features.pbtxt").write_text(
            f'output_file: "features.h5"\nfeature {{ layer: "pool" }}\nfeature {{ layer: "output" }}\n'
            f"input {{ {IMAGES} batch_size: 8 }}\n"
        )

    def store(self, **datasets):
        """Replaces data.h5, which an earlier command may still have open."""
        earlier = read("data.h5") if Path("data.h5").exists() else {}
        Path("data.h5").unlink(missing_ok=True)
        with h5py.File("data.h5", "w") as file:
            file.update(earlier | datasets)

    def edit(self, name, old, new):
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new, 1))

    def run(self, *arguments, device="cpu", status=0):
        """Returns all that the command printed."""
        needs_device = arguments[0] not in ("layers", "import", "export")
        actual = main([*map(str, arguments), *["--device", device] * needs_device])
        printed = "".join(self._capsys.readouterr())
        assert actual == status, printed
        return printed

    def train(self, *flags, **options):
        return self.run("train", "net.pbtxt", "train.pbtxt", "valid.pbtxt", *flags, **options)

    def extract(self, *flags, model="net.pbtxt", **options):
        """Until something has been trained or named, it asks for the initial weights."""
        if model == "net.pbtxt" and "--weights" not in flags and not Path("runs").exists():
            flags = (*flags, "--random-weights")
        return self.run("extract", model, "--feature-config", "features.pbtxt", *flags, **options)

    def newest(self, ending=".h5"):
        return max(Path("runs").glob(f"net_*{ending}"))


def read(path):
    """Returns an HDF5 file's datasets and attributes, without the record of what made any features."""
    with h5py.File(path) as file:
        return {name: file[name][()] for name in file} | ({} if "weights_sha256" in file.attrs else dict(file.attrs))


def without_record(entries):
    """Returns a checkpoint's entries, apart from its record of the network and the data."""
    return {name: value for name, value in entries.items() if name not in ("__network__", "__data__")}


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name, value in first.items():
        assert np.isfinite(value).all(), name
        np.testing.assert_array_equal(value, second[name], name)
