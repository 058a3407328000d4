"""Small models that use what the original's outputs do not show. Each lists its layers after their sources."""

from google.protobuf import text_format

from convnet.formats.pbtxt import schema

HEADER = """name: "net" seed: 5 print_after: 1 checkpoint_dir: "runs"
default_weight_optimizer { epsilon: 0.02 final_momentum: 0.5 l2_decay: 0.01 }
default_bias_optimizer { epsilon: 0.02 final_momentum: 0.5 }
"""
IMAGE, CLIP = (
    "num_channels: 3 image_size_y: 7 image_size_x: 5",
    "num_channels: 3 image_size_y: 5 image_size_x: 4 image_size_t: 7",
)
CLASSES, REGRESSION = "num_channels: 5 activation: SOFTMAX", "loss_function: SQUARED_ERROR loss_function_weight: 0.1"
SAME = "CONVOLUTIONAL kernel_size: 3 padding: 1 shared_bias: true"
NORM = "RESPONSE_NORM add_scale: 0.4 pow_scale: 0.75 frac_of_filters_response_norm: 0.7"
SLICES = 'layer_slice { name: "b2" num_channels: 2 } layer_slice { name: "b10" num_channels: 3 }'


def layer(name, fields="", *edges):
    """An edge is `source[/slice][>dest_slice] TYPE fields`, or has a typed op in place of the TYPE."""
    text = f'layer {{ name: "{name}" {fields} }}\n'
    for edge in edges:
        ends, kind = edge.split(" ", 1)
        source, _, dest_slice = ends.partition(">")
        source, _, source_slice = source.partition("/")
        named = {"source": source, "source_slice": source_slice, "dest": name, "dest_slice": dest_slice}
        text += "edge { " + "".join(f'{field}: "{value}" ' for field, value in named.items() if value)
        text += f"{'edge_type: ' * kind[0].isupper()}{kind} }}\n"
    return text


def model_of(*layers):
    return text_format.Parse(HEADER + "".join(layers), schema.Model())


