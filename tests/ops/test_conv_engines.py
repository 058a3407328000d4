"""Tests how a convolution is lowered to cuDNN, and how an engine is chosen. `test_conv.py` checks the results."""

import numpy as np
import pytest
import reference
from cudnn_stand_in import Offer
from engines import CUDNN_ENGINES, assert_matches, run
from simulated_gpu import PlanningGpu, name_of

from cudamat.ops import conv, conv_cudnn, conv_engines
from cudamat.ops.conv_engines import Engine
from cudamat.ops.conv_gemm import Mode, Pass
from cudamat.ops.epilogue import PLAIN, Activation, ChannelSums, Epilogue
from cudamat.ops.images import Window, images
from cudamat.runtime import cudnn, tuning
from cudamat.runtime.cudnn_names import Heuristic, Numerical
from cudamat.runtime.dtypes import BFLOAT16, FLOAT32
from cudamat.runtime.errors import DeviceError, ShapeError
from cudamat.runtime.gpu import DescribedGpu
from cudamat.runtime.launch import LibraryLaunch

SAME = Window((3, 3), (1, 1), (1, 1))
each_cudnn = pytest.mark.parametrize("engine", CUDNN_ENGINES, indirect=True, ids=str)


class Layer:
    """Holds small operands that are never filled."""

    def __init__(self, gpu, dtype=BFLOAT16, channels=64, count=64, groups=1):
        self.gpu, shapes = gpu, [(2, 6, 6, channels), (count, 3, 3, channels // groups), (2, 6, 6, count)]
        self.x, self.filters, self.y = (images(gpu, shape, dtype) for shape in shapes)
        self.bias, self.dw = images(gpu, (1, 1, 1, count), FLOAT32), images(gpu, shapes[1], FLOAT32)

    def forward(self, engine, epilogue=PLAIN, **options):
        return conv.forward(self.x, self.filters, self.y, SAME, epilogue, engine=engine, **options)

    def tuned(self, engine, epilogue=PLAIN, topics=tuple(tuning.Topic), **options):
        return tuning.tuned(self.gpu, lambda: self.forward(engine, epilogue, **options), topics)


def names(launches):
    return [name_of(launch) for launch in launches]


def uses_cudnn(launches):
    return any(isinstance(launch, LibraryLaunch) for launch in launches)


def charging(cudnn_seconds, native_seconds, others=0):
    """Returns a mock timer, in which each launch other than cuDNN's takes the time `others`."""
    return lambda candidate: cudnn_seconds + others * (len(candidate) - 1) if uses_cudnn(candidate) else native_seconds


@each_cudnn
@pytest.mark.parametrize("mode", Mode)
def test_every_candidate_is_correct_and_deterministic(engine, rng, mode):
    (x, x_values), (filters, filter_values) = (engine.random(rng, s) for s in [(8, 14, 14, 64), (96, 3, 3, 64)])
    (y, y_values), (bias, bias_values) = engine.random(rng, (8, 14, 14, 96)), engine.random(rng, (1, 1, 1, 96), FLOAT32)
    gradients = reference.conv_gradients(x_values, filter_values, y_values, SAME)
    plain = (reference.conv(x_values, filter_values, SAME), *gradients)[mode]
    out, is_forward = engine.poisoned(plain.shape, FLOAT32 if mode is Mode.WEIGHT_GRADIENT else None), not mode
    operands = ((x, filters, out), (out, filters, y), (x, out, y))[mode]
    epilogue = Epilogue(bias=bias, activation=Activation.RELU) if is_forward else PLAIN
    expected = np.maximum(plain + bias_values, 0) if is_forward else plain
    candidates = list(conv_cudnn.candidates(Pass(mode, *operands, SAME, epilogue, engine.tf32)))
    assert 1 <= len(candidates) <= conv_cudnn.MAX_CANDIDATES
    for candidate in candidates:
        results = []
        for _ in range(2):
            out.upload(np.full(out.shape, np.nan))
            run(candidate)
            results.append(out.download())
        slack = engine.slack(plain, bias_values if is_forward else 0)
        assert_matches(out, expected, 8e-3 if engine.tf32 else 5e-5, slack=slack)
        np.testing.assert_array_equal(*results)


@each_cudnn
def test_every_candidate_propagates_nan_through_a_relu(engine, rng):
    (x, values), (filters, _) = (engine.random(rng, shape) for shape in [(8, 14, 14, 64), (96, 3, 3, 64)])
    (bias, _), (out, _) = engine.random(rng, (1, 1, 1, 96), FLOAT32), engine.random(rng, (8, 14, 14, 96))
    values[3, 5, 7, 11] = np.nan
    x.upload(values)
    epilogue = Epilogue(bias=bias, activation=Activation.RELU)
    candidates = list(conv_cudnn.candidates(Pass(Mode.FORWARD, x, filters, out, SAME, epilogue, engine.tf32)))
    assert candidates
    for candidate in candidates:
        out.zero()
        run(candidate)
        assert np.isnan(out.download()[3, 4:7, 6:9]).all()


def test_only_what_cudnn_cannot_do_has_a_launch_of_its_own(simulated):
    layer, plain, odd = Layer(simulated), Layer(simulated, FLOAT32), Layer(simulated, FLOAT32, 3, 19)
    relu = Epilogue(bias=plain.bias, addend=plain.x, activation=Activation.RELU)
    assert names(layer.forward(Engine.CUDNN)) == names(plain.forward(Engine.CUDNN, relu)) == ["cudnn_forward"]
    assert names(layer.forward(Engine.CUDNN, Epilogue(bias=layer.bias))) == ["pointwise", "cudnn_forward"]
    for unfused in (relu._replace(scale=2.0), relu._replace(activation=Activation.TANH), relu._replace(bias=None)):
        assert names(plain.forward(Engine.CUDNN, unfused)) == ["cudnn_forward", "pointwise"]
    assert names(odd.forward(Engine.CUDNN)) == ["cudnn_forward", "pointwise"]  # The second launch zeroes the padding.
    assert names(Layer(simulated, groups=8).forward(Engine.CUDNN)) == ["cudnn_forward"]
    assert names(Layer(simulated, groups=64).forward(Engine.CUDNN)) == ["rearrange", "cudnn_forward"]


def test_an_epilogue_that_cudnn_rejects_runs_separately(simulated):
    simulated.library.can_fuse, layer = False, Layer(simulated)
    assert names(layer.forward(Engine.CUDNN, Epilogue(bias=layer.bias))) == ["cudnn_forward", "pointwise"]


def test_a_result_that_stays_float32_is_left_to_our_kernels(simulated):
    layer = Layer(simulated)
    layer.y = images(simulated, layer.y.shape, FLOAT32)
    assert not uses_cudnn(layer.forward(Engine.CUDNN))


def test_launches_share_a_plan_but_no_workspace(simulated):
    (first,), executions = Layer(simulated).forward(Engine.CUDNN), simulated.library.executions
    (second,) = Layer(simulated).forward(Engine.CUDNN)
    assert first.function is second.function and simulated.library.executions == executions
    assert first.flops == 2 * (2 * 6 * 6) * 64 * (9 * 64)
    workspaces = [launch.writes[1] for launch in (first, second)]
    assert workspaces[0].memory is not workspaces[1].memory
    assert [(workspace.nbytes, workspace.memory.address) for workspace in workspaces] == [(131, 0)] * 2
    assert (simulated.pool.used, simulated.pool.cached, simulated.library.handles) == (0, 0, 1)


def test_the_fallback_list_serves_where_the_first_has_nothing(simulated):
    simulated.library.offers = {
        Heuristic.A: [Offer((Numerical.TENSOR_CORE,))],
        Heuristic.FALLBACK: [Offer(workspace=5)],
    }
    layer = Layer(simulated, FLOAT32)
    assert [layer.forward(Engine.CUDNN, tf32=tf32)[0].function.workspace_bytes for tf32 in (False, True)] == [5, 0]


def test_cudnn_says_why_it_cannot_run_a_pass(simulated):
    simulated.library.offers = {Heuristic.A: [Offer(fails_in="plan")], Heuristic.FALLBACK: []}
    with pytest.raises(ShapeError, match=r"forward pass in bfloat16 .*no such kernel.* use --engine auto"):
        Layer(simulated).forward(Engine.CUDNN)


def test_cudnn_needs_a_real_gpu_and_the_library(simulated, monkeypatch):
    with pytest.raises(DeviceError, match="cannot run on a described A100"):
        Layer(DescribedGpu("sm_80")).forward(Engine.CUDNN)
    simulated.library.broken = {"cudnnCreate"}
    with pytest.raises(DeviceError, match=r"in cudnnCreate \(it was told to fail\)\. The engine native needs no"):
        Layer(simulated).forward(Engine.CUDNN)
    monkeypatch.setattr(cudnn, "_load", lambda: None)
    with pytest.raises(DeviceError, match=r"cuDNN 9 is missing: run .*\[cudnn\]"):
        Layer(simulated).forward(Engine.CUDNN)


def test_cudnn_takes_its_fastest_plan_only_when_timing(simulated):
    layer, simulated.seconds = (
        Layer(simulated),
        lambda candidate: 1 if candidate[0].function.workspace_bytes == 70_001 else 2,
    )
    assert layer.tuned(Engine.CUDNN)[0].function.workspace_bytes == 70_001
    assert layer.forward(Engine.CUDNN)[0].function.workspace_bytes == 131


@pytest.mark.parametrize(("seconds", "is_taken"), [(0.9, True), (0.99, False), (2, False)])
def test_auto_takes_cudnn_if_it_is_faster_and_remembers(simulated, seconds, is_taken):
    layer, simulated.seconds = Layer(simulated), charging(seconds, 1)
    assert uses_cudnn(layer.tuned(Engine.AUTO)) == is_taken
    assert not uses_cudnn(layer.forward(Engine.AUTO))  # This is what --deterministic does.

    tuning._decided.clear()  # This simulates a new process.
    conv_cudnn._searches.clear()
    simulated.timed.clear()
    assert uses_cudnn(layer.tuned(Engine.AUTO)) == is_taken
    assert not simulated.timed and len(conv_cudnn._searches) == is_taken

    simulated.library.version += 1
    layer.tuned(Engine.AUTO)
    assert simulated.timed


def test_auto_counts_the_fusion_that_is_lost(simulated):
    layer, simulated.seconds = Layer(simulated), charging(7, 10, others=5)
    assert uses_cudnn(layer.tuned(Engine.AUTO))
    assert not uses_cudnn(layer.tuned(Engine.AUTO, Epilogue(activation=Activation.TANH)))


@pytest.mark.parametrize(("seconds", "is_taken"), [(7, False), (3, True)])
def test_auto_counts_the_sums_that_cudnn_leaves_to_others(simulated, monkeypatch, seconds, is_taken):
    monkeypatch.setattr(conv_engines, "TUNED_CAPABILITIES", ())
    layer, sums = Layer(PlanningGpu("sm_90a")), ChannelSums()
    layer.gpu.seconds = lambda candidate: (
        (seconds if uses_cudnn(candidate) else 10) + 5 * ("channel_sums" in names(candidate))
    )
    monkeypatch.setattr("cudamat.runtime.cudnn_plans.Plan.warm_up", lambda *_: None)
    assert uses_cudnn(layer.tuned(Engine.AUTO, Epilogue(sums=sums))) == is_taken
    assert (sums.parts is None) == is_taken


def test_auto_does_not_count_what_is_done_once_to_fixed_weights(simulated):
    layer, simulated.seconds = Layer(simulated), charging(7, 10, others=5)
    biased = Epilogue(bias=layer.bias)
    assert not uses_cudnn(layer.tuned(Engine.AUTO, biased, [tuning.Topic.ENGINES]))
    assert uses_cudnn(layer.tuned(Engine.AUTO, biased, [tuning.Topic.ENGINES], fixed_filters=True))


def test_auto_compares_cudnn_with_the_best_of_our_tiles(simulated):
    layer = Layer(simulated)
    estimated = layer.forward(Engine.NATIVE)[0].kernel
    simulated.seconds = lambda candidate: 2 if uses_cudnn(candidate) else 3 if candidate[0].kernel == estimated else 1
    launches = layer.tuned(Engine.AUTO)
    assert not uses_cudnn(launches) and launches[0].kernel != estimated
    assert any(map(uses_cudnn, simulated.timed))


def test_timing_engines_alone_leaves_the_tiles_as_estimated(simulated):
    layer = Layer(simulated)
    estimated = layer.forward(Engine.NATIVE)[0].kernel
    simulated.seconds = lambda candidate: 4 if uses_cudnn(candidate) else 3 if candidate[0].kernel == estimated else 1
    assert layer.tuned(Engine.AUTO, topics=[tuning.Topic.ENGINES])[0].kernel == estimated


FUNCTIONS = [name for name in cudnn.SIGNATURES if name.startswith(("cudnnBackend", "cudnnCreate", "cudnnSet"))]


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if "Destroy" not in name])
@pytest.mark.parametrize("was_chosen", [False, True])
def test_auto_survives_any_failure(simulated, function, was_chosen):
    simulated.seconds = charging(1, 2)
    if was_chosen:
        assert uses_cudnn(Layer(simulated).tuned(Engine.AUTO))
    fresh = type(simulated)("sm_80", simulated.library)  # This GPU has no handle yet.
    fresh.seconds, simulated.library.broken = simulated.seconds, {function}
    assert not uses_cudnn(Layer(fresh).tuned(Engine.AUTO))

    simulated.library.broken, simulated.library.stream = set(), 0
    tuning._decided.clear()
    conv_cudnn._searches.clear()
    assert uses_cudnn(Layer(fresh).tuned(Engine.AUTO))  # The failure was not cached.


