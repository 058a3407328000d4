"""Calls NVRTC. Run as a script, it compiles a pickled `Job` from its input, and writes the pickled cubins.

It imports nothing of this package, so that the script starts quickly.
"""

import ctypes
import os
import pickle
import sys
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

# The library's path, the files that sources may include, the options, and the sources.
Job = tuple[str, dict[bytes, bytes], list[str], list[str]]

SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result type, and then the argument types.
    "nvrtcVersion": (c_int, c_void_p, c_void_p),
    "nvrtcGetNumSupportedArchs": (c_int, c_void_p),
    "nvrtcGetSupportedArchs": (c_int, c_void_p),
    "nvrtcGetErrorString": (c_char_p, c_int),
    "nvrtcCreateProgram": (c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "nvrtcCompileProgram": (c_int, c_void_p, c_int, c_void_p),
    "nvrtcDestroyProgram": (c_int, c_void_p),
    **{
        f"nvrtcGet{part}{suffix}": (c_int, c_void_p, c_void_p)
        for part in ("ProgramLog", "CUBIN", "PTX")
        for suffix in ("", "Size")
    },
}


class Nvrtc:
    """Wraps the NVRTC library at `path`."""

    def __init__(self, path: str) -> None:
        self.path, self._library = path, ctypes.CDLL(path)
        for name, (result, *arguments) in SIGNATURES.items():
            getattr(self._library, name).restype, getattr(self._library, name).argtypes = result, arguments
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        # NVRTC 13.0 opens this library by name, and does not look for it in its own folder.
        if os.path.exists(builtins := f"{os.path.dirname(path)}/libnvrtc-builtins.so.{major.value}.{minor.value}"):
            ctypes.CDLL(builtins)
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count := c_int()))
        self._call("nvrtcGetSupportedArchs", capabilities := (c_int * count.value)())
        self.capabilities: list[int] = list(capabilities)

    def compile(self, source: str, files: dict[bytes, bytes], options: list[str]) -> tuple[bytes, str]:
        """Returns the cubin, or PTX for a `compute_` architecture, and the log. A source with errors gives no code."""
        output = "PTX" if any(option.startswith("-arch=compute_") for option in options) else "CUBIN"
        program, headers = c_void_p(), (len(files), _strings([*files.values()]), _strings([*files]))
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"specialized", *headers)
        try:
            flags = _strings([option.encode() for option in options])
            status = self._library.nvrtcCompileProgram(program, len(flags), flags)
            log = self._read(program, "ProgramLog").decode(errors="replace").rstrip("\0")
            return b"" if status else self._read(program, output), log
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _read(self, program: c_void_p, part: str) -> bytes:
        self._call(f"nvrtcGet{part}Size", program, ctypes.byref(size := c_size_t()))
        self._call(f"nvrtcGet{part}", program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed: {self._library.nvrtcGetErrorString(status).decode()}")


def _strings(texts: list[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*texts)


def _compile_job(job: Job) -> list[bytes]:
    path, files, options, sources = job
    nvrtc = Nvrtc(path)
    return [nvrtc.compile(source, files, options)[0] for source in sources]


if __name__ == "__main__":
    pickle.dump(_compile_job(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
