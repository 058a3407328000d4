"""Runs the GPU runtime through the installed CUDA bindings on a mock driver. `make cuda12` repeats it for CUDA 12."""

import ast
import gc
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from installed import ROOT
from mock_driver import FREE_BYTES, SHIM

import cudamat as cm
from cudamat.runtime import compiler, libraries
from cudamat.runtime.devices import get_device, gpu_count, gpu_problem
from cudamat.runtime.errors import DeviceError, ForkError

cu = pytest.importorskip("cuda.bindings.driver", reason="needs the extra `nvrtc`, which `test` includes")
if not libraries.path_of("nvrtc"):
    pytest.skip("needs NVRTC, which the extra `nvrtc` installs", allow_module_level=True)
OLDEST = 1000 * max(cu.CUDA_VERSION // 1000, compiler.version()[0])  # The oldest driver that these libraries serve.
FOREIGN_CONTEXT = 0x77


@pytest.fixture(scope="module")
def on_mock(tmp_path_factory):
    """Returns a function that runs `scenario(driver)`, a function of this file, in a new process."""
    shim = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{shim.name}", "-xc", "-", "-o", shim], input=SHIM.encode())

    def run(scenario, version=13000, **machine):
        code = (
            f"import mock_driver, os; driver = mock_driver.MockDriver({str(shim)!r}, {version}, **{machine})\n"
            f"import {Path(__file__).stem} as tests; tests.{scenario.__name__}(driver); os._exit(0)"
        )
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CUDAMAT_")}
        environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        environment["CUDAMAT_CACHE_DIR"] = str(shim.parent / "cache")  # The mock's cubins must not reach a real run.
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, timeout=200)
        assert not (result.returncode or result.stderr), result.stderr.decode()

    return run


def driver_functions_in_the_source():
    texts = [path.read_text() for pattern in ("*/**/*.py", "*/**/*.pyx") for path in (ROOT / "cudamat").glob(pattern)]
    return {name.removesuffix("_v2") for text in texts for name in re.findall(r'"(cu[A-Z][a-z]\w+)"', text)}


def use_everything(driver):
    from cudamat.ops import conv
    from cudamat.ops.images import Window, images
    from cudamat.runtime.async_uploads import QueuedDownload
    from cudamat.runtime.dtypes import BFLOAT16, FLOAT32
    from cudamat.runtime.emulation import EmulatedGpu
    from cudamat.runtime.kernel import specialize
    from cudamat.runtime.launch import LibraryLaunch
    from cudamat.runtime.program import Program
    from cudamat.runtime.tensor_map import TensorMap, Traversal

    driver.contexts.append(FOREIGN_CONTEXT)
    gpu = get_device("cuda:1")
    cm.cuda_set_device(1)
    cm.CUDAMatrix(np.ones((3, 4))).add(1).asarray()
    large = gpu.array(np.zeros(5 << 20, np.float32), FLOAT32)
    large.download()
    QueuedDownload(gpu.zeros((4,), FLOAT32)).download()
    assert gpu.textures.over([large], large.nbytes)
    gpu.order(gpu.stream, gpu.stream)
    assert isinstance(gpu.bus_id, bytes) and gpu.free_bytes() == FREE_BYTES
    gpu.index_of_owner(large.address)

    x, y, filters = (images(gpu, shape, BFLOAT16) for shape in [(32, 16, 16, 64)] * 2 + [(64, 3, 3, 64)])
    window = Window((3, 3), (1, 1), (1, 1))
    launches = [*conv.forward(x, filters, y, window), *conv.forward(y, filters, x, window)]
    launches[-1].is_cooperative = True
    Program([*launches, LibraryLaunch(lambda stream, _: None, [x], [x])])()
    assert gpu.time_launches(launches) > 0
    with gpu.context:
        TensorMap(x, (64, 16, 16, 32), (64, 128), Traversal((-1, -1), (-1, -1), (1, 1))).encode()
    assert [*EmulatedGpu(0, "sm_75").compile([specialize("copy_block", WAY=0)]).values()] == [b"cubin"]
    del large
    gc.collect()
    gpu.pool.release()
    gpu.staging.release()

    assert driver.contexts == [FOREIGN_CONTEXT]
    called = {name.removesuffix("WithFlags") for name in driver.called}
    skipped = {"cuGraphAddDependencies"} if driver.version < 12030 else set()
    assert driver_functions_in_the_source() - called == skipped, driver_functions_in_the_source() - called
    assert driver.called.get("cuGraphAddDependencies", 12030) == 12030, "that version takes no edge data"


@pytest.mark.parametrize("version", sorted({OLDEST, max(OLDEST, 12030), 13000}))
def test_every_driver_function_is_called_in_our_context_and_the_callers_is_restored(on_mock, version):
    on_mock(use_everything, version)


def test_every_call_fits_its_signature_in_the_bindings():
    checked = 0
    for path in (ROOT / "cudamat").rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            name = str(getattr(call.args[0], "value", "")) if call.args else ""
            is_named = re.fullmatch(r"cu[A-Z][a-z]\w+", name) and ast.unparse(call.func).endswith("call")
            if is_named and not any(isinstance(argument, ast.Starred) for argument in call.args):
                inspect.signature(getattr(cu, name)).bind(*call.args[1:])
                checked += 1
    assert checked > 50


def in_a_fork(function):
    if not (child := os.fork()):
        try:
            function()
        except ForkError as error:
            os._exit("'spawn'" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def fork_after_use(_):
    from cudamat.runtime.async_uploads import QueuedWork

    assert gpu_count()
    in_a_fork(lambda: cm.empty((2, 2)))  # CUDA is initialized, and no GPU is open yet.
    large = np.zeros((5 << 10, 1 << 10), np.float32)
    matrix, events = cm.CUDAMatrix(large), [QueuedWork(get_device())]
    in_a_fork(lambda: matrix.add(1).asarray())
    in_a_fork(matrix.copy_to_device)
    in_a_fork(lambda: (events.clear(), get_device().synchronize()))


def fork_after_another_librarys_use(_):
    cu.cuInit(0)
    in_a_fork(lambda: cm.empty((2, 2)))


@pytest.mark.parametrize("scenario", [fork_after_use, fork_after_another_librarys_use])
def test_a_forked_child_is_told_to_spawn(on_mock, scenario):
    on_mock(scenario)


def count_free_memory(_):
    from cudamat.runtime.host import Cpu

    Cpu.free_bytes = lambda _: 5 * FREE_BYTES
    assert get_device("cuda").free_bytes() == 5 * FREE_BYTES


def test_an_integrated_gpu_has_the_hosts_available_memory(on_mock):
    on_mock(count_free_memory, is_integrated=True)


def open_an_unknown_gpu(_):
    with pytest.raises(DeviceError, match=r"capability 99\.0, which NVRTC .* upgrade the package nvidia-cuda-nvrtc"):
        get_device("cuda")


def test_a_gpu_that_is_newer_than_nvrtc_is_explained(on_mock):
    on_mock(open_an_unknown_gpu, capability=990)


def look_for_a_problem(_):
    assert re.search(r"for CUDA 13, and the NVIDIA driver for CUDA 12: .*\[cuda12\]", gpu_problem())


@pytest.mark.skipif(OLDEST < 13000, reason="needs CUDA 13's libraries")
def test_cuda_13_on_an_older_driver_leads_to_the_cuda12_extra(on_mock):
    on_mock(look_for_a_problem, 12040)
