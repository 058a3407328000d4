"""Keeps the model that a call prepared, its pretrained weights and its runs together in one folder."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from convnet.formats import checkpoint
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.definition import definition_of, first_difference
from convnet.formats.pbtxt.parser import parse_file
from convnet.formats.pbtxt.writer import model_text
from convnet.formats.runs.saved import runs_in
from convnet.ir.weights import Weights
from convnet.support import atomic
from convnet.support.errors import ConvnetError

MODEL_FILE = "model.pbtxt"
COMMENT = "Written by convnet.train, which resumes the runs in this folder."
FILE_SUFFIXES = (".pbtxt", ".onnx", ".h5", ".pt", ".pth", ".safetensors")
ANOTHER = "Name another --output, or remove this one"


def check_output(output: Path) -> None:
    if output.suffix.lower() in FILE_SUFFIXES or output.is_file():
        raise ConvnetError(f"--output is '{output}', but it names a folder for the run's files; name a folder.")


@contextlib.contextmanager
def prepared_folder(output: Path | None, model: schema.Model, weights: Weights | None, resume: bool) -> Iterator[Path]:
    """Locks a folder, writes the model and its `weights` there, and yields the model's path.

    Without an `output`, the folder is a new one below the model's checkpoint_dir or, to `resume`, the newest there.
    If no run starts in the block, the folder is left as it was.
    """
    with contextlib.ExitStack() as stack:
        with atomic.reporting_errors(output or Path(model.checkpoint_dir)):
            folder = _claim(output, Path(model.checkpoint_dir) / model.name, resume, stack)
        path, model.checkpoint_dir = folder / MODEL_FILE, str(folder)
        before = path.read_bytes() if path.exists() else None
        if before is not None:
            _check_same_run(path, before, model, resume)
        elif other := next(folder.glob(f"*_{'[0-9]' * 14}.h5"), None):
            raise ConvnetError(f"'{folder}' holds a run of another model file, {other.name}; name another --output.")
        files, weights_path = set(folder.iterdir()), folder / model.pretrained_model
        try:
            if weights is not None and weights_path not in files:
                with atomic.replacing(weights_path) as (raw,), atomic.writing_hdf5(raw) as file:
                    checkpoint.write_weights(file, weights)
            _write(path, model_text(model, COMMENT).encode(errors="replace"))
            yield path
        finally:
            if {*folder.glob("*.pbtxt")} <= {path, *files}:
                path.unlink(missing_ok=True) if before is None else _write(path, before)
                if weights is not None and weights_path not in files:
                    weights_path.unlink(missing_ok=True)


def keep_target_scale(model: schema.Model, output: Path | None, resume: bool) -> None:
    """Gives a regression the target_mean and target_std of the run that it may continue, whose weights assume them."""
    folder = output or (_newest(Path(model.checkpoint_dir) / model.name) if resume else None)
    if not (folder and (runs := runs_in([folder], model.name)) and runs[0].model):
        return
    trained = {layer.name: layer for layer in runs[0].model.layer}
    for layer in model.layer:
        if (old := trained.get(layer.name)) and len(old.target_std) == len(layer.target_std):
            layer.target_mean[:], layer.target_std[:] = old.target_mean, old.target_std


def _write(path: Path, text: bytes) -> None:
    with atomic.replacing(path) as (file,):
        file.write(text)


def _claim(output: Path | None, first: Path, resume: bool, stack: contextlib.ExitStack) -> Path:
    """Creates and locks the folder. `stack` unlocks it, and removes the folders that were created and stay empty."""
    if "/" in first.name or not first.name:
        raise ConvnetError("the model's name cannot name a folder; give it another, or name an --output.")
    folder = output or (_newest(first) if resume else None)
    for missing in reversed([path for path in [folder, *(folder or first).parents] if path and not path.exists()]):
        missing.mkdir(exist_ok=True)
        stack.callback(_remove_if_empty, missing)
    numbered = (first.with_name(f"{first.name}-{number}") for number in itertools.count(_number(_newest(first)) + 1))
    while not folder:
        with contextlib.suppress(FileExistsError):  # Another call may be as quick.
            (candidate := next(numbered)).mkdir()
            stack.callback(_remove_if_empty, folder := candidate)
    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
    try:
        atomic.lock(descriptor, wait=False)
    except BlockingIOError:
        raise ConvnetError(f"another run is training in '{folder}'; wait for it, or name another --output.") from None
    return folder


def _newest(first: Path) -> Path | None:
    pattern, siblings = re.escape(first.name) + r"-\d{1,9}", first.parent.iterdir() if first.parent.is_dir() else ()
    return max((path for path in siblings if re.fullmatch(pattern, path.name)), key=_number, default=None)


def _number(folder: Path | None) -> int:
    return int(folder.name.rpartition("-")[2]) if folder else 0


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _check_same_run(path: Path, text: bytes, model: schema.Model, resume: bool) -> None:
    """Refuses a folder whose runs are of another network or, unless the caller asks to `resume`, another recipe."""
    if not text.startswith(f"# {COMMENT}".encode()):
        raise ConvnetError(f"{path} was not written by training, and would be lost; name another --output.")
    old = parse_file(path, schema.Model)
    if not runs_in([path.parent], old.name):
        return
    difference = first_difference(model, definition_of(old))
    if (old.name, old.pretrained_model) != (model.name, model.pretrained_model):
        difference = "it started from other weights"
    if difference:
        raise ConvnetError(f"'{path.parent}' holds a run of another network: {difference}. {ANOTHER}.")
    ours, theirs = _settings(model), _settings(old)
    if not resume and (changed := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]):
        now, then = (own.get(changed[0], "unset") for own in (ours, theirs))
        raise ConvnetError(
            f"'{path.parent}' holds a run with other settings: {changed[0]} is {now}, but was {then}. {ANOTHER}; "
            "or, to continue that run with the new settings, give --resume."
        )


def _settings(model: schema.Model) -> dict[str, str]:
    """Returns every value that the model sets, but for where its files are. Resuming compares the data itself."""
    return {
        f"{place}{field.name}": f"{value:g}" if isinstance(value, float) else str(value)
        for place, _, field, value in schema.set_fields(model)
        if not field.message_type and field.name not in ("checkpoint_dir", "file_pattern")
    }
