"""Finds a model's files: in a folder, in huggingface_hub's cache, or on the Hub."""

import importlib
import os
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from convnet.support.errors import ConvnetError
from cudamat.runtime.extras import how_to_install

SHORT_WAIT = 3  # In seconds.
MAX_REASON = 200  # So many characters of the Hub's own message are shown.
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ConvnetError(f"it needs the package {package}, of the `hub` extra; {how_to_install('hub')}.") from None


def folder_with(source: str, files: Sequence[str]) -> Path | None:
    """Returns the local folder of `source`, a folder or a repository, or None if the files must be downloaded."""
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


def download(repository: str, file: str, retry: bool = True) -> Path:
    """Downloads a file into the cache. Without `retry`, it gives up if the Hub does not answer at once."""
    hub = require("huggingface_hub")
    try:
        if not retry:
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=SHORT_WAIT)
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # The types depend on the library's version and on its HTTP client.
        raise ConvnetError(_explain(error, file)) from None


def _explain(error: BaseException, file: str) -> str:
    """Returns the cause of a failed download, and the remedy."""
    errors = require("huggingface_hub.utils")
    # The library reports a 403, and any failure of the server, as a file that is not in the cache.
    reply = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    response: Any = getattr(reply, "response", None)
    status = getattr(response, "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"the model is gated (HTTP {status}); accept its terms on the Hub, and set HF_TOKEN to your access token."
        )
    if status == HTTPStatus.UNAUTHORIZED and "authorization" in response.request.headers:
        return (
            "the Hub rejected your access token (HTTP 401); it is invalid or has expired. Set HF_TOKEN to a valid one, "
            "or unset it and run `hf auth logout` if the model is public."
        )
    if status == HTTPStatus.UNAUTHORIZED:
        return (
            "the Hub asks for an access token (HTTP 401), so the model is private or there is no such model; check "
            "the name, or set HF_TOKEN."
        )
    if status == HTTPStatus.FORBIDDEN:
        reason = response.headers.get("X-Error-Message", "forbidden")[:MAX_REASON].rstrip(".")
        return (
            f"access to its {file} was denied (HTTP 403: {reason}); set HF_TOKEN to a token with permission to read "
            "the model, and check that no proxy blocks the Hub."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "there is no such folder, and no such model on the Hub; check the name. A private one needs HF_TOKEN."
    if isinstance(error, errors.LocalEntryNotFoundError) and not status:
        return (
            f"its {file} is not in the cache, and the Hub cannot be reached; go online and unset any HF_HUB_OFFLINE, "
            "or copy the model's files into a folder and name that as hf:FOLDER."
        )
    if status == HTTPStatus.NOT_FOUND:
        return f"the Hub has no {file} under that name; check the name, and that the model is one of timm's."
    reason = f"HTTP {status}" if status else str(error).strip().partition("\n")[0]
    return f"its {file} could not be downloaded ({reason}); try again."


def _missing(folder: Path, files: Sequence[str]) -> list[str]:
    return [file for file in files if not os.path.isfile(folder / file)]
