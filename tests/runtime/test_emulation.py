import os
import re
import subprocess
import sys

import pytest

from cudamat.runtime import compiler
from cudamat.runtime.chips import KNOWN_CHIPS
from cudamat.runtime.emulation import EmulatedGpu, retarget
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.kernel import specialize


@pytest.mark.parametrize(("emitted", "target"), [(75, b"75"), (120, b"90")])
def test_ptx_is_retargeted_only_downwards(nvrtc, emitted, target):
    ptx, _ = compiler.build(specialize("copy_block", WAY=0), f"compute_{emitted}")
    assert re.findall(rb"(?m)^\.target sm_(\d+)", ptx) == [b"%d" % emitted]
    header = re.findall(rb"(?m)^\.version (.*)\n\.target sm_(.*)", retarget(ptx, 90, 12040))
    assert header == [(b"8.0", target)]


def test_an_unknown_model_is_an_error():
    with pytest.raises(DeviceError, match="CUDAMAT_EMULATE is 't4'; use one of sm_75"):
        EmulatedGpu(0, "t4")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_an_emulated_gpu_runs_the_other_models_ptx(gpu, architecture, tmp_path):
    if getattr(gpu, "real_chip", gpu.chip).capability < 80:
        pytest.skip(f"{gpu} cannot emulate newer models")
    code = """if True:
        import cudamat as cm
        gpu = cm.matrix.storage.use_device()
        print(gpu.chip.capability, gpu.chip.shared_bytes, gpu.chip.multiprocessors, cm.empty((2, 3)).assign(2).sum())"""
    environment = os.environ | {"CUDAMAT_EMULATE": architecture, "CUDAMAT_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=100)
    chip = KNOWN_CHIPS[architecture]
    assert result.stdout == f"{chip.capability} {chip.shared_bytes} {gpu.chip.multiprocessors} 12.0\n", result.stderr
    assert any(f".target {architecture}".encode() in path.read_bytes() for path in tmp_path.iterdir())
