"""Saves a table in the ways that people and their programs do."""

import csv
import io
import random
from pathlib import Path

from convnet.data.dataset import Dataset
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
TITLES = (
    [],
    [],
    [["Données exportées"]],
    [["Exported 2024-05-01 10:30"]],
    [["Survey of May 2024"], []],
    [["Lab 3, top floor"], ["by A. Müller"], []],
)


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


def savings(rows, header=None, count=60, delimiters=",;\t| ", has_empty_rows=True, titles=TITLES):
    """Writes table.csv `count` times, each in another seeded way, and yields its text."""
    for seed in range(count):
        chooser = random.Random(seed)
        delimiter, end = chooser.choice(delimiters), chooser.choice(["\n", "\r\n", "\r"])
        body = [list(row) for row in rows]
        for _ in range(chooser.randrange(3) * has_empty_rows):
            body.insert(chooser.randrange(len(body) + 1), [])
        lines = [*chooser.choice(titles), *([header] if header else []), *body]
        if delimiter != " " and chooser.random() < 0.4:  # A spreadsheet pads every row to one width.
            width = max(map(len, lines)) + chooser.randrange(2)
            lines = [line + [""] * (width - len(line)) if width > 1 else line for line in lines]
        file = io.StringIO()
        quoting = chooser.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(lines)
        text = f"sep={delimiter}{end}" * (delimiter in ",;" and chooser.random() < 0.2) + file.getvalue()
        if has_empty_rows and chooser.random() < 0.3:
            text = text.removesuffix(end)
        write("table.csv", text, chooser.choice(ENCODINGS))
        yield text


def open_dataset(streams, inputs="num_channels: 2", output="num_channels: 3 activation: SOFTMAX"):
    """Opens a dataset. `streams` are the fields of the input's stream and then, if it has one, of the output's."""
    layers = f'layer {{ name: "input" {inputs} }} layer {{ name: "output" {output} }}'
    write("net.pbtxt", f'name: "net" seed: 1 {layers} edge {{ source: "input" dest: "output" }}')
    names = ["input", "output"][: len(streams)]
    configs = (f'data_config {{ layer_name: "{name}" {text} }}' for name, text in zip(names, streams, strict=True))
    network = Network(read_config("net.pbtxt", schema.Model))
    config = read_config(write("data.pbtxt", "\n".join(configs)), schema.DatasetConfig)
    return Dataset(network, config, [network.layers[name] for name in names], is_for_training=True)


def txt(name, fields=""):
    return f'data_type: TXT file_pattern: "{name}" {fields}'
