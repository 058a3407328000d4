"""Pairs images with their masks: by name in folders, or by row in a table."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from convnet.data.folders import entries_of, files_under, split_of
from convnet.data.images.listing import has_image_suffix
from convnet.data.tables.file_lists import LIST_SUFFIXES, FileList
from convnet.data.tables.headers import key_of
from convnet.data.tables.reader import DETECTED, Columns, Table
from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError
from convnet.support.terminal import shell_command

# These match a folder's name or a header, as `key_of` spells it. An earlier name of masks is preferred.
_SPLIT = "(train(ing)?|val(id(ation)?)?|test(ing)?)?"
_IMAGES = re.compile(rf"{_SPLIT}(jpe?g|png|rgb)?(images?|imgs?|photos?|inputs?|frames|rgb|leftimg8bit)(dir)?{_SPLIT}")
_MASKS = [
    re.compile(rf"{_SPLIT}(png|seg|segmentation)?({names})(dir|path|file|filename|name)?{_SPLIT}")
    for names in (
        "masks?",
        "segmentationclass|segmentations?|segs?|trimaps?",
        "labels?|annotations?|annot|ann|gt|gtfine|groundtruths?|targets?",
    )
]
# These match what a file's name, without its extension, has in addition to its sample's name.
_MASK_AFFIX = re.compile(
    r"^(mask|label|seg|gt)[-_]|([-_. ](masks?|labels?|lab|seg|segmentation|gt|anno|annotation|gtFine_label\w*Ids))$",
    re.IGNORECASE,
)
_WEAK_AFFIX = re.compile(r"^(image|img)[-_]|[-_. ](image|img|sat|rgb|leftImg8bit|L|P|m)$")
# Cityscapes has several files for each image. The first kind that a folder has is used.
_PREFERRED_KINDS = ("_gtFine_labelTrainIds", "_gtFine_labelIds")
MAX_SEARCHED_FOLDERS = 3


class Pairs(NamedTuple):
    """Holds the paths of images, and of their masks. `origin` is the folder or the table that lists them."""

    origin: str
    images: list[str]
    masks: list[str]


class PairCache:
    """Lists each folder or table that a data config's MASKS streams name, once."""

    def __init__(self, dataset: schema.DatasetConfig) -> None:
        self._streams, self._found = dataset.data_config, dict[str, Pairs]()

    def of(self, config: schema.DataStreamConfig) -> Pairs | None:
        """Returns the pairs that a stream reads, or None if no MASKS stream has its file_pattern."""
        sharing = [stream for stream in self._streams if stream.file_pattern == config.file_pattern]
        if config.file_pattern not in self._found and any(stream.data_type == stream.MASKS for stream in sharing):
            choices = (next(filter(None, own), "") for own in zip(*map(Columns.of, sharing), strict=True))
            self._found[config.file_pattern] = find_pairs(config.file_pattern, Columns(*choices))
        return self._found.get(config.file_pattern)


def holds_masks(path: str | os.PathLike[str]) -> bool:
    """Returns whether the path is a folder or a table of images with masks. It looks at only a few names."""
    name = os.fspath(path)
    if not os.path.isdir(name):
        return os.path.isfile(name) and Path(name).suffix.lower() in LIST_SUFFIXES and bool(_path_columns(Table(name)))
    if folders := _folders(name):
        images, masks = _images_under(folders[0]), _masks_under(folders[1])
        # Classes may be called "photos" and "labels" too, but their files do not pair up.
        is_plain = "image" in folders[0].rpartition(os.sep)[2].lower() and "mask" in folders[1].lower()
        shared = {*map(_sample_name, images)} & {*map(_sample_name, masks)}
        return bool(masks) and (is_plain or 2 * len(shared) > len(masks))
    entries = entries_of(name)
    subfolders = [entry.path for entry in entries if entry.is_dir()][:MAX_SEARCHED_FOLDERS]
    near = [*entries, *(entry for folder in subfolders for entry in entries_of(folder))]
    images, masks = _split_by_affix([entry.path for entry in near if has_image_suffix(entry.name)])
    return 2 * len({*map(_sample_name, images)} & {*map(_sample_name, masks)}) > max(len(images), len(masks))


def refuse_masks(path: str) -> None:
    """Refuses segmentation data, for a command that would take its folders for classes."""
    if holds_masks(path) and not names_only_images(path):
        command = shell_command(["convnet", "train", "MODEL", path])
        raise ConvnetError(f"'{path}' has images and masks, not classes; `{command}` puts a decoder on any MODEL.")


def names_only_images(origin: str) -> bool:
    """Returns whether the path is a folder of images whose masks lie beside it."""
    return os.path.isdir(origin) and (_folders(origin) or [""])[0] == origin


def find_pairs(origin: str, columns: Columns = DETECTED) -> Pairs:
    """Reads a folder or a table. In a table, the label column has the masks."""
    if not os.path.exists(origin):
        raise ConvnetError(f"there is no folder or table '{origin}' (the working directory is {Path.cwd()}).")
    if not os.path.isdir(origin):
        return _in_table(origin, columns)
    if folders := _folders(origin):
        _refuse_splits(origin, folders[0])
        images, masks = _images_under(folders[0]), _masks_under(folders[1])
    else:
        _refuse_splits(origin, origin)
        folders, (images, masks) = (origin, origin), _split_by_affix(_images_under(origin))
    if not (images and masks):
        raise ConvnetError(
            f"'{origin}' has no {'masks' if images else 'images'}; give it the folders images/ and masks/, with files "
            "of the same names, or name a table of images and masks."
        )
    return Pairs(origin, images, _matched(images, masks, folders))


