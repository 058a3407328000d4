"""A folder with a small model and images, in which `convnet extract` is run, interrupted and run again."""

import contextlib
import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from project import Project

from convnet.inference import runner
from convnet.inference.row_writer import RowWriter

IMAGES, BATCH = 22, 4
LAYERS = "--layers", "conv,pool,output"


class Extractions(Project):
    """Extracts into the folder `out`. `computed` counts the rows that the network gave in the latest run."""

    def __init__(self, capsys, monkeypatch):
        super().__init__(capsys)
        self.edit("net.pbtxt", "num_channels: 2", "num_channels: 3 preprocessing { mean: 0.5 std: 0.3 }")
        self.store(images=np.random.default_rng(1).standard_normal((43, 90)))
        Path("photos").mkdir()
        self.paths, self.computed = [f"photos/{number:02}.png" for number in range(IMAGES)], 0
        for number, path in enumerate(self.paths):
            self.draw(path, number)
        on_images = runner.Runner.on_images

        def counting(*arguments):
            for batch, arrays in on_images(*arguments):
                self.computed += len(batch.paths)
                yield batch, arrays

        monkeypatch.setattr(runner.Runner, "on_images", counting)

    def draw(self, path, seed):
        """Writes an image. All have the same size in bytes."""
        pixels = np.random.default_rng(seed).integers(256, size=(9, 11, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path, compress_level=0)

    def words(self, *flags, output="out/f.h5"):
        weights = ["--random-weights"] * ("--weights" not in flags)
        is_config = "--feature-config" in flags
        inputs = [] if is_config else ["photos", "--batch-size", BATCH]
        return [*map(str, ["extract", "net.pbtxt", *inputs, *weights, "--output", output, *flags])]

    def go(self, *flags, output="out/f.h5", **options):
        self.computed = 0
        return self.run(*self.words(*flags, output=output), **options)

    def interrupt(self, *flags, after=3, **options):
        """Runs until Ctrl-C arrives after so many batches."""
        with at_batch(after, _press_ctrl_c):
            return self.go(*flags, status=130, **options)

    def assert_finishes(self, *flags, done, output="out/f.h5", same_bytes=True, **options):
        """Asserts that a run starts after `done` inputs and leaves what an unbroken one does. Returns its messages."""
        printed = self.go(*flags, output=output, **options)
        resumed = re.search(r"Resuming from \S+: (\d+) of", printed)
        assert (int(resumed[1]) if resumed else 0) == done, printed
        computed = self.computed
        unbroken = self.go(*flags, "--overwrite", output=output.replace("out/", "unbroken/"), **options)
        assert ("does not fill" in printed) == ("does not fill" in unbroken)
        assert computed < self.computed or not (done and self.computed)
        assert sorted(os.listdir("out")) == sorted(os.listdir("unbroken"))
        assert not same_bytes or contents("out") == contents("unbroken")
        return printed


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextlib.contextmanager
def at_batch(number, action):
    """Calls `action` once, before the batch of that number, from 0, is handed to the writer."""
    append, counter = RowWriter.append, itertools.count()

    def hooked(*arguments):
        if next(counter) == number:
            action()
        append(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RowWriter, "append", hooked)
        yield


def _press_ctrl_c():
    raise KeyboardInterrupt
