"""`convnet init`."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from convnet.data.images.config import default_dataset, recordable
from convnet.data.images.decoding import looks_like_photo
from convnet.data.images.listing import Labelled, find_labelled
from convnet.data.images.rows import usual_batch_size
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.writer import message_text, model_text, set_from
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.terminal import say, shell_command
from convnet.training.starter import recipe
from convnet.training.starter.image_statistics import survey
from convnet.training.starter.splitting import hold_out, list_text, seen_from

CONFIGS, LISTS = ("net.pbtxt", "train.pbtxt", "valid.pbtxt"), ("train.txt", "valid.txt")
COMMENTS = (
    "A starter network, to edit. The schema explains every field; `convnet doctor` says where it is.",
    "Each photo is cropped at random. Add `can_flip: true` to the input if mirror images keep their class.",
    "Validation scores the centre of each photo.",
)


def run(arguments: Namespace) -> int:
    folder = Path(os.path.expanduser(arguments.output))
    outputs = [folder / name for name in CONFIGS + LISTS * (not arguments.valid)]
    guard = OverwriteGuard("init", outputs, arguments.overwrite, [arguments.photos, arguments.valid])
    columns = Columns.of(arguments)
    train = _find(arguments.photos, columns)
    classes, source = _classes_of(train), seen_from(folder, train.origin)
    if arguments.valid:
        valid, texts = _find(arguments.valid, columns, classes), {}
        valid.indices(classes, len(classes))
        patterns = [recordable(Path(seen_from(folder, photos.origin))) for photos in (train, valid)]
    else:
        (train, valid), patterns = hold_out(train), list(LISTS)
        texts = {name: list_text(photos, folder) for name, photos in zip(LISTS, (train, valid), strict=True)}

    found, batch_size = survey(train.paths, arguments.bit_depth or 0), usual_batch_size(len(train.paths))
    size = arguments.input_size or recipe.input_size_for(found)
    with concerning(f"a network for {len(classes):,} classes and {size[0]}x{size[1]} pixels"):
        network = Network(recipe.starter_model(classes, found, size))
    configs = [model_text(network.model, COMMENTS[0])]
    for pattern, comment, is_for_training in zip(patterns, COMMENTS[1:], (True, False), strict=True):
        dataset = default_dataset(["input", "output"], is_for_training, pattern)
        dataset.batch_size = batch_size
        for stream in dataset.data_config if arguments.valid else ():  # otherwise they read our own lists
            set_from(stream, {"image_column": columns.image or None, "label_column": columns.label or None})
        configs.append(f"# {comment}\n{message_text(dataset)}")
    texts = dict(zip(CONFIGS, configs, strict=True)) | texts
    with guard.replacing() as files:
        for file, output in zip(files, outputs, strict=True):
            file.write(texts[output.name].encode())

    for path, reason in found.unreadable.items():
        warn(f"cannot read {path}: {reason}.")
    say(
        f"Found {len(classes):,} classes: {len(train.paths):,} photos to train on, and {len(valid.paths):,} to "
        f"validate on.",
        f"The network takes {size[0]}x{size[1]} pixels, in {'colour' if found.channels > 1 else 'grey'}.",
    )
    say(f"Wrote {', '.join(str(folder / name) for name in texts)}. To train, and then to extract features:")
    _print_next_commands(
        folder,
        [source, *["--image-column", columns.image] * bool(columns.image)],
        ["--skip-bad"] * bool(found.unreadable),
    )
    return 0


def _find(name: str, columns: Columns, known: Sequence[str] = ()) -> Labelled:
    if os.path.isfile(name := os.path.expanduser(name)) and looks_like_photo(name):
        raise ConvnetError(f"{name} is one photo; name the folder that has a folder of photos for each class.")
    return find_labelled(name, columns, known)


def _classes_of(photos: Labelled) -> list[str]:
    classes, origin = photos.classes, photos.origin
    is_nested = os.path.isdir(origin) and all(Path(path).parent.parent != Path(origin) for path in photos.paths)
    if len(classes) < 2:
        remedy = f"name '{os.path.join(origin, classes[0])}' itself" if is_nested else "add the photos of another"
        raise ConvnetError(f"'{origin}' has only the class '{classes[0]}', and two or more are needed; {remedy}.")
    return classes


def _print_next_commands(folder: Path, photos: list[str], flags: list[str]) -> None:
    commands = [
        ["convnet", "train", *CONFIGS, *flags],
        ["convnet", "extract", CONFIGS[0], *photos, "--output", "features.h5", *flags],
    ]
    for command in [["cd", str(folder)]] * (not folder.samefile(".")) + commands:
        say(f"  {shell_command(command)}")
