"""The image processors whose work our decoder and kernels can do. Each gives the pixels of the Pillow backend.

The library's own functions choose the sizes, and fill the table of normalised levels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numba import types

from mmproc.core.deferred import DeferredTensor
from mmproc.core.errors import BadSample
from mmproc.core.images.decoding import ImageFile
from mmproc.processors.arrays import size_error
from mmproc.processors.image.fused import kernels
from mmproc.processors.image.fused.compiling import PIXELS, Kernel, compile_now, kernel
from mmproc.processors.image.fused.lazy_image import LazyImage, as_pillow, open_picture
from mmproc.processors.image.values import Picture, size_of

Size = tuple[int, int]


class Plan(NamedTuple):
    """What will become of a `picture` of this `size`. What `grid` counts depends on the family."""

    picture: Picture
    size: Size | None = None
    grid: Size = (0, 0)


class Family:
    """Resizes, crops the centre and normalises, as CLIP does. `settings` is the library's Pillow backend."""

    known: ClassVar[frozenset[str]] = frozenset()
    """Its settings, besides those that all families have."""
    write_kernel: ClassVar[Kernel] = kernels.WRITE_PLANES[4]

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        levels: Any = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if settings.do_rescale:
            levels = settings.rescale(levels, settings.rescale_factor)
        if settings.do_normalize:
            levels = settings.normalize(levels, settings.image_mean, settings.image_std)
        self._table = np.ascontiguousarray(levels[:, 0], np.float32).view(np.uint32)
        compile_now([kernels.resize, self.write_kernel])

    def unsupported(self) -> str | None:
        """The name of a setting whose value it cannot follow, if there is one."""
        size, crop = self.settings.size, self.settings.do_center_crop and self.settings.crop_size
        if set(dict(size)) != {"height", "width"} and not (crop and set(dict(size)) == {"shortest_edge"}):
            return "size"
        if crop and (
            crop.height > (size.height or size.shortest_edge) or crop.width > (size.width or size.shortest_edge)
        ):
            return "crop_size"
        return next((name for name in ("do_pad", "do_pan_and_scan") if getattr(self.settings, name, None)), None)

    @property
    def _tile(self) -> Size:
        size = self.settings.crop_size if self.settings.do_center_crop else self.settings.size
        return size.height, size.width

    def plan(self, picture: Picture) -> Plan:
        """It reads no more than the header."""
        return Plan(picture)

    def facts(self, plan: Plan) -> dict[str, Any]:
        """What the library's `replace_image_token` looks up to count the tokens of one picture."""
        return {"pixel_values": [_of_shape(3, *self._tile)], "num_crops": [0]}

    def results(self, plans: list[Plan]) -> dict[str, Any]:
        """The library's result for one sample with these pictures."""
        return {"pixel_values": Pixels(self, plans, (len(plans), 3, *self._tile))}

    def tiles(self, plan: Plan) -> list[np.ndarray]:
        """Decode and resize. The results are uint8 [height, width, 3]."""
        return [self._cached(plan, self._cropped)]

    def write(self, tiles: list[list[np.ndarray]], target: np.ndarray) -> None:
        """Fill `target`, which has the shape of a sample's `pixel_values`, from the `tiles` of each picture."""
        for tile, planes in zip((tile for own in tiles for tile in own), target, strict=True):
            LazyImage(tile).write(self._table, planes)

    def _cropped(self, image: LazyImage) -> np.ndarray:
        size, (height, width) = self.settings.size, self._tile
        sides = (
            [int(size.shortest_edge * side / min(old)) for side in old]
            if (old := _size(image)) and size.shortest_edge
            else []
        )
        image.resize((sides[0], sides[1]) if sides else (size.height, size.width), as_pillow(self.settings.resample))
        image.crop((image.height - height) // 2, (image.width - width) // 2, height, width)
        return image.materialize()

    def _cached(self, plan: Plan, make: Callable[[LazyImage], np.ndarray]) -> np.ndarray:
        file, settings = plan.picture, self.settings
        if not (isinstance(file, ImageFile) and file.cache):
            return make(_opened(plan))
        recipe = repr((make.__name__, plan.grid, settings.size, settings.do_center_crop, settings.crop_size))
        return file.cached(f"{recipe}{self._scale}", lambda: make(_opened(plan._replace(picture=file.uncached()))))

    @property
    def _scale(self) -> Any:
        return int(self.settings.resample), getattr(self.settings, "patch_size", None)

    def _resized(self, image: LazyImage | np.ndarray, size: Size) -> np.ndarray:
        image = LazyImage(image) if isinstance(image, np.ndarray) else image
        image.resize(size, as_pillow(self.settings.resample))
        return image.materialize()

    def _helper(self, name: str) -> Any:
        """A function from the module of the library's class."""
        return getattr(import_module(type(self.settings).__module__), name)


def _size(image: LazyImage) -> Size:
    return image.height, image.width


def _of_shape(*shape: int) -> np.ndarray:
    """An array that takes no memory, for functions that read only its shape."""
    return np.broadcast_to(np.uint8(0), shape)


def _opened(plan: Plan) -> LazyImage:
    image = open_picture(plan.picture)
    if plan.size not in (None, _size(image)):
        raise BadSample(f"the image {plan.picture} does not have the size that its header states", "damaged image")
    return image


def _split(pixels: np.ndarray, side: int) -> list[np.ndarray]:
    corners = product(range(0, pixels.shape[0], side), range(0, pixels.shape[1], side))
    return [pixels[top : top + side, left : left + side] for top, left in corners]


@kernel(PIXELS, types.uint32[:, ::1], types.intp, types.uint32[:, :, :, :, ::1])
def _write_patches(pixels: np.ndarray, table: np.ndarray, merge: int, target: np.ndarray) -> None:
    """Fill `target` [patches, channels, frames, side, side]. The patches of each token follow one another."""
    _, channels, frames, side, _ = target.shape
    tokens_across = pixels.shape[1] // (side * merge)
    for number in range(len(target)):
        token, inner = divmod(number, merge * merge)
        top = (token // tokens_across * merge + inner // merge) * side
        left = (token % tokens_across * merge + inner % merge) * side
        for channel in range(channels):
            values, patch = table[channel], target[number, channel].reshape(frames, side * side)
            for y in range(side):
                levels = pixels[top + y, left : left + side]
                for x in range(side):
                    patch[0, np.uintp(y * side + x)] = values[levels[x, channel]]
            for frame in range(1, frames):
                for place in range(side * side):
                    patch[frame, place] = patch[0, place]


class Patches(Family):
    """Qwen2-VL keeps a picture's shape, and lists its patches. The `grid` counts those."""

    known = frozenset({"patch_size", "temporal_patch_size", "merge_size", "min_pixels", "max_pixels"})
    write_kernel = _write_patches

    def unsupported(self) -> str | None:
        return None

    def plan(self, picture: Picture) -> Plan:
        size, settings, side = size_of(picture), self.settings, self.settings.patch_size
        limits = settings.size.shortest_edge, settings.size.longest_edge
        try:
            height, width = self._helper("smart_resize")(*size, side * settings.merge_size, *limits)
        except ValueError as error:
            raise size_error(f"the model does not take a picture of {size[1]}×{size[0]}: {error}") from None
        return Plan(picture, size, (height // side, width // side))

    def facts(self, plan: Plan) -> dict[str, Any]:
        return {"image_grid_thw": np.array([[1, *plan.grid]])}

    def results(self, plans: list[Plan]) -> dict[str, Any]:
        count = sum(plan.grid[0] * plan.grid[1] for plan in plans)
        pixels = Pixels(self, plans, (count, 3 * self.settings.temporal_patch_size * self.settings.patch_size**2))
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, *plan.grid] for plan in plans])}

    def tiles(self, plan: Plan) -> list[np.ndarray]:
        size = plan.grid[0] * self.settings.patch_size, plan.grid[1] * self.settings.patch_size
        return [self._cached(plan, lambda image: self._resized(image, size))]

    def write(self, tiles: list[list[np.ndarray]], target: np.ndarray) -> None:
        side = self.settings.patch_size
        patches = target.reshape(len(target), 3, -1, side, side)
        for (tile,) in tiles:
            count = tile.shape[0] * tile.shape[1] // side**2
            _write_patches(np.ascontiguousarray(tile), self._table, self.settings.merge_size, patches[:count])
            patches = patches[count:]


