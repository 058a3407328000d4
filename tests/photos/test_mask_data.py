from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import ExifTags, Image
from segmentation_data import COLORS, MODEL, blocks, save, write_folder

from convnet.data.arrays import Arrays
from convnet.data.contents import contents_of
from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.data.labeled import as_data, dataset_for
from convnet.data.masks import rows as mask_rows
from convnet.data.masks.listing import find_pairs, holds_masks
from convnet.data.rows import Chunk
from convnet.data.tables.reader import DETECTED
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError
from cudamat.ops.batches import gather
from cudamat.ops.images import images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.program import Program


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")


def network_for(names=(), classes=3, size=(12, 16), **preprocessing):
    Path("net.pbtxt").write_text(MODEL)
    model = read_config(Path("net.pbtxt"), schema.Model)
    set_from(model.layer[0], {"image_size_y": size[0], "image_size_x": size[1], "preprocessing": preprocessing})
    set_from(model.layer[-1], {"num_channels": len(names) or classes, "class_name": names})
    return Network(model)


def mask_classes(data):
    return contents_of(as_data(data), "segmentation", DETECTED).names


def opened(network, path="data", **image_fields):
    config = dataset_for(network, path, is_for_training=True)
    set_from(config.data_config[0], image_fields)
    return Dataset(network, config, network.inputs + network.outputs, is_for_training=True)


def masks_of(network, path="data"):
    dataset = opened(network, path)
    return dataset.read(np.arange(dataset.rows))[1].reshape(-1, *network.last_output.shape[:2])


def paletted(mask):
    image = Image.fromarray(mask)
    image.putpalette([200, 0, 0, 0, 90, 0, 7, 7, 7] + [255] * 759)
    return image


def blurred(mask):
    return Image.fromarray(mask * np.uint8(255)).reduce(4).resize(mask.shape[::-1], Image.Resampling.BILINEAR)


INDICES, BINARY = ["0", "1", "2"], ["background", "foreground"]
ENCODINGS = {
    "gray": (INDICES, lambda mask: mask),
    "palette": (INDICES, paletted),
    "16 bits": (INDICES, lambda mask: mask.astype(np.uint16)),
    "gray as RGB": (INDICES, lambda mask: np.dstack([mask] * 3)),
    "16-bit levels": (["0", "1000", "2000"], lambda mask: mask * np.uint16(1000)),
    "gray levels": (["0", "128", "255"], lambda mask: np.uint8([0, 128, 255])[mask]),
    "colors": (["#141414", "#1e1ee6", "#e61e1e"], lambda mask: COLORS[[0, 2, 1]][mask]),
    "0 and 255": (BINARY, lambda mask: mask * np.uint8(255)),
    "1 bit": (BINARY, lambda mask: mask > 0),
    "alpha": (BINARY, lambda mask: np.dstack([mask * 0] * 3 + [mask * np.uint8(255)])),
}


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_encoding_gives_the_class_indices(rng, encoding, suffix):
    names, encode = ENCODINGS[encoding]
    masks = [blocks(rng, classes=len(names)) for _ in range(2)] + [np.ones((12, 16), np.uint8)] * (encoding != "alpha")
    write_folder("data", masks, encode, mask="masks/{}." + suffix)
    assert mask_classes("data") == names
    np.testing.assert_array_equal(masks_of(network_for(names)), masks)
    if encoding != "alpha":  # Later data may lack classes.
        write_folder("few", masks[2:], encode, mask="masks/{}." + suffix)
        np.testing.assert_array_equal(masks_of(network_for(names), "few"), masks[2:])


@pytest.mark.parametrize("classes", [2, 3])
def test_255_is_ignored_beside_indices(rng, classes):
    masks = [blocks(rng, classes=classes)]
    masks[0][:2] = 255
    write_folder("data", masks)
    assert len(mask_classes("data")) == classes
    np.testing.assert_array_equal(masks_of(network_for(classes=classes)), masks)


@pytest.mark.parametrize(("encode", "suffix"), [(lambda mask: mask * np.uint8(255), "jpg"), (blurred, "png")])
def test_blurred_binary_masks_are_restored(rng, encode, suffix):
    masks = [blocks(rng, 108, 112, 2) for _ in range(2)]
    write_folder("data", masks, encode, mask="masks/{}." + suffix)
    assert mask_classes("data") == BINARY
    assert (masks_of(network_for(BINARY, size=(108, 112))) == masks).mean() > 0.995


