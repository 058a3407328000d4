"""Tests the ways in which timm and transformers save a model: each is honored, or refused by name."""

import json

import numpy as np
import pytest
from hub_reference import Source, assert_close, convnext, mobilenetv3, transformers_resnet
from hub_transformers import CONFIG, clip, dinov2, timm_vit, vit
from PIL import Image

import convnet
from convnet import ConvnetError
from convnet.formats.hub.model import class_names, read_hub

safetensors = pytest.importorskip("safetensors.numpy")

BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
HALVES, IMAGENET = (0.5, 0.5), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


def predict(source, folder):
    return convnet.load(source.write(folder), device="cpu").predict(source.x)


@pytest.mark.parametrize(
    ("network", "settings", "resized", "corner", "interpolation", "statistics"),
    [  # The image is 80 wide and 57 high. Both `resized` and `corner` start with the width.
        (convnext, {"crop_pct": 0.9}, (49, 35), (8, 2), BICUBIC, IMAGENET),
        (convnext, {"crop_pct": None, "interpolation": "bilinear"}, (50, 36), (9, 2), BILINEAR, IMAGENET),
        (convnext, {"crop_mode": "squash", "mean": [0.5] * 3, "std": [0.5] * 3}, (36, 36), (2, 2), BICUBIC, HALVES),
        (vit, {"size": 32}, (32, 32), (0, 0), BILINEAR, HALVES),
        (vit, {"size": {"height": 32, "width": 32}, "do_normalize": False}, (32, 32), (0, 0), BILINEAR, (0, 1)),
        (vit, {"size": [32, 32], "rescale_factor": 1 / 127.5}, (32, 32), (0, 0), BILINEAR, (0.25, 0.25)),
        (
            vit,
            {"image_processor_type": "DeiTImageProcessorFast", "size": 35, "crop_size": 32},
            (35, 35),
            (1, 1),
            BICUBIC,
            HALVES,
        ),
        (dinov2, {"size": {"shortest_edge": 35}, "crop_size": 32, "resample": 2}, (49, 35), (8, 1), BILINEAR, CLIP),
        (clip, {"size": 32, "crop_size": {"height": 32, "width": 32}}, (44, 32), (6, 0), BICUBIC, CLIP),
        (transformers_resnet, {"size": 32, "crop_pct": 0.9}, (49, 35), (8, 1), BICUBIC, HALVES),
    ],
)
def test_images_are_prepared_as_the_source_does(
    tmp_path, rng, device_name, network, settings, resized, corner, interpolation, statistics
):
    source = Source(network, rng)
    if "architecture" in source.config:
        source.config["pretrained_cfg"] |= settings
    else:
        source.processor = settings
    (image := Image.fromarray(rng.integers(40, 216, (57, 80, 3), np.uint8))).save(path := tmp_path / "photo.png")
    expected = np.asarray(image.resize(resized, interpolation).crop((*corner, corner[0] + 32, corner[1] + 32)))
    x = convnet.load(source.write(tmp_path), device=device_name, precision="float32").features(path, ["input"])["input"]
    errors = np.abs(255 * (x[0].transpose(1, 2, 0) * statistics[1] + statistics[0]) - expected)
    assert errors.max() < 1.5 and errors.mean() < 0.05


def test_each_side_of_a_box_is_rounded_as_in_timm(tmp_path, rng):
    (layer,) = read_hub(Source(convnext, rng).write(tmp_path), (34, 100)).network.inputs
    assert list(layer.config.preprocessing.box) == [38, 114]


def test_a_dynamic_transformer_runs_at_its_stated_size(tmp_path, rng):
    (source := Source(timm_vit, rng, (48, 48))).config["model_args"]["dynamic_img_size"] = True
    assert_close(predict(source, tmp_path), source.y)


def test_without_a_processor_only_floats_are_taken(tmp_path, rng):
    (source := Source(vit, rng)).processor = None
    assert_close(predict(source, tmp_path), source.y)
    with pytest.raises(ConvnetError, match=r"has no preprocessor_config\.json"):
        convnet.load(f"hf:{tmp_path}", device="cpu").predict(np.zeros((1, 32, 32, 3), np.uint8))


def test_a_combined_processor_is_read(tmp_path, rng):
    source = Source(clip, rng)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"size": 48, "crop_size": 40}}))
    source.processor = None
    (layer,) = read_hub(source.write(tmp_path)).network.inputs
    assert (layer.shape[:2], layer.config.preprocessing.resize) == ((40, 40), 48)


def test_an_old_config_of_clip_is_read(tmp_path, rng):
    source = Source(clip, rng)
    source.config |= {"vision_config": CONFIG | {"hidden_act": "relu"}, "vision_config_dict": CONFIG}
    assert_close(predict(source, tmp_path), source.y)


def test_an_old_config_of_timm_is_read(tmp_path, rng):
    source = Source(mobilenetv3, rng)
    source.config = {"architecture": "mobilenetv3_small_100", "input_size": [3, 32, 32], "labels": list("dcba")}
    assert_close(predict(source, tmp_path), source.y)
    assert class_names(f"hf:{tmp_path}") == list("dcba")


def test_the_names_of_transformers_5_are_read(tmp_path, rng):
    source = Source(dinov2, rng)
    renamed = {"attention.query": "q_proj", "attention.key": "k_proj", "attention.value": "v_proj"}
    for old, new in (renamed | {"output.dense": "o_proj"}).items():
        source.tensors = {key.replace(old, new): values for key, values in source.tensors.items()}
    assert_close(predict(source, tmp_path), source.y)


