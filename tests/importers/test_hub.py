"""Tests how a model's files are found and read, with a ResNet."""

import functools
import http.server
import json
import socket
import struct
import sys
import threading

import numpy as np
import pytest
from hub_reference import Source, assert_close, resnet

import convnet
from convnet import ConvnetError
from convnet.cli import main
from convnet.formats.hub.model import class_names, read_hub

safetensors = pytest.importorskip("safetensors.numpy")
hub, constants = (pytest.importorskip(f"huggingface_hub{part}") for part in ("", ".constants"))

SETTINGS = {"input_size": [3, 33, 33], "crop_pct": 0.9, "interpolation": "bicubic", "mean": [0.4, 0.5, 0.6]}


@pytest.fixture
def tiny(rng):
    source = Source(resnet, rng, (33, 33))
    source.config = {"architecture": "resnet18", "num_classes": 4, "pretrained_cfg": dict(SETTINGS)}
    return source


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Provides an empty cache, and no network."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def snapshot(cache, repository):
    folder = cache / f"models--{repository.replace('/', '--')}"
    (folder / "refs").mkdir(parents=True)
    (folder / "refs" / "main").write_text("a" * 40)
    (folder := folder / "snapshots" / ("a" * 40)).mkdir(parents=True)
    return folder


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float64"])
def test_other_floats_are_read(tmp_path, tiny, kind):
    pytest.importorskip("ml_dtypes")
    stored, outputs = {key: values.astype(kind) for key, values in tiny.tensors.items()}, []
    for tiny.tensors in (stored, {key: values.astype(np.float32) for key, values in stored.items()}):
        outputs.append(convnet.load(tiny.write(tmp_path), device="cpu").predict(tiny.x))
    assert np.array_equal(*outputs)
    assert_close(outputs[0], tiny.y, 0.1)


def test_without_a_classifier_the_output_is_pooled(tmp_path, tiny):
    matrix, bias = tiny.tensors.pop("fc.weight"), tiny.tensors.pop("fc.bias")
    tiny.config["num_classes"] = 0
    assert_close(convnet.load(tiny.write(tmp_path), device="cpu").predict(tiny.x) @ matrix.T + bias, tiny.y)


def test_the_resize_follows_the_size(tmp_path, tiny):
    for size, resize in ((None, 36), ((64, 80), 71)):
        (layer,) = read_hub(tiny.write(tmp_path), size).network.inputs
        assert (layer.shape[:2], layer.config.preprocessing.resize) == (size or (33, 33), resize)


def test_the_cache_is_used_without_the_hub(cache, tiny, monkeypatch):
    tiny.write(folder := snapshot(cache, "timm/tiny.a1_in1k"))
    assert hub.try_to_load_from_cache("timm/tiny.a1_in1k", "config.json") == str(folder / "config.json")
    monkeypatch.setattr(hub, "hf_hub_download", None)
    assert_close(convnet.load("hf:timm/tiny.a1_in1k", device="cpu").predict(tiny.x), tiny.y)


def test_weights_are_downloaded_only_for_a_known_architecture(tmp_path, tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "hf_hub_download", lambda *names: asked.append(names) or tmp_path / names[1])
    tiny.write(tmp_path)
    assert_close(convnet.load("hf:timm/tiny", device="cpu").predict(tiny.x), tiny.y)
    tiny.config["architecture"] = "swin_tiny_patch4_window7_224"
    tiny.write(tmp_path)
    with pytest.raises(ConvnetError, match="swin_tiny_patch4_window7_224"):
        read_hub("hf:timm/tiny")
    assert asked == [("timm/tiny", name) for name in ("config.json", "model.safetensors", "config.json")]


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Runs a Hub on the loopback interface, which answers every request with its `status` and `headers`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(server.status)
            for header in (*server.headers.items(), ("Content-Length", "0")):
                self.send_header(*header)
            self.end_headers()

        do_GET = do_HEAD

    def resolve_only_the_server(host, port, *options, resolve=socket.getaddrinfo):
        assert (host, port) == server.server_address
        return resolve(host, port, *options)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(hub.hf_hub_download, cache_dir=tmp_path / "cache")
        monkeypatch.setattr(hub, "hf_hub_download", lambda *names: download(*names, token=server.token))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, hub.file_download):  # Before 1.0, the second has a copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hub.hf_hub_url("timm/tiny", "config.json").startswith(endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_server)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        reset = getattr(hub.utils, "reset_sessions", lambda: None)  # Before 1.0, a session remembers being offline.
        reset()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
        reset()


@pytest.mark.parametrize(
    ("status", "headers", "token", "words"),
    [
        (401, {}, False, "HTTP 401.*private or there is no such model"),
        (401, {"X-Error-Code": "RepoNotFound"}, False, "HTTP 401.*private or there is no such model"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "hf_old", "rejected your access"),
        (401, {"X-Error-Code": "GatedRepo"}, False, "gated .HTTP 401.; accept its terms"),
        (403, {"X-Error-Code": "GatedRepo"}, "hf_new", "gated .HTTP 403.; accept its terms"),
        (403, {"X-Error-Message": "Wrong scope."}, "hf_new", "denied .HTTP 403: Wrong scope.; set HF_TOKEN"),
        (403, {}, False, "HTTP 403.*proxy"),
        (404, {"X-Error-Code": "RepoNotFound"}, "hf_new", "no such model"),
        (404, {"X-Error-Code": "EntryNotFound"}, False, "has no config"),
        (418, {}, False, "could not be downloaded .HTTP 418"),
    ],
)
def test_the_hubs_refusals_are_explained(server, status, headers, token, words):
    server.status, server.headers, server.token = status, headers, token
    with pytest.raises(ConvnetError, match=f"hf:timm/tiny: .*{words}") as caught:
        read_hub("hf:timm/tiny")
    assert "hf_old" not in str(caught.value) and "hf_new" not in str(caught.value)


