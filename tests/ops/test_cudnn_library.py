"""Tests our calls against the real cuDNN, which plans for a described GPU. They need the library, but no GPU."""

import json
import re

import pytest
from simulated_gpu import PlanningGpu, isolate, name_of
from test_conv import EVERY_CASE

from cudamat.ops import conv
from cudamat.ops.conv_engines import Engine
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.images import Window, images
from cudamat.runtime import cudnn, cudnn_names, cudnn_plans
from cudamat.runtime.cudnn_names import Kind, Type
from cudamat.runtime.devices import gpu_count
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

pytestmark = pytest.mark.skipif(not cudnn.wheel_folder(), reason="needs cuDNN: the cudnn extra")

DEVICEPROP, JSON_REPRESENTATION, CHAR = 38, 2702, 24
PROPERTIES = {
    **{"maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "warpSize": 32},
    **{"maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "supportCoopLaunch": 1},
    **{"regsPerBlock": 65536, "maxRegistersPerSM": 65536, "l2CacheSize": 40 << 20, "totalGlobalMem": 40 << 30},
    **{"maxSharedMemoryPerBlock": 48 << 10, "reservedSharedMemoryPerBlock": 1024, "driverVer": 13000},
    **{
        "smClockRateKHz": 1_700_000,
        "memClockRateKHz": 2_000_000,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
        "isTccDriver": 0,
    },
}


def planning_gpu(monkeypatch, architecture):
    """Returns a GPU whose descriptors are all the library's own. Only the calls that take a handle are skipped."""
    if gpu_count():
        pytest.skip("the library may consult the real GPU, on which the other tests run it")
    if cudnn.version() < 90800:
        pytest.skip("cuDNN plans for a described GPU from version 9.8 on")
    gpu = PlanningGpu(architecture)
    name, capability, multiprocessors, shared_bytes = gpu.chip
    own = {"deviceName": name, "deviceVer": 10 * capability, "multiProcessorCount": multiprocessors}
    text = json.dumps(PROPERTIES | own | {"maxSharedMemoryPerBlockOptin": shared_bytes}).encode()
    told = cudnn.Descriptor(DEVICEPROP)
    cudnn.call("cudnnBackendSetAttribute", told.address, JSON_REPRESENTATION, CHAR, len(text), text)
    cudnn.call("cudnnBackendFinalize", told.address)

    def describe(handle, kind, **attributes):
        return cudnn.Descriptor(kind, **attributes, **({} if kind is Kind.OPERATIONGRAPH else {"deviceprop": told}))

    isolate(monkeypatch)
    monkeypatch.setitem(cudnn_names.ATTRIBUTES, "ENGINEHEUR_DEVICEPROP", (204, Type.BACKEND_DESCRIPTOR))
    monkeypatch.setitem(cudnn_names.ATTRIBUTES, "EXECUTION_PLAN_DEVICEPROP", (407, Type.BACKEND_DESCRIPTOR))
    monkeypatch.setattr(cudnn_plans.Handle, "describe", describe)
    monkeypatch.setattr(cudnn_plans, "call", lambda *_: None)
    return gpu


@pytest.fixture
def header():
    return (cudnn.wheel_folder() / "include" / "cudnn_graph.h").read_text()


def test_the_numbers_are_the_headers(header):
    declared = {}
    for body in re.findall(r"typedef enum \{(.*?)\}", re.sub(r"(?s)/\*.*?\*/", "", header), re.DOTALL):
        number = -1
        for name, value in re.findall(r"CUDNN_(\w+)(?:\s+CUDNN_DEPRECATED_ENUM)?(?:\s*= (\d+))?[^,]*", body):
            declared[name] = number = int(value or number + 1)
    ours = {f"ATTR_{name}": number for name, (number, _) in cudnn_names.ATTRIBUTES.items()}
    ours |= {name: getattr(cudnn_names, name) for name in ("CROSS_CORRELATION", "PROPAGATE_NAN")}
    patterns = {"Kind": "BACKEND_{}_DESCRIPTOR", "Type": "TYPE_{}", "Data": "DATA_{}", "Pointwise": "POINTWISE_{}"}
    patterns |= {"Heuristic": "HEUR_MODE_{}", "Numerical": "NUMERICAL_NOTE_{}", "Behavior": "BEHAVIOR_NOTE_{}"}
    for enum, pattern in patterns.items():
        ours |= {pattern.format(member.name): member.value for member in getattr(cudnn_names, enum)}
    assert ours == {name: declared[name] for name in ours}


def test_a_refusal_has_the_librarys_reason():
    assert cudnn.version() >= 90000
    with pytest.raises(cudnn.CudnnError, match=r"CUDNN_STATUS_BAD_PARAM\w* in cudnnBackend\w+ \(.+\)"):
        cudnn.Descriptor(Kind.TENSOR, dimensions=(1, 2, 3, 4))


@pytest.mark.parametrize(
    ("architecture", "dtype", "tf32"),
    [
        *(("sm_90a", dtype, False) for dtype in (FLOAT32, BFLOAT16, FLOAT16)),
        *(("sm_90a", FLOAT32, True), ("sm_80", BFLOAT16, False), ("sm_120", BFLOAT16, False)),
        *(("sm_75", FLOAT16, False), ("sm_75", FLOAT32, False)),
    ],
    ids=str,
)
def test_it_has_a_plan_for_each_pass_of_every_case(monkeypatch, architecture, dtype, tf32):
    gpu, options = planning_gpu(monkeypatch, architecture), {"tf32": tf32, "engine": Engine.CUDNN}
    for case, (shape, count, window, groups) in EVERY_CASE.items():
        shapes = shape, (count, *window.size, shape[3] // groups), (shape[0], *window.positions(*shape[1:3]), count)
        x, filters, y = (images(gpu, shape, dtype) for shape in shapes)
        launches = [
            *conv.forward(x, filters, y, window, **options),
            *conv.input_gradient(y, filters, x, window, **options),
            *conv.weight_gradient(x, y, images(gpu, filters.shape, FLOAT32), window, **options),
        ]
        calls = [name for name in map(name_of, launches) if name not in ("pointwise", "rearrange")]
        assert calls == ["cudnn_forward", "cudnn_input_gradient", "cudnn_weight_gradient"], case


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("has_addend", [False, True])
def test_it_fuses_a_bias_a_sum_and_a_relu(monkeypatch, dtype, has_addend):
    gpu = planning_gpu(monkeypatch, "sm_90a")
    x, y, filters = (images(gpu, shape, dtype) for shape in [(8, 14, 14, 64), (8, 14, 14, 64), (64, 3, 3, 64)])
    bias = images(gpu, (1, 1, 1, 64), FLOAT32)
    epilogue = Epilogue(bias=bias, addend=x if has_addend else None, activation=Activation.RELU)
    launches = conv.forward(x, filters, y, Window((3, 3), (1, 1), (1, 1)), epilogue, engine=Engine.CUDNN)
    assert name_of(launches[-1]) == "cudnn_forward"


@pytest.mark.parametrize("tf32", [False, True])
def test_float32_stays_off_the_tensor_cores(monkeypatch, tf32):
    gpu, notes, numbers = planning_gpu(monkeypatch, "sm_90a"), {}, cudnn.Descriptor.numbers

    def noting(engine, name):
        notes[name] = numbers(engine, name)  # The last engine that is inspected is the one that is chosen.
        return notes[name]

    monkeypatch.setattr(cudnn.Descriptor, "numbers", noting)
    x, y, filters = (images(gpu, shape, FLOAT32) for shape in [(32, 28, 28, 128)] * 2 + [(128, 3, 3, 128)])
    conv.forward(x, filters, y, Window((3, 3), (1, 1), (1, 1)), tf32=tf32, engine=Engine.CUDNN)
    assert (cudnn_names.Numerical.TENSOR_CORE in notes["numerical_note"]) == tf32
