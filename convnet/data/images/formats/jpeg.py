"""Decodes a JPEG file, and checks that none of its data is missing.

libjpeg fills in what is missing and only warns, and Pillow drops its warnings. So Pillow's decoder is given one run of
coded data at a time, without the marker that ends the run. If the run is whole, the decoder has finished with it by
then; otherwise it waits for more. The check needs no second pass over the data. The layout is that of ITU-T T.81.
"""

import io
import re
import struct
from typing import IO

from PIL import Image, JpegImagePlugin

from convnet.data.images.formats.refusals import check_density, incomplete, unsupported

MARKER = re.compile(rb"\xff[^\x00\xff]")
DHT, RST0, SOI, EOI, SOS, DRI = 0xC4, 0xD0, 0xD8, 0xD9, 0xDA, 0xDD
END = bytes([0xFF, EOI])
PROGRESSIVE, LOSSLESS = 0xC2, 0xC3
CHECKED_FRAMES = (0xC0, 0xC1, PROGRESSIVE, LOSSLESS)
# The arithmetic decoder cannot wait for data, so only the end marker shows that these frames are complete.
ARITHMETIC_FRAMES = (0xC9, 0xCA)
UNSUPPORTED_FRAMES = (0xC5, 0xC6, 0xC7, 0xCB, 0xCD, 0xCE, 0xCF, 0xF7)  # The last is JPEG-LS.
ALL_COEFFICIENTS = 2**64 - 1
# The decoder reads up to 8 bytes ahead, so a run is followed by padding. Bits that are all ones are no valid code.
READ_AHEAD, PADDING, OTHER_PADDING = 8, b"\xff\x00" * 8 + b"\x7f", bytes(range(0x51, 0xF1, 16))
HOLE = bytes(64)  # An interrupted download or copy leaves zeros.
MAX_FINAL_ZEROS = 2  # With most tables, the last two blocks are zero bits if their color is flat.
MIN_CHECKED_INTERVAL = 16  # Restart intervals of fewer MCUs are only counted, as checking each would be slow.


def open_jpeg(file: IO[bytes]) -> Image.Image:
    """Reads the header, and leaves the pixels undecoded."""
    try:
        return JpegImagePlugin.JpegImageFile(file)
    except SyntaxError as error:
        if "cannot handle" in str(error):
            raise unsupported(f"a kind of JPEG ({error})") from None
        file.seek(0)
        if file.read(4)[3:] in (b"\xf7", b"\xe8"):
            raise unsupported("a JPEG-LS file") from None
        raise


def load_jpeg(image: Image.Image, data: bytes) -> Image.Image:
    """Returns the pixels of the opened `image`, at the size that its `draft` has set. `data` is the whole file."""
    data = data.rstrip(b"\xff")  # This removes half of an end marker.
    reader = _Reader(image, data, PADDING if data.endswith(END) else OTHER_PADDING)
    pixels = reader.read()
    # Without an end marker, a file is complete only if no pixel comes from the padding or from trailing zeros.
    if reader.lacks_end:
        kept = data if reader.may_code_zeros() else data[: len(data.rstrip(b"\0")) + MAX_FINAL_ZEROS]
        if _Reader(image, kept, PADDING).read().tobytes() != pixels.tobytes():
            raise incomplete()
    return pixels


