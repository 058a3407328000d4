"""Finds a model's files: in a folder, in huggingface_hub's cache, or on the Hub."""

import contextlib
import importlib
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from convnet.support.errors import ConvnetError
from cudamat.runtime.extras import how_to_install

PREFIX = "hf:"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
SHORT_WAIT = 3  # In seconds.
MAX_REASON = 200  # So many characters of the Hub's own message are shown.
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_name(name: str) -> bool:
    return name.lower().startswith(PREFIX)


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ConvnetError(f"it needs the package {package}, of the `hub` extra; {how_to_install('hub')}.") from None


class Files:
    """Finds the files of `source`, a folder or a repository. The Hub is asked only for those not in the cache."""

    def __init__(self, source: str, retry: bool = True) -> None:
        self._source, self._retry = source, retry
        self._is_local = os.path.isdir(path := os.path.expanduser(source))
        if not self._is_local and not _REPOSITORY.fullmatch(source):
            raise ConvnetError("that is neither a folder nor a name on the Hub, such as hf:timm/resnet18.a1_in1k.")
        self._folder, self._absent = (Path(path), None) if self._is_local else _cached(source)

    def find(self, *choices: str, asks_again: bool = False) -> Path | None:
        """Returns the first of these files that the model has, and prefers one that needs no download.

        Without `asks_again`, it does not ask for a file that the Hub did not have before.
        """
        for file in choices:
            if self._folder and os.path.isfile(self._folder / file):
                return self._folder / file
        for file in () if self._is_local else choices:
            if asks_again or not (self._absent and os.path.isfile(self._absent / file)):
                with contextlib.suppress(_NoSuchFileError):
                    return _download(self._source, file, self._retry)
        return None

    def get(self, file: str, *others: str) -> Path:
        """Returns a file that the model must have, or else one of the `others`."""
        if path := self.find(file, *others, asks_again=True):
            return path
        if self._is_local:
            raise ConvnetError(
                f"the folder has no {file}; it needs {CONFIG} and {WEIGHTS}, as timm or transformers saves them."
            )
        raise ConvnetError(_not_found(file))


class _NoSuchFileError(ConvnetError):
    """Says that the Hub has the model, but not that file."""


def _cached(repository: str) -> tuple[Path | None, Path | None]:
    """Returns the cache's folder of the model's files, and its folder that marks the files which the model lacks."""
    # The cache's layout is documented, and the library's own look-up takes longer to import than a ResNet to read.
    cache = Path(require("huggingface_hub.constants").HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    try:
        commit = (cache / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None, None
    return cache / "snapshots" / commit, cache / ".no_exist" / commit


def _download(repository: str, file: str, retry: bool = True) -> Path:
    """Downloads a file into the cache. Without `retry`, it gives up if the Hub does not answer at once."""
    hub = require("huggingface_hub")
    try:
        if not retry:
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=SHORT_WAIT)
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # The types depend on the library's version and on its HTTP client.
        message = _explain(error, file)
        raise (_NoSuchFileError if message == _not_found(file) else ConvnetError)(message) from None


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
        return _not_found(file)
    reason = f"HTTP {status}" if status else str(error).strip().partition("\n")[0]
    return f"its {file} could not be downloaded ({reason}); try again."


def _not_found(file: str) -> str:
    return f"the Hub has no {file} under that name; check the name, and that the model is saved as safetensors."
