from pathlib import Path

import pytest
from google.protobuf import text_format
from project import MODEL

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.ignored import ignored_settings
from convnet.formats.pbtxt.reader import read_config

TWIN = 'layer { name: "twin" } edge { source: "input" dest: "twin" edge_type: CONVOLUTIONAL tied_to: "input:conv" %s }'


def in_model(old, new):
    return list(ignored_settings(text_format.Parse(MODEL.replace(old, new, 1), schema.Model())))


def in_stream(fields):
    text = f'data_config {{ layer_name: "a" file_pattern: "b" {fields} }}'
    return list(ignored_settings(text_format.Parse(text, schema.DatasetConfig())))


@pytest.mark.parametrize(
    ("old", "ignored", "used", "reason"),
    [
        ("MAXPOOL kernel_size: 2", "MAXPOOL sample_factor: 2", "UPSAMPLE sample_factor: 2", "with edge_type MAXPOOL"),
        ("edge_type: FC", "num_stacks: 2", "edge_type: GRU num_stacks: 2", "with edge_type FC"),
        ("FC", "GRU stack_dropprob: 0.5", "GRU stack_dropprob: 0.5 num_stacks: 2", "unless num_stacks is 2"),
        ("FC", "FC adaptive_rate: 1", "ADDER kernel_size: 2 stride: 2 adaptive_rate: 1", "with edge_type FC"),
        ("FC", "ADDER init_bias: 1", "ADDER init_bias: 1 shared_bias: true", "without shared_bias"),
        ("FC", "FINAL_STATE init_wt: 2", "LSTM init_wt: 2", "with edge_type FINAL_STATE"),
        ("SOFTMAX", "TANH top_k: 2", "FRAME_SOFTMAX top_k: 2", "except on an output layer"),
        ("kernel_size: 3", "stride_t: 2", "kernel_size_t: 1", "unless an input layer has an image_size_t"),
        ("dropprob: 0.1", "image_size_t: 2", "image_size_t: 1", "except on an input layer"),
        ("activation: SOFTMAX", "hinge_margin: 1", "hinge_margin: 1 loss_function: HINGE_LINEAR", "without the loss"),
        ("dropprob: 0.1", "gaussian_dropout: true", "gaussian_dropout: true dropprob: 0.1", "without dropprob"),
        ("dropprob: 0.1", "max_act_gaussian_dropout: 2", "max_act_gaussian_dropout: -1", "without gaussian_dropout"),
        ("max_iter: 20", "polyak_queue_size: 2", "polyak_queue_size: 2 polyak_after: 1", "without polyak_after"),
        ("final_momentum: 0.9", "lbfgs_memory: 2", "lbfgs_memory: 2 optimizer_type: LBFGS", "without 'optimizer_type"),
        (
            "final_momentum: 0.9",
            "shared_prior: true optimizer_type: RMSPROP_SGD",
            "shared_prior: true",
            "with optimizer",
        ),
        (
            "max_iter: 20",
            TWIN % "kernel_size: 5",
            TWIN % "kernel_size: 3",
            "on a tied edge, which follows 'input:conv'",
        ),
    ],
)
def test_in_a_model(old, ignored, used, reason):
    (sentence,) = in_model(old, ignored)
    assert f"has no effect {reason}" in sentence
    assert not in_model(old, used)


@pytest.mark.parametrize(
    ("fields", "needed", "reason"),
    [
        ("raw_image_size: 9", "data_type: IMAGE_RAW", "without 'data_type: IMAGE_RAW'"),
        ('bbox_file: "c"', "data_type: CROPS", "without 'data_type: IMAGE_RAW' or CROPS"),
        ("data_type: IMAGE_RAW min_scale: 2", "jitter_raw_image: true", "without jitter_raw_image"),
        ("stride: 2", "data_type: SLIDING_WINDOW", "without 'data_type: SLIDING_WINDOW' or TEXT"),
        ("seq_length: 2", "is_sequence: true", "without is_sequence"),
        ('boundary_file: "c"', "data_type: VIDEO_RAW", "without is_sequence"),
    ],
)
def test_in_a_stream(fields, needed, reason):
    (sentence,) = in_stream(fields)
    assert sentence.endswith(f"has no effect {reason}.")
    assert not in_stream(f"{fields} {needed}")


@pytest.mark.parametrize(("followed", "is_ignored"), [("a", False), ("", False), ("other", True)])
def test_the_raw_size_of_stored_images_places_the_boxes_that_follow_them(followed, is_ignored):
    boxes = f'layer_name: "c" file_pattern: "d" data_type: BOUNDING_BOX noise_layer_name: "{followed}"'
    assert bool(in_stream(f"raw_image_size: 9 }} data_config {{ {boxes}")) == is_ignored


def test_placement_gets_one_notice_in_all(project):
    Path("net.pbtxt").write_text(MODEL.replace("edge_type", "gpu_id: 1 edge_type"))
    project.edit("train.pbtxt", '"images"', '"images" gpu_id: 2')
    assert project.train().count("gpu_id has no effect") == 1
    assert not in_model("dropprob: 0.1", "gpu_id: 0")


def test_toronto_convnets_files_give_no_warning(shared):
    paths = [path for folder in ("convnet", "convnet-examples") for path in shared.glob(f"golden/{folder}/*/*.pbtxt")]
    assert len(paths) > 200
    for path in paths:
        is_model = "seed" in (text := path.read_text())
        kind = (
            schema.FeatureExtractorConfig
            if "output_file" in text
            else schema.Model
            if is_model
            else schema.DatasetConfig
        )
        sentences = [own for own in ignored_settings(read_config(path, kind)) if "without validation data" not in own]
        assert not sentences, path
