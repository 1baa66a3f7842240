"""The fast way through a plain JPEG: simplejpeg, which gives Pillow's pixels, and no more rows than are needed."""

import io
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

_ORIENTATION_TAG = 0x0112
_APP1, _START_OF_SCAN, _RESTART_INTERVAL = 0xE1, 0xDA, 0xDD
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_LEFT_OVER = "extraneous bytes before marker 0xd9"
_START, _END = b"\xff\xd8", b"\xff\xd9"
# Colour is stored at a lower resolution and interpolated, so a row depends on the next few.
_ROWS_OF_CONTEXT = 4
# Narrower pictures come to the same size at several scales, and the decoder might pick another.
_LEAST_WIDTH = 64


class Jpeg(NamedTuple):
    data: bytes
    height: int
    width: int
    orientation: int
    height_at: int | None
    """Where the file states its height. None if its decoding cannot stop early."""

    @classmethod
    def parse(cls, data: bytes, honour_orientation: bool, most_pixels: int) -> "Jpeg | None":
        """None unless this is a JPEG whose colours need no conversion by Pillow."""
        if not data.startswith(_START):
            return None
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in ("CMYK", "YCCK") or height * width > most_pixels:
                return None
            height_at, may_be_turned = _scan_segments(data)
            return cls(
                data, height, width, _orientation(data) if honour_orientation and may_be_turned else 1, height_at
            )
        except (ValueError, KeyError, OSError, SyntaxError):
            return None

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
        can_stop = self.orientation == 1 and self.width >= _LEAST_WIDTH and self.data.endswith(_END)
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


def _scan_segments(data: bytes) -> tuple[int | None, bool]:
    """Where the height is stated, if one unbroken scan follows, and whether metadata might name an orientation."""
    at, height_at, may_be_turned, restarts = len(_START), None, False, False
    while at + 10 <= len(data) and data[at] == 0xFF and data[at + 1] != 0xFF:
        marker, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker == _START_OF_SCAN:
            has_all_channels = height_at is not None and data[at + 4] == data[height_at + 4]
            return height_at if has_all_channels and not restarts else None, may_be_turned
        if marker in _SEQUENTIAL_FRAMES:
            height_at = at + 5
        elif marker == _RESTART_INTERVAL:
            restarts = any(data[at + 4 : end])
        elif marker == _APP1:
            may_be_turned |= any(sign in data[at:end] for sign in (b"\x01\x12", b"\x12\x01", b"tiff:Orientation"))
        at = end
    return None, True


def _orientation(data: bytes) -> int:
    """Only asked if there may be one, since opening a file in Pillow costs as much as resizing it."""
    with Image.open(io.BytesIO(data)) as image:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    return int(orientation) if orientation in range(2, 9) else 1
