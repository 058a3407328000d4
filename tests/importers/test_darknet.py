import struct
import tracemalloc

import numpy as np
import pytest
from darknet_reference import NETWORKS, Darknet, conv, shortcut
from PIL import Image

import convnet
from convnet import ConvnetError
from convnet.formats.darknet.model import read_darknet

SMALL = (3, 6, 5), [conv(4, 3, pad=1, batch_normalize=1), ("maxpool", {"stride": 2}), ("connected", {"output": 3})]


def assert_agrees(cfg, darknet, device="cpu", **options):
    """Compares the result of every section, which is asked for by its number."""
    names = [str(number) for number in range(len(darknet.outputs))]
    results = convnet.load(cfg, device=device, precision="float32", **options).features(darknet.x, [*names, "output"])
    for name, expected in zip([*names, "output"], [*darknet.outputs, darknet.outputs[-1]], strict=True):
        expected = expected[..., 0, 0] if expected.shape[2:] == (1, 1) else expected
        assert results[name].shape == expected.shape, name
        assert np.abs(results[name] - expected).max() <= 2e-5 * np.abs(expected).max(), name


@pytest.mark.parametrize("case", ["bn_maxpool", "shortcut_route_groups", "crop_local_connected", "lrn_activations"])
def test_darknets_own_outputs(shared, device_name, case):
    folder = shared / "golden" / "darknet" / case
    network = convnet.load(folder / "net.cfg", device=device_name, precision="float32")
    actual = network.predict(np.load(folder / "input.npy"))
    expected = np.load(folder / "expected.npy")
    assert actual.shape == expected.shape
    atol = 5e-3 if case == "lrn_activations" else 1e-5  # Darknet's window is off by one.
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol, equal_nan=False)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_section(tmp_path, rng, device_name, caplog, name):
    darknet = Darknet(rng, *NETWORKS[name])
    assert_agrees(darknet.write(tmp_path), darknet, device_name)
    assert not caplog.text


@pytest.mark.parametrize("version", [(0, 1, 0), (0, 0, 0), (1000, 0, 0), (0, 1001, 0), (1001, 0, 0)])
def test_older_headers_are_shorter_and_may_transpose(tmp_path, rng, version):
    darknet = Darknet(rng, *SMALL, transposes=max(version) > 1000)
    assert_agrees(darknet.write(tmp_path, struct.pack("<4i", *version, 7)), darknet)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_syntax_is_darknets(tmp_path, rng, caplog, encoding):
    darknet = Darknet(
        rng, (3, 6, 5), [conv(12, 3, "relu"), ("maxpool", {"stride": 2}), ("softmax", {"temperature": 0.5})]
    )
    text = """; a comment
        [network]\n height = 6\n\twidth=5#wide\nchannels=3\nsteps=1,2
        # [maxpool]
        [conv]\nfilters=1 2\nsize=3.9\nsize=5\nactivation=relu\nstrid=2
        [ max ]\nstride=+2\n[soft]\ntemperature=.5f\n[cost]\ntype=sse"""
    (cfg := darknet.write(tmp_path)).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_agrees(cfg, darknet)
    warnings = caplog.text
    for words in ("size=3.9 on line 10 is read as 3", "size is set again on line 11", "strid=2"):
        assert warnings.count(words) == 1
    assert "#wide" not in warnings