def test_a_gray_level_beside_blurred_masks_is_not_taken_for_a_class(rng):
    write_folder("data", [mask := blocks(rng, 108, 112, 2)] * 2, blurred)
    save("data/masks/s01.png", mask * np.uint8(90))
    with pytest.raises(ConvnetError, match=r"s00.png is black and white with blurred edges, but .*s01.png holds 90"):
        mask_classes("data")


@pytest.mark.parametrize(
    ("encode", "suffix", "message"),
    [
        (lambda mask: mask, "jpg", "s00.jpg: it is a JPEG, whose lossy"),
        (lambda mask: np.uint8([0, 128, 255])[mask], "jpg", "it is a JPEG"),
        (lambda mask: COLORS[mask], "jpg", "it is a JPEG"),
        (lambda mask: Image.fromarray(COLORS[mask]).resize((50, 49)).resize((112, 108)), "png", "blends at the edges"),
        (lambda mask: mask[:50], "png", r"s00.png is 50x112 pixels, but its image, .*s00.png, is 108x112"),
        (lambda mask: mask * np.uint8(3), "png", "s00.png holds 6, but the 3 classes of layer 'output' are 0 to 2"),
        (lambda mask: (mask > 0) * np.uint8(255), "png", "are binary, with only 0 and 255"),
        (lambda mask: mask * 0 + np.uint8(255), "png", "hold only 255"),
        (lambda mask: COLORS[mask % 2], "png", "has the color #e61e1e, which is no class"),
    ],
)
def test_bad_masks_are_refused_on_opening(rng, encode, suffix, message):
    write_folder("data", [blocks(rng, 108, 112)], encode, mask="masks/{}." + suffix)
    with pytest.raises(ConvnetError, match=message):
        opened(network_for())


@pytest.mark.parametrize(
    ("file", "text", "encode"),
    [
        ("classes.txt", "sky\nred car\nsea\n", lambda mask: mask),
        ("../classes.txt", "0 sky\n1 red car\n2 sea\n255 void\n", lambda mask: mask),
        ("classes.csv", "id,name\n2,sea\n0,sky\n1,red car\n", paletted),
        ("classes.txt", "1: sky\n2: red car\n3: sea\n", lambda mask: mask + 1),
        (
            "class_dict.csv",
            "name,r,g,b\nsky,20,20,20\nred car, 230, 30, 30\nsea,30,30,230\n",
            lambda mask: COLORS[mask],
        ),
        ("labelmap.txt", "# label\nsky:20,20,20::\nred car:230,30,30::\nsea:30,30,230::\n", paletted),
        ("label_colors.txt", "20 20 20\tsky\n230 30 30\tred car\n30 30 230 sea\n", lambda mask: COLORS[mask]),
    ],
)
def test_a_file_names_the_classes(rng, file, text, encode):
    write_folder("data", masks := [blocks(rng)], encode)
    Path("data", file).write_text(text)
    assert mask_classes("data") == ["sky", "red car", "sea"]
    np.testing.assert_array_equal(masks_of(network := network_for()), masks)
    assert network.last_output.config.class_name == ["sky", "red car", "sea"]
    np.testing.assert_array_equal(masks_of(network_for(["sea", "red car", "sky"])), 2 - np.array(masks))


@pytest.mark.parametrize("text", ["road\n", "field\nroad\n", "field 0 0 0\nroad 128 0 0\n", "0 field\n255 road\n"])
def test_named_binary_masks_ignore_nothing(rng, text):
    write_folder("data", masks := [blocks(rng, classes=2)], lambda mask: mask * np.uint8(255))
    Path("data/classes.txt").write_text(text)
    names = mask_classes("data")
    assert names[1:] == ["road"]
    np.testing.assert_array_equal(masks_of(network_for(names)), masks)


