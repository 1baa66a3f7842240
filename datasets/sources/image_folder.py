"""A folder of images, with a subfolder per class or with no labels at all."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ...core.errors import DataError, suggest
from .packed import Listing


def image_extensions() -> tuple[str, ...]:
    """Those of photo formats. Pillow also opens PDF-like and scientific files, which lie beside images unasked."""
    formats = {"AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TIFF", "WEBP"}
    return tuple(suffix for suffix, name in Image.registered_extensions().items() if name in formats)


def read_image_folder(folder: Path, class_folder: Path) -> Listing:
    """Classes are numbered in the order of `class_folder`, so a split that lacks one keeps the others' numbers."""
    own_classes = _classes(folder)
    loose = list(_images(folder, "", descend=False))
    place = f"{folder}, image {{}}"
    labelled = [(name, image) for name in own_classes for image in _images(folder, f"{name}/", descend=True)]
    if not labelled:
        return Listing(({"image": image} for image in loose), place)
    if loose:
        raise DataError(f"{folder} has class folders, and also images outside them, such as {loose[0]}. Move those.")
    numbers = {name: number for number, name in enumerate(_classes(class_folder) or own_classes)}
    for name in {name for name, _ in labelled} - numbers.keys():
        raise DataError(f"{folder} has the class {name!r}, which {class_folder} lacks.{suggest(name, numbers)}")
    return Listing(({"image": image, "label": numbers[name], "label_name": name} for name, image in labelled), place)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"), key=lambda e: e.name)


def _classes(folder: Path) -> list[str]:
    return [entry.name for entry in _visible(folder) if entry.is_dir()]


def _images(root: Path, prefix: str, descend: bool) -> Iterator[str]:
    entries, extensions = _visible(root / prefix), image_extensions()
    yield from (prefix + e.name for e in entries if e.name.lower().endswith(extensions) and not e.is_dir())
    for entry in entries:
        if descend and entry.is_dir():
            yield from _images(root, f"{prefix}{entry.name}/", descend)
