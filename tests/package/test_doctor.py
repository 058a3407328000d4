"""Tests `convnet doctor`, for real on this machine's devices, and on mock drivers for the rest."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from installed import ROOT

import convnet
from convnet import ConvnetError
from convnet.cli import main
from convnet.diagnosis import devices, isolation, libraries, package, resources, trial
from convnet.diagnosis.findings import describe_error
from convnet.parallel import launcher
from cudamat.runtime import compiler, gpu
from cudamat.runtime import devices as runtime
from cudamat.runtime.errors import DeviceError, OldGpuError

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def lines_of(printed):
    """Returns the state and the text of each finding, by its subject."""
    found = re.findall(r"^(ok|absent|warning|FAILED) +(\S+) +(.*(?:\n +-> .*)?)", printed, re.MULTILINE)
    return {subject: f"{state} {' '.join(text.split())}" for state, subject, text in found}


def command(*words, **environment):
    environment = os.environ | {"CUDAMAT_DEVICE": ""} | {name: str(value) for name, value in environment.items()}
    result = subprocess.run([sys.executable, "-P", "-m", "convnet", *words], env=environment, capture_output=True)
    printed = (result.stdout + result.stderr).decode()
    assert "Traceback" not in printed
    return result.returncode, printed


def in_this_process(function, *arguments, **_):
    try:
        return function(*arguments)
    except Exception as error:
        raise ConvnetError(describe_error(error)) from None


@pytest.fixture
def doctor(monkeypatch, capsys, tmp_path):
    """Runs it with no driver, libraries or trials, and in this process, where mocks reach."""
    monkeypatch.delenv("CUDAMAT_DEVICE", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(runtime.libraries, "driver_version", lambda: 0)
    for name in ("gpu_problem", "_gpu"):
        monkeypatch.setattr(runtime, name, getattr(runtime, name).__wrapped__)
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(devices, "run_trial", mock.Mock())
    monkeypatch.setattr(libraries, "LIBRARIES", ())
    for module in (devices, libraries):
        monkeypatch.setattr(module, "isolated", in_this_process)

    def run(*flags, status=0):
        actual, printed = main(["doctor", *flags]), capsys.readouterr().out
        assert actual == status, printed
        return lines_of(printed)

    return run


@pytest.fixture
def machine(doctor, monkeypatch):
    """Mocks a driver. Each of its `gpus` is an architecture, or the error that opening it raises."""
    machine = SimpleNamespace(cuda=13020, gpus=["sm_90a"], refusal=None)
    bindings = SimpleNamespace(CUDA_VERSION=13000)

    def call(function, *_):
        if function == "cuInit" and machine.refusal:
            raise DeviceError(machine.refusal)
        return {"cuInit": None, "cuDeviceGetCount": len(machine.gpus)}[function]

    def open_gpu(index):
        if isinstance(machine.gpus[index], Exception):
            raise machine.gpus[index]
        return gpu.DescribedGpu(machine.gpus[index])

    monkeypatch.delenv("CUDAMAT_EMULATE", raising=False)
    monkeypatch.setattr(runtime.libraries, "driver_version", lambda: machine.cuda)
    monkeypatch.setitem(sys.modules, "cudamat.runtime.driver", SimpleNamespace(call=call, cu=bindings))
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))
    monkeypatch.setattr(gpu, "CudaGpu", open_gpu)
    return machine


def test_a_real_device_passes(device_name, tmp_path):
    status, printed = command("doctor", "--device", device_name, CUDAMAT_CACHE_DIR=tmp_path)
    found = lines_of(printed)
    assert status == 0, printed
    assert re.match("ok .*GiB free; .*trains", found[device_name])
    assert {
        "threads",
        "cache",
        "NVRTC",
        "cuBLAS",
        "cuDNN",
        "NCCL",
        "MPI",
        "hub",
        "video",
        "HEIC",
        "filters",
    } <= found.keys()
    assert os.path.isfile(found["schema"].removeprefix("ok "))
    if launcher.find_mpiexec():
        assert re.match("ok mpi4py .* its launcher is /", found["MPI"])


def test_no_gpu_is_a_failure_only_if_one_is_asked_for(doctor, monkeypatch):
    found = doctor()
    assert re.match("absent .* -> if there is one, install NVIDIA's driver", found["driver"])
    assert found["cpu"].startswith("ok")
    assert re.match("FAILED .*no NVIDIA driver", doctor("--device", "cuda", status=1)["cuda"])
    monkeypatch.setenv("CUDAMAT_DEVICE", "cuda:1")
    assert doctor(status=1)["cuda:1"].startswith("FAILED")
    assert "driver" not in doctor("--device", "cpu")
    assert "use cpu, cuda or cuda:N" in doctor("--device", "gpu", status=1)["gpu"]


@pytest.mark.parametrize(("kind", "state"), [("0x030200", "warning there is an NVIDIA card"), ("0x020000", "absent")])
def test_a_card_without_a_driver_is_noticed(doctor, kind, state):
    (card := devices.PCI_DEVICES / "0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text(f"{kind}\n")
    assert doctor()["driver"].startswith(state)


def test_each_gpu_is_described_and_tried(doctor, machine):
    machine.gpus = ["sm_90a", "sm_75"]
    found = doctor()
    assert found["driver"] == "ok for CUDA 13.2"
    assert found["cuda:0"].startswith("ok H100, compute capability 9.0")
    assert found["cuda:1"].startswith("ok T4, compute capability 7.5")
    assert [call.args for call in devices.run_trial.call_args_list] == [("cpu",), ("cuda:0",), ("cuda:1",)]
    assert "has 2 GPU(s)" in doctor("--device", "cuda:2", status=1)["cuda:2"]


def test_an_old_gpu_is_a_warning_and_a_broken_one_a_failure(doctor, machine):
    machine.gpus = [OldGpuError("P100 has compute capability 6.0."), "sm_80"]
    assert re.match("warning .*P100", doctor()["cuda:0"])
    assert doctor("--device", "cuda", status=1)["cuda"].startswith("FAILED")
    machine.gpus[0] = DeviceError("CUDA error: the device is busy")
    found = doctor(status=1)
    assert re.match("FAILED .*busy", found["cuda:0"]) and found["cuda:1"].startswith("ok")


def test_a_failed_trial_fails_the_report(doctor, machine):
    devices.run_trial.side_effect = [None, DeviceError("cuBLAS is missing: install it.")]
    assert doctor(status=1)["cuda:0"] == "FAILED cuBLAS is missing: install it"


def test_a_driver_that_cannot_be_used_gets_its_remedy(doctor, machine, monkeypatch):
    machine.cuda = 12040
    assert re.match(r"warning for CUDA 12\.4, but .* update the driver, or .*\[cuda12\]", doctor()["driver"])
    machine.cuda = 11080
    assert re.match(r"warning for CUDA 11\.8, but .* release 525", doctor()["driver"])
    machine.cuda, machine.refusal = 13000, "no device"
    assert "nvidia-smi" in doctor()["driver"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "check CUDA_VISIBLE_DEVICES" in doctor()["driver"]
    monkeypatch.setitem(sys.modules, "cudamat.runtime.driver", None)
    found = doctor()
    assert re.match(r"warning .*pip install '.*\[cuda(12)?\]'", found["driver"]) and "cuda:0" not in found


def test_libraries_are_present_absent_or_broken(doctor, monkeypatch):
    describers = {"hub": lambda: "1.2", "video": lambda: None, "nccl": mock.Mock(side_effect=OSError("bad\nELF"))}
    monkeypatch.setattr(libraries, "LIBRARIES", [(name, "for it", name, how) for name, how in describers.items()])
    found = doctor()
    assert found["hub"] == "ok 1.2"
    assert re.match(r"absent for it -> run .*\[video\]", found["video"])
    assert re.match(r"warning for it, does not work: bad ELF -> .*uninstall .*nccl\]", found["nccl"])


def test_nvidias_versions_are_decoded(monkeypatch):
    def tell(*arguments):
        arguments[-1]._obj.value = 130102

    library = SimpleNamespace(cublasGetVersion_v2=tell, ncclGetVersion=tell)
    monkeypatch.setattr(libraries, "path_of", lambda name: f"lib{name}.so")
    monkeypatch.setattr(ctypes, "CDLL", lambda path: library)
    monkeypatch.setattr(libraries.nccl, "library", lambda: library)
    described = [library.describe() for library in libraries.LIBRARIES if library.name in ("cuBLAS", "NCCL")]
    assert [text.split(",")[0] for text in described] == ["13.1.2", "13.1.2"]


@pytest.fixture
def cudnn_line(doctor, monkeypatch):
    monkeypatch.setattr(libraries, "LIBRARIES", [("cuDNN", "for the engine", "cudnn", libraries._cudnn)])
    return lambda: doctor("--device", "cpu")["cuDNN"]


def test_cudnn_is_ok_only_if_its_engine_runs(cudnn_line, simulated, monkeypatch):
    assert re.match(r"warning 9\.\d+\.\d+, .* cannot run without a GPU", cudnn_line())
    gpus = SimpleNamespace(gpu_count=lambda: 1, get_device=lambda: simulated)
    monkeypatch.setattr(libraries, "devices", gpus)
    assert re.match("ok .* the engine runs", cudnn_line())
    monkeypatch.setattr(trial, "Program", lambda launches: lambda: None)
    assert re.match("warning .*does not work: its convolution differs", cudnn_line())


def test_a_cudnn_that_loads_but_cannot_run_gets_its_reason(cudnn_line, monkeypatch):
    monkeypatch.setattr(libraries.cudnn, "_open", lambda: (None, "cuDNN is incomplete"))
    assert re.match("warning .*does not work: cuDNN is incomplete -> .*uninstall", cudnn_line())


def test_the_real_cudnn_engine_runs(cudnn_gpu):
    trial.run_cudnn_trial(cudnn_gpu)
    assert "the engine runs" in libraries._cudnn()


def test_wheels_that_overwrite_each_other_are_noticed(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [])
    for major in (12, 13):
        assert not list(libraries.check_libraries())
        (folder := tmp_path / f"site{major}" / f"nvidia_nccl_cu{major}-2.27.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: nvidia-nccl-cu{major}\nVersion: 2.27\n")
        sys.path.append(str(folder.parent))
    (finding,) = libraries.check_libraries()
    assert "overwrite each other" in finding.facts and "uninstall nvidia-nccl-cu13 nvidia-nccl-cu12" in finding.remedy


def test_a_name_that_is_not_utf8_is_printed(tmp_path):
    (tmp_path / "numpy.py").write_text(r"raise ImportError('caf\udce9.so is gone')")
    assert r"caf\udce9.so" in command("doctor", PYTHONPATH=tmp_path, PYTHONIOENCODING="utf-8:strict")[1]


def test_the_lists_follow_pyproject():
    assert set(package.MODULES) == {re.match(r"[\w-]+", line)[0] for line in PROJECT["dependencies"]}
    assert {library.extra for library in libraries.LIBRARIES} <= PROJECT["optional-dependencies"].keys()


def test_the_cache_and_the_threads_are_judged(doctor, monkeypatch, tmp_path):
    resources.cache.write("key", bytes(2**20))
    monkeypatch.setenv("OMP_NUM_THREADS", "9999")
    monkeypatch.setattr(resources, "allowed_cores", lambda: {0, 1})
    found = doctor()
    assert found["cache"] == f"ok {tmp_path / 'cache'}, with 1 entries in 1.0 of 1,024 MiB"
    assert re.match(r"warning \d+, .* set OMP_NUM_THREADS=", found["threads"])
    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path / "cache" / "key"))
    assert re.match("warning .*cannot be written.* set CUDAMAT_CACHE_DIR", doctor()["cache"])


def test_a_check_that_breaks_does_not_stop_the_rest(doctor, monkeypatch):
    monkeypatch.setattr(resources, "threadpool_info", mock.Mock(side_effect=KeyError("odd")))
    found = doctor(status=1)
    assert found["threads"] == "FAILED cannot be checked: 'odd'" and found["cpu"].startswith("ok")


@pytest.mark.parametrize(
    ("module", "words"),
    [("numpy", "FAILED libodd.so is gone -> run .*reinstall numpy"), ("cudamat", "FAILED another one, in .* hides")],
)
def test_a_broken_installation_is_explained(tmp_path, module, words):
    (tmp_path / module).mkdir()
    (tmp_path / module / "__init__.py").write_text("raise ImportError('libodd.so is gone')")
    status, printed = command("doctor", PYTHONPATH=tmp_path)
    assert status == 1 and re.match(words, lines_of(printed)[module])
    status, printed = command("layers", "net.pbtxt", PYTHONPATH=tmp_path)
    assert status == 1 and re.match("error: .*libodd.so is gone.*`convnet doctor`", printed)


def test_a_child_may_answer_raise_crash_or_hang(monkeypatch):
    assert isolation.isolated(os.getppid) == os.getpid()
    with pytest.raises(ConvnetError, match=r"^invalid literal"):
        isolation.isolated(int, "x")
    with pytest.raises(ConvnetError, match="died of Killed"):
        isolation.isolated(signal.raise_signal, signal.SIGKILL)
    with pytest.raises(ConvnetError, match="exited with status 1: MPI gave up"):
        isolation.isolated(sys.exit, "MPI gave up")
    monkeypatch.setattr(isolation, "TIMEOUT", 0.1)
    with pytest.raises(ConvnetError, match="no answer"):
        isolation.isolated(time.sleep, 100)


@pytest.mark.parametrize(("score", "words"), [(np.nan, "differ from the CPU's by nan"), (0.25, "gets 25%")])
def test_the_trial_notices_wrong_results(monkeypatch, score, words):
    monkeypatch.setattr(trial, "use_device", lambda device: None)  # Later tests' matrices must not follow.
    network = SimpleNamespace(predict=lambda images: np.full((len(images), trial.CLASSES), score))
    monkeypatch.setattr(convnet, "load", lambda *_: network)
    with pytest.raises(ConvnetError, match=words):
        trial.run_trial("cpu")


def test_the_version_is_the_projects():
    assert command("--version") == (0, f"convnet {PROJECT['version']}\n")