@pytest.mark.parametrize(
    ("image", "mask", "path"),
    [
        ("images/{}.jpg", "masks/{}_mask.png", "data"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "data"),
        ("train_images/x/{}_sat.jpg", "train_labels/x/{}_L.png", "data"),
        ("img/{}.jpg", "ann/{}.jpg.png", "data"),
        ("images/train/{}.jpg", "annotations/train/{}.png", "data/images/train"),
        ("{}.jpg", "{}_mask.png", "data"),
        ("train/{}.jpg", "train_masks/{}_mask.gif", "data"),
        ("val/{}.png", "val_labels/{}_L.png", "data/val"),
        ("train/{}.png", "trainannot/{}.png", "data/train"),
        ("PNGImages/{}.png", "PedMasks/{}_mask.png", "data"),
        ("{0}/{0}.jpg", "{0}/mask_{0}.png", "data"),
    ],
)
def test_folders_are_paired_by_name(rng, image, mask, path):
    write_folder("data", [blocks(rng)] * 3, image=image, mask=mask)
    assert holds_masks(path)
    for found, pattern in zip(find_pairs(path)[1:], (image, mask), strict=True):
        assert [Path(own).resolve() for own in found] == [
            Path("data", pattern.format(f"s0{n}")).resolve() for n in "012"
        ]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,mask\n", "images/{0}.png,masks/{0}.png\n"),
        ("id,mask_path,image_path\n", "7,masks/{0}.png,images/{0}.png\n"),
        ("", "images/{0}.png masks/{0}.png\n"),
        ("", "masks/{0}.png\timages/{0}.png\n"),
    ],
)
def test_a_table_lists_the_pairs(rng, header, row):
    write_folder("data", masks := [blocks(rng) for _ in range(3)])
    Path("data/train.csv").write_text(header + row.format("s02") + row.format("s00"))
    assert holds_masks("data/train.csv")
    np.testing.assert_array_equal(masks_of(network_for(), "data/train.csv"), masks[::-2])


@pytest.mark.parametrize("kinds", [["labelIds"], ["labelTrainIds", "labelIds"]])
def test_of_cityscapes_files_the_labels_are_used(rng, kinds):
    for kind in (*kinds, "color", "instanceIds"):
        image, mask = "leftImg8bit/val/ulm/{}_leftImg8bit.png", f"gtFine/val/ulm/{{}}_gtFine_{kind}.png"
        write_folder("data", [blocks(rng)], image=image, mask=mask)
    assert holds_masks("data/leftImg8bit/val")
    assert [Path(mask).name for mask in find_pairs("data/leftImg8bit/val").masks] == [f"s00_gtFine_{kinds[0]}.png"]


def test_other_data_holds_no_masks(rng):
    for name in ("faces/mask/a.png", "faces/no_mask/a.png", "kinds/photos/a.png", "kinds/labels/b.png"):
        save(name, blocks(rng))
    Path("labels.csv").write_text("image,label\nfaces/mask/a.png,mask\n")
    assert not any(map(holds_masks, ("faces", "kinds", "labels.csv", "missing", "faces/mask/a.png")))


def test_files_without_a_partner_and_whole_data_sets_are_refused(rng):
    write_folder("data", [blocks(rng)] * 3)
    Path("data/masks/s01.png").rename("data/masks/other.png")
    with pytest.raises(ConvnetError, match=r"images/s01.png has no mask of its own in data/masks"):
        mask_classes("data")
    Path("data/images/s01.png").unlink()
    with pytest.raises(ConvnetError, match=r"other.png has no image"):
        mask_classes("data")
    for split in ("train", "val"):
        write_folder("all", [blocks(rng)], image=f"images/{split}/{{}}.png", mask=f"masks/{split}/{{}}.png")
    with pytest.raises(ConvnetError, match="several parts of a data set; name one, such as all/images/train"):
        mask_classes("all")


@pytest.mark.parametrize("mask_is", ["upright", "tagged", "as stored"])
def test_exif_orientation(rng, mask_is):
    mask, exif = blocks(rng), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save("data/images/a.jpg", np.rot90(COLORS[mask]), exif=exif)
    save(
        "data/masks/a.png", mask if mask_is == "upright" else np.rot90(mask), exif=exif if mask_is == "tagged" else b""
    )
    np.testing.assert_array_equal(masks_of(network_for())[0], mask)


