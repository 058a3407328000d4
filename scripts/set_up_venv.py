"""Sets up .venv. With no argument, it builds and installs the project; with an extra's name, it then adds that extra.

The `cuda` extra, or `cuda12`, is added too if there is an NVIDIA driver. Where no package index can be reached, .venv
borrows the packages of the Python that runs this script.
"""

import ctypes
import importlib.util
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / "bin" / "python"
LIST_REQUIREMENTS = """
import sys
from cudamat.runtime.extras import requirements_of, suited_extra
print(*(text for extra in sys.argv[1:] for text in requirements_of(suited_extra(extra))), sep="\\n")
"""


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def pip(*arguments: str, silent: bool = False) -> bool:
    command = [str(PYTHON), "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=silent).returncode == 0


def can_reach_index() -> bool:
    return pip("install", "--dry-run", "--ignore-installed", "--retries", "1", "setuptools", silent=True)


def borrow_packages() -> None:
    (packages,) = (ROOT / ".venv" / "lib").glob(f"python{sys.version_info[0]}.{sys.version_info[1]}/site-packages")
    folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders if Path(folder) != packages]
    if lines:
        (packages / "borrowed.pth").write_text("".join(lines))


def install_project() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: Python 3.11 or later is needed; name one, as in `make demo PYTHON=python3.12`.")
    has_own_pip = importlib.util.find_spec("ensurepip") is not None
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", symlinks=True, with_pip=has_own_pip)
    if not has_own_pip:
        borrow_packages()
    if not pip("--version", silent=True):
        sys.exit("error: this Python has no pip; install it (on Debian, python3-venv), remove .venv, and try again.")
    pip("uninstall", "--yes", "convnet", silent=True)  # A distribution of that name has the same modules and commands.
    if can_reach_index():
        print("Building the project in .venv; this takes a few minutes.", flush=True)
        succeeded = pip("install", "-e", ".")
    else:
        print(f"No package index answers: building in .venv with the packages of {sys.executable}.", flush=True)
        if has_own_pip:  # Python 3.11 seeds .venv with a setuptools that is too old, and would hide the borrowed one.
            pip("uninstall", "--yes", "setuptools", silent=True)
        borrow_packages()
        succeeded = pip("install", "--no-build-isolation", "--no-deps", "-e", ".")
    if not succeeded:
        sys.exit(
            "error: the set-up failed. It needs a C++ compiler, Python's headers, and the packages in pyproject.toml."
        )


def install_extra(extra: str) -> None:
    """Installs the extra's own packages, since `pip install -e '.[EXTRA]'` would compile the project again."""
    extras = [extra, "cuda"] if has_nvidia_driver() else [extra]
    if not can_reach_index():
        print(f"No package index answers: using the packages of {sys.executable} for [{','.join(extras)}].", flush=True)
        borrow_packages()
        return
    print(f"Installing the packages of [{','.join(extras)}] into .venv.", flush=True)
    listing = subprocess.run([PYTHON, "-P", "-c", LIST_REQUIREMENTS, *extras], stdout=subprocess.PIPE, text=True)
    if listing.returncode or not pip("install", *listing.stdout.splitlines()):
        sys.exit(f"error: the packages of [{','.join(extras)}] cannot be installed; pyproject.toml lists them.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        install_extra(sys.argv[1])
    else:
        install_project()
