"""A record's value as the image, mask, clip or array that it names or holds. No file is opened until it is needed."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isnan
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from mmproc.core.images.decoding import ImageFile, ImageFiles, PixelCache
from mmproc.core.images.masks import MaskFile, as_mask
from mmproc.core.images.pillow import DecodeParams, upright_rgb
from mmproc.core.media.audio import AudioFile
from mmproc.core.media.files import MediaFile
from mmproc.core.media.video import VideoFile
from mmproc.core.remote.paths import Access, RemotePath, is_url
from mmproc.core.remote.reading import Group
from mmproc.core.storage import storage
from mmproc.core.structured.tensors import from_array
from mmproc.datasets.config.entry import FieldSpec
from mmproc.datasets.sources.dtypes import ArrayFile, from_json
from mmproc.datasets.sources.opening import portable

Root = str | RemotePath


@dataclass
class FieldFiles:
    """Each method raises a ValueError for a value that it cannot take. A local root is empty or ends in a slash."""

    data_root: Root
    image_root: Root
    decoding: DecodeParams
    cache: PixelCache | None
    access: Access
    group: Group | None = None
    image_roots: Sequence[Root] = ()
    """All the folders, if the pictures are spread over several."""

    def together(self) -> "FieldFiles":
        """For the values of one column. Their remote files are then fetched all at once."""
        return replace(self, group=Group()) if self.access.allowed else self

    def place(self, root: Root, name: str) -> Root:
        """The file that a record means by `name`."""
        if is_url(name):
            path = RemotePath(name, self.access, is_from_record=True)
        elif isinstance(root, str):
            name = portable(name)
            return name if os.path.isabs(name) else root + name
        else:
            path = replace(root / portable(name), is_from_record=True)
        return self.group.add(path) if self.group else path

    def media(self, spec: FieldSpec, value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray | MediaFile):  # It is decoded already, as in an export.
            return value
        if not (isinstance(value := _as_file(value), str | bytes | RemotePath) and value != ""):
            raise ValueError("it names no file")
        # A video may be large, and only parts of it are needed.
        files = replace(self, group=None) if spec.dtype == "video" else self
        source = files.place(self.data_root, value) if isinstance(value, str) else value
        return (
            VideoFile(source, spec.frames or VideoFile.frames)
            if spec.dtype == "video"
            else AudioFile(source, spec.sample_rate)
        )

    def image(self, value: Any) -> Any:
        value = _as_file(value)
        if isinstance(value, str) and value:
            return ImageFile(self.place(self._root_with(value), value), self.decoding, self.cache)
        if isinstance(value, bytes | RemotePath):
            return ImageFile(value, self.decoding, self.cache)
        if isinstance(value, Image.Image):
            try:
                return upright_rgb(value, self.decoding)
            except OSError as error:  # Pillow reads an opened file only now.
                raise ValueError(error) from None
        if not isinstance(value, list | torch.Tensor | np.ndarray):
            raise ValueError("it names no file. If a record may have no picture, use `dtype: images`")
        return value

    def _root_with(self, name: str) -> Root:
        if not self.image_roots or is_url(name) or os.path.isabs(name):
            return self.image_root
        alone = replace(self, group=None)
        found = [root for root in self.image_roots if storage.is_file(alone.place(root, name))]
        if len(found) > 1:
            raise ValueError(f"both {found[0]} and {found[1]} have a file of that name")
        return found[0] if found else self.image_root

    def images(self, value: Any) -> ImageFiles:
        return ImageFiles(list(map(self.image, listed(value))))

    def image_or_mask(self, value: Any) -> Any:
        if isinstance(value, Image.Image) and value.mode[0] in "PIF":
            return value
        if isinstance(image := self.image(value), ImageFile):
            image.may_be_mask = True
        return image

    def mask(self, root: Root, value: Any) -> Any:
        if isinstance(value, MaskFile):
            return value
        if isinstance(value := _as_file(value), str) and value:
            path = self.place(root, value)
            return MaskFile(ArrayFile(path) if str(path).lower().endswith(".npy") else ImageFile(path, self.decoding))
        return MaskFile(ImageFile(value, self.decoding)) if isinstance(value, bytes) else as_mask(value)

    def array(self, value: Any) -> Any:
        if isinstance(value, bytes):
            return from_array(np.load(io.BytesIO(value), allow_pickle=False))
        if isinstance(value, np.ndarray | torch.Tensor | ArrayFile):
            return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        if not (isinstance(value, str | os.PathLike) and value):
            raise ValueError("it names no file")
        return ArrayFile(self.place(self.data_root, os.fspath(value)))


def listed(value: Any) -> list[Any]:
    """The pictures that `value` names: none, one, or a list, which a table's cell holds as JSON."""
    if isinstance(value, ImageFiles):
        return value.files
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = from_json(value)
    if isinstance(value, list | tuple):
        return list(value)
    is_nothing = value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and isnan(value))
    return [] if is_nothing else [value]


def _as_file(value: Any) -> Any:
    """A path as a string, or a file's bytes, from any of the forms that they come in."""
    if isinstance(value, ImageFile):
        value = value.source
    if isinstance(value, dict) and "bytes" in value:  # Hugging Face's form
        value = value["bytes"] or value.get("path")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    # An opened JPEG that is still unread goes through our decoder, which notices lost pixels.
    if (
        isinstance(value, JpegImageFile)
        and value.format == "JPEG"
        and value.tile
        and value.fp
        and not value.decoderconfig
    ):
        value.fp.seek(0)
        value = value.fp
    if hasattr(value, "read"):  # an open file, such as an upload
        value = value.read()
    return bytes(value) if isinstance(value, bytearray | memoryview) else value
