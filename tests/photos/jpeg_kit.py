"""Writes JPEG files of every baseline layout, damages them, and decodes them on both paths."""

import contextlib
import io
import struct
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import fft

from convnet.data.device.rows import DeviceRows
from convnet.data.images.decoders import Decoders
from convnet.data.images.device_jpeg.decoders import DeviceDecoders
from convnet.data.images.transform import ImageTransform
from cudamat.runtime.async_uploads import QueuedWork
from cudamat.runtime.dtypes import UINT8

ZIGZAG = sorted(range(64), key=lambda i: (i // 8 + i % 8, i // 8 if (i // 8 + i % 8) % 2 else i % 8))
GRAY = ((1, 1),)
# The blocks of each component in an MCU, across and down.
SAMPLINGS = [
    GRAY,
    ((2, 2),),
    *(((x, y), (1, 1), (1, 1)) for x, y in ((1, 1), (2, 1), (2, 2), (1, 2), (4, 1), (1, 4), (4, 2), (2, 4))),
    ((2, 2), (2, 1), (1, 2)),
    ((1, 2), (1, 2), (1, 2)),
    ((1, 1), (2, 2), (1, 1)),
    ((4, 1), (2, 1), (1, 1)),
]


def scene(rng, height, width):
    """Returns RGB pixels with smooth areas, edges, saturated colors and some noise."""
    coarse = Image.fromarray(rng.integers(256, size=(height // 24 + 2, width // 24 + 2, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), np.int16).copy()
    for _ in range(4):
        top, left = rng.integers(height), rng.integers(width)
        pixels[top : top + height // 4 + 1, left : left + width // 4 + 1] = rng.choice([0, 255], 3)
    noise = rng.choice([0, 4, 40])
    return (pixels + rng.integers(-noise, noise + 1, pixels.shape, np.int16)).clip(0, 255).astype(np.uint8)


def by_pillow(pixels, orientation=None, **options):
    if orientation is not None:
        options["exif"] = exif = Image.Exif()
        exif[274] = orientation
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        file := io.BytesIO(), "JPEG", **options
    )
    return file.getvalue()


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def with_segments(file, *segments):
    return file[:2] + b"".join(segments) + file[2:]


def exif(*entries, order=">", values=b""):
    """Returns an EXIF segment. An entry is a tag, a type, a count and a 16-bit value or 32-bit offset."""
    table = b"".join(
        struct.pack(f"{order}HHI{'H2x' if kind == 3 else 'I'}", tag, kind, *rest) for tag, kind, *rest in entries
    )
    head = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    return segment(0xE1, b"Exif\0\0" + head + table + bytes(4) + values)


def encoded(rng, pixels, sampling, restart_interval=0, step=8, gain=1):
    """Encodes the bands of `pixels` as components, with random Huffman codes and quantizers of about `step`.

    The file states quantizers that are `gain` times those that were used.
    """
    height, width, _ = pixels.shape
    factors = GRAY if len(sampling) == 1 else sampling
    max_x, max_y = np.max(factors, axis=0)
    across, down = -(-width // (8 * max_x)), -(-height // (8 * max_y))
    padded = np.pad(pixels - 128.0, ((0, 8 * max_y * down - height), (0, 8 * max_x * across - width), (0, 0)), "edge")
    quantizers, planes = rng.integers(1, 2 * step, (len(factors), 64)), []
    for c, (x, y) in enumerate(factors):
        blocks = padded[:: max_y // y, :: max_x // x, c].reshape(down, y, 8, across, x, 8).transpose(0, 3, 1, 4, 2, 5)
        spectra = fft.dctn(blocks, axes=(4, 5), norm="ortho").reshape(down * across, x * y, 64)[..., ZIGZAG]
        planes.append(np.rint(spectra / quantizers[c]).astype(int))
    length = restart_interval or across * down
    intervals = [
        [*_symbols(planes, range(at, min(at + length, across * down)))] for at in range(0, across * down, length)
    ]
    codes, tables = {}, b""
    for table in sorted({table for symbols in intervals for table, _, _ in symbols}):
        used = [symbol for symbols in intervals for own, symbol, _ in symbols if own == table]
        codes[table], definition = _huffman_code(rng, used)
        tables += bytes([table]) + definition
    data = b""
    for number, symbols in enumerate(intervals):
        bits = "".join(codes[table][symbol] + value for table, symbol, value in symbols)
        bits += "1" * (-len(bits) % 8)
        data += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
        data += bytes([0xFF, 0xD0 + number % 8 if number + 1 < len(intervals) else 0xD9])
    stated, is_wide = quantizers * gain, quantizers.max() * gain > 255
    frame = b"".join(bytes([c + 1, x << 4 | y, c]) for c, (x, y) in enumerate(sampling))
    scan = b"".join(bytes([c + 1, 0x11 * c]) for c in range(len(sampling)))
    return b"".join(
        [
            b"\xff\xd8",
            *(
                segment(0xDB, bytes([is_wide * 16 + c]) + own.astype(">u2" if is_wide else "u1").tobytes())
                for c, own in enumerate(stated)
            ),
            segment(0xC1, struct.pack(">BHHB", 8, height, width, len(sampling)) + frame),
            segment(0xC4, tables),
            segment(0xDD, struct.pack(">H", restart_interval)),
            segment(0xDA, bytes([len(sampling)]) + scan + b"\0\x3f\0"),
            data,
        ]
    )


def _symbols(planes, mcus):
    """Yields the table, the symbol and the value's bits for each code of a restart interval."""

    def coded(table, run, value):
        size = abs(value).bit_length()
        return table, run << 4 | size, f"{value if value > 0 else value + 2**size - 1:0{size}b}" if size else ""

    previous = [0] * len(planes)
    for mcu in mcus:
        for c, plane in enumerate(planes):
            for block in plane[mcu].tolist():
                yield coded(c, 0, block[0] - previous[c])
                previous[c], last = block[0], 0
                for position in filter(block.__getitem__, range(1, 64)):
                    yield from [coded(16 + c, 15, 0)] * ((position - last - 1) // 16)
                    yield coded(16 + c, (position - last - 1) % 16, block[position])
                    last = position
                if last < 63:
                    yield coded(16 + c, 0, 0)


def _huffman_code(rng, used):
    """Returns a valid but wasteful code for the symbols, with lengths of up to 16, and its definition."""
    symbols, counts = np.unique(used, return_counts=True)
    lengths = np.ceil(np.log2(1.1 * len(used) / counts)).astype(int) + (rng.random(len(symbols)) < 0.1)
    lengths[counts == 1] += rng.integers(8, size=np.sum(counts == 1))
    codes, start = {}, 0
    for length, symbol in (ordered := sorted(zip(lengths.clip(1, 16).tolist(), symbols.tolist(), strict=True))):
        codes[symbol], start = f"{start >> (16 - length):0{length}b}", start + (1 << (16 - length))
    return codes, bytes(np.bincount(lengths.clip(1, 16), minlength=17)[1:].tolist() + [symbol for _, symbol in ordered])


def random_file(rng, max_side):
    """Returns a valid file of a random size, quality, sampling, restart interval and orientation."""
    pixels = scene(
        rng, *(int(max_side ** rng.uniform(0, 1) if rng.random() < 0.2 else rng.integers(1, max_side)) for _ in "yx")
    )
    interval, orientation = rng.choice([0, 0, 0, 1, 2, 7, 40]), int(rng.integers(1, 9))
    if pixels.size < 3 * 100**2 and rng.random() < 0.6:
        file = encoded(rng, pixels, SAMPLINGS[rng.integers(len(SAMPLINGS))], interval, rng.choice([1, 8, 60]))
    else:
        options = {"quality": int(rng.integers(1, 101)), "subsampling": int(rng.integers(3))}
        # Pillow's buffer for an optimized file is too small for noise at the best qualities.
        options |= {"optimize": options["quality"] < 80 and rng.random() < 0.5, "restart_marker_blocks": int(interval)}
        file = by_pillow(pixels[..., 0] if rng.random() < 0.15 else pixels, **options)
    return with_segments(file, exif((0x112, 3, 1, orientation), order=rng.choice([*"<>"])))


def random_transform(rng):
    size = tuple(rng.integers(1, rng.choice([5, 12, 70]), 2).tolist())
    fit, min_area = rng.choice(["CROP", "CROP", "STRETCH", "LETTERBOX"]), rng.choice([0, 0, 0, 0.08, 0.6])
    box = size if fit == "LETTERBOX" else tuple(side + int(rng.integers(side // 3 + 2)) for side in size)
    names = str(fit), str(rng.choice(["BILINEAR", "BICUBIC", "LANCZOS"])), str(rng.choice(["RGB", "RGB", "BGR", "L"]))
    ten_crop = bool(not min_area and rng.random() < 0.3)
    return ImageTransform(size, box, *names, float(min_area), ten_crop, crop_rounds_down=rng.random() < 0.5)


def mutated_files(seed, count):
    """Yields valid files that have been damaged in their headers, their tables, their coded data or their length."""
    rng = np.random.default_rng(seed)
    rich = (
        segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0"),
        exif(
            (0x10F, 2, 6, 62), (0x112, 3, 1, 6), (0x11A, 5, 1, 68), (0x128, 3, 1, 2), values=b"Maker\0\0\0\0H\0\0\0\1"
        ),
        segment(0xE1, b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="3"/>'),
        segment(0xE2, b"ICC_PROFILE\0\1\1data"),
        segment(0xED, b"Photoshop 3.0\x008BIM\4\4\0\0\0\0\0\2ab8BIM\3\xed\1a\0\0\0\0"),
        segment(0xEE, b"Adobe\0d\0\0\0\0\1"),
    )
    originals = [random_file(rng, 48) for _ in range(60)]
    originals += [
        with_segments(encoded(rng, scene(rng, 9, 20), SAMPLINGS[4]), *rich[first:]) for first in (0, 1, 2) * 5
    ]
    noise = rng.integers(256, size=(150, 160, 3), dtype=np.uint8)  # These have several tiles of spans.
    large = [by_pillow(noise, quality=98, subsampling=2, restart_marker_blocks=blocks) for blocks in (0, 30)]
    for number in range(count):
        file = bytearray(originals[rng.integers(len(originals))] if number % 100 else large[number // 100 % 2])
        header = file.rindex(b"\xff\xda") + 14
        for _ in range(rng.choice([1, 1, 1, 2, 8])):
            kind, length, value = rng.integers(9), int(2 ** rng.uniform(0, 7)), int(rng.integers(256))
            at = int(rng.integers(min(header, len(file)) if rng.random() < 0.5 else len(file)))
            if kind < 3:
                file[at] ^= 1 << value % 8
            elif kind < 5:
                file[at] = (value, 0, 1, 0x7F, 0xFF)[length % 5]
            elif kind == 5:
                file[at : at + length] = bytes(length) if value % 2 else rng.bytes(length)
            elif kind == 6:
                file[at:at] = file[value : value + length] if value % 2 else bytes([0xFF, 0xC0 + value // 8])
            elif kind == 7:
                del file[at + 1 : at + 1 + length]
            else:
                file[at + 1 :] = b"\xff\xd9" * (value % 2)
        yield bytes(file)


def saved_all(files):
    names = [f"{number}.jpg" for number in range(len(files))]
    for name, file in zip(names, files, strict=True):
        Path(name).write_bytes(file)
    return names


def fallbacks_after_comparing(device, paths, transform, cache=None):
    """Asserts that the device gives the CPU's bytes and errors, and returns how many images it left to the CPU."""
    tasks = list(zip(paths, range(len(paths)), strict=True))
    with contextlib.closing(Decoders(transform, 0)) as on_cpu:
        expected, errors = on_cpu.submit(tasks).result()
    with contextlib.closing(DeviceDecoders(device, Decoders(transform, 0), len(paths), cache)) as decoders:
        poisoned = device.array(~expected, UINT8)
        rows, problems = decoders.submit(tasks, DeviceRows(poisoned, QueuedWork(device))).result()
    assert problems == errors
    wrong = (rows.buffer.download() != expected).reshape(len(paths), -1).any(axis=1)
    assert not [path for path, is_wrong in zip(paths, wrong, strict=True) if is_wrong], transform
    return decoders.fallbacks
