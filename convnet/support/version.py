"""Reads the versions of installed packages. Only pyproject.toml states this package's own."""

from importlib import metadata


def installed_version(distribution: str = "cudamat-convnet", missing: str = "(not installed)") -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return missing


def with_version(distribution: str) -> str:
    """Returns the distribution's name, followed by its version if that is known."""
    return f"{distribution} {installed_version(distribution, '')}".rstrip()
