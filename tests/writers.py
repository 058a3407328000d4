"""Every command that writes an output, with small inputs for it."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from project import ROWS

from convnet.cli import main
from convnet.formats.onnx import export

EXTRACT = "extract net.pbtxt --weights runs"
COMMANDS = {  # each with its output
    "extract HDF5": (f"{EXTRACT} photos --layers conv,pool --output out.h5", "out.h5"),
    "extract chunks": (f"{EXTRACT} photos --layers conv,pool --skip-bad --batch-size 2 --output out.h5", "out.h5"),
    "extract .npy": (f"{EXTRACT} photos --output out.npy", "out.npy"),
    "feature config": (f"{EXTRACT} --feature-config features.pbtxt", "features.h5"),
    "export": ("export net.pbtxt --weights runs --output out.onnx", "out.onnx"),
    "import": ("import net.pbtxt --weights runs --output out.pbtxt", "out.h5"),
    "report": ("report runs --output out.html", "out.html"),
    "extract_representation": ("extract_representation -m {model} -f features.pbtxt", "features.h5"),
    "compute_mean": ("compute_mean -d train.pbtxt -l layer.pbtxt -o out.h5", "out.h5"),
    "image2hdf5": ("image2hdf5 -i photos.txt -o out.h5 -s 8 -c 8", "out.h5"),
    "video2hdf5": ("video2hdf5 -i clip.gif -o out.h5 -w 8 -h 8", "out.h5"),
    "run_grad_check": ("run_grad_check 0 {model} out.h5 2", "out.h5"),
    "test_data_handler": ("test_data_handler 0 train.pbtxt layer.pbtxt", "train_cases.png"),
    "pbtxt2dot": ("pbtxt2dot net.pbtxt out.dot", "out.dot"),
    "show_plots": ("show_plots runs", "runs/plots.html"),
}
NAMES = list(COMMANDS)


class Writers:
    """Gives a `Project` three colours, images and a finished run."""

    def __init__(self, project):
        self.project, rng = project, np.random.default_rng(0)
        project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3 preprocessing { mean: 0 std: 1 }")
        project.store(images=rng.standard_normal((ROWS, 90)), pixel_mean=[1, 2, 3], pixel_std=[4, 5, 6])
        Path("layer.pbtxt").write_text('name: "input" num_channels: 3 image_size_y: 6 image_size_x: 5')
        Path("photos").mkdir()
        images = [Image.fromarray(pixels) for pixels in rng.integers(256, size=(5, 6, 5, 3), dtype=np.uint8)]
        for number, image in enumerate(images):
            image.save(f"photos/{number}.png")
        images[0].save("clip.gif", save_all=True, append_images=images[1:])
        Path("photos.txt").write_text("".join(f"photos/{number}.png\n" for number in range(len(images))))
        project.train("--max-iter", 5)
        self.weights = project.newest()

    def command(self, name):
        """Returns the command's words, and its output."""
        if name == "video2hdf5":
            pytest.importorskip("av")
        words, output = COMMANDS[name]
        return words.format(model=self.weights.with_suffix(".pbtxt")).split(), Path(output)

    def run(self, *words, status=0):
        """Returns all that the command printed."""
        actual, printed = main([*map(str, words)]), "".join(self.project._capsys.readouterr())
        assert actual == status, printed
        return printed

    def extract(self, output, *flags, **options):
        return self.run(*EXTRACT.split(), "photos", "--output", output, *flags, **options)

    def force_a_side_file(self, monkeypatch):
        monkeypatch.setattr(export, "MAX_INSIDE", 0)
        monkeypatch.setattr(export, "PAGE", 64)
