"""Builds the sdist into dist/, and the wheel from the sdist. It downloads nothing: the `dev` extra has its tools."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"


def run(tool: str, *arguments: str | Path) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])  # for patchelf
    result = subprocess.run(
        [sys.executable, "-P", "-m", tool, *arguments],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        sys.exit(f"{result.stdout}\nerror: {tool} failed. It needs a C++ compiler, and `pip install '.[dev]'`.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run("build", "--no-isolation", "--outdir", folder, ROOT)
        (wheel,) = Path(folder).glob("*.whl")
        if importlib.util.find_spec("auditwheel"):  # It bundles libgomp, and finds the oldest glibc that works.
            run("auditwheel", "repair", "--wheel-dir", folder, wheel)
            wheel.unlink()
        elif sys.platform == "linux":
            print("warning: auditwheel is missing, so the wheel needs the machine's libgomp.", file=sys.stderr)
        DIST.mkdir(exist_ok=True)
        for earlier in [*DIST.glob("*convnet-*.whl"), *DIST.glob("*convnet-*.tar.gz")]:
            earlier.unlink()
        for built in sorted(Path(folder).iterdir()):
            print(f"Wrote {shutil.move(built, DIST)}.")


if __name__ == "__main__":
    main()
