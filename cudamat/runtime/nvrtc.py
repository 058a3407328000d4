"""Calls NVRTC. Run as a script, it compiles a pickled `Job` from its input, and writes the pickled cubins.

It imports nothing of this package, so that the script starts quickly.
"""

import functools
import pickle
import sys
from typing import Any

# The version of NVRTC that is wanted, the files that sources may include, the options, and the sources.
Job = tuple[tuple[int, int], dict[bytes, bytes], list[str], list[str]]


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def compile_source(source: str, files: dict[bytes, bytes], options: list[str]) -> tuple[bytes, str]:
    """Returns the cubin, or PTX for a `compute_` architecture, and the log. Errors in the source give empty code."""
    output = "PTX" if any(option.startswith("-arch=compute_") for option in options) else "CUBIN"
    program = _call("nvrtcCreateProgram", source.encode(), b"specialized", len(files), [*files.values()], [*files])
    try:
        (status,) = _bindings().nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _read(program, "ProgramLog").decode(errors="replace").rstrip("\0")
        return b"" if status else _read(program, output), log
    finally:
        _call("nvrtcDestroyProgram", program)


def _read(program: Any, part: str) -> bytes:
    content = bytearray(_call(f"nvrtcGet{part}Size", program))
    _call(f"nvrtcGet{part}", program, content)
    return bytes(content)


def _bindings() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_bindings(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def _compile_job(job: Job) -> list[bytes]:
    wanted, files, options, sources = job
    return [compile_source(source, files, options)[0] for source in sources] if version() == wanted else []


if __name__ == "__main__":
    pickle.dump(_compile_job(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
