"""Defines tiny, valid projects that together use most of the schema, for tests/fuzz.py to damage."""

from pathlib import Path

import h5py
import numpy as np
from importers.onnx_graphs import Graph
from PIL import Image
from project import IMAGES, LABELS, MODEL

ROWS = 12
RECIPE, BODY = MODEL[: MODEL.index("layer")].replace("after: 5", "after: 2"), MODEL[MODEL.index("layer") :]
PLAIN = RECIPE + BODY.replace("num_channels: 2", "num_channels: 3")
TEXTS = {
    "labels.txt": "0\n1\n2\n" * 4,
    "images.txt": "a.png\nb.png\n" * 6,
    "pairs.txt": "a.png 0\nb.png 1\na.png 2\n" * 4,
    "boxes.txt": "9 8 1 1 6 7\n" * ROWS,
    "crops.txt": "1 1 6 7 1\n" * ROWS,
    "clips.txt": "5\n7\n",
    "groups.txt": "0\n0\n1\n",
    "empty.txt": "",
}
WORDS = [
    *("", " ", ".", "a/b", "a:b", "a,b", "[red]", "é\n", "x" * 300, "input", "conv", "pool", "output", "s", "x"),
    *("input:conv", "conv:pool", "pool:output", "images", "labels", "mean", "net.pbtxt", "data.h5", "a.png", *TEXTS),
]
BRANCHED = """
polyak_after: 1 polyak_queue_size: 2 reduce_lr_factor: 0.5 reduce_lr_num_steps: 2 reduce_lr_max: 1 print_weights: true
layer { name: "input" num_channels: 3 image_size_y: 6 image_size_x: 5 }
layer { name: "twin" num_channels: 3 image_size_y: 6 image_size_x: 5 tied_data: "input" }
layer { name: "conv" layer_slice { name: "s" num_channels: 2 } layer_slice { name: "x" num_channels: 2 }
        batch_normalize: true activation: TANH }
layer { name: "up" dropprob: 0.1 gaussian_dropout: true } layer { name: "down" } layer { name: "norm" }
layer { name: "pool" num_channels: 2 } layer { name: "yuv" }
layer { name: "output" num_channels: 3 activation: SOFTMAX }
edge { source: "input" dest: "conv" dest_slice: "s" edge_type: CONVOLUTIONAL kernel_size: 3 padding: 1
       weight_optimizer { optimizer_type: LBFGS lbfgs_memory: 2 } }
edge { source: "twin" dest: "yuv" edge_type: RGBTOYUV }
edge { source: "yuv" dest: "conv" dest_slice: "x" edge_type: CONVOLUTIONAL tied_to: "input:conv_s" }
edge { source: "conv" dest: "up" edge_type: UPSAMPLE sample_factor: 2 }
edge { source: "up" dest: "down" edge_type: DOWNSAMPLE sample_factor: 2 }
edge { source: "down" dest: "norm" edge_type: RESPONSE_NORM
       add_scale: 0.1 pow_scale: 1 frac_of_filters_response_norm: 1 }
edge { source: "norm" dest: "pool" edge_type: LOCAL kernel_size: 3 stride: 2 bias_optimizer { optimizer_type: ADAM } }
edge { source: "pool" dest: "output"
       weight_optimizer { l2_decay: 0.1 shared_prior: true shared_prior_cost: 1 shared_prior_file: "groups.txt" } }
"""
INCLUDING = """
layer { name: "input" num_channels: 3 image_size_y: 6 image_size_x: 5 }
layer { name: "output" num_channels: 3 activation: SOFTMAX loss_function: HINGE_LINEAR }
edge { source: "s_pool" dest: "output" }
subnet { name: "s" model_file: "inner.pbtxt" merge_layer { subnet_layer: "input" net_layer: "input" }
         remove_layer: "output" num_channels_multiplier: 2 }
"""
CFG = """[net]\nchannels=3\nheight=8\nwidth=8\n[crop]\ncrop_height=6\ncrop_width=6
[convolutional]\nfilters=4\nsize=3\nstride=1\npad=1\ngroups=1\nbatch_normalize=1\nactivation=leaky
[normalization]\nsize=3\nalpha=0.1\nbeta=0.5\nkappa=2\n[shortcut]\nfrom=-2\nactivation=linear\n[route]\nlayers=-1,1
[maxpool]\nsize=2\nstride=2\npadding=0\n[dropout]\nprobability=0.5\n[avgpool]
[connected]\noutput=4\nactivation=linear\n[softmax]\ngroups=2\ntemperature=2\n"""
CFG_WEIGHTS = 4 * 4 + 4 * 27 + 4 + 4 * 8


def _project(model, images=IMAGES, labels=LABELS, order="batch_size: 4"):
    features = 'output_file: "features.h5" feature { layer: "output" } feature { layer: "input" }'
    return {
        "net.pbtxt": model,
        "inner.pbtxt": PLAIN,
        "data.pbtxt": f"{images}{labels}{order}\n",
        "features.pbtxt": f"{features} input {{ {images}{order} }}\n",
    }


def _stream(layer, kind, file, fields=""):
    return f'data_config {{ layer_name: "{layer}" data_type: {kind} file_pattern: "{file}" {fields} }}\n'


