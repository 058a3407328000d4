"""Finds a model's files: in a folder, in huggingface_hub's cache, or on the Hub."""

import importlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convnet.errors import ConvnetError
from cudamat.runtime.extras import how_to_install

SHORT_WAIT = 3  # seconds
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ConvnetError(f"it needs the package {package}, of the `hub` extra; {how_to_install('hub')}.") from None


def folder_with(source: str, files: Sequence[str]) -> Path | None:
    """`source` is a folder or a repository. None means that the files must be downloaded."""
    if os.path.isdir(path := os.path.expanduser(source)):
        if missing := _missing(Path(path), files):
            raise ConvnetError(f"the folder has no {missing[0]}; it needs {' and '.join(files)}, as timm saves them.")
        return Path(path)
    if not _REPOSITORY.fullmatch(source):
        raise ConvnetError("that is neither a folder nor a name on the Hub, such as hf:timm/resnet18.a1_in1k.")
    # The cache's layout is documented, and the library's own look-up takes longer to import than a ResNet to read.
    cache = Path(require("huggingface_hub.constants").HF_HUB_CACHE, f"models--{source.replace('/', '--')}")
    try:
        folder = cache / "snapshots" / (cache / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    return None if _missing(folder, files) else folder


def download(repository: str, file: str, is_patient: bool = True) -> Path:
    """Unless it `is_patient`, a Hub that does not answer at once is not tried again."""
    hub, errors = require("huggingface_hub"), require("huggingface_hub.utils")
    try:
        if not is_patient:
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=SHORT_WAIT)
        return Path(hub.hf_hub_download(repository, file))
    except errors.GatedRepoError:
        problem = "the model is gated; accept its terms on the Hub, and set HF_TOKEN."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "there is no such folder, and no such model on the Hub; check the name. A private one needs HF_TOKEN."
    except errors.LocalEntryNotFoundError:
        problem = (
            f"its {file} is not in the cache, and the Hub cannot be reached; go online and unset any HF_HUB_OFFLINE, "
            "or copy the model's files into a folder and name that as hf:FOLDER."
        )
    except errors.EntryNotFoundError:
        problem = f"the Hub has no {file} under that name; check the name, and that the model is one of timm's."
    except Exception as error:  # which kinds depends on the library's version, and on its HTTP client
        problem = f"its {file} could not be downloaded ({str(error).strip().partition(chr(10))[0]}); try again."
    raise ConvnetError(problem)


def _missing(folder: Path, files: Sequence[str]) -> list[str]:
    return [file for file in files if not os.path.isfile(folder / file)]
