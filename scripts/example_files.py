"""Writes the files that the manual's examples take for granted: a reader's images, and pretrained models."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
CLASSES, SIDE = ("cat", "dog"), 32
WIDTHS, HUB_CLASSES = (8, 8, 16, 16), 10


def write_data(folder: Path) -> None:
    """Writes labeled images for each task, two loose images, a text, and a copy of examples/."""
    rng = np.random.default_rng(0)
    for name, count in (("photos", 20), ("test", 6)):
        _write_labeled(folder, name, count, rng)
    for name in ("cat.jpg", "new.jpg"):
        shutil.copy(folder / "photos/cat/000.jpg", folder / name)
    (folder / "book.txt").write_text("Once upon a time, a quick brown fox jumped over a lazy dog.\n" * 40)
    shutil.copytree(
        ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.h5", "runs", "__pycache__")
    )


def _write_labeled(folder: Path, name: str, count: int, rng: np.random.Generator) -> None:
    """Draws squares whose color is their class. It writes them in class folders, with masks, and in two tables."""
    prefix = "test_" * (name == "test")
    tags, values = ["image,tags"], ["image,age,price"]
    for number in range(count):
        label, side = number % len(CLASSES), int(rng.integers(8, 20))
        pixels, mask = rng.integers(100, size=(SIDE, SIDE, 3), dtype=np.uint8), np.zeros((SIDE, SIDE), np.uint8)
        pixels[4 : 4 + side, 4 : 4 + side, label], mask[4 : 4 + side, 4 : 4 + side] = 255, 1 + label
        path, scenes = f"{name}/{CLASSES[label]}/{number:03}.jpg", f"{prefix}scenes"
        files = {path: pixels, f"{scenes}/images/{number}.jpg": pixels, f"{scenes}/masks/{number}.png": mask}
        for file, array in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(folder / file)
        tags.append(f"{path},{CLASSES[label]}{'|indoors' * (number % 3 == 0)}")
        values.append(f"{path},{side / 4},{side * 100.5}")
    for table, lines in (("tags", tags), ("values", values)):
        (folder / f"{prefix}{table}.csv").write_text("\n".join(lines))


def write_hub_cache(cache: Path, text: str) -> None:
    """Caches a tiny ResNet with random weights under each `hf:` name in the text, so that nothing is downloaded."""
    for owner, name in set(re.findall(r"hf:([a-z]+)/([\w.-]+)", text)):
        from safetensors.numpy import save_file

        model = cache / f"models--{owner}--{name}"
        (snapshot := model / "snapshots" / "0").mkdir(parents=True)
        (model / "refs").mkdir()
        (model / "refs" / "main").write_text(snapshot.name)
        config = {
            "architecture": "resnet18",
            "model_args": {"layers": [1] * len(WIDTHS)},
            "pretrained_cfg": {"input_size": [3, SIDE, SIDE]},
        }
        (snapshot / "config.json").write_text(json.dumps(config))
        save_file(_resnet_tensors(), snapshot / "model.safetensors")


def _resnet_tensors() -> dict[str, np.ndarray]:
    rng, tensors = np.random.default_rng(0), {}

    def unit(conv: str, norm: str, inputs: int, outputs: int, size: int) -> None:
        tensors[f"{conv}.weight"] = rng.standard_normal((outputs, inputs, size, size)) / (size * inputs**0.5)
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            tensors[f"{norm}.{name}"] = np.full(outputs, value)

    unit("conv1", "bn1", 3, WIDTHS[0], 7)
    for stage, (inputs, outputs) in enumerate(zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False), 1):
        block = f"layer{stage}.0"
        unit(f"{block}.conv1", f"{block}.bn1", inputs, outputs, 3)
        unit(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
        if stage > 1:
            unit(f"{block}.downsample.0", f"{block}.downsample.1", inputs, outputs, 1)
    tensors |= {"fc.weight": rng.standard_normal((HUB_CLASSES, WIDTHS[-1])), "fc.bias": np.zeros(HUB_CLASSES)}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
