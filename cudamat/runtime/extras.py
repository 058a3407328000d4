"""What to tell a user who lacks one of the package's extras."""

import shlex
import sys

DISTRIBUTION = "convnet"


def how_to_install(extra: str) -> str:
    """A remedy such as "run `python -m pip install 'convnet[cuda]'`", with no full stop.

    This project is not on PyPI, where its name is a stranger's. So the name is given only to the pip of a Python that
    has the project already, which then fetches nothing but the extra's own packages.
    """
    pip = f"{shlex.quote(sys.executable or 'python')} -m pip install"
    if _is_installed():
        return f"run `{pip} '{DISTRIBUTION}[{extra}]'`"
    return f"run `{pip} '.[{extra}]'` in the project's folder"


def _is_installed() -> bool:
    from importlib import metadata

    # A build leaves metadata in the checkout too, which pip does not see, and which has no INSTALLER.
    return any(found.read_text("INSTALLER") for found in metadata.distributions(name=DISTRIBUTION))