MODELS = {
    "local": [
        layer("in", IMAGE),
        layer(
            "a", "num_channels: 5 activation: TANH", "in LOCAL kernel_size_y: 3 kernel_size_x: 2 stride_y: 2 padding: 1"
        ),
        layer("b", "num_channels: 2", "a LOCAL kernel_size: 2 stride: 3 shared_bias: true"),
        layer("out", CLASSES, "b FC"),
    ],
    "convolution in time": [
        layer("in", CLIP),
        layer("a", "num_channels: 5 activation: RECTIFIED_LINEAR", f"in {SAME} kernel_size_t: 2"),
        layer(
            "b",
            "num_channels: 9 activation: TANH",
            "a CONVOLUTIONAL kernel_size: 2 stride_y: 2 kernel_size_t: 3 stride_t: 2",
        ),
        layer("mixed", "num_channels: 3", "b CONV_ONETOONE"),
        layer("c", "num_channels: 3", f"mixed {SAME}"),
        layer("skipping", "num_channels: 2", "a CONVOLUTIONAL kernel_size: 3 stride_t: 4 stride: 2"),
        layer("out", CLASSES, "c FC", "skipping FC", "in FC"),
        layer("clip", f"num_channels: 2 {REGRESSION}", "a CONVOLUTIONAL kernel_size: 3 kernel_size_t: 4"),
        layer("unit", "num_channels: 2 activation: SOFTMAX", "b CONV_ONETOONE"),
    ],
    "channels within frames": [
        layer("in", f'{CLIP} layer_slice {{ name: "s" num_channels: 1 }}'),
        layer(
            "a",
            f"num_channels: 1 {SLICES} batch_normalize: true activation: RECTIFIED_LINEAR",
            f"in {SAME} kernel_size_t: 3 stride_t: 2 has_no_bias: true",
            f"in/s>b2 {SAME} kernel_size_t: 2 stride_t: 2 has_no_bias: true",
        ),
        layer("b", "", f"a {NORM}"),
        layer("c", SLICES, "a/b10>b2 CONV_ONETOONE", f"a/b10>b10 {NORM} response_norm_in_blocks: true"),
        layer("out", CLASSES, "b FC", "c/b2 FC"),
        layer("clip", f"batch_normalize: true {REGRESSION}", "c IDENTITY"),
    ],
    "pools in time": [
        layer("in", CLIP),
        layer("a", "num_channels: 5", f"in {SAME}"),
        layer("b", "", "a MAXPOOL kernel_size: 2 kernel_size_t: 3 padding_t: 1"),
        layer("tied", "", "b MAXPOOL kernel_size: 3 padding: 1 stride: 2 kernel_size_t: 2 stride_t: 2"),
        layer(
            "c",
            "activation: TANH",
            "a AVERAGE_POOL kernel_size: 3 stride: 2 padding: 1 kernel_size_t: 3 stride_t: 3 padding_t: 2",
        ),
        layer("spanning", "", "b MAXPOOL kernel_size_t: 0", "c AVERAGE_POOL kernel_size_t: -1"),
        layer("by_frame", REGRESSION, "a MAXPOOL stride_t: 2", "b AVERAGE_POOL stride_t: 2"),
        layer("out", CLASSES, "tied FC", "c FC", "spanning FC"),
    ],
    "samplers": [
        layer("in", IMAGE),
        layer("a", "num_channels: 3", f"in {SAME}", "in RGBTOYUV"),
        layer("yuv", "activation: TANH", "a RGBTOYUV"),
        layer("large", "", "yuv UPSAMPLE sample_factor: 3"),
        layer("ragged", "activation: LOGISTIC", "large DOWNSAMPLE sample_factor: 2"),
        layer("tied", "", "large MAXPOOL kernel_size: 4 stride: 4"),
        layer("out", CLASSES, "ragged FC", "tied FC"),
        layer("image", REGRESSION, "a UPSAMPLE", "yuv DOWNSAMPLE"),
    ],
    "samplers in time": [
        layer("in", CLIP),
        layer("a", "num_channels: 3", f"in {SAME} kernel_size_t: 3 stride_t: 3"),
        layer("yuv", "", "a RGBTOYUV"),
        layer("small", "activation: TANH", "yuv DOWNSAMPLE sample_factor: 2"),
        layer("out", REGRESSION, "small UPSAMPLE sample_factor: 3"),
    ],
    "batch norm": [
        layer("in", IMAGE),
        layer(
            "a", "num_channels: 5 batch_normalize: true activation: RECTIFIED_LINEAR", f"in {SAME} has_no_bias: true"
        ),
        layer("b", "batch_normalize: true activation: LOGISTIC bn_f: 0.5", "a MAXPOOL kernel_size: 2 stride: 2"),
        layer("c", "num_channels: 7 batch_normalize: true activation: SILU bn_epsilon: 0.1", "b FC has_no_bias: true"),
        layer("out", f"{CLASSES} batch_normalize: true bn_epsilon: 0.1", "c FC has_no_bias: true"),
    ],
    "tied": [
        layer("in", IMAGE),
        layer("a", "num_channels: 3 activation: TANH", 'in CONVOLUTIONAL tied_to: "a:b" scale_gradients: 0.5'),
        layer("b", "num_channels: 3 activation: TANH", f"a {SAME} stride_y: 2 scale_gradients: 2"),
        layer("c", "num_channels: 3", 'b CONVOLUTIONAL tied_to: "in:a"'),
        layer("d", "", f"a {NORM}"),
        layer("e", "", 'c RESPONSE_NORM tied_to: "a:d"'),
        layer("f", "", "d AVERAGE_POOL kernel_size: 2 stride_x: 2 padding_y: 1"),
        layer("g", "", 'e AVERAGE_POOL tied_to: "d:f"'),
        layer("h", "num_channels: 5 activation: LOGISTIC", "f FC", "g FC"),
        layer("i", "num_channels: 5 activation: TANH", "h FC"),
        layer("out", CLASSES, 'i FC tied_to: "h:i"', 'h FC tied_to: "h:i" scale_gradients: 0.3'),
    ],
    "tied to a residual block": [
        layer("in", IMAGE),
        layer("a", "num_channels: 3 activation: TANH", f"in {SAME}", "in IDENTITY"),
        layer("b", "num_channels: 3", 'a CONVOLUTIONAL tied_to: "in:a"'),
        layer("out", CLASSES, "b FC"),
    ],
    "tied and blocked": [
        layer("in", IMAGE),
        layer("a", "num_channels: 3 activation: TANH", f"in {SAME}"),
        layer("b", "num_channels: 3", 'a CONVOLUTIONAL tied_to: "in:a" block_backprop: true'),
        layer("c", "num_channels: 2", "a LOCAL kernel_size: 3 stride: 2 block_backprop: true"),
        layer("d", "num_channels: 2 activation: TANH", 'a LOCAL tied_to: "a:c"'),
        layer("e", "num_channels: 2", "a LOCAL kernel_size: 3 stride: 2 has_no_bias: true", 'b LOCAL tied_to: "a:e"'),
        layer("out", CLASSES, "c FC", 'd FC tied_to: "c:out"', 'e FC tied_to: "c:out"', "b FC"),
    ],
    "tied across shapes": [
        layer("in", IMAGE),
        layer("clip", "num_channels: 1 image_size_y: 5 image_size_x: 7 image_size_t: 3"),
        layer("a", "num_channels: 3 activation: TANH", f"in {SAME}"),
        layer("b", "num_channels: 1", f"clip {SAME}"),
        layer("flat", "num_channels: 105", "a FC"),
        layer("out", CLASSES, "a FC", 'b FC tied_to: "a:out"', 'flat FC tied_to: "a:out"', 'in FC tied_to: "a:out"'),
    ],
    "tied in time": [
        layer("in", CLIP),
        layer("a", "num_channels: 3 activation: TANH", f"in {SAME} kernel_size_t: 2"),
        layer("b", "num_channels: 3", 'a CONVOLUTIONAL tied_to: "in:a"'),
        layer("c", "", "b AVERAGE_POOL kernel_size: 2 kernel_size_t: 2 stride_t: 2 padding_t: 1"),
        layer("d", "", 'c AVERAGE_POOL tied_to: "b:c"'),
        layer("out", CLASSES, "d FC"),
    ],
    "colliding": [
        layer("in", IMAGE),
        layer("a", f"{SLICES} activation: TANH", f"in>b2 {SAME}", "in>b10 CONV_ONETOONE"),
        layer("b", f"num_channels: 1 {SLICES}", f"a/b2>b10 {SAME}", "a CONV_ONETOONE", "a/b10>b10 IDENTITY"),
        layer("c", SLICES, "b/b10>b10 IDENTITY", 'b/b10>b2 CONVOLUTIONAL tied_to: "in:a_b2"', "b/b2>b2 CONV_ONETOONE"),
        layer("out", CLASSES, "c/b2 FC", "c/b10 FC"),
    ],
    "hinges": [
        layer("in", IMAGE),
        layer("a", "num_channels: 5 activation: TANH", "in FC"),
        layer("linear", "num_channels: 5 loss_function: HINGE_LINEAR", "a FC"),
        layer(
            "softmax",
            f"{CLASSES} loss_function: HINGE_QUADRATIC hinge_margin: 0.4 performance_metric: HINGE_QUADRATIC",
            "a FC",
        ),
        layer(
            "logistic",
            "num_channels: 5 activation: LOGISTIC loss_function: HINGE_QUADRATIC hinge_margin: 0",
            "a FC",
        ),
        layer(
            "tanh",
            "num_channels: 5 activation: TANH loss_function: HINGE_LINEAR performance_metric: HINGE_LINEAR",
            "a FC",
        ),
        layer("image", "num_channels: 5 loss_function: HINGE_QUADRATIC loss_function_weight: 0.02", f"in {SAME}"),
    ],
}