class PaddedTiles(Family):
    """LLaVA-NeXT gives the whole picture, and then the tiles of a padded one. The `grid` is that one's size."""

    known = frozenset({"image_grid_pinpoints", "aspect_ratio_setting"})

    def unsupported(self) -> str | None:
        settings, side = self.settings, self.settings.crop_size.height
        if {*dict(settings.size).values(), *dict(settings.crop_size).values()} != {side} or settings.size.longest_edge:
            return "size"
        if any(length % side for shape in settings.image_grid_pinpoints for length in shape):
            return "image_grid_pinpoints"
        return None

    @property
    def _tile(self) -> Size:
        return self.settings.crop_size.height, self.settings.crop_size.width

    def plan(self, picture: Picture) -> Plan:
        size = size_of(picture)
        return Plan(picture, size, self._helper("select_best_resolution")(size, self.settings.image_grid_pinpoints))

    def facts(self, plan: Plan) -> dict[str, Any]:
        return {"pixel_values": _of_shape(1, 1, 3, *self._tile), "image_sizes": [plan.size]}

    def results(self, plans: list[Plan]) -> dict[str, Any]:
        most = 1 + max(plan.grid[0] * plan.grid[1] for plan in plans) // self._tile[0] ** 2
        pixels = Pixels(self, plans, (len(plans), most, 3, *self._tile))
        return {"pixel_values": pixels, "image_sizes": torch.tensor([plan.size for plan in plans])}

    def tiles(self, plan: Plan) -> list[np.ndarray]:
        pixels = _opened(plan).materialize()
        size = self._helper("get_patch_output_size")(pixels, plan.grid, "channels_last")
        padded, spare = LazyImage(self._resized(pixels, size)), np.subtract(plan.grid, size)
        (top, left), (bottom, right) = (spare // 2).tolist(), (spare - spare // 2).tolist()
        padded.pad(left, top, right, bottom)
        return [self._resized(pixels, self._tile), *_split(padded.materialize(), self._tile[0])]

    def write(self, tiles: list[list[np.ndarray]], target: np.ndarray) -> None:
        for own, places in zip(tiles, target, strict=True):
            super().write([own], places[: len(own)])
            places[len(own) :] = 0


class StretchedTiles(Family):
    """Idefics3 and SmolVLM stretch a picture to whole tiles, and give those and then the whole. `grid` counts them."""

    known = frozenset({"do_image_splitting", "max_image_size", "return_row_col_info"})

    def unsupported(self) -> str | None:
        return "size" if not self.settings.size.longest_edge else None if self.settings.do_pad else "do_pad"

    @property
    def _tile(self) -> Size:
        return (self.settings.max_image_size["longest_edge"],) * 2

    def _first_size(self, size: Any) -> Size:
        return self._helper("get_resize_output_image_size")(_of_shape(3, *size), self.settings.size.longest_edge)

    def plan(self, picture: Picture) -> Plan:
        if not self.settings.do_image_splitting:
            return Plan(picture)
        (height, width), side = self._first_size(size := size_of(picture)), self._tile[0]
        along = -(-max(height, width) // side)
        across = -(
            -int(along * side / (width / height) if width >= height else along * side * (width / height)) // side
        )
        return Plan(picture, size, (0, 0) if along == 1 else (across, along) if width >= height else (along, across))

    def facts(self, plan: Plan) -> dict[str, Any]:
        return {"rows": [[plan.grid[0]]], "cols": [[plan.grid[1]]]}

    def results(self, plans: list[Plan]) -> dict[str, Any]:
        count = sum(plan.grid[0] * plan.grid[1] + 1 for plan in plans)
        pixels = Pixels(self, plans, (1, count, 3, *self._tile))
        return {"pixel_values": pixels, "pixel_attention_mask": _Ones((1, count, *self._tile))}

    def tiles(self, plan: Plan) -> list[np.ndarray]:
        image, (rows, columns), side = _opened(plan), plan.grid, self._tile[0]
        pixels = self._resized(image, self._first_size(_size(image)))
        if rows:
            pixels = self._resized(pixels, (rows * side, columns * side))
        return [*(_split(pixels, side) if rows else ()), self._resized(pixels, self._tile)]

    def write(self, tiles: list[list[np.ndarray]], target: np.ndarray) -> None:
        super().write(tiles, target[0])


@dataclass
class _Ones(DeferredTensor):
    shape: tuple[int, ...]
    dtype = torch.int64

    def write(self, target: torch.Tensor) -> None:
        target.fill_(1)


class Pixels(DeferredTensor):
    """One sample's `pixel_values`. Once loaded, it holds them resized and in 8 bits, at a quarter of their size."""

    dtype = torch.float32

    def __init__(self, family: Family, plans: list[Plan], shape: tuple[int, ...]) -> None:
        self._family, self._plans, self._full_shape, self.shape = family, plans, shape, shape
        self._tiles: list[list[np.ndarray]] = []

    def __str__(self) -> str:
        return ", ".join(str(plan.picture) for plan in self._plans if isinstance(plan.picture, ImageFile))

    def load(self) -> None:
        self._tiles = self._tiles or list(map(self._family.tiles, self._plans))

    def write(self, target: torch.Tensor) -> None:
        self.load()
        bits = target.numpy().view(np.uint32)
        self._family.write(self._tiles, bits if bits.ndim == len(self._full_shape) else bits[None])


FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("Bit", "Blip", "CLIP", "Gemma3", "Llava", "Siglip", "ViT"), Family),
    "Qwen2VL": Patches,
    "LlavaNext": PaddedTiles,
    "Idefics3": StretchedTiles,
    "SmolVLM": StretchedTiles,
}
"""By the name of the library's class, without `ImageProcessor`. DINOv2 uses BiT's."""