def test_a_model_of_timm_that_transformers_saved_is_read(tmp_path, rng):
    source = Source(mobilenetv3, rng)
    source.config |= {"model_type": "timm_wrapper", "model_args": None}
    source.tensors = {f"timm_model.{key}": values for key, values in source.tensors.items()}
    assert_close(predict(source, tmp_path), source.y)


def test_id2label_names_the_classes(tmp_path, rng):
    (source := Source(vit, rng)).config["id2label"] = {"3": "a", "1": "c", "0": "d", "2": "b"}
    assert class_names(source.write(tmp_path)) == list("dcba")


def test_no_classes_make_a_backbone_and_a_lost_classifier_is_refused(tmp_path, rng):
    source = Source(convnext, rng)
    source.config["num_classes"] = 0
    matrix, bias = source.tensors["head.fc.weight"], source.tensors["head.fc.bias"]
    assert_close(predict(source, tmp_path) @ matrix.T + bias, source.y)
    source.config["num_classes"] = 4
    del source.tensors["head.fc.weight"], source.tensors["head.fc.bias"]
    with pytest.raises(ConvnetError, match=r"weights have none.*set num_classes to 0"):
        predict(source, tmp_path)
    source.config["num_classes"] = 0
    assert_close(predict(source, tmp_path) @ matrix.T + bias, source.y)


def test_a_lost_classifier_of_transformers_is_refused(tmp_path, rng):
    (source := Source(vit, rng)).config["architectures"] = ["ViTForImageClassification"]
    matrix, bias = source.tensors.pop("classifier.weight"), source.tensors.pop("classifier.bias")
    with pytest.raises(ConvnetError, match=r"weights have none.*remove architectures"):
        predict(source, tmp_path)
    del source.config["architectures"]
    assert_close(predict(source, tmp_path) @ matrix.T + bias, source.y)


def test_shards_are_joined(tmp_path, rng):
    name = (source := Source(vit, rng)).write(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    places = {key: f"model-{number % 2}.safetensors" for number, key in enumerate(source.tensors)}
    for shard in set(places.values()):
        safetensors.save_file({key: source.tensors[key] for key in places if places[key] == shard}, tmp_path / shard)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_close(convnet.load(name, device="cpu").predict(source.x), source.y)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(ConvnetError, match=r"has no model-1\.safetensors"):
        read_hub(name)
    index.write_text(json.dumps({"weight_map": {"classifier.bias": "../model.safetensors"}}))
    with pytest.raises(ConvnetError, match="not a safetensors file beside it"):
        read_hub(name)


@pytest.mark.parametrize("network", [convnext, timm_vit, dinov2, clip])
def test_any_missing_or_extra_tensor_is_refused(tmp_path, rng, network):
    source = Source(network, rng)
    whole, unused = source.tensors, ("mask_token", "position_ids", "logit_scale", "text_model", "visual_projection")
    for key in (key for key in whole if not any(word in key for word in unused)):
        source.tensors = {own: values for own, values in whole.items() if own != key}
        with pytest.raises(ConvnetError, match="do not belong to the architecture"):
            read_hub(source.write(tmp_path))
    source.tensors = whole | {"blocks.0.attn.q_norm.weight": np.ones(8, np.float32)}
    with pytest.raises(ConvnetError, match=r"q_norm\.weight' has no place"):
        read_hub(source.write(tmp_path))


@pytest.mark.parametrize(
    ("network", "part", "key", "value"),
    [
        (convnext, "model_args", "kernel_sizes", 5),
        (convnext, "model_args", "norm_layer", "rmsnorm2d"),
        (convnext, "model_args", "depths", [1, 1]),
        (convnext, "model_args", "global_pool", "catavgmax"),
        (convnext, "model_args", "num_classes", -1),
        (timm_vit, "model_args", "qk_norm", True),
        (timm_vit, "model_args", "dynamic_img_pad", True),
        (timm_vit, "model_args", "global_pool", "map"),
        (timm_vit, "model_args", "act_layer", "prelu"),
        (timm_vit, "model_args", "depth", "2"),
        (vit, "config", "hidden_act", "relu2"),
        (vit, "config", "patch_size", [8, 4]),
        (vit, "config", "layer_norm_eps", float("nan")),
        (vit, "config", "is_causal", True),
        (vit, "config", "auto_map", {"AutoModel": "own.Model"}),
        (vit, "processor", "do_resize", False),
        (vit, "processor", "resample", 5),
        (vit, "processor", "size", {"shortest_edge": 32}),
        (vit, "processor", "image_processor_type", "SiglipImageProcessor"),
        (dinov2, "processor", "crop_size", 48),
        (dinov2, "processor", "image_std", "imagenet"),
        (transformers_resnet, "config", "layer_type", "preactivation"),
    ],
)
def test_a_setting_that_cannot_be_honored_is_refused_by_name(tmp_path, rng, network, part, key, value):
    source = Source(network, rng)
    (source.config[part] if part == "model_args" else getattr(source, part))[key] = value
    with pytest.raises(ConvnetError, match=rf"{key} in \w*config\.json is "):
        read_hub(source.write(tmp_path))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "swin"}, "'swin' is not supported by name"),
        ({"architecture": "efficientnet_bo"}, "not supported by name.*efficientnet_b"),
        ({"hidden_size": 16}, "neither timm's nor transformers'"),
        ([1, 2], "holds no JSON object"),
        (CONFIG | {"model_type": "vit", "num_attention_heads": 3}, "16 channels do not form 3 equal heads"),
    ],
)
def test_other_models_are_refused(tmp_path, rng, config, words):
    (source := Source(vit, rng)).config = config
    with pytest.raises(ConvnetError, match=words):
        read_hub(source.write(tmp_path))
