"""Builds the Cython extensions. Needs a C++ compiler, and nothing of CUDA: kernels are compiled at run time."""

import compileall
import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

if sys.platform == "win32":
    FLAGS, OPENMP = ["/O2", "/std:c++17"], ["/openmp"]
else:
    FLAGS = [
        "-std=c++17",
        "-g0",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-Wno-unknown-pragmas",
        "-Wno-unused-function",
    ]
    OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]  # Apple's compiler ships without it
PACKAGES = "cudamat", "convnet"
HEADERS = [str(path) for pattern in ("kernels/**/*.h", "cpu/**/*.hpp") for path in Path("cudamat").glob(pattern)]


def extension(source: Path) -> Extension:
    """Returns the module made of `source` and, for the CPU back end, every C++ file under its folder."""
    loops = sorted(str(path) for path in source.parent.rglob("*.cpp"))
    own_headers = [str(path) for path in source.parent.glob("*.hpp")]
    parents_headers = [str(path) for path in source.parent.parent.glob("*.hpp")]
    level = [] if sys.platform == "win32" else ["-O3" if loops or own_headers else "-O2"]
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source), *loops],
        language="c++",
        depends=HEADERS + own_headers + parents_headers,
        include_dirs=["cudamat/kernels", "cudamat/cpu", str(source.parent)],
        extra_compile_args=FLAGS + level + (OPENMP if loops else []),
        extra_link_args=OPENMP if loops and sys.platform != "win32" else [],
    )


class BuildExtensions(build_ext):
    def run(self) -> None:
        super().run()
        # pip compiles the bytecode of any other install. Without it, PYTHONDONTWRITEBYTECODE slows every start.
        for package in PACKAGES if self.editable_mode else ():
            compileall.compile_dir(package, quiet=2)


setup(
    cmdclass={"build_ext": BuildExtensions},
    # The schema's source is the users' reference, so it is installed too.
    packages=[*find_namespace_packages(include=["cudamat", "cudamat.*", "convnet", "convnet.*"]), "convnet.proto"],
    package_dir={"convnet.proto": "proto"},
    ext_modules=cythonize(
        [extension(source) for package in PACKAGES for source in sorted(Path(package).rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={"language_level": 3},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
