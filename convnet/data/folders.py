"""Walks folders of images, and tells the splits of a data set from its classes."""

import glob
import os
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from pathlib import Path

from convnet.support.errors import ConvnetError
from convnet.support.terminal import shell_command

# The thumbnails, snapshots and trash that a NAS or an operating system keeps beside a user's files, and the
# folder of an unfinished extraction.
_SYSTEM_NAME = re.compile(
    r"\..*|__MACOSX|__pycache__|@(eaDir|tmp|Recycle|Recently-Snapshot|__thumb|Transcode|sharebin)|#(recycle|snapshot)"
    r"|~snapshot|\$RECYCLE\.BIN|RECYCLER|System Volume Information|lost\+found|Network Trash Folder|Temporary Items"
    r"|Thumbs\.db|desktop\.ini|.*\.(h5|hdf5?|npy)\.partial",
    re.IGNORECASE | re.DOTALL,
)
SPLITS = ("train", "val", "test")
_CAPITAL = r"(?-i:(?<=[a-z])(?=[A-Z]))"  # a word starts here, as in trainImages
_SPLIT = re.compile(
    rf"(?P<prefix>.*(?:[-_ .]|{_CAPITAL}))?(?:(?P<train>train(?:ing)?)|(?P<val>val|valid|validation|dev|eval)"
    rf"|(?P<test>test(?:ing)?|holdout))[-_ ]?\d*(?P<suffix>set|data|(?:[-_ ]|{_CAPITAL}).*)?",
    re.IGNORECASE,
)
_NEVER_CLASSES = ("test", "testing", "val", "validation")


def is_system_name(name: str) -> bool:
    return bool(_SYSTEM_NAME.fullmatch(name))


def files_under(root: str) -> list[str]:
    """Returns the files below a folder, by name at each level, without hidden and system ones.

    Links are followed after all real folders, so a folder counts once, and under its own name if it has one here.
    """
    files, waiting = list[str](), deque([root])
    seen = {str(parent) for parent in Path(os.path.realpath(root)).parents}
    while waiting:
        if (real := os.path.realpath(folder := waiting.popleft())) in seen:
            continue
        seen.add(real)
        for entry in entries_of(folder):
            if entry.is_symlink():
                (waiting if os.path.isdir(entry) else files).append(entry.path)
            elif entry.is_dir():  # This needs no system call.
                waiting.appendleft(entry.path)
            else:
                files.append(entry.path)
    return sorted(files, key=lambda path: path.replace(os.sep, "\0"))


def files_matching(pattern: str) -> list[str]:
    """Returns the files that a pattern matches, and those below the folders that it matches, each once."""
    named, first_paths = set(pattern.split(os.sep)), dict[str, str]()
    matches = [match for match in _matches(pattern) if not any(map(is_system_name, set(match.split(os.sep)) - named))]
    found = [file for match in sorted(matches) for file in (files_under(match) if os.path.isdir(match) else [match])]
    folders = {folder: os.path.realpath(folder) for folder in dict.fromkeys(map(os.path.dirname, found))}
    for folder in sorted(folders, key=lambda folder: os.path.abspath(folder) != folders[folder]):
        first_paths.setdefault(folders[folder], folder)
    files = dict.fromkeys(file for file in found if first_paths[folders[folder := os.path.dirname(file)]] == folder)
    return list(files)


def split_of(name: str) -> str | None:
    """Returns "train", "val" or "test" if the name could be that split's, such as `Training` or `seg_test`."""
    match = _SPLIT.fullmatch(name)
    return next(split for split in SPLITS if match[split]) if match else None


def refuse_splits(root: str, names: Collection[str], flat: Collection[str]) -> None:
    """Refuses class folders that are the splits of a data set. Those in `flat` have images directly inside.

    A lone `train` or `valid` with images of its own is a class, and so are `freight_train` and `test_tube`.
    """
    matches = {name: match for name in sorted(names) if (match := _SPLIT.fullmatch(name))}
    affixes = {name: f"{match['prefix'] or ''}{match['suffix'] or ''}".lower() for name, match in matches.items()}
    kinds = Counter(affix for affix, _ in {(affix, split_of(name)) for name, affix in affixes.items()})
    are_all_splits = len(matches) == len(names) and (len(set(map(split_of, names))) > 1 or not flat)

    def is_split(name: str) -> bool:
        is_alone = not affixes[name] and (name not in flat or name.lower() in _NEVER_CLASSES)
        return are_all_splits or is_alone or kinds[affixes[name]] > 1

    if not (splits := sorted(filter(is_split, matches), key=lambda name: SPLITS.index(split_of(name) or ""))):
        return
    paths = [os.path.join(root, name) for name in splits]
    if split_of(splits[0]) == "train" and splits[0] not in flat:
        remedy = f"name {paths[0]} itself, as in `{shell_command(['convnet', 'init', *paths[:2]])}`"
    else:
        remedy = "name a table of images and labels, or give each split a folder for each class"
    raise ConvnetError(
        f"the folders in '{root}' are parts of a data set, not classes ({', '.join(splits[:4])}); {remedy}. If such a "
        "folder is a class, rename it."
    )


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    """Returns what a folder holds, by name, without hidden and system entries."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise ConvnetError(f"cannot list '{folder}': {error.strerror}.") from None
    return [entry for entry in entries if not is_system_name(entry.name)]


def _matches(pattern: str) -> Iterator[str]:
    """Yields the matches of `glob`, but visits a folder once. Its own `**` would follow every link to that folder."""
    parts = pattern.split(os.sep)
    if "**" not in parts:
        yield from glob.glob(pattern)
        return
    at = parts.index("**")
    rest = os.sep.join(parts[at + 1 :])
    for root in glob.glob(os.sep.join([*parts[:at], ""])) if at else [os.curdir]:
        start = 0 if at else len(os.curdir + os.sep)
        folders = {root}
        for file in files_under(root):
            if not rest:
                yield file[start:]
            while (file := os.path.dirname(file)) not in folders and len(file) > len(root):
                folders.add(file)
        for folder in folders if rest else ():
            yield from _matches(os.path.join(glob.escape(os.path.join(folder, "")[start:]), rest))
