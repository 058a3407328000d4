"""Downloads the examples' datasets."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from convnet.support.atomic import replacing
from convnet.support.errors import ConvnetError
from convnet.support.terminal import say


def fetch(url: str, md5: str, folder: Path, remedy: str) -> Path:
    """Returns the file in `folder`, downloading it unless it is already there with that checksum.

    `remedy` ends the message of any error.
    """
    path = folder / url.rsplit("/", 1)[-1]
    if path.is_file() and hashlib.md5(path.read_bytes()).hexdigest() == md5:
        return path
    say(f"Downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            data = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise ConvnetError(f"cannot download {url} ({error}); {remedy}.") from None
    if hashlib.md5(data).hexdigest() != md5:
        raise ConvnetError(f"{url} does not have the checksum {md5}; try again, or {remedy}.")
    with replacing(path) as (file,):
        file.write(data)
    return path
