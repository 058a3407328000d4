"""Training on a text, and all that then takes the run: sampling, features, profiles and reports."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
from project import Project, assert_same, read

import convnet
from convnet.builder import Builder
from convnet.data.dataset import Dataset
from convnet.data.text import characters
from convnet.data.text.characters import read_text
from convnet.data.text.config import name_characters, train_on_text
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.inference.opening import open_model
from convnet.inference.stepping import Stepper
from convnet.support.errors import ConvnetError

FRAMES = 6
MODEL = """\
name: "net" seed: 1 max_iter: 4 checkpoint_dir: "runs"
default_weight_optimizer { optimizer_type: ADAM epsilon: 0.03 }
default_bias_optimizer { optimizer_type: ADAM epsilon: 0.03 }
layer { name: "input" num_channels: 3 one_hot: true image_size_t: 6 }
layer { name: "lstm" num_channels: 16 }
layer { name: "output" num_channels: 3 activation: FRAME_SOFTMAX }
edge { source: "input" dest: "lstm" edge_type: LSTM }
edge { source: "lstm" dest: "output" edge_type: CONV_ONETOONE }
"""
VERSE = "aab aé😀\n"  # what follows an a depends on the characters before it
ALPHABET = sorted(set(VERSE))
ODD = "a\n\r\t\"'\\\0\x1a\x7f\x85\xa0#{\u200b\u2028\u201c\u3000\ufeff\ufffd\uffff😀\U0010ffff"


def write(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture
def book(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    project = Project(capsys)
    write("net.pbtxt", MODEL)
    write("book.txt", VERSE * 100)
    return project


def train(book, *arguments, **options):
    return book.run("train", "net.pbtxt", *(arguments or ["book.txt"]), **options)


def sample(book, *flags, model="net.pbtxt", **options):
    return re.sub(r"Using runs/net_\d+\.h5\.\n\Z", "", book.run("sample", model, *flags, **options))


def saved(book):
    return read_config(book.newest(".pbtxt"), schema.Model)


def chances(book, indices, device="cpu"):
    scores = convnet.load("net.pbtxt", weights="runs", device=device).predict(indices)
    return scores.reshape(*np.shape(indices), -1).astype(np.float64)


def test_a_learned_text_is_continued(book, device_name):
    train(book, "book.txt", "--max-iter", 80, device=device_name)
    flags = "--temperature", 0, "--length", 5
    assert sample(book, "--prompt", "aa", *flags, device=device_name) == "aab aé😀\n"
    assert sample(book, "--prompt", "b a", *flags, model=book.newest(".pbtxt")) == "b aé😀\naa\n"
    assert sample(book, *flags, "--weights", book.newest()) == "aab a\n"


def test_draws_follow_the_tempered_softmax_and_the_seed(book):
    book.edit("net.pbtxt", "edge_type: LSTM", "edge_type: CONV_ONETOONE")
    train(book)
    drawn = sample(book, "--temperature", 2, "--length", 3000, "--seed", 5)[:-1]
    assert drawn[:40] + "\n" == sample(book, "--temperature", 2, "--length", 40, "--seed", 5)
    assert sample(book, "--temperature", 9, "--length", 40) != sample(book, "--temperature", 9, "--length", 40)
    table = np.sqrt(chances(book, np.arange(6)[None])[0])
    codes = np.array([ALPHABET.index(character) for character in drawn])
    counts = np.bincount(6 * codes[:-1] + codes[1:], minlength=36).reshape(6, 6)
    expected = counts.sum(1, keepdims=True) * table / table.sum(1, keepdims=True)
    assert ((counts - expected) ** 2 / expected).sum() < 60  # chi-squared, with 30 degrees of freedom


@pytest.mark.parametrize("letters", [5, 256, 300])
def test_rows_are_pieces_and_the_characters_after_them(book, rng, letters):
    codes = np.concatenate([np.arange(letters), rng.integers(letters, size=1000 - letters)])
    write("book.txt", "".join(chr(0x3B1 + code) for code in codes))
    model = read_config("net.pbtxt", schema.Model)
    train_on_text(model, Path("book.txt"), has_validation=False)
    name_characters(model)
    network = Network(model)
    for config, starts in ((model.train_dataset, range(894)), (model.valid_dataset, range(900, 994, FRAMES))):
        dataset = Dataset(network, config, network.inputs + network.outputs)
        inputs, targets = dataset.read(np.arange(dataset.rows))
        assert inputs.dtype == (np.uint8 if letters <= 256 else np.float32)
        np.testing.assert_array_equal(inputs, [codes[at : at + FRAMES] for at in starts])
        np.testing.assert_array_equal(targets, [codes[at + 1 : at + 1 + FRAMES] for at in starts])
        assert dataset.steps_per_epoch == 2  # 149 pieces' worth in batches of 64, and 16 in batches of 8


def test_validation_and_the_report_cover_every_piece(book, rng, device_name):
    codes = rng.integers(6, size=11 * FRAMES + 3)
    write("other.md", "".join(ALPHABET[code] for code in codes))
    book.edit("net.pbtxt", "one_hot: true", "one_hot: true display: true")
    printed = train(book, "book.txt", "other.md", device=device_name)
    scores = chances(book, codes[:-3].reshape(11, FRAMES), device_name)
    targets = codes[1:-2].reshape(11, FRAMES)
    losses = -np.log(np.take_along_axis(scores, targets[..., None], 2)).mean(axis=(1, 2))
    assert float(re.findall(r"valid  loss (\S+)", printed)[-1]) == pytest.approx(losses.mean(), abs=2e-4)
    book.run("report", "runs", "--output", "page.html", device=device_name)
    page = html.unescape(re.sub("<[^>]*>", "", Path("page.html").read_text("utf-8")))
    worst = "".join(ALPHABET[code] for code in targets[losses.argmax()])
    assert f"Wrong frames: {np.sum(scores.argmax(2) != targets)} " in page and "are recurrent" in page
    true, loss, place = re.search(r"true ('.*?')\s*loss ([\d.]+)\s*character (\d+) of 'other.md'", page).groups()
    assert (true, int(place)) == (repr(worst), FRAMES * losses.argmax() + 1)
    assert float(loss) == pytest.approx(losses.max(), abs=1e-3)


def test_any_character_survives_the_runs_model(book):
    write("book.pbtxt", "\ufeff" + (ODD + "\r\n") * 9)
    train(book, "book.pbtxt")
    alphabet = sorted(set(ODD))
    assert [list(layer.class_name) for layer in saved(book).layer] == [alphabet, [], alphabet]
    assert sample(book, "--prompt", ODD, "--length", 1).startswith(ODD)
    book.run("import", "net.pbtxt", "--weights", "runs", "--output", "copy.pbtxt")
    assert sample(book, "--seed", 1, model="copy.pbtxt") == sample(book, "--seed", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_blocks_may_end_anywhere(book, monkeypatch, encoding):
    monkeypatch.setattr(characters, "BLOCK_CHARACTERS", 5)
    write("book.txt", ((ODD + "\r\n") * 5 + "\r").encode(encoding))
    alphabet, codes = read_text("book.txt")
    assert "".join(alphabet[code] for code in codes) == (ODD + "\n") * 5 + "\r"


def test_a_resumed_run_is_exact_and_keeps_its_alphabet(book):
    train(book, "book.txt", "--max-iter", 7)
    whole = read(book.newest())
    train(book)
    train(book, "book.txt", "--max-iter", 7, "--resume")
    assert_same(read(book.newest()), whole)
    write("less.txt", "ab" * 50)
    book.run("train", book.newest(".pbtxt"), "less.txt", "--max-iter", 8)
    assert saved(book).valid_dataset.data_config[0].file_pattern == "less.txt"
    train(book, "less.txt", "--max-iter", 9, "--resume")
    assert list(saved(book).layer[0].class_name) == ALPHABET
    write("more.txt", "ab\n" * 50 + "z")
    printed = train(book, "more.txt", "--max-iter", 10, "--resume", status=1)
    assert "more.txt, line 51: 'z' (U+007A) is not in the alphabet of layer 'input'" in printed


def test_a_model_may_leave_its_ends_sizes_to_the_text(book):
    write("net.pbtxt", MODEL.replace("num_channels: 3 ", ""))
    train(book)
    assert sample(book, "--seed", 1) == sample(book, "--seed", 1, model=book.newest(".pbtxt"))
    assert "6 frames of 6x1x1" in book.run("layers", "net.pbtxt", "--weights", "runs")


def test_a_short_text_trains_without_validation(book):
    write("book.txt", VERSE[: FRAMES + 1])
    assert "it takes 70 to validate" in train(book)
    assert saved(book).train_dataset.batch_size == 1


def test_the_last_tenth_validates_in_the_models_batch_size(book):
    write("net.pbtxt", MODEL + "valid_dataset { batch_size: 3 }")
    assert "valid  loss" in train(book)
    assert saved(book).valid_dataset.batch_size == 3
    write("book.txt", VERSE)
    assert "it takes 70 to validate" in train(book)


STREAM = 'data_config {{ layer_name: "{}" data_type: TEXT file_pattern: "book.txt" {} }}\n'


def config_with(fields):
    return "# Data\n" + STREAM.format("input", fields) + STREAM.format("output", fields)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "'data.txt' is empty, but 7 characters are needed"),
        ("abcdef", "has 6 characters, but 7 characters are needed"),
        ("Это не тот алфавит. ".encode("cp1251") * 20, "data.txt is not text in UTF-8, UTF-16 or Windows-1252"),
        (b"good\ntext\ncaf\x81 and more", "data.txt is not text in UTF-8, UTF-16 or Windows-1252"),
        (config_with("text_start: 0.995"), "has 800 characters, but 1,400 characters are needed"),
        (config_with("text_start: 0.5 text_end: 0.5"), "they must rise"),
        (config_with("stride: 0"), "stride is 0"),
        (config_with("is_sequence: true"), "remove is_sequence"),
        (config_with("strid: 2"), "has no field 'strid'"),
    ],
)
def test_bad_texts_are_explained(book, content, message):
    write("data.txt", content)
    assert message in train(book, "data.txt", status=1)


@pytest.mark.parametrize("text", ["How to write one:\n" + config_with(""), "# Notes\nbatch_size: How many at once\n"])
def test_a_text_may_quote_a_data_config(book, text):
    write("notes.txt", text)
    train(book, "notes.txt")
    assert "H" in saved(book).layer[0].class_name


def test_sampling_explains_what_it_lacks(book):
    assert "Train it first" in sample(book, status=1)
    train(book)
    assert "alphabet: 'x' (U+0078), '\\t' (U+0009); leave" in sample(book, "--prompt", "axa\tx", status=1)
    assert "holds only weights" in sample(book, model=book.newest(), status=1)
    for flag in ("--temperature=-1", "--temperature=nan", "--seed=-1", "--length=0"):
        with pytest.raises(SystemExit):
            sample(book, flag)


def test_features_and_profiles_take_texts_and_indices(book, device_name):
    train(book)
    write(
        "features.pbtxt", f'output_file: "f.h5" feature {{ layer: "output" }} input {{ {STREAM.format("input", "")} }}'
    )
    book.extract("--weights", "runs", device=device_name)
    codes = np.array([ALPHABET.index(character) for character in VERSE * 100])[:798].reshape(-1, FRAMES)
    np.testing.assert_allclose(read("f.h5")["output"], chances(book, codes).reshape(133, -1), atol=1e-5)
    assert "6 frames of 6x1x1" in book.run("layers", "net.pbtxt", "--weights", "runs")
    assert "A step of 8 samples" in book.run("profile", "net.pbtxt", "book.txt", "--batch-size", 8, device=device_name)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((2, 5)), r"shape \(2, 5\), but layer 'input' is one_hot, and takes an \(N, 6\) array"),
        ([[0] * 6, [0, 0, 6, 0, 0, 0]], r"sample 1 \(from 0\) of the input holds 6, .* from -1 to 5"),
        (np.full((1, 6), 0.5), "holds 0.5"),
        (np.full((1, 6), np.nan), "holds nan"),
        ("aab aa", "array of indices; not 'aab aa'"),
    ],
)
def test_indices_are_checked(book, x, message):
    train(book)
    with pytest.raises(ConvnetError, match=message):
        chances(book, x)


def opened(path, middle):
    """With its first weights, which are random."""
    net = Builder("net")
    net.conv(
        "output", middle(net, net.input("input", 6, one_hot=True, image_size_t=9)), 6, 1, activation="frame_softmax"
    )
    net.write(path)
    return open_model(path, random_weights=True)


def two_in_a_row(net, x):
    first = net.recurrent("first", x, 16, "GRU", batch_normalize=True, activation="tanh", dropprob=0.5)
    net.max_pool("aside", first, 1, kernel_size_t=3)
    return net.add("sum", [first, net.recurrent("second", first, 16, num_stacks=2, stack_dropprob=0.5)])


CAUSAL = {
    f"{cell}-{stacks}": lambda net, x, cell=cell, stacks=stacks: net.recurrent("cells", x, 16, cell, num_stacks=stacks)
    for cell in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
    for stacks in (1, 3)
} | {"two in a row": two_in_a_row}


@pytest.mark.parametrize("name", CAUSAL)
def test_steps_equal_the_whole_sequence(tmp_path, rng, device, device_name, name):
    network, weights, *_ = opened(tmp_path / "net.pbtxt", CAUSAL[name])
    indices, stepper = rng.integers(-1, 6, size=9), Stepper(network, weights, device)
    powers = np.exp([stepper.advance(index) for index in indices], dtype=np.float64)
    net = convnet.load(tmp_path / "net.pbtxt", device=device_name, random_weights=True)
    whole = net.features(indices[None], "output")["output"]
    np.testing.assert_allclose(powers / powers.sum(1, keepdims=True), whole.reshape(9, 6), rtol=2e-5, equal_nan=False)


def given(edge_type, channels):
    def middle(net, x):
        net.model.edge.add(source=net.input("given", channels), dest="it", edge_type=edge_type)
        return net.recurrent("it", x, 4)

    return middle


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda net, x: net.recurrent("it", x, 4, bidirectional=True), "edge 'input:it': it is bidirectional"),
        (lambda net, x: net.conv("it", x, 4, 1, kernel_size_t=3, padding_t=1), "'input:it': its window spans"),
        (lambda net, x: net.max_pool("it", x, 1, stride_t=2), "'input:it': its window spans or skips"),
        (lambda net, x: net.fc("it", x, 4), "'input:it': an FC edge"),
        (lambda net, x: net.conv("it", x, 4, 1, shared_bias=False), "'input:it': without shared_bias"),
        (lambda net, x: net.conv("it", x, 4, 1, activation="softmax"), "layer 'it': its SOFTMAX spans"),
        (lambda net, x: net.add("it", [x, net.input("more", 6, image_size_t=9)]), "layer 'more' needs data"),
        (given("LENGTHS", 1), "'given:it': it is the model's own LENGTHS"),
        (given("INITIAL_CELL", 4), "'given:it': it is the model's own INITIAL_CELL"),
    ],
)
def test_what_cannot_step_is_refused_by_name(tmp_path, cpu, middle, message):
    network, weights, *_ = opened(tmp_path / "net.pbtxt", middle)
    with pytest.raises(ConvnetError, match=message):
        Stepper(network, weights, cpu)


def test_the_originals_class_takes_indices(book):
    book.run("train", "net.pbtxt", "book.txt")
    path, indices = book.newest(".pbtxt"), np.arange(2 * FRAMES).reshape(2, FRAMES) % len(ALPHABET)
    (net := convnet.ConvNet(path)).Fprop(indices)
    expected = convnet.load(path, device="cpu").predict(indices)
    np.testing.assert_allclose(net.GetState("output"), expected.reshape(2, -1), atol=1e-5, equal_nan=False)
    with pytest.raises(ConvnetError, match="array of indices"):
        net.Fprop(np.zeros((2, FRAMES * len(ALPHABET))))


def test_a_folder_is_no_pretrained_model(book):
    write("net.pbtxt", f'pretrained_model: "." {MODEL}')
    assert "error: " in book.run("train", "net.pbtxt", "book.txt", status=1)
