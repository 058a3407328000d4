"""Uses the installed package as a newcomer would, in the working directory, on the device named. See check_dist.py."""

import importlib
import pkgutil
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import convnet
import cudamat
from convnet.diagnosis.libraries import LIBRARIES
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.training.trainer import Trainer
from cudamat.runtime.extras import DISTRIBUTION
from cudamat.runtime.gpu import DescribedGpu

CLASSES, IMAGES_PER_CLASS, SIDE = ("across", "down"), 20, 16
OPTIONAL_MODULES = ("cuda", "mpi4py")  # Extras install these, and a few modules import them at the top.


def require(condition: object, claim: str) -> None:
    if not condition:
        sys.exit(f"error: this check failed: {claim}.")
    print(f"  {claim}", flush=True)


def run(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}error: `{' '.join(command)}` exited with {result.returncode}.")
    return result.stdout


def import_everything() -> None:
    for package in (convnet, cudamat):
        require(Path(package.__path__[0]).is_relative_to(sys.prefix), f"{package.__name__} comes from the venv")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            try:
                if not module.name.endswith("__main__"):
                    importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if error.name not in OPTIONAL_MODULES:
                    raise
    if "manylinux" in (metadata.distribution(DISTRIBUTION).read_text("WHEEL") or ""):
        loaded = [line for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line]
        require(loaded and all("_convnet.libs" in line for line in loaded), "the only libgomp loaded is the wheel's")


def check_licenses() -> None:
    files = metadata.files(DISTRIBUTION) or []
    texts = {file.name: file.read_text() for file in files if file.name in ("LICENSE", "NOTICE")}
    require(len(texts) == 2, "it comes with LICENSE and NOTICE")
    for library in (file.name.partition("-")[0] for file in files if file.parts[0].endswith(".libs")):
        require(library in texts["NOTICE"], f"NOTICE names the bundled {library}")


def start_commands() -> None:
    names = metadata.distribution(DISTRIBUTION).entry_points.names
    require(names and all("usage:" in run(name, "--help") for name in names), f"all {len(names)} commands start")
    require(metadata.version(DISTRIBUTION) in run("convnet", "--version"), "it knows its version")


def write_stripes(folder: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for axis, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for number in range(IMAGES_PER_CLASS):
            wave = np.sin(np.indices((SIDE, SIDE, 3))[axis] + rng.uniform(0, 2 * np.pi))
            pixels = 128 + 80 * wave + rng.uniform(-40, 40, wave.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")


def train_and_extract(device: str) -> None:
    write_stripes(Path("images"), 0)
    write_stripes(Path("unseen"), 1)
    run("convnet", "init", "images")
    run("convnet", "train", "net.pbtxt", "train.pbtxt", "valid.pbtxt", "--device", device)
    on_unseen = "net.pbtxt", "unseen", "--weights", "runs", "--device", device
    run("convnet", "extract", *on_unseen, "--layers", "features,output", "--output", "features.h5")
    with h5py.File("features.h5") as file:
        labels = [CLASSES.index(Path(name).parent.name) for name in file["filenames"].asstr()]
        features, accuracy = file["features"][()], np.mean(file["output"][()].argmax(axis=1) == labels)
    require(accuracy >= 0.9, f"it trains on {device}, and gets {accuracy:.0%} of unseen images right")
    require(len(features) == len(labels) and features.std(axis=0).max() > 0, f"it extracts {features.shape} features")


def train_in_two_ranks() -> None:
    printed = run("convnet", "train", "net.pbtxt", "train.pbtxt", "--max-iter", "2", "--devices", "cpu,cpu")
    require("2 ranks" in printed, "it trains in two ranks with no MPI")


def compile_for_a_described_gpu() -> None:
    model, gpu = read_config(Path("net.pbtxt"), schema.Model), DescribedGpu("sm_90a")
    model.train_dataset.CopyFrom(read_config(Path("train.pbtxt"), schema.DatasetConfig))
    trainer = Trainer(model, gpu)
    cubins = gpu.compile(trainer.program.kernels).values()
    trainer.close()
    are_valid = cubins and all(cubin.startswith(b"\x7fELF") for cubin in cubins)
    require(are_valid, f"NVRTC compiles the {len(cubins)} kernels of that network's step for {gpu}")


def run_doctor(device: str, extras: Sequence[str]) -> None:
    report = run("convnet", "doctor", "--device", device)
    working = re.findall(r"^ok +(\S+)", report, re.MULTILINE)
    require(device in working, "convnet doctor finds nothing broken")
    for extra in extras:
        names = [library.name for library in LIBRARIES if library.extra == extra]
        require(names and set(names) <= set(working), f"the extra {extra} works")


def main(device: str, extras: Sequence[str]) -> None:
    import_everything()
    check_licenses()
    start_commands()
    run_doctor(device, extras)
    train_and_extract(device)
    train_in_two_ranks()
    compile_for_a_described_gpu()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
