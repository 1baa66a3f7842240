"""The fast way through a plain JPEG: simplejpeg, which gives Pillow's pixels, and no more rows than are needed."""

import io
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

_ORIENTATION_TAG = 0x0112
_APP1, _START_OF_SCAN, _RESTART_INTERVAL = 0xE1, 0xDA, 0xDD
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = (0xC0, 0xC1), 0xC2
_FRAME = struct.Struct(">BHHB")
_LEFT_OVER = "extraneous bytes before marker 0xd9"
_START, _END = b"\xff\xd8", b"\xff\xd9"
# Colour is stored at a lower resolution and interpolated, so a row depends on the next few.
_ROWS_OF_CONTEXT = 4
# Narrower pictures come to the same size at several scales, and the decoder might pick another.
_MIN_WIDTH = 64


class Jpeg(NamedTuple):
    data: bytes
    height: int
    width: int
    orientation: int
    height_at: int | None
    """Where the file states its height. None if its decoding cannot stop early."""

    @classmethod
    def parse(cls, data: bytes, honour_orientation: bool, max_pixels: int) -> "Jpeg | None":
        """None unless this is a JPEG whose colours need no conversion by Pillow."""
        header = _scan_segments(data) if data.startswith(_START) else None
        if header is None:
            return None
        frame_at, can_stop, may_be_turned = header
        bits, height, width, channels = _FRAME.unpack_from(data, frame_at)
        if bits != 8 or channels not in (1, 3) or not 0 < height * width <= max_pixels:
            return None
        try:
            orientation = _orientation(data) if honour_orientation and may_be_turned else 1
        except (ValueError, OSError, SyntaxError):
            return None
        return cls(data, height, width, orientation, frame_at + 1 if can_stop else None)

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation in (5, 6, 7, 8) else (self.height, self.width)

    def overhang(self, shrink: int) -> tuple[int, int]:
        """A reduced decode rounds its size up. Once it is upright, that much lies above and left of the picture."""
        rows, columns = (-side % shrink for side in self.upright_size)
        return rows * (self.orientation in (3, 4, 7, 8)), columns * (self.orientation in (2, 3, 6, 7))

    def decode(self, shrink: int, rows: int | None) -> np.ndarray:
        """The stored pixels, at 1/`shrink` scale. Those below the first `rows` may be left unset."""
        height, width = -(-self.height // shrink), -(-self.width // shrink)
        pixels = np.empty((height, width, 3), np.uint8)
        data: bytes | bytearray = self.data
        # A file without its end marker is decoded whole, so that one that was cut short is noticed.
        can_stop = self.orientation == 1 and self.width >= _MIN_WIDTH and self.data.endswith(_END)
        if can_stop and self.height_at and rows is not None and rows + _ROWS_OF_CONTEXT < height:
            # Told that the picture ends here, the decoder stops, and finds data left over.
            height, data = rows + _ROWS_OF_CONTEXT, bytearray(data)
            data[self.height_at : self.height_at + 2] = (height * shrink).to_bytes(2)
        least = {} if shrink == 1 else {"min_height": height, "min_width": width}
        try:
            simplejpeg.decode_jpeg(data, "RGB", buffer=pixels.reshape(-1), **least)
        except ValueError as complaint:
            if _LEFT_OVER in str(complaint) and self.height_at:  # It comes once every row has been written.
                return pixels
            if data is self.data:
                raise
            return self.decode(shrink, None)
        return pixels


def means_lost_pixels(complaint: ValueError) -> bool:
    """Pillow says nothing in these cases, and fills the rest of the picture with grey or noise."""
    return any(sign in str(complaint).lower() for sign in ("premature end", "bad huffman code", "instead of rst"))


def _scan_segments(data: bytes) -> tuple[int, bool, bool] | None:
    """Where the frame is described, whether one unbroken scan follows, and whether metadata may name a turn."""
    at, frame_at, sequential, restarts, may_be_turned = len(_START), 0, False, False, False
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _START_OF_SCAN and frame_at:
            has_all_channels = data[at + 4] == data[frame_at + 5]
            return frame_at, sequential and has_all_channels and not restarts, may_be_turned
        if marker in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME):
            if frame_at:
                break
            frame_at, sequential = at + 4, marker != _PROGRESSIVE_FRAME
        elif marker == _RESTART_INTERVAL:
            restarts = any(data[at + 4 : end])
        elif marker == _APP1:
            may_be_turned |= any(sign in data[at:end] for sign in (b"\x01\x12", b"\x12\x01", b"tiff:Orientation"))
        at = at + 1 if marker == 0xFF else end  # Segments may be set apart by filler bytes.
    return None


def _orientation(data: bytes) -> int:
    """Only asked if there may be one, since opening a file in Pillow costs as much as resizing it."""
    with Image.open(io.BytesIO(data)) as image:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    return int(orientation) if orientation in range(2, 9) else 1
