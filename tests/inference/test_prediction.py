"""`predict_images` gives class probabilities, wherever the model has its softmax."""

import numpy as np
import pytest
from PIL import Image

import convnet
from convnet.inference.image_inference import ImageInputs
from convnet.inference.opening import ModelSource
from convnet.inference.prediction import predict_images

MODEL = """name: "net" seed: 1
layer {{ name: "input" num_channels: 3 image_size_y: 5 image_size_x: 7 }}
layer {{ name: "logits" num_channels: 4 }}
layer {{ name: "output" {} }}
edge {{ source: "input" dest: "logits" edge_type: FC }}
edge {{ source: "logits" dest: "output" {} }}
"""


@pytest.mark.parametrize(
    ("activation", "op"),
    [
        ("", "edge_type: IDENTITY"),
        ("activation: SOFTMAX", "edge_type: IDENTITY"),
        ("", "softmax {}"),
        ("", "softmax { log: true }"),
        ("activation: LOG", "softmax {}"),
        ("activation: EXP", "softmax { log: true }"),
    ],
)
def test_the_softmax_is_applied_exactly_once(tmp_path, rng, device_name, activation, op):
    model, image = tmp_path / "net.pbtxt", str(tmp_path / "image.png")
    model.write_text(MODEL.format(activation, op))
    Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype=np.uint8)).save(image)
    logits = convnet.load(model, device=device_name, random_weights=True).features(image, ["logits"])["logits"]
    powers = np.exp(logits[0].astype(np.float64))
    (prediction,) = predict_images(ModelSource(str(model), random_weights=True), ImageInputs([image]), device_name)
    assert (prediction.path, prediction.is_regression) == (image, False)
    np.testing.assert_allclose(prediction.scores, powers / powers.sum(), rtol=1e-5)


def test_a_scaled_sigmoid_is_a_regression(tmp_path, rng):
    model, image = tmp_path / "net.pbtxt", str(tmp_path / "image.png")
    model.write_text(
        MODEL.format("", "scale { scale: 100 }").replace("channels: 4", "channels: 1 activation: LOGISTIC")
    )
    Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype=np.uint8)).save(image)
    sigmoid = convnet.load(model, device="cpu", random_weights=True).features(image, ["logits"])["logits"]
    (prediction,) = predict_images(ModelSource(str(model), random_weights=True), ImageInputs([image]), "cpu")
    assert prediction.is_regression
    np.testing.assert_allclose(prediction.scores, 100 * sigmoid[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("activation", "op"), [("", "softmax { axis: CHANNELS }"), ("activation: LOGISTIC", "edge_type: IDENTITY")]
)
def test_probabilities_for_each_pixel_are_not_classes(tmp_path, activation, op):
    model, image = tmp_path / "net.pbtxt", str(tmp_path / "image.png")
    model.write_text(MODEL.format(activation, op).replace("FC", "CONV_ONETOONE"))
    Image.new("RGB", (7, 5)).save(image)
    with pytest.raises(convnet.ConvnetError, match="is a map of 4x5x7"):
        next(predict_images(ModelSource(str(model), random_weights=True), ImageInputs([image]), "cpu"))
