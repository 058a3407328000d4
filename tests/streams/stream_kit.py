"""Opens streams for a small network, and resizes as the spec says, pixel by pixel in float64."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from convnet.cli import main
from convnet.data.dataset import Dataset
from convnet.data.rows import Chunk
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config


def write_model(shape, output="num_channels: 3 activation: SOFTMAX", seed=1):
    channels, height, width = shape
    Path("net.pbtxt").write_text(
        f'name: "net" seed: {seed} max_iter: 4 print_after: 4 checkpoint_dir: "runs"\n'
        f'layer {{ name: "input" num_channels: {channels} image_size_y: {height} image_size_x: {width} }}\n'
        f'layer {{ name: "output" {output} }} edge {{ source: "input" dest: "output" }}'
    )


def stream(kind, file, fields="", layer="input"):
    return f'data_config {{ layer_name: "{layer}" data_type: {kind} file_pattern: "{file}" {fields} }}\n'


def open_streams(shape, text, **model):
    write_model(shape, **model)
    Path("data.pbtxt").write_text(text)
    network, config = Network(read_config("net.pbtxt", schema.Model)), read_config("data.pbtxt", schema.DatasetConfig)
    layers = [layer for layer in network.inputs + network.outputs if f'layer_name: "{layer.name}"' in text]
    return Dataset(network, config, layers, may_skip=True)


def rows_of(shape, kind, file, fields="", chunk=0, **model):
    """Returns all rows, in the layer's shape."""
    dataset = open_streams(shape, stream(kind, file, fields), **model)
    (values,) = dataset.read(np.arange(dataset.rows), Chunk(chunk))
    dataset.close()
    return values.reshape(-1, *shape)


def extract_input(streams, device="cpu"):
    """Extracts into features.h5 through the command line, and returns its status."""
    Path("features.pbtxt").write_text(
        f'output_file: "features.h5" feature {{ layer: "input" }} input {{ {streams} batch_size: 4 }}'
    )
    return main(["extract", "net.pbtxt", "--feature-config", "features.pbtxt", "--device", device, "--random-weights"])


def save_images(rng, sizes, name="images.txt"):
    """Writes images of these (height, width) sizes, and returns them ordered [color][y][x]."""
    images = [rng.integers(256, size=(3, *size), dtype=np.uint8) for size in sizes]
    for number, image in enumerate(images):
        Image.fromarray(image.transpose(1, 2, 0)).save(f"{number}.png")
    Path(name).write_text("\n".join(f"{number}.png" for number in range(len(images))))
    return images


def resize(image, height, width):
    result = image.astype(np.float64)
    for axis, size in ((2, width), (1, height)):
        source, lines = result.shape[axis], []
        for at in range(size):
            place = min(max((at + 0.5) * source / size - 0.5, 0), source - 1)
            first = math.floor(place)
            before, after = result.take(first, axis), result.take(min(first + 1, source - 1), axis)
            lines.append(np.floor(before + (after - before) * (place - first) + 0.5 + 1e-9))  # Ties round up.
        result = np.stack(lines, axis)
    return result


def cover(image, height, width):
    _, down, across = image.shape
    if across / down > width / height:
        return resize(image, height, int(across * height / down + 1e-9))
    return resize(image, int(down * width / across + 1e-9), width)


def center(image, height, width):
    top, left = (image.shape[1] - height) // 2, (image.shape[2] - width) // 2
    return image[:, top : top + height, left : left + width]