def batches_of(device, dataset, steps):
    """Returns the nearest class of each pixel of the images, and the masks."""
    network, feed = dataset.network, Feed(device, dataset)
    layers, found = network.inputs + network.outputs, []
    outs = [images(device, (feed.batch_size, 1, 1, layer.row.size), FLOAT32) for layer in layers]
    sources = [feed.source(layer)._replace(mean=None, std=None) for layer in layers]
    program = Program(
        [launch for source, out in zip(sources, outs, strict=True) for launch in gather(source, out)], outs
    )
    for step in range(steps):
        feed.seek(step)
        feed.run(program, 1)
        found.append([out.download().reshape(feed.batch_size, -1, layers[1].row.size) for out in outs])
    feed.close()
    pixels, masks = map(np.concatenate, zip(*found, strict=True))
    return np.square(pixels[:, None] - COLORS[..., None]).sum(2).argmin(1), masks[:, 0], feed


@pytest.mark.parametrize("fit", ["CROP", "STRETCH", "LETTERBOX", "random", "random, not kept"])
def test_masks_get_their_images_crops_and_flips(device, rng, monkeypatch, fit):
    if fit.endswith("not kept"):
        monkeypatch.setattr(mask_rows, "MAX_KEPT_BYTES", 0)
    write_folder("data", [blocks(rng, *rng.integers(20, 90, 2)) for _ in range(6)])
    is_random = fit.startswith("random")
    network = network_for(fit="CROP" if is_random else fit, interpolation="NEAREST")
    shown, masks, feed = batches_of(device, opened(network, can_flip=True, random_resized_crop=is_random), 6)
    assert feed.is_resident != is_random
    assert (masks == 255).any() == (fit == "LETTERBOX")
    np.testing.assert_array_equal(shown[masks != 255], masks[masks != 255])
    assert len(np.unique(masks, axis=0)) > (12 if is_random else 6)


def test_masks_follow_a_jpeg_that_is_decoded_at_a_reduced_size(device, rng):
    write_folder("data", [blocks(rng, 603, 811) for _ in range(2)], image="images/{}.jpg")
    dataset = opened(network_for(size=(48, 48)), random_resized_crop=True, min_crop_area=0.3)
    shown, masks, _ = batches_of(device, dataset, 3)
    assert (shown == masks).mean() > 0.99


def test_a_rank_reads_its_part_of_a_chunk_with_the_same_crops(rng):
    write_folder("data", [blocks(rng, 30, 40) for _ in range(4)])
    dataset, part = opened(network_for(), random_resized_crop=True), np.array([1, 3])
    np.testing.assert_array_equal(dataset.read(part, Chunk(5, part))[1], dataset.read(np.arange(4), Chunk(5))[1][part])


def stored(network, masks, **image_fields):
    with h5py.File("data.h5", "w") as file:
        file.update(input=COLORS[np.nan_to_num(masks).astype(int) % 3].transpose(0, 3, 1, 2), output=masks)
    size = {"image_size_y": masks.shape[1], "image_size_x": masks.shape[2], "file_pattern": "data.h5"}
    streams = [{"layer_name": name, "dataset_name": name, **size} for name in ("input", "output")]
    config = schema.DatasetConfig(data_config=[streams[0] | image_fields, streams[1]], batch_size=2)
    return Dataset(network, config, network.inputs + network.outputs)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_hdf5_masks_follow_shifts_and_flips(device, rng, dtype):
    masks = np.array([blocks(rng, 15, 20) for _ in range(2)], dtype)
    shown, found, _ = batches_of(device, stored(network_for(), masks, can_flip=True, can_translate=True), 5)
    np.testing.assert_array_equal(shown, found)
    assert len(np.unique(found, axis=0)) > 4


def test_hdf5_masks_of_0_and_255_are_binary(rng):
    masks = np.array([blocks(rng, classes=2) for _ in range(2)])
    found = stored(network_for(classes=2), masks * np.uint8(255)).read(np.arange(2))[1]
    np.testing.assert_array_equal(found, masks.reshape(2, -1))


@pytest.mark.parametrize("value", [3, -1, 0.5, np.nan])
def test_a_bad_value_in_hdf5_is_found_on_opening(rng, value):
    masks = np.array([blocks(rng) for _ in range(3)], np.float32)
    masks[2, 5, 5] = value
    with pytest.raises(ConvnetError, match=rf"row 2 \(from 0\) of 'output' in data.h5 holds {value}"):
        stored(network_for(), masks)


