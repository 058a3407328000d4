"""Installs what is in dist/, or the last commit, into a fresh venv outside the checkout, and uses it there.

It fetches nothing unless asked: a venv gets links to this Python's copies of the declared dependencies, and no others.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
NAME = PYPROJECT["project"]["name"]
ROUTES = ("wheel", "sdist", "git")
EXTRAS = ("hdf5-filters", "heic", "hub", "video")  # those that need no GPU and no launcher
NOT_INSTALLED = (".pyx", ".pxd", ".pxi", ".cpp", ".hpp", ".so", ".pyc")  # sources of extensions, and build products


def url_of(route: str, dist: Path) -> str:
    if route == "git":
        return f"git+{ROOT.as_uri()}".replace("://", "://localhost", 1)  # Older pips refuse a URL without a host.
    pattern = f"{NAME.replace('-', '_')}-*.{'whl' if route == 'wheel' else 'tar.gz'}"
    if len(found := list(dist.glob(pattern))) != 1:
        sys.exit(f"error: {dist} must hold one {pattern}, and has {len(found)}; run `make dist`.")
    return found[0].resolve().as_uri()


def distributions_for(requirements: Iterable[str]) -> list[metadata.Distribution]:
    """Returns this Python's copies of the requirements and of all their dependencies, except the project itself."""
    pending, seen, found = [(text, "") for text in requirements], set(), {}
    while pending:
        text, parent_extra = entry = pending.pop()
        requirement = Requirement(text)
        if entry in seen or (requirement.marker and not requirement.marker.evaluate({"extra": parent_extra})):
            continue
        seen.add(entry)
        if requirement.name == NAME:
            lists = [PYPROJECT["project"]["optional-dependencies"][extra] for extra in requirement.extras]
            pending += [(text, "") for texts in (PYPROJECT["project"]["dependencies"], *lists) for text in texts]
            continue
        distribution = next(iter(metadata.distributions(name=requirement.name)), None)
        if not (distribution and distribution.files):
            sys.exit(f"error: pip has not installed {requirement.name} for {sys.executable}; do so, or use --download.")
        found[distribution.name] = distribution
        pending += [(text, extra) for text in distribution.requires or () for extra in ("", *requirement.extras)]
    return list(found.values())


def link(distributions: Iterable[metadata.Distribution], packages: Path) -> None:
    for distribution in distributions:
        for name in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not os.path.lexists(packages / name):
                (packages / name).symlink_to(str(distribution.locate_file(name)))


def missing_files(packages: Path) -> list[str]:
    """Returns the files of the checkout's two packages, and the schema, that were not installed."""
    paths = (path for package in ("convnet", "cudamat") for path in (ROOT / package).rglob("*") if path.is_file())
    names = [str(path.relative_to(ROOT)) for path in paths if path.suffix not in NOT_INSTALLED and path.name[0] != "."]
    return [name for name in [*names, "convnet/proto/convnet_config.proto"] if not (packages / name).is_file()]


def check(route: str, folder: Path, arguments: argparse.Namespace) -> None:
    home, work = folder / "venv", folder / "work"
    venv.create(home, symlinks=True)
    work.mkdir()
    python, packages = home / "bin" / "python", Path(sysconfig.get_path("platlib", "venv", {"platbase": str(home)}))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    without_compiler = environment | {"PATH": str(python.parent), "CUDAMAT_CACHE_DIR": str(folder / "cache")}

    extras = ["nvrtc" if arguments.device == "cpu" else "cuda", "hub", *arguments.extras]  # The README needs the hub.
    wanted = f"{NAME}[{','.join(extras)}]"
    install = [sys.executable, "-m", "pip", "--python", str(python), "install", "--disable-pip-version-check", "-q"]
    if not arguments.download:
        link(distributions_for([wanted, *PYPROJECT["build-system"]["requires"] * (route != "wheel")]), packages)
        install += ["--no-index", "--no-build-isolation", "--no-cache-dir"]
    url = url_of(route, arguments.dist)
    print(f"{route}: installing {url}", flush=True)
    if subprocess.call(
        [*install, f"{wanted} @ {url}"], cwd=work, env=without_compiler if route == "wheel" else environment
    ):
        sys.exit(f"error: pip cannot install {url}.")
    if missing := missing_files(packages):
        sys.exit(f"error: {url} lacks {', '.join(missing)}. If it is not just older than those, fix the packaging.")
    use = [str(python), "-I", str(ROOT / "scripts" / "use_installed.py"), arguments.device, *arguments.extras]
    if subprocess.call(use, cwd=work, env=without_compiler):
        sys.exit(f"error: what {url} installs does not work.")
    (python.parent / "bash").symlink_to(shutil.which("bash") or "/bin/bash")
    examples = [str(python), f"{ROOT}/scripts/run_examples.py", f"{ROOT}/README.md", "--device", arguments.device]
    result = subprocess.run(examples, cwd=work, env=without_compiler, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}error: the README's examples fail with what {url} installs.")
    print("  the README's examples run", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=f"any of {', '.join(ROUTES)} (default: all)")
    parser.add_argument("--device", default="cpu", metavar="D", help="cpu, cuda or cuda:N (default: cpu)")
    parser.add_argument("--dist", type=Path, default=ROOT / "dist", metavar="FOLDER", help="default: dist/")
    parser.add_argument("--extras", nargs="+", default=[], choices=EXTRAS, metavar="EXTRA", help="also check these")
    parser.add_argument("--download", action="store_true", help="fetch the dependencies, as a user's pip would")
    arguments = parser.parse_args()
    if unknown := set(arguments.routes) - set(ROUTES):
        parser.error(f"unknown route {unknown.pop()}; choose from {', '.join(ROUTES)}")
    for route in arguments.routes or ROUTES:
        with tempfile.TemporaryDirectory() as folder:
            check(route, Path(folder), arguments)


if __name__ == "__main__":
    main()
