"""Decoding image files to upright RGB pixels. The content decides the format, never the file's extension."""

import errno
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from xxhash import xxh3_128_digest

from mmproc.core.config import param
from mmproc.core.deferred import Deferred, file_key
from mmproc.core.errors import BadSample, DataError
from mmproc.core.storage import storage
from .jpeg import Jpeg, means_lost_pixels

MAX_PIXELS = 178_956_970
"""Pillow's own limit: half a gigabyte of RGB."""

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class DecodeParams:
    """The options for decoding an image."""

    orientation: bool = param("Turn photos upright. False suits boxes that refer to the stored pixels.", True)
    background: tuple[int, int, int] = param(
        "The colour that shows through transparent pixels.", (255, 255, 255), minimum=0, maximum=255
    )


DEFAULT_DECODING = DecodeParams()


class PixelCache(Protocol):
    """A store of decoded pixels."""

    def pixels(self, image: "ImageFile", recipe: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the pixels stored for `image` and `recipe`, which names the processing. On a miss, call `compute`."""


class ImageFile(Deferred):
    """An image that has not been decoded yet.

    Args:
        source: A path, or the bytes of a file.
        params: The options for decoding.
        cache: Where decoded pixels are stored, if anywhere.
    """

    __slots__ = ("_pixels", "cache", "params", "source")

    def __init__(
        self, source: str | bytes, params: DecodeParams = DEFAULT_DECODING, cache: PixelCache | None = None
    ) -> None:
        self.source = source
        self.params = params
        self.cache = cache
        self._pixels: np.ndarray | None = None

    def __str__(self) -> str:
        return self.source if isinstance(self.source, str) else f"an image of {len(self.source):,} bytes"

    @property
    def held_bytes(self) -> int:  # type: ignore[override]
        return 0 if self._pixels is None else self._pixels.nbytes

    def resolve(self) -> Image.Image:
        # Keep the pixels, so that the image is not decoded again if a later stage reads it too.
        self._pixels = self.pixels()
        return Image.fromarray(self._pixels)

    def pixels(self) -> np.ndarray:
        """Return the pixels as uint8 [height, width, 3]. The array may be shared, so do not change it."""
        return self._pixels if self._pixels is not None else self.cached("", self.decode)

    def content_key(self) -> bytes | None:
        return xxh3_128_digest(self.source) if isinstance(self.source, bytes) else file_key(self.source)

    def for_lengths(self) -> "ImageFile":
        return _LazilyDecodedFile(self.source, self.params, self.cache)

    def cached(self, recipe: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the cached pixels for `recipe`. Call `compute` on a miss, or if there is no cache."""
        return compute() if self.cache is None else self.cache.pixels(self, recipe, compute)

    @property
    def is_decoded_whole(self) -> bool:
        """Whether the full image is decoded already or will be cached, so that a partial decode would save nothing."""
        return self._pixels is not None or self.cache is not None

    def uncached(self) -> "ImageFile":
        """Return the same file without its cache and its decoded pixels."""
        return ImageFile(self.source, self.params)

    def decode(self) -> np.ndarray:
        """Read and decode the file, without using the cache."""
        data = self.read()
        jpeg = self.as_jpeg(data)
        return self.decode_any(data, self.params) if jpeg is None else self.decode_jpeg(jpeg)

    def read(self) -> bytes:
        """Return the file's bytes. A file that cannot be read raises BadSample."""
        if isinstance(self.source, bytes):
            return self.source
        try:
            return storage.read(self.source)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # The process is out of resources. The file may be fine, so the sample must not be skipped.
            cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            raise BadSample(f"cannot read the image {self}: {cause}", "missing image") from None

    def as_jpeg(self, data: bytes) -> Jpeg | None:
        """Parse the header of `data`. Return None unless it is a JPEG that simplejpeg can decode."""
        return Jpeg.parse(data, self.params.orientation, MAX_PIXELS)

    def decode_jpeg(self, jpeg: Jpeg, shrink: int = 1, rows: int | None = None) -> np.ndarray:
        """Decode `jpeg` at 1/`shrink` scale (1, 2, 4 or 8). If `rows` is given, only that many rows need be valid."""
        try:
            pixels = jpeg.decode(shrink, rows)
        except ValueError as error:
            if means_lost_pixels(error):
                raise self._damaged(f"it is truncated or corrupt ({error})") from None
            # simplejpeg also stops at harmless oddities, which Pillow reads.
            stored = self.decode_any(jpeg.data, replace(self.params, orientation=False))
            pixels = np.asarray(Image.fromarray(stored).reduce(shrink))
        if jpeg.orientation in _EXIF_TRANSPOSES:
            return np.asarray(Image.fromarray(pixels).transpose(_EXIF_TRANSPOSES[jpeg.orientation]))
        return pixels

    def decode_any(self, data: bytes, params: DecodeParams) -> np.ndarray:
        """Decode `data` with Pillow, using the options `params`. A damaged file raises BadSample."""
        try:
            with Image.open(io.BytesIO(data)) as image:
                if image.format == "EPS":  # Pillow would hand it to Ghostscript to run.
                    raise UnidentifiedImageError
                if image.height * image.width > MAX_PIXELS:
                    raise Image.DecompressionBombError
                return np.asarray(upright_rgb(image, params))
        except UnidentifiedImageError:
            cause = f"it is in no known image format; it starts with {data[:16]!r}" if data else "the file is empty"
        except Image.DecompressionBombError:
            cause = f"it has more than the limit of {MAX_PIXELS:,} pixels"
        except MemoryError:
            raise
        except Exception as error:  # Pillow's plugins raise many types for damaged files.
            cause = str(error)
        raise self._damaged(cause)

    def _damaged(self, cause: str) -> BadSample:
        return BadSample(f"cannot decode the image {self}: {cause}", "damaged image")


class _LazilyDecodedFile(ImageFile):
    """Takes a JPEG's size from its header, and decodes it only if its pixels are read."""

    __slots__ = ()

    def resolve(self) -> Image.Image:
        jpeg = self.as_jpeg(self.read())
        return super().resolve() if jpeg is None else _UndecodedImage(self, jpeg.upright_size[::-1])


class _UndecodedImage(Image.Image):
    """A PIL image that is decoded when its pixels are first needed, like the result of `Image.open`."""

    def __init__(self, file: ImageFile, size: tuple[int, int]) -> None:
        super().__init__()
        self._file, self._mode, self._size = file, "RGB", size

    @property
    def im(self) -> Any:
        if self._im is None:
            self._im = ImageFile.resolve(self._file).im
        return self._im

    @im.setter
    def im(self, core: Any) -> None:
        self._im = core

    def load(self) -> Any:
        return self.im.pixel_access(self.readonly)


def upright_rgb(image: Image.Image, params: DecodeParams = DEFAULT_DECODING) -> Image.Image:
    """Return the first frame of `image` as 8-bit RGB, with the orientation and background that `params` ask for."""
    image = _with_8_bit_transparency(image)
    if params.orientation:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    picture = image.convert("RGBA")
    flattened = Image.new("RGB", image.size, params.background)
    flattened.paste(picture, mask=picture)
    return flattened


def _with_8_bit_transparency(image: Image.Image) -> Image.Image:
    """Scale a PNG's transparent colour to 8 bits. Pillow scales only the pixels, so they would no longer match it."""
    tiles, key = getattr(image, "tile", None), image.info.get("transparency")
    stored = tiles[0].args if tiles and image.format == "PNG" else None
    if key is not None and stored in ("L;2", "L;4"):
        image.info["transparency"] = key * 255 // (3 if stored == "L;2" else 15)
    elif key is not None and stored == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in key)
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or float image to 8 bits. Pillow's `convert` would clip the values instead."""
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise DataError(f"its {values.dtype} values run from {values.min()} to {values.max()}, not within 0 to {top}")
    grey = Image.fromarray((np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