def test_auto_survives_a_failure_while_timing(simulated):
    def seconds(candidate):
        if uses_cudnn(candidate):
            raise DeviceError("it failed")
        return 1

    simulated.seconds = seconds
    assert not uses_cudnn(Layer(simulated).tuned(Engine.AUTO))


def test_auto_works_without_the_library_and_never_loads_it_on_hopper(simulated, monkeypatch):
    monkeypatch.setattr(cudnn, "_load", lambda: None)
    assert not uses_cudnn(Layer(simulated).tuned(Engine.AUTO))
    monkeypatch.setattr(cudnn, "_load", pytest.fail)
    layer = Layer(PlanningGpu("sm_90a"))
    assert [k.kernel for k in layer.tuned(Engine.AUTO)] == [k.kernel for k in layer.tuned(Engine.NATIVE)]


@pytest.mark.parametrize("engine", [e for e in CUDNN_ENGINES if e.device == "cuda"], indirect=True, ids=str)
def test_auto_times_both_engines_on_a_real_gpu(engine, rng, monkeypatch, tmp_path):
    gpu, timed, time_launches = engine.device, [], engine.device.time_launches
    monkeypatch.setattr(conv_engines, "TUNED_CAPABILITIES", ())
    monkeypatch.setenv("CUDAMAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_decided", {})
    monkeypatch.setattr(
        gpu, "time_launches", lambda candidate: (time_launches(candidate), timed.append(uses_cudnn(candidate)))[0]
    )
    (x, x_values), (filters, filter_values) = (engine.random(rng, s) for s in [(8, 14, 14, 64), (96, 3, 3, 64)])
    y, expected = engine.poisoned((8, 14, 14, 96)), reference.conv(x_values, filter_values, SAME)
    run(tuning.tuned(gpu, lambda: conv.forward(x, filters, y, SAME, tf32=engine.tf32, engine=Engine.AUTO)))
    assert set(timed) == {False, True}
    assert_matches(y, expected, 4e-3 if engine.tf32 else 5e-5, slack=engine.slack(expected))
