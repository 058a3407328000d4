import re
import sys

import pytest

from cudamat.runtime import cache, compiler
from cudamat.runtime.errors import CompileError
from cudamat.runtime.kernel import specialize

KERNEL = specialize("copy_block", WAY=0)


@pytest.fixture
def builds(nvrtc, tmp_path, monkeypatch):
    """Returns the list of kernels that NVRTC is asked to compile, with an empty cache in `tmp_path`."""
    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path / "cache"))
    asked, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda kernel, *rest: asked.append(kernel) or build(kernel, *rest))
    return asked


def test_a_kernel_is_compiled_once_for_each_source_and_architecture(builds):
    other = specialize("copy_block", WAY=1)
    first = compiler.compile_all([KERNEL, other, KERNEL], "sm_80")
    assert compiler.compile_all([KERNEL, other], "sm_80") == first
    assert len(builds) == 2
    assert len({*first.values(), compiler.compile_all([KERNEL], "sm_75")[KERNEL]}) == 3


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:99] + b"\xff?" + data[101:]]
)
def test_a_damaged_entry_is_rebuilt(builds, damage):
    good = compiler.compile_all([KERNEL], "sm_80")
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.compile_all([KERNEL], "sm_80") == compiler.compile_all([KERNEL], "sm_80") == good
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_is_no_error(builds):
    cache.folder().write_text("a file is in the way")
    assert compiler.compile_all([KERNEL], "sm_80")[KERNEL].startswith(b"\x7fELF")


def test_each_kernel_has_a_unique_name_and_defines_the_function_of_that_name():
    paths = list(compiler.KERNEL_FOLDER.rglob("*.cu"))
    assert len({path.name for path in paths}) == len(paths) > 0
    assert [path.name for path in paths if not re.search(rf"\bvoid\s+{path.stem}\(", path.read_text())] == []


def test_a_failed_compile_shows_the_log(builds):
    with pytest.raises(CompileError, match=r'(?s)copy_block\.cu for sm_80.*"WAY" is undefined'):
        compiler.compile_all([specialize("copy_block")], "sm_80")


@pytest.fixture
def many_kernels(monkeypatch):
    """Returns enough kernels for two subprocesses, which are then used."""
    monkeypatch.setattr(compiler, "available_cores", lambda: 2)
    monkeypatch.setattr(compiler, "MAX_PARALLEL_THREADS", 1)
    return [specialize("copy_block", WAY=n % 2, VARIANT=n) for n in range(2 * compiler.MIN_KERNELS_PER_PROCESS + 1)]


def test_subprocesses_build_and_cache_the_same_cubins(builds, many_kernels):
    cubins = compiler.compile_all(many_kernels, "sm_80")
    assert compiler.compile_all(many_kernels, "sm_80") == cubins
    assert builds == []
    assert cubins == {kernel: compiler.build(kernel, "sm_80")[0] for kernel in many_kernels}


def test_kernels_are_built_here_if_a_subprocess_cannot(builds, many_kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert all(cubin.startswith(b"\x7fELF") for cubin in compiler.compile_all(many_kernels, "sm_80").values())
    assert sorted(builds) == sorted(many_kernels)


def test_a_failed_compile_in_a_subprocess_shows_the_log(builds, many_kernels):
    with pytest.raises(CompileError, match='"WAY" is undefined'):
        compiler.compile_all([*many_kernels, specialize("copy_block")], "sm_80")
    assert len(builds) == 1
