import json
import re
from pathlib import Path

import pytest

from convnet.builder import Builder


def test_the_figures_follow_from_the_network_and_the_times(project, device_name):
    result = json.loads(project.run("profile", "net.pbtxt", "--batch-size", 16, "--json", device=device_name))
    launches, ceilings = result["launches"], result["ceilings"]
    assert result["batch_size"] == 16 and result["step_us"] > 0
    assert {"edge 'input:conv'", "edge 'conv:pool'", "layer 'output'"} <= {launch["layer"] for launch in launches}
    for launch in launches:
        floor = max(launch["flops"] / ceilings["tflops"] / 1e6, launch["bytes"] / ceilings["gbps"] / 1e3)
        assert launch["floor_us"] == pytest.approx(floor, rel=0.02, abs=1e-3)
        assert launch["gbps"] == pytest.approx(launch["bytes"] / launch["us"] / 1e3, rel=0.02, abs=0.01)
    times = [kernel["us"] for kernel in result["kernels"]]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(sum(launch["us"] for launch in launches), rel=0.01)
    assert sum(kernel["launches"] for kernel in result["kernels"]) == len(launches)
    assert not Path("runs").exists()


def test_a_convolution_counts_its_flops_and_operands(project):
    launches = json.loads(project.run("profile", "net.pbtxt", "train.pbtxt", "--json"))["launches"]
    own = {launch["kernel"]: launch for launch in launches if launch["layer"] == "edge 'input:conv'"}
    results, taps = 8 * 4 * 3 * 4, 3 * 3 * 2
    assert {name: launch["flops"] for name, launch in own.items()} == {
        "conv_forward": 2 * results * taps,
        "conv_weight_gradient": 2 * results * taps,
        "bias_gradient": 0,
    }
    assert own["conv_forward"]["bytes"] == 4 * (8 * 60 + 4 * taps + 4 + results)


def test_the_tables_show_the_launches_that_fusion_saves(project):
    fused, apart = (project.run("profile", "net.pbtxt", *flags) for flags in ([], ["--no-fuse"]))
    assert re.search(r"Layer +Kernel +Time \(us\) +Share +Floor \(us\) +Floor/time +TFLOP/s +GB/s", fused)
    counts = [int(re.search(r"A step of 128 samples .* Its (\d+) launches", printed)[1]) for printed in (fused, apart)]
    assert counts[0] < counts[1]


def test_a_batch_larger_than_the_data_is_refused(project):
    printed = project.run("profile", "net.pbtxt", "train.pbtxt", "--batch-size", 50, status=1)
    assert "train.pbtxt, line 3: batch_size is 50, but the data has only 43 rows" in printed


def test_adder_and_recurrent_launches_count_their_own_arithmetic(project, device_name):
    project.edit("net.pbtxt", "MAXPOOL kernel_size: 2", "ADDER kernel_size: 2")
    project.edit("net.pbtxt", "dropprob: 0.1", "num_channels: 8")
    project.edit("net.pbtxt", "edge_type: FC", "edge_type: GRU")
    printed = project.run(
        "profile", "net.pbtxt", "--json", "--batch-size", 8, "--precision", "float32", device=device_name
    )
    launches = json.loads(printed)["launches"]
    for edge, products in (("conv:pool", 6 * 8 * 16), ("pool:output", 9 * (48 + 3))):
        counted, exact = sum(launch["flops"] for launch in launches if edge in launch["layer"]), 3 * 2 * 8 * products
        assert exact <= counted <= exact * (1 if device_name == "cpu" else 3)  # A GPU may count padding.


def test_inference_has_only_the_forward_launches(project, device_name):
    project.run("export", "net.pbtxt", "--random-weights", "--output", "net.onnx")
    project.train()
    for model in (["net.pbtxt", "--inference"], ["net.onnx"], ["runs"]):
        result = json.loads(project.run("profile", *model, "--batch-size", 5, "--json", device=device_name))
        assert result["batch_size"] == 5 and min(launch["us"] for launch in result["launches"]) > 0
        assert sum(launch["flops"] for launch in result["launches"]) == 2 * 5 * (48 * 18 + 24 * 3)
    assert "leave out TRAIN" in project.run("profile", "net.onnx", "train.pbtxt", status=1)


def test_inference_is_profiled_on_the_input_of_the_last_output(project):
    net = Builder("net")
    net.fc("first", net.input("small", 2, 3, 3), 3)
    net.fc("last", net.input("large", 3, 4, 4), 5)
    net.write("two.pbtxt")
    result = json.loads(project.run("profile", "two.pbtxt", "--inference", "--batch-size", 2, "--json"))
    assert sum(launch["flops"] for launch in result["launches"]) == 2 * 2 * 48 * 5


def test_inference_on_tokens_is_not_profiled(project):
    net = Builder("net")
    net.fc("output", net.input("input", 7, 1, 1, one_hot=True), 3)
    net.write("tokens.pbtxt")
    assert "is one_hot; leave out --inference" in project.run("profile", "tokens.pbtxt", "--inference", status=1)
