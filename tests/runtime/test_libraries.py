"""Checks which of NVIDIA's libraries are chosen, and our declarations against the headers in the installed wheels."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
from installed import ROOT

from cudamat.runtime import cudnn, extras, libraries, nccl, nvrtc

SIZES = {"size_t": 8, "int64_t": 8, "i64": 8, "long long": 8, "ncclUniqueId": 128}
HANDLES = r"\*|\[|Handle_t|Descriptor_t|Stream_t|ncclComm_t|nvrtcProgram"
CUBLAS_FUNCTIONS = {
    "cublasGemmEx_64": "GemmFunction",
    "cublasGemmStridedBatchedEx_64": "BatchedGemmFunction",
    "cublasSetStream_v2": "SetStream",
    "cublasSetWorkspace_v2": "SetWorkspace",
}


def kinds_of(parameters):
    """Returns "pointer" or the size in bytes for each parameter of a C function."""
    texts = [text for text in parameters.split(",") if text.strip() not in ("", "void")]
    sizes = [next((size for name, size in SIZES.items() if name in text), 4) for text in texts]
    return ["pointer" if re.search(HANDLES, text) else size for text, size in zip(texts, sizes, strict=True)]


def header_of(library, name):
    path = libraries.wheel_file(f"cudnn/lib/{cudnn.FILE_NAME}") if library == "cudnn" else libraries.path_of(library)
    if not path:
        pytest.skip(f"needs {library}")
    if not (header := Path(path).parents[1] / "include" / name).is_file():
        pytest.skip(f"needs {library}'s header, which its wheel has")
    return re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", header.read_text())


def declared_in(header, function):
    return kinds_of(re.search(rf"\b{function}\s*\((.*?)\);", header, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("library", "name", "module"),
    [("nvrtc", "nvrtc.h", nvrtc), ("cudnn", "cudnn_graph.h", cudnn), ("nccl", "nccl.h", nccl)],
)
def test_the_signatures_are_the_headers(library, name, module):
    header = header_of(library, name)
    for function, (_, *types) in module.SIGNATURES.items():
        kinds = ["pointer" if kind is ctypes.c_void_p else ctypes.sizeof(kind) for kind in types]
        assert kinds == declared_in(header, function), function


def test_nccls_numbers_are_the_headers():
    numbers = dict(re.findall(r"(\w+) += (\d+)", header_of("nccl", "nccl.h")))
    assert (int(numbers["ncclFloat32"]), int(numbers["ncclAvg"])) == (nccl.NCCL_FLOAT32, nccl.NCCL_AVERAGE)


def test_cublass_signatures_and_numbers_are_the_headers():
    header, source = header_of("cublas", "cublas_api.h"), (ROOT / "cudamat/runtime/cublas.pyx").read_text()
    assert set(re.findall(r"library\.(\w+)", source)) == {*CUBLAS_FUNCTIONS, "cublasCreate_v2"}
    assert declared_in(header, "cublasCreate_v2") == ["pointer"]
    for function, alias in CUBLAS_FUNCTIONS.items():
        assert kinds_of(re.search(rf"\(\*{alias}\)\((.*?)\)", source, re.DOTALL)[1]) == declared_in(header, function)
    ours, theirs = (dict(re.findall(r"(\w+) += (-?\d+)", text)) for text in (source, header))
    names = {"COMPUTE_32": "COMPUTE_32F", "COMPUTE_TF32": "COMPUTE_32F_FAST_TF32", "DEFAULT_ALGORITHM": "GEMM_DEFAULT"}
    assert [ours[name] for name in names] == [theirs[f"CUBLAS_{name}"] for name in names.values()]


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """Returns the folder `nvidia` of an otherwise empty environment."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    (tmp_path / "nvidia").mkdir()
    return tmp_path / "nvidia"


@pytest.mark.parametrize(
    ("driver", "has_cuda_12", "bindings", "extra"),
    [
        (12040, False, None, "cuda12-cudnn"),
        (12040, True, "13.0", "cuda12-cudnn"),
        (13000, True, None, "cuda12-cudnn"),
        (13000, True, "12.9", "cuda12-cudnn"),
        (13000, True, "13.0", "cudnn"),
        (13000, False, None, "cudnn"),
        (0, False, None, "cudnn"),
    ],
)
def test_the_driver_and_the_wheels_choose_the_cuda(wheels, monkeypatch, driver, has_cuda_12, bindings, extra):
    monkeypatch.setattr(libraries, "driver_version", lambda: driver)
    for path in [wheels / name for name in libraries.CUDA_12_FILES.values() if has_cuda_12]:
        path.parent.mkdir(parents=True)
        path.touch()
    if bindings:
        (info := wheels.parent / f"cuda_bindings-{bindings}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: cuda-bindings\nVersion: {bindings}\n")
    assert f"[{extra}]" in extras.how_to_install("cudnn")
    if has_cuda_12 and extra != "cudnn":
        assert libraries.path_of("cublas") == str(wheels / "cublas/lib/libcublas.so.12")


@pytest.mark.parametrize(
    ("version", "cuda", "missing", "problem"),
    [
        (90100, 12, None, None),
        (90000, 12, None, "is version 9.0.0, older than 9.1.0"),
        (91300, 13, None, "is for CUDA 13, and the NVIDIA driver for CUDA 12"),
        (90100, 12, cudnn.PARTS[2], f"is incomplete .*{cudnn.PARTS[2]}"),
    ],
)
def test_a_cudnn_that_cannot_run_is_refused(wheels, monkeypatch, version, cuda, missing, problem):
    results = dict.fromkeys(cudnn.SIGNATURES, 0) | {"cudnnGetVersion": version, "cudnnGetCudartVersion": 1000 * cuda}
    source = "".join(f"long {name}() {{ return {result}; }}" for name, result in results.items())
    (folder := wheels / "cudnn" / "lib").mkdir(parents=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / cudnn.FILE_NAME], input=source.encode())
    parts = [folder / name for name in cudnn.PARTS if name != missing]
    for path in [*parts, wheels / "cublas" / "lib" / "libcublasLt.so.12"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(folder / cudnn.FILE_NAME)
    monkeypatch.setattr(libraries, "driver_version", lambda: 12040)
    monkeypatch.setattr(cudnn, "_open", cudnn._open.__wrapped__)
    assert cudnn.is_installed() == (not problem)
    if problem:
        with pytest.raises(cudnn.CudnnError, match=rf"cuDNN {problem}.*: uninstall it, and .*\[cuda12-cudnn\]"):
            cudnn.library()