def test_layers_answer_to_their_kind_and_number(tmp_path, rng):
    darknet = Darknet(rng, *SMALL)
    results = convnet.load(darknet.write(tmp_path), device="cpu").features(darknet.x, ["conv0", "conv0.norm"])
    np.testing.assert_allclose(results["conv0"], darknet.outputs[0], atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(np.maximum(results["conv0.norm"], results["conv0.norm"] / 10), results["conv0"], 1e-6)


def test_a_grouped_softmax_is_a_vector(tmp_path, rng):
    darknet = Darknet(rng, (3, 6, 5), [("connected", {"output": 6}), ("softmax", {"groups": 2})])
    pooled = convnet.load(darknet.write(tmp_path), device="cpu").features(darknet.x, ["output"], pool="average")
    np.testing.assert_allclose(pooled["output"], darknet.outputs[-1], atol=1e-5, equal_nan=False)


def test_the_size_and_the_weights_can_be_given(tmp_path, rng):
    darknet = Darknet(rng, (3, 6, 5), [conv(4, 3), ("avgpool", {})])
    darknet.text = darknet.text.replace("height=6", "height=60")
    cfg = darknet.write(tmp_path)
    other = cfg.with_suffix(".weights").rename(tmp_path / "other.backup")
    with pytest.raises(ConvnetError, match=r"no net\.weights beside .* --weights"):
        convnet.load(cfg)
    assert_agrees(cfg, darknet, weights=other, input_size=(6, 5))


def test_images_are_letterboxed(tmp_path, rng):
    Image.fromarray(np.tile(np.uint8([0, 90, 240])[None, :, None], (1, 1, 3))).save(tmp_path / "strip.png")
    cfg = Darknet(rng, (3, 3, 5), [conv(1)]).write(tmp_path)
    seen = convnet.load(cfg, device="cpu").features(tmp_path / "strip.png", ["input"])["input"]
    expected = [[127.5] * 5, [0, 45, 90, 165, 240], [127.5] * 5]
    np.testing.assert_allclose(255 * seen[0], [expected] * 3, atol=1, equal_nan=False)


@pytest.mark.parametrize("change", [-1, -4, -400, "all", 4])
def test_weights_of_another_length_are_refused(tmp_path, rng, change):
    cfg = Darknet(rng, *SMALL).write(tmp_path)
    whole = cfg.with_suffix(".weights").read_bytes()
    length = 0 if change == "all" else len(whole) + change
    cfg.with_suffix(".weights").write_bytes((whole + bytes(4))[:length])
    with pytest.raises(ConvnetError, match=rf"net\.weights has {length:,} bytes, but .*net\.cfg needs {len(whole):,};"):
        convnet.load(cfg)


@pytest.mark.parametrize(
    ("size", "sections", "words"),
    [
        ((1, 1, 16_000_000), "[batchnorm]\n" * 9, "has 20 bytes, but"),
        ((1, 1, 1), "[conv]\nfilters=16000000\nbatch_normalize=1\ndontloadscales=1", "has 20 bytes, but"),
        ((900, 900, 9), "[local]\nfilters=9\nsize=3\n[connected]\noutput=99", "has 20 bytes, but"),
        ((1, 1, 16_000_000), "[lrn]\nsize=2\n" * 3 + "[connected]", "has 20 bytes, but"),
        ((3, 3, 16_000_000), "[crop]\n[shortcut]\nfrom=0\nalpha=2\n[connected]", "has 20 bytes, but"),
        ((1, 1, 16_000_000), "[softmax]\ngroups=16000000\n[connected]", "has 20 bytes, but"),
        ((16_000_000, 16_000_000, 2), "[lrn]\nsize=2", "over the limit"),
    ],
)
def test_a_tiny_file_that_claims_a_huge_network_allocates_nothing(tmp_path, size, sections, words):
    (tmp_path / "net.weights").write_bytes(struct.pack("<3iq", 0, 2, 0, 0))
    (cfg := tmp_path / "net.cfg").write_text("[net]\nheight={}\nwidth={}\nchannels={}\n".format(*size) + sections)
    tracemalloc.start()
    try:
        with pytest.raises(ConvnetError, match=words):
            read_darknet(cfg)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("array", "value"), [(3, -1), (4, np.nan)])