def _folders(origin: str) -> tuple[str, str] | None:
    """Returns the folders of images and of masks, which lie in `origin`. It may also be `images` or `images/SPLIT`."""
    path = Path(os.path.abspath(origin))
    if not (found := _sibling_folders(origin)):
        for folder, rest in ((path, ""), (path.parent, path.name)):
            if _names_images(folder.name) and (beside := _sibling_folders(str(folder.parent), folder.name)):
                return (origin, masks) if os.path.isdir(masks := os.path.join(beside[1], rest)) else None
    return found


def _sibling_folders(parent: str, images: str = "") -> tuple[str, str] | None:
    names = [entry.name for entry in entries_of(parent) if entry.is_dir()]
    candidates = [images] if images else [name for name in names if _names_images(name)]
    for own in sorted(candidates, key=lambda name: (split_of(name) not in (None, "train"), _is_split(name))):
        for name in (name for pattern in _MASKS for name in names if pattern.fullmatch(key_of(name))):
            if _split_in(name) == _split_in(own):
                return os.path.join(parent, own), os.path.join(parent, name)
    return None


def _names_images(folder: str) -> bool:
    """Returns whether the folder may have the images, as `images` does, or `train` beside `train_masks`."""
    return bool(_IMAGES.fullmatch(key_of(folder))) or _is_split(folder)


def _split_in(folder: str) -> str | None:
    return split_of(folder.removesuffix("annot"))  # as in "trainannot"


def _is_split(folder: str) -> bool:
    return bool(key_of(folder) and re.fullmatch(_SPLIT, key_of(folder)))


def _refuse_splits(origin: str, folder: str) -> None:
    splits = {split_of(entry.name): entry.path for entry in entries_of(folder) if entry.is_dir()}
    if "train" in splits and splits.keys() & {"val", "test"}:
        raise ConvnetError(f"'{origin}' holds several parts of a data set; name one, such as {splits['train']}.")


def _images_under(folder: str) -> list[str]:
    return [path for path in files_under(folder) if has_image_suffix(path)]


def _masks_under(folder: str) -> list[str]:
    paths = _images_under(folder)
    return next(filter(None, ([path for path in paths if kind in _stem(path)] for kind in _PREFERRED_KINDS)), paths)


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _sample_name(path: str) -> str:
    stem = _stem(path)
    stem = _stem(stem) if has_image_suffix(stem) else stem  # as in "a.jpg.png"
    return _WEAK_AFFIX.sub("", _MASK_AFFIX.sub("", stem))


def _split_by_affix(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    masks = dict.fromkeys(path for path in paths if _MASK_AFFIX.search(_stem(path)))
    return [path for path in paths if path not in masks], list(masks)


def _matched(images: list[str], masks: list[str], folders: tuple[str, str]) -> list[str]:
    """Returns each image's mask, by whichever way of naming a sample leaves the fewest files without a partner."""

    def keyed(paths: list[str], folder: str, way: int) -> dict[object, str]:
        start, name = len(os.path.join(folder, "")), _sample_name if way % 2 else _stem
        return {(os.path.dirname(path[start:]) * (way < 2), name(path)): path for path in paths}

    ways = ((keyed(images, folders[0], way), keyed(masks, folders[1], way)) for way in range(4))
    pairs = max(({own[key]: other[key] for key in own if key in other} for own, other in ways), key=len)
    for paths, paired, lacks, where in ((images, pairs, "mask", 1), (masks, {*pairs.values()}, "image", 0)):
        if alone := [path for path in paths if path not in paired]:
            more = f", nor do {len(alone) - 1:,} others" * bool(alone[1:])
            raise ConvnetError(
                f"{alone[0]} has no {lacks} of its own in {folders[where]}{more}; give each image one mask of the same "
                "name, or name a table of the images and masks to use."
            )
    return [pairs[image] for image in images]


def _path_columns(table: Table) -> tuple[int, int] | None:
    """Returns the columns of the images and of the masks, if the table's first rows name two images each."""
    rows = [row for row in table.sample if any(map(has_image_suffix, row.cells))]
    columns = [at for at in range(table.width) if 2 * sum(has_image_suffix(row.cell(at)) for row in rows) > len(rows)]
    if not columns[1:]:
        return None
    header = table.sample[0]

    def is_mask(column: int) -> bool:
        cell = rows[0].cell(column)
        words = [header.cell(column), *Path(cell).parts[:-1]]
        return bool(_MASK_AFFIX.search(_stem(cell))) or any(p.fullmatch(key_of(w)) for p in _MASKS for w in words)

    marked = [*filter(is_mask, columns)]
    if not marked and header is not rows[0] and table.width > 2:  # It may have thumbnails, say, and a label.
        return None
    masks = marked[0] if 0 < len(marked) < len(columns) else columns[1]
    return next(at for at in columns if at != masks), masks


def _in_table(name: str, columns: Columns) -> Pairs:
    found = [str(at + 1) for at in _path_columns(Table(name)) or ()] or ["", ""]
    if not (columns.label or found[1]):
        raise ConvnetError(f"{name} has no column of masks; give each row the path of an image and that of its mask.")
    lists = [FileList(name, has_image_suffix, own or other) for own, other in zip(columns, found, strict=True)]
    images, masks = ({row.line: path for path, row in files.rows(may_be_missing=False)} for files in lists)
    for line in images | masks:
        if line not in images or line not in masks or images[line] == masks[line]:
            raise lists[0].table.error(line, "it needs the paths of two files: an image and its mask.")
    return Pairs(name, list(images.values()), list(masks.values()))
