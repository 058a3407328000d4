import re

from convnet.builder import Builder
from convnet.formats.pbtxt.network import Network
from convnet.reports import summary
from convnet.support.console import open_console


def test_the_table_shows_batch_norm_sums_and_slices(capsys):
    net = Builder("net")
    halves = [{"name": "low", "num_channels": 2}, {"name": "high", "num_channels": 4}]
    net.input("input", 3, 8, 8)
    net.conv("a", "input", 0, 3, padding=1, batch_normalize=True, activation="leaky_relu", layer_slice=halves)
    net.conv("b", "a", 6, 1, source_slice="low", groups=2)
    net.add("sum", ["b", "a"], activation="relu")
    net.concat("both", ["sum", "input"])
    net.max_pool("pool", "both", dropprob=0.5)
    net.fc("output", "sum", 2, activation="softmax")
    open_console().print(summary.layer_table(Network(net.model)))
    rows = [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines() if "─" not in line]
    assert rows[1:] == [
        ["input", "data", "3x8x8"],
        ["a", "conv 3x3 pad 1, batch norm, leaky relu", "6x8x8", str(6 * 27 + 2 * 6), "20.7 k"],
        ["b", "conv 1x1 groups 2 of a[low]", "6x8x8", "12", "768"],
        ["sum", "b + a, relu", "6x8x8"],
        ["both", "[sum | input]", "9x8x8"],
        ["output", "fc of sum, softmax", "2x1x1", "770", "1.5 k"],
        ["pool", "max 8x8 of both, dropout 0.5", "9x1x1"],
        ["956", "23.0 k"],
    ]