_NORMALISED = 'pixelwise_normalize: true mean_file: "data.h5" pca_noise_stddev: 0.1 normalize_local: true'
_JITTERED = 'raw_image_size: 8 image_size: 7 jitter_raw_image: true random_rotate_max_angle: 9 bbox_file: "boxes.txt"'
_SEQUENCE = 'is_sequence: true seq_length: 3 boundary_file: "clips.txt"'
_TEXT_LABELS, _DUMMY_LABELS = _stream("output", "TXT", "labels.txt"), _stream("output", "DUMMY", "")
_RECURRENT = """
layer { name: "input" num_channels: 3 image_size_t: 3 one_hot: true }
layer { name: "lengths" num_channels: 1 }
layer { name: "read" num_channels: 4 }
  edge { source: "input" dest: "read" edge_type: LSTM num_stacks: 2 bidirectional: true stack_dropprob: 0.1 }
  edge { source: "lengths" dest: "read" edge_type: LENGTHS }
layer { name: "state" }
  edge { source: "read" dest: "state" edge_type: FINAL_CELL }
layer { name: "written" num_channels: 8 }
  edge { source: "read" dest: "written" edge_type: GRU weight_optimizer { max_gradient_norm: 1 } }
  edge { source: "state" dest: "written" edge_type: INITIAL_STATE }
layer { name: "output" num_channels: 3 activation: FRAME_SOFTMAX }
  edge { source: "written" dest: "output" edge_type: CONV_ONETOONE }
max_gradient_norm: 2
"""
PROJECTS = {
    "adder": _project(PLAIN.replace("CONVOLUTIONAL", "ADDER adaptive_rate: 0.1")),
    "recurrent": _project(
        RECIPE + _RECURRENT,
        _stream("input", "HDF5", "data.h5", 'dataset_name: "words"') + _stream("lengths", "TXT", "labels.txt"),
        _DUMMY_LABELS,
    ),
    "plain": _project(PLAIN, order="batch_size: 4 chunk_size: 8 randomize_cpu: true pipeline_loads: true"),
    "branched": _project(RECIPE + BRANCHED),
    "including": _project(RECIPE + INCLUDING),
    "cropped": _project(
        PLAIN,
        _stream("input", "HDF5", "data.h5", f'dataset_name: "large" image_size: 7 can_flip: true {_NORMALISED}'),
        order="batch_size: 4 multiplicity: 2",
    ),
    "frames": _project(
        PLAIN.replace("image_size_x: 5", "image_size_x: 5 image_size_t: 3").replace(
            "size: 3", "size: 3 kernel_size_t: 2"
        ),
        _stream("input", "HDF5", "data.h5", f'dataset_name: "images" {_SEQUENCE}'),
        _stream("output", "TXT", "labels.txt", f"{_SEQUENCE} pick_first: true"),
    ),
    "raw": _project(PLAIN, _stream("input", "IMAGE_RAW", "images.txt", _JITTERED), _TEXT_LABELS),
    "crops": _project(PLAIN, _stream("input", "CROPS", "images.txt", 'bbox_file: "crops.txt"'), _TEXT_LABELS),
    "windows": _project(PLAIN, _stream("input", "SLIDING_WINDOW", "images.txt", "stride: 5"), _DUMMY_LABELS),
    "video": _project(PLAIN, _stream("input", "VIDEO_RAW", "clip.gif", 'boundary_file: "frames.txt"'), _TEXT_LABELS),
    "localizer": _project(
        PLAIN.replace("seed: 3", "seed: 3 localizer: true patch_size: 5")
        .replace("3 activation: SOFTMAX", "4 loss_function: SQUARED_ERROR")
        .replace("FC", "CONV_ONETOONE"),
        _stream("input", "HDF5", "data.h5", 'dataset_name: "large" image_size: 7 can_translate: true'),
        _stream("output", "BOUNDING_BOX", "boxes.txt", 'noise_layer_name: "input"'),
    ),
    "photos": _project(PLAIN, _stream("input", "PHOTOS", "pairs.txt"), _stream("output", "PHOTOS", "pairs.txt")),
}


def write_files(folder: Path, rng):
    """Writes the data that all projects share, and the networks to import."""
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "data.h5", "w") as file:
        file.update(images=rng.random((ROWS, 90)), large=rng.integers(9, size=(ROWS, 147), dtype=np.uint8))
        file.update(labels=np.arange(ROWS) % 3, mean=np.zeros(90), std=np.ones(90))
        file.update(words=rng.integers(-1, 3, (ROWS, 3)))
        file.update(pixel_mean=np.ones(3), pixel_std=np.ones(3), U=np.eye(3), S=np.ones(3))
    for name, text in (TEXTS | {"net.cfg": CFG}).items():
        (folder / name).write_text(text)
    first, *others = map(Image.fromarray, rng.integers(4, size=(ROWS, 8, 9, 3), dtype=np.uint8))
    first.save(folder / "a.png")
    others[0].save(folder / "b.png")
    first.save(folder / "clip.gif", save_all=True, append_images=others, duration=40)
    (folder / "net.weights").write_bytes(bytes(16) + rng.random(CFG_WEIGHTS, np.float32).tobytes())
    graph = Graph((3, 6, 6))
    x = graph.Relu(graph.norm(graph.conv("x", 3, 4, 3, 3, pads=[1] * 4, strides=[1, 1], group=1), 4, epsilon=0.01))
    x = graph.Concat(graph.Add(x, graph.LRN(x, size=3)), graph.Clip(x, 0.0, 6.0), axis=1)
    x = graph.MaxPool(graph.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    x = graph.Reshape(graph.GlobalAveragePool(graph.Slice(x, [0], [6], [1])), [-1, 6])
    graph.Softmax(graph.Gemm(x, graph.random(3, 6), graph.random(3), transB=1), axis=1)
    graph.save(folder)
