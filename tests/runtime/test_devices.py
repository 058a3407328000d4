import os
import subprocess
import sys

import pytest

from cudamat.runtime.chips import Tier
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import DeviceError, DriverOutOfMemoryError
from cudamat.runtime.gpu import DescribedGpu

SUM = "import cudamat as cm; print(cm.empty((2, 3)).add(1).sum(), cm.empty((1, 1)).sum())"


def python(code, device="", **environment):
    environment = os.environ | {"CUDAMAT_DEVICE": device} | environment
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=100)


def test_the_cpu_is_announced_once_and_only_if_it_was_not_asked_for():
    unasked, asked = (python(SUM, device, CUDA_VISIBLE_DEVICES="") for device in ("", "cpu"))
    assert unasked.stdout == asked.stdout == "6.0 0.0\n"
    assert unasked.stderr.count("running on the CPU, because") == 1
    assert not asked.stderr


def test_a_gpu_is_used_unasked(gpu):
    result = python(SUM + "; print(cm.matrix.storage.use_device())")
    assert (result.stdout, result.stderr) == (f"6.0 0.0\n{gpu}\n", "")


def test_importing_loads_nothing_heavy():
    result = python("import sys, cudamat; print(*{name.split('.')[0] for name in sys.modules})")
    assert "cudamat" in result.stdout.split()
    assert not {"scipy", "h5py", "convnet"} & set(result.stdout.split())


def test_a_forked_child_can_compute():
    code = """if True:
        import os, cudamat as cm
        x = cm.empty((1000, 1000)).add(1)
        if not os.fork():
            os._exit(int(x.add(1).sum() / 1e6))
        print(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert python(code, "cpu", OMP_NUM_THREADS="2").stdout == "2\n"


@pytest.mark.parametrize("threads", ["1000000", "3000000000", "9" * 5000], ids=len)
def test_a_huge_number_of_threads_is_capped(threads):
    code = "import cudamat as cm; m = cm.empty((3000, 3000)).assign(1); print(cm.dot(m, m.slice(0, 9)).asarray().min())"
    result = python(code, "cpu", OMP_NUM_THREADS=threads)
    assert result.stdout == "3000.0\n", result.stderr


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:99", "Cannot use cuda:99: .+ 'cpu'"), ("gpu", "use cpu, cuda or")]
)
def test_a_device_that_is_not_there_is_an_error(name, message):
    with pytest.raises(DeviceError, match=message):
        get_device(name)


def test_a_tier_is_forced_only_where_the_chip_has_it(monkeypatch):
    monkeypatch.setenv("CUDAMAT_TIER", "MMA")
    assert DescribedGpu("sm_90a").forced_tier is Tier.MMA
    monkeypatch.setenv("CUDAMAT_TIER", "wgmma")
    with pytest.raises(DeviceError, match="T4 runs only: mma, fma"):
        DescribedGpu("sm_75")


def test_a_driver_call_that_finds_no_memory_gets_the_pools_cache(gpu, monkeypatch):
    from cudamat.runtime import driver

    def call(function, *arguments, real=driver.call):
        if function == "cuMemGetInfo" and gpu.pool.cached:
            raise DriverOutOfMemoryError("out of memory")
        return real(function, *arguments)

    gpu.empty((5,), FLOAT32)
    monkeypatch.setattr(driver, "call", call)
    assert gpu.pool.cached and gpu.free_bytes() and not gpu.pool.cached


@pytest.mark.parametrize(
    "start", ["convnet.load('net.pbtxt', device='cuda:1')", "cli.main(['train', 'net.pbtxt', '--device', 'cuda:1'])"]
)
def test_a_gpu_starts_to_open_before_the_compiler_is_imported(start):
    result = python(
        "import os, sys, convnet; from convnet import cli; from cudamat.runtime import devices\n"
        "def report(name): print(name, 'convnet.compiler.compile' in sys.modules, flush=True), os._exit(0)\n"
        f"devices.open_in_background = report; {start}"
    )
    assert result.stdout == "cuda:1 False\n"
