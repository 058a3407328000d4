"""Checks the installed package, and what it cannot run without."""

import importlib.util
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import convnet
from convnet.diagnosis.findings import Finding, State, describe_error
from convnet.support.terminal import shell_command
from convnet.support.version import installed_version, with_version

FOLDER = Path(convnet.__file__).parent
MODULES = {  # by distribution
    "numpy": "numpy",
    "scipy": "scipy.linalg",
    "charset-normalizer": "charset_normalizer",
    "h5py": "h5py",
    "ml_dtypes": "ml_dtypes",
    "onnx": "onnx",
    "pillow": "PIL.Image",
    "protobuf": "google.protobuf.text_format",
    "rich": "rich.console",
    "threadpoolctl": "threadpoolctl",
    "tifffile": "tifffile",
}
OWN_MODULES = ("cudamat", "cudamat.cpu.loops", "convnet.data.images.resampling", "convnet.formats.pbtxt.schema")
REINSTALL = "install the package again; in a checkout, run `pip install -e .`"


def check_package() -> Iterator[Finding]:
    yield Finding(State.OK, "convnet", f"{installed_version()}, in {FOLDER}")
    yield Finding(State.OK, "Python", f"{platform.python_version()}, {sys.executable}, on {platform.platform()}")
    names = ["numpy"] if import_problem("numpy") else MODULES  # Without NumPy, most of the others fail too.
    if problems := {name: problem for name in names if (problem := import_problem(MODULES[name]))}:
        for name, problem in problems.items():
            command = shell_command([sys.executable, "-m", "pip", "install", "--force-reinstall", name])
            yield Finding(State.FAILED, name, problem, f"run `{command}`")
        return
    yield Finding(State.OK, "packages", ", ".join(map(with_version, MODULES)))
    yield _check_own_modules()
    for schema in (folder / "proto" / "convnet_config.proto" for folder in (FOLDER, FOLDER.parent)):
        if schema.is_file():
            yield Finding(State.OK, "schema", str(schema))


def import_problem(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # A mismatch of binaries raises almost anything.
        return describe_error(error)
    return None


def _check_own_modules() -> Finding:
    found = importlib.util.find_spec("cudamat")
    if found and found.origin and not Path(found.origin).parents[1].samefile(FOLDER.parent):
        facts = f"another one, in {Path(found.origin).parent}, hides this package's"
        return Finding(State.FAILED, "cudamat", facts, "uninstall it, or take it off PYTHONPATH")
    if problem := next(filter(None, map(import_problem, OWN_MODULES)), None):
        remedy = "install GCC's OpenMP: libgomp1 on Debian, libgomp on Fedora" if "libgomp" in problem else REINSTALL
        return Finding(State.FAILED, "cudamat", problem, remedy)
    return Finding(State.OK, "cudamat", "its compiled modules load")
