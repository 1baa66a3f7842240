"""A folder of images, with a subfolder per class or with no labels at all."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from mmproc.core.errors import DataError, suggest
from mmproc.core.storage import storage
from mmproc.datasets.sources.packed import Listing


def image_extensions() -> tuple[str, ...]:
    """The suffixes of photo formats. Pillow also opens documents and scientific files, which are not samples."""
    formats = {"AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TIFF", "WEBP"}
    return tuple(suffix for suffix, name in Image.registered_extensions().items() if name in formats)


def read_image_folder(folder: Path, class_folder: Path) -> Listing:
    """List the images in `folder`, each with the label of its subfolder.

    Classes are numbered in the order of `class_folder`, so a split that lacks one keeps the others' numbers.
    """
    own_classes = _visible(folder, folders=True)
    loose = list(_images(folder, "", descend=False))
    place = f"{folder}, image {{}}"
    labelled = [(name, image) for name in own_classes for image in _images(folder, f"{name}/", descend=True)]
    if not labelled:
        return Listing(({"image": image} for image in loose), place)
    if loose:
        raise DataError(f"{folder} has class folders, and also images outside them, such as {loose[0]}. Move those.")
    numbers = {name: number for number, name in enumerate(_visible(class_folder, folders=True) or own_classes)}
    for name in {name for name, _ in labelled} - numbers.keys():
        raise DataError(f"{folder} has the class {name!r}, which {class_folder} lacks.{suggest(name, numbers)}")
    return Listing(({"image": image, "label": numbers[name], "label_name": name} for name, image in labelled), place)


def _visible(folder: Path, folders: bool) -> list[str]:
    """The names of the subfolders, or of the files."""
    listing = storage.listing(folder).items()
    return [name for name, is_folder in listing if is_folder == folders and name[0] != "." and name != "__MACOSX"]


def _images(root: Path, prefix: str, descend: bool) -> Iterator[str]:
    extensions = image_extensions()
    yield from (prefix + name for name in _visible(root / prefix, folders=False) if name.lower().endswith(extensions))
    for name in _visible(root / prefix, folders=True) if descend else ():
        yield from _images(root, f"{prefix}{name}/", descend)
