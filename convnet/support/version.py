"""Reads the package's version, which only pyproject.toml states."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("cudamat-convnet")
    except metadata.PackageNotFoundError:
        return "(not installed)"