def test_offline_and_misspelt_names_are_explained(tmp_path):
    for name, words in (("timm/tiny", "cannot be reached"), ("resnet18", "hf:timm/"), (tmp_path, "has no config.json")):
        with pytest.raises(ConvnetError, match=words):
            read_hub(f"hf:{name}")


@pytest.mark.parametrize("module", ["safetensors", "huggingface_hub.constants"])
def test_a_missing_package_is_named(cache, tiny, monkeypatch, module):
    tiny.write(snapshot(cache, "timm/tiny"))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConvnetError, match=f"needs the package {module.partition('.')[0]}.*pip install"):
        read_hub("hf:timm/tiny")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "resnetaa50"}, "'resnetaa50' is not supported"),
        ({"architecture": "resnet34"}, "no tensor 'layer1.2.conv1.weight'"),
        ({"architecture": "resnet10t"}, "'layer1.1.* has no place"),
        ({"model_args": {"output_stride": 8}}, "output_stride"),
        ({"model_args": {"aa_layer": "avg"}}, "aa_layer"),
        ({"global_pool": "max"}, "global_pool"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode"),
        ({"pretrained_cfg": {"crop_pct": 1.15}}, "crop_pct"),
        ({"pretrained_cfg": {"input_size": 224}}, "input_size"),
        ({"pretrained_cfg": {"interpolation": "hamming"}}, "hamming"),
        ({"pretrained_cfg": "a1"}, "not a model's config"),
    ],
)
def test_other_configs_are_refused_by_name(tmp_path, tiny, changes, words):
    tiny.config |= changes
    with pytest.raises(ConvnetError, match=words):
        read_hub(tiny.write(tmp_path))


@pytest.mark.parametrize(
    ("key", "values", "words"),
    [
        ("layer2.0.conv1.weight", np.ones((8, 5, 3, 3), np.float32), r"layer2\.0\.conv1.*shape"),
        ("bn1.bias", np.ones(9, np.float32), "'bn1'.*shape"),
        ("fc.weight", np.ones(8, np.float32), r"fc\.weight.*shape"),
        ("fc.weight", np.ones((4, 8), np.int8), "quantized"),
        ("fc.bias", np.full(4, np.nan, np.float32), "damaged"),
    ],
)
def test_mismatched_weights_are_refused(tmp_path, tiny, key, values, words):
    tiny.tensors[key] = values
    with pytest.raises(ConvnetError, match=words):
        read_hub(tiny.write(tmp_path))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_truncated_files_are_refused(tmp_path, tiny, file):
    name = tiny.write(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-5])
    with pytest.raises(ConvnetError, match=f"{file} is .*get it again"):
        read_hub(name)


def test_class_names_are_the_models_own_or_imagenets_or_none(tmp_path, cache, tiny):
    tiny.config |= {"num_classes": 1000, "pretrained_cfg": {"tag": "a1_in1k"}}
    assert class_names(name := tiny.write(tmp_path)) == []
    names = [f"thing {number}" for number in range(1000)]
    labels = {"id2label": dict(sorted((str(number), label) for number, label in enumerate(names)))}
    (snapshot(cache, "microsoft/resnet-50") / "config.json").write_text(json.dumps(labels))
    assert class_names(name) == names
    tiny.config["pretrained_cfg"] = {"tag": "birds"}
    assert class_names(tiny.write(tmp_path)) == []
    tiny.config |= {"num_classes": 4, "label_names": list("dcba")}
    assert class_names(tiny.write(tmp_path)) == list("dcba")


def test_descriptions_replace_the_ids_of_classes(tmp_path, tiny):
    tiny.config["label_descriptions"] = {"n3": "sloth", "n1": "émeu", "n2": "newt"}
    for ids in (["n1", "n2", "n3", "n4"], {"3": "n4", "0": "n1", "1": "n2", "2": "n3"}):
        tiny.config["label_names"] = ids
        assert class_names(tiny.write(tmp_path)) == ["émeu", "newt", "sloth", "n4"]
    tiny.config["num_classes"] = 10**12
    assert class_names(tiny.write(tmp_path)) == []


def test_a_tiny_file_that_claims_huge_tensors_is_refused(tmp_path, tiny):
    name, tensor = tiny.write(tmp_path), {"dtype": "F32", "shape": [2**36], "data_offsets": [0, 2**38]}
    header = json.dumps({"conv1.weight": tensor}).encode()
    for length in (len(header), 2**40):
        (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", length) + header)
        with pytest.raises(ConvnetError, match="damaged or truncated"):
            read_hub(name)


def test_an_import_keeps_the_numbers_and_the_class_names(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.config["label_names"] = list("dcba")
    assert main(["import", tiny.write(tmp_path / "tiny.a1")]) == 0
    assert_close(convnet.load("tiny.a1.pbtxt", device="cpu").predict(tiny.x), tiny.y)
    assert 'class_name: "d" class_name: "c"' in (tmp_path / "tiny.a1.pbtxt").read_text()
