"""Uses a real GPU beside other users of CUDA: a foreign context, PyTorch, and a forked child."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cudamat as cm
from convnet.diagnosis import trial
from cudamat.runtime import cudnn


def work_on(gpu, monkeypatch):
    monkeypatch.setattr(trial, "use_device", lambda device: None)  # Later tests' matrices must not follow.
    trial.run_trial("cuda")
    large = np.arange(5 << 20, dtype=np.float32).reshape(1 << 10, -1)
    np.testing.assert_array_equal(cm.CUDAMatrix(large).add(1).asarray(), large + 1)
    if cudnn.is_installed():
        trial.run_cudnn_trial(gpu)


def test_a_foreign_context_stays_current(gpu, monkeypatch):
    from cudamat.runtime.driver import call, cu

    context = call("cuCtxCreate", *[None] * (cu.CUDA_VERSION >= 13000), 0, call("cuDeviceGet", gpu.index))
    try:
        work_on(gpu, monkeypatch)
        assert int(call("cuCtxGetCurrent")) == int(context)
    finally:
        call("cuCtxDestroy", context)


def python(code):
    environment = os.environ | {"CUDAMAT_DEVICE": "cuda"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=200)
    assert not result.returncode, result.stderr
    return result.stdout


def test_a_thread_without_a_context_is_left_without_one(gpu):
    code = """if True:
        from convnet.diagnosis import trial
        from cudamat.runtime import cudnn, devices, driver
        trial.run_trial("cuda")
        if cudnn.is_installed():
            trial.run_cudnn_trial(devices.get_device())
        print(int(driver.call("cuCtxGetCurrent")))"""
    assert python(code).split()[-1] == "0"


def test_pytorch_keeps_its_context_and_device(gpu):
    pytest.importorskip("torch")
    code = """if True:
        import torch, cudamat as cm
        from cudamat.runtime.driver import call
        torch.cuda.set_device(last := torch.cuda.device_count() - 1)
        tensor, context = torch.ones(4, 4, device="cuda"), int(call("cuCtxGetCurrent"))
        matrix = cm.empty((4, 4)).assign(1)
        print(cm.dot(matrix, matrix).sum(), (tensor @ tensor).sum().item())
        assert (torch.cuda.current_device(), int(call("cuCtxGetCurrent"))) == (last, context)"""
    assert python(code) == "64.0 64.0\n"


@pytest.mark.parametrize(
    "first", ["cm.empty((2, 2)).assign(1).sum()", "from cuda.bindings import driver; driver.cuInit(0)"]
)
def test_a_forked_child_is_told_to_spawn(gpu, first):
    code = f"""if True:
        import os, cudamat as cm
        {first}
        if not os.fork():
            try:
                cm.empty((2, 2)).assign(1).sum()
            except cm.CUDAMatException as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(cm.empty((2, 2)).assign(1).sum())"""
    printed = python(code)
    assert "before this process was forked" in printed and "'spawn'" in printed and printed.endswith("4.0\n")
