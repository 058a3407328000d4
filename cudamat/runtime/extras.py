"""Lists what each of the package's extras requires, and tells a user how to install a missing one."""

import re
import shlex
import sys

from cudamat.runtime import libraries

DISTRIBUTION = "cudamat-convnet"
CUDA_12_EXTRAS = {"cuda": "cuda12", "cudnn": "cuda12-cudnn", "nccl": "cuda12-nccl"}


def suited_extra(extra: str) -> str:
    """Returns the extra or, where CUDA 13's libraries would not run or would overwrite others, its CUDA 12 form."""
    return CUDA_12_EXTRAS[extra] if extra in CUDA_12_EXTRAS and libraries.prefers_cuda_12() else extra


def how_to_install(extra: str) -> str:
    """Returns a remedy such as "run `python -m pip install 'av>=17'` to add the extra '[video]'", with no full stop.

    The command never names this project. It is not on PyPI, so pip could fetch a stranger's package of that name.
    """
    extra = suited_extra(extra)
    pip = f"{shlex.quote(sys.executable or 'python')} -m pip install"
    if requirements := requirements_of(extra):
        return f"run `{pip} {shlex.join(requirements)}` to add the extra '[{extra}]'"
    return f"run `{pip} '.[{extra}]'` in the project's folder"


def requirements_of(extra: str) -> list[str]:
    """Returns the packages that an extra adds, with those of the extras that it includes.

    The list is empty if the project is not installed.
    """
    from importlib import metadata

    try:
        declared = metadata.requires(DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        return []
    requirements: list[str] = []
    for line in declared:
        if match := re.fullmatch(rf'(.*)(?:; | and )extra == "{re.escape(extra)}"', line):
            if included := re.fullmatch(rf"{DISTRIBUTION}\[(.*)\]", match[1]):
                requirements += [text for name in included[1].split(",") for text in requirements_of(name)]
            else:
                requirements.append(match[1])
    return list(dict.fromkeys(requirements))