def test_padding_is_refused(rng):
    with pytest.raises(ConvnetError, match="crop_padding would give"):
        stored(network_for(), np.array([blocks(rng)] * 2), can_translate=True, crop_padding=2)


@pytest.mark.parametrize("form", ["bytes", "floats", "files"])
def test_a_program_s_masks_follow_its_images(device, rng, form):
    masks = np.array([blocks(rng, *(12, 16) if form == "floats" else (30, 28)) for _ in range(4)], np.int64)
    network, arrays = network_for(interpolation="NEAREST"), Arrays(COLORS[masks], masks)
    if form == "floats":
        arrays = Arrays(COLORS[masks].transpose(0, 3, 1, 2).astype(np.float32), masks[:, None])
    elif form == "files":
        write_folder("data", masks.astype(np.uint8))
        arrays = Arrays(*find_pairs("data")[1:])
    assert mask_classes(arrays) == INDICES
    config = dataset_for(network, arrays, is_for_training=True)
    set_from(config, {"hold_out": 0.25})
    set_from(config.data_config[0], {"can_flip": True, "random_resized_crop": form != "floats"})
    shown, found, _ = batches_of(device, Dataset(network, config, network.inputs + network.outputs), 3)
    np.testing.assert_array_equal(shown, found)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.full((1, 12, 16), -100), r"mask 0 \(from 0\) of the data holds -100"),
        (np.zeros((1, 3, 12, 16)), "not one-hot"),
        (np.ones((1, 6, 8), int), r"is 6x8 pixels, but its image, image 0 \(from 0\) of the data, is 12x16"),
    ],
)
def test_a_program_s_bad_masks_are_refused(masks, message):
    network, arrays = network_for(), Arrays(np.zeros((1, 12, 16, 3), np.uint8), masks)
    with pytest.raises(ConvnetError, match=message):
        Dataset(network, dataset_for(network, arrays, is_for_training=True), network.inputs + network.outputs)


def read_after_training(network, trained, later, names=("", "")):
    """Returns the classes of `later` values, once the network has been opened for training on the `trained` ones."""
    for folder, values, text in zip(("first", "later"), (trained, later), names, strict=True):
        save(f"{folder}/images/a.png", np.zeros((12, 16, 3), np.uint8))
        save(f"{folder}/masks/a.png", np.uint8(values)[np.arange(16) % len(values)][None].repeat(12, 0))
        if text:
            Path(folder, "classes.txt").write_text(text.replace(";", "\n"))
    opened(network, "first")
    dataset = Dataset(network, dataset_for(network, "later", False), network.inputs + network.outputs)
    return dataset.read(np.arange(1))[1][0, : len(later)].tolist()


RED, BLACK, GREEN = (200, 0, 0), (0, 0, 0), (0, 90, 0)


@pytest.mark.parametrize(
    ("classes", "trained", "later", "names", "expected"),
    [
        ("ab", [0, 1, 255], [0, 255], ("", "0 a;1 b;255 ignored"), [0, 255]),
        ("ab", [0, 1], [0, 255], ("a;b", "0 a;1 b;255 ignored"), [0, 255]),
        ("ab", [0, 1], [0, 255], ("a;b", "0 b;1 a;255 ignored"), [1, 255]),
        ("ab", [0, 1], [0, 255], ("", "0 a;255 b"), [0, 1]),
        ("ab", [0, 255], [0, 255], ("", ""), [0, 1]),
        ("ab", [0, 255], [255], ("b", "b"), [1]),
        ("ab", [0, 255], [0, 1, 255], ("", ""), [0, 1, 255]),
        (BINARY[::-1], [0, 255], [0, 255], ("", ""), [1, 0]),
        (["0", "128"], [0, 128, 255], [0, 255], ("0 0;128 128", "0 0;128 128;255 ignored"), [0, 255]),
        ("abc", [0, 1, 2], [0, 255], ("", ""), [0, 255]),
        ("abc", [0, 128, 255], [0, 255], ("", ""), [0, 2]),
        ("abc", [1, 3], [1, 2], ("1 a;2 b;3 c", ""), [0, 1]),
        ("abc", [1, 2, 3], [0, 1], ("1 a;2 b;3 c", "a;b;c"), [0, 1]),
        ("abc", [1, 2, 3], [1, 2], ("1 a;2 b;3 c", "a;b;c"), [1, 2]),
        ("abc", [0, 1, 2], [0, 1], ("c;b;a", ""), [2, 1]),
        ("abc", [0, 1, 2], [0, 1], ("a;b;c", "a;c"), [0, 2]),
        ("abc", [0, 1, 2], [0, 1, 2], ("a;b;c", "x;b;c"), [0, 1, 2]),
        ("abc", [RED, BLACK], [GREEN, BLACK], ("a 200 0 0;b 0 90 0;c 0 0 0", ""), [1, 2]),
        ("abc", [0, 1, 2], [0, 255], ("a 200 0 0;b 0 90 0;c 0 0 0",) * 2, [0, 255]),
    ],
)
def test_later_masks_are_read_as_the_training_masks_were(classes, trained, later, names, expected):
    assert read_after_training(network_for(list(classes)), trained, later, names) == expected