class _Reader:
    def __init__(self, image: Image.Image, data: bytes, padding: bytes) -> None:
        self._image, self._data, self._padding = image, data, padding
        self._pixels = Image.new(image.mode, image.size, None)
        self._decoder = Image._getdecoder(image.mode, "jpeg", image.tile[0][3], image.decoderconfig)
        self._decoder.setimage(self._pixels.im, (0, 0, *image.size))
        self._fed, self._unread, self._is_done = 0, b"", False
        self._frame, self._kind, self._restart_interval = b"", 0, 0
        self._tables: list[bytes] = []
        self._missing: dict[int, int] = {}  # for each component, a bit for each coefficient that scans still owe
        self.lacks_end = False

    def read(self) -> Image.Image:
        data, position = self._data, 0
        while not self._frame or any(self._missing.values()):
            marker = MARKER.search(data, position)
            if not marker or (code := marker[0][1]) == EOI:
                raise incomplete()
            start = position = marker.end()
            if RST0 <= code <= SOI:
                continue
            position += int.from_bytes(data[start : start + 2])
            if position > len(data):
                raise incomplete()
            segment = data[start + 2 : position]
            if code in ARITHMETIC_FRAMES:
                height, width = struct.unpack_from(">HH", segment, 1)
                check_density(width, height, len(data))
                if data.find(END, position) < 0:
                    raise incomplete()
                self._feed(data)
                break
            if code in UNSUPPORTED_FRAMES:
                raise unsupported("a hierarchical or otherwise rare kind of JPEG")
            if code in CHECKED_FRAMES:
                self._frame, self._kind = segment, code
                self._missing = dict.fromkeys(segment[6::3], ALL_COEFFICIENTS)
            elif code == DRI:
                self._restart_interval = int.from_bytes(segment)
            elif code == DHT:
                self._tables.append(segment)
            elif code == SOS:
                position = self._read_scan(segment, position)
        self._feed(END)
        if not self._is_done:
            raise incomplete()
        return self._pixels

    def _read_scan(self, header: bytes, position: int) -> int:
        """Feeds the scan whose coded data starts at `position`, and returns where it ends."""
        components, (first, last, precision) = header[1:-3:2], header[-3:]
        coefficients = (2 << last) - (1 << first) if self._kind == PROGRESSIVE else ALL_COEFFICIENTS
        if not (self._kind == PROGRESSIVE and precision & 15):
            for component in components:
                self._missing[component] = self._missing.get(component, 0) & ~coefficients
        markers = MARKER.finditer(self._data, position)
        for number in range(self._count_restarts(components)):
            marker = next(markers, None)
            if not marker or marker[0][1] != RST0 + number % 8:
                raise incomplete()
            if self._restart_interval >= MIN_CHECKED_INTERVAL:
                self._read_run(position, marker.start())
            position = marker.end()
        marker = next(markers, None)
        end, self.lacks_end = marker.start() if marker else len(self._data), not marker
        self._read_run(position, end)
        return end

    def _count_restarts(self, components: bytes) -> int:
        if not self._restart_interval:
            return 0
        height, width = struct.unpack_from(">HH", self._frame, 1)
        sampling = {name: divmod(both, 16) for name, both in zip(self._frame[6::3], self._frame[7::3], strict=True)}
        max_x, max_y = map(max, zip(*sampling.values(), strict=True))
        x, y = sampling[components[0]] if len(components) == 1 else (1, 1)
        side = 1 if self._kind == LOSSLESS else 8  # the side of a block
        units = -(-width * x // (side * max_x)) * -(-height * y // (side * max_y))
        return (units - 1) // self._restart_interval

    def _read_run(self, start: int, end: int) -> None:
        """Feeds a run of coded data, and checks that it holds all of its blocks."""
        if self._data[end - 1] == 0xFF:  # Such bytes fill the space before a marker, and would make one of the padding.
            end = start + len(self._data[start:end].rstrip(b"\xff"))
        hole = self._data.find(HOLE, start, end)
        # Zeros are harmless after the last block. Before it, they must be flat blocks that leave no data over.
        is_inside = hole >= 0 and not self._is_finished_at(hole + 2 * READ_AHEAD)
        if is_inside and (not self.may_code_zeros() or self._is_finished_at(end - READ_AHEAD)):
            raise incomplete()
        if not self._is_finished_at(end, self._padding):
            raise incomplete()

    def may_code_zeros(self) -> bool:
        """Returns whether blocks can consist of zero bits: in each AC table, the first code must end the block."""
        if self._kind == PROGRESSIVE:
            return True
        tables = io.BytesIO(b"".join(self._tables))
        while head := tables.read(17):
            symbols = tables.read(sum(head[1:]))
            if head[0] >> 4 and symbols[0]:
                return False
        return bool(self._tables)  # A Motion JPEG frame has no tables, and uses the standard ones.

    def _is_finished_at(self, end: int, padding: bytes = b"") -> bool:
        """Feeds the file up to `end` and then the padding, and returns whether the decoder has finished its run.

        Within a run, the decoder takes several bytes at a time. After it, it skips each byte in search of a marker.
        """
        data, self._fed = self._data[self._fed : end] + padding, end
        self._feed(data[:-1])
        took_all = not self._unread
        self._feed(data[-1:])
        return self._is_done or (took_all and not self._unread)

    def _feed(self, data: bytes) -> None:
        if self._is_done:
            return
        data = self._unread + data
        taken, error = self._decoder.decode(data)
        if taken < 0 and error < 0:
            raise OSError("its JPEG data is invalid")
        self._is_done, self._unread = taken < 0, data[taken:]