def test_damaged_weights_are_refused(tmp_path, rng, array, value):
    darknet = Darknet(rng, *SMALL)
    darknet.arrays[array].flat[1] = value
    with pytest.raises(ConvnetError, match=r"net\.weights: .*conv0.* is damaged"):
        convnet.load(darknet.write(tmp_path))


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("[yolo]", r"line 11: \[yolo\], layer 1: it is not supported"),
        ("[region]", r"\[region\].*not supported"),
        ("[net]", r"\[net\], layer 1"),
        ("[conv]\nbinary=1", "binary=1 on line 12 is not supported"),
        ("[conv]\nxnor=1", "xnor=1"),
        ("[conv]\nflipped=1\ngroups=2\nfilters=2", "flipped=1.*with groups"),
        ("[conv]\ndontload=1", "dontload=1.*--classes"),
        ("[conv]\nactivation=mish", "mish.*fork"),
        ("[conv]\nactivation=Leaky", "activation=Leaky on line 12 is unknown.*Did you mean 'leaky'"),
        ("[shortcut]\nfrom=0\nactivation=leaky # slope 0.1", "no comment after it. Did you mean 'leaky'"),
        ("[activation]\nactivation=", "is unknown.*choices are: linear, relu"),
        ("[conv]\nactivaton=leaky", "would ignore activaton=leaky on line 12; write 'activation'"),
        ("[maxpool]\nStride=2", "would ignore Stride=2 on line 12; write 'stride'"),
        ("[conv]\ndilation=2", "dilation=2.*fork"),
        ("[route]\nlayers=-1\ngroups=2", "groups=2.*fork"),
        ("[conv]\ngroups=3", "groups=3.*must divide"),
        ("[conv]\nstride=0", "stride=0.*must be from 1"),
        ("[conv]\nfilters=many", "filters=many.*not a number"),
        ("[conv]\nfilters=9999999999", "must be from 1"),
        ("[conv]\nfilters=9999999\nsize=999", "too many"),
        ("[conv]\nsize=9", "does not fit"),
        ("[conv]\nfilters 3", "line 12.*neither"),
        ("[local]\nsize=2\npad=1", "pad=1.*needs size=3"),
        ("[local]\nsize=9", "does not fit"),
        ("[softmax]\ntree=imagenet.tree", "tree=imagenet.tree.*not supported"),
        ("[softmax]\ngroups=7", "groups=7.*must divide"),
        ("[softmax]\ntemperature=0", "temperature=0"),
        ("[softmax]\n[maxpool]", "needs an image"),
        ("[cost]\n[softmax]", r"follows a \[cost\]"),
        ("[crop]\ncrop_height=7", "crop_height=7.*more than"),
        ("[dropout]\nprobability=1", "probability=1"),
        ("[lrn]\nkappa=0", "kappa=0"),
        ("[lrn]\nalpha=1e999", "alpha=1e999"),
        ("[route]", "needs the key 'layers'"),
        ("[route]\nlayers=0,1", "1 is no earlier layer"),
        ("[shortcut]\nfrom=-2", "-2 is no earlier layer"),
        ("[crop]\ncrop_height=6\n[shortcut]\nfrom=0", "same ratio"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(tmp_path, rng, addition, words):
    darknet = Darknet(rng, (3, 6, 5), [conv(4)])
    darknet.text += addition
    with pytest.raises(ConvnetError, match=rf"net\.cfg.*{words}"):
        convnet.load(darknet.write(tmp_path))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", r"starts with \[net\]"),
        ("[conv]\nsize=3", r"starts with \[net\]"),
        ("height=3", r"line 1.*starts with \[net\]"),
        ("[net]\nheight=3\n[avg]", "needs the key 'width'"),
        ("[net]\ninputs=3\n[cost]", "no layers"),
    ],
)
def test_a_cfg_needs_an_input_and_layers(tmp_path, rng, text, words):
    darknet = Darknet(rng, (3, 6, 5), [conv(4), shortcut(0)])
    darknet.text = text
    with pytest.raises(ConvnetError, match=words):
        convnet.load(darknet.write(tmp_path))