@pytest.mark.parametrize(
    ("trained", "later", "names", "message"),
    [
        ([1, 2, 3], [0, 1, 2], ("1 a;2 b;3 c", ""), "holds 0, but the 3 classes of layer 'output' are 1 to 3"),
        ([0, 1, 2], [0, 1, 2], ("a;b;c", "a;c;d"), "holds 2, but the 3 classes .* have other names"),
    ],
)
def test_later_masks_that_are_numbered_otherwise_are_refused(trained, later, names, message):
    with pytest.raises(ConvnetError, match=message):
        read_after_training(network_for(list("abc")), trained, later, names)


@pytest.mark.parametrize(
    ("classes", "trained", "names"),
    [
        ("ab", [0, 1, 255], ("", "")),
        ("ab", [0, 1], ("a;b", "a;b")),
        ("ab", [0, 1], ("a;b", "b;a")),
        ("ab", [0, 1], ("", "0 field;255 road")),
        (["0", "128"], [0, 128, 255], ("0 0;128 128", "")),
    ],
)
def test_a_later_255_that_may_be_the_foreground_is_refused(classes, trained, names):
    with pytest.raises(ConvnetError, match=r"later/masks/a.png holds 255, which may mark the foreground"):
        read_after_training(network_for(list(classes)), trained, [0, 255], names)


def test_foregrounds_of_both_1_and_255_are_refused_in_each_form(rng):
    masks = np.array([blocks(rng, classes=2), blocks(rng, classes=2) * 255])
    write_folder("data", masks)
    network, arrays = network_for(classes=2), Arrays(COLORS[masks % 3], masks)
    for name, opening in {
        r"s01\.png": lambda: opened(network),
        "row 1 ": lambda: stored(network, masks),
        "mask 1 ": lambda: Dataset(network, dataset_for(network, arrays, True), network.inputs + network.outputs),
    }.items():
        with pytest.raises(ConvnetError, match=f"{name}.*holds 255, which may mark the foreground"):
            opening()
    Path("data/classes.txt").write_text("0 field\n1 road\n255 ignored\n")
    np.testing.assert_array_equal(masks_of(network_for(mask_classes("data"))), masks)
    masks[1, 0, 0] = 1
    np.testing.assert_array_equal(stored(network, masks).read(np.arange(2))[1], masks.reshape(2, -1))


def test_a_model_may_state_its_mask_values():
    set_from((model := network_for().model).layer[-1], {"mask_value": ["2", "1", "3"]})
    assert read_after_training(Network(model), [1, 2, 3], [1, 2]) == [1, 0]
    for bad in (["1", "2"], ["1", "1", "2"], ["1", "2", "red"]):
        set_from(model.layer[-1], {"mask_value": bad})
        with pytest.raises(ConvnetError, match="a distinct value for each class"):
            Network(model)


def test_masks_with_palettes_of_their_own_are_refused(rng):
    masks = [blocks(rng), blocks(rng, classes=2) * np.uint8(2), blocks(rng, classes=2)]
    write_folder("data", masks, lambda mask: Image.fromarray(COLORS[mask]).quantize())
    with pytest.raises(ConvnetError, match=r"has the index \d in the palette of .*s00.png, but \d in that of"):
        mask_classes("data")
