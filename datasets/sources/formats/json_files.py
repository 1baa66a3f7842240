"""Whole JSON files: a list of records, or COCO's layout with a record per caption or per image."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import isfinite
from typing import Any

from mmproc.core.errors import ConfigError, DataError, suggest
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.config.entry import Entry
from mmproc.datasets.sources.dtypes import stated_size
from mmproc.datasets.sources.limits import MAX_JSON_BYTES, check_size
from mmproc.datasets.sources.packed import Listing
from mmproc.datasets.sources.parsing import parse_json
from mmproc.datasets.sources.records import Record
from mmproc.datasets.sources.unpacking import decode_utf8, utf8_blocks, utf8_lines
from .json_layouts import JSON_LAYOUTS, other_layout

_CAPTION_FIELDS = {"image": "file_name", "text": "caption", "id": "id", "image_id": "image_id"}
_DETECTION_FIELDS = {"image": "image", "target": "target"}
_PER_BOX = ("boxes", "labels", "area", "iscrowd")


def load_json(path: AnyPath, encoding: str) -> Any:
    """Parse a whole JSON file. Errors name the file and the line."""
    what = f"{path}, which unlike JSONL has to be parsed whole,"
    check_size(storage.signature(path).size, MAX_JSON_BYTES, what)
    data = bytearray()
    for block in utf8_blocks(path, encoding):
        data += block
        check_size(len(data), MAX_JSON_BYTES, what)
    try:
        text = decode_utf8(data)
        del data
        return parse_json(text)
    except DataError as error:
        if not isinstance(cause := error.__cause__, json.JSONDecodeError):
            raise DataError(f"{path}: {error}") from None
        raise DataError(f"{path}, line {cause.lineno}: {error}") from None


def has_json_lines(path: AnyPath, entry: Entry) -> bool | None:
    """True if the file starts with two objects on lines of their own, False for one list, and otherwise None."""
    with suppress(DataError):  # A large file may be all one line. The reader reports a real fault.
        lines = islice(utf8_lines(path, entry.encoding), entry.skip_rows, None)
        first, second = [*islice(filter(None, map(bytes.strip, lines)), 2), b"", b""][:2]
        if first == b"[" or (first.startswith(b"[") and (not second or first.endswith(b","))):
            return False
        if second.startswith(b"{") and isinstance(parse_json(decode_utf8(first)), dict):
            return True
    return None


def read_json(path: AnyPath, entry: Entry) -> Listing:
    """List the records of a JSON file."""
    content = load_json(path, entry.encoding)
    if entry.records_key is not None:
        if not (isinstance(content, dict) and entry.records_key in content):
            keys = content if isinstance(content, dict) else ()
            raise ConfigError(f"{path} has no key {entry.records_key!r}.{suggest(entry.records_key, keys)}")
        content = content[entry.records_key]
    if is_coco(content) and entry.format not in JSON_LAYOUTS:
        return read_coco(content, path)
    records = other_layout(content, path, entry)
    return Listing(records_in(content, path) if records is None else records, f"{path}, record {{}}")


def records_in(content: Any, path: AnyPath) -> list[Any]:
    """The file's list, or the one list of objects among its keys."""
    if isinstance(content, dict):
        lists = [
            key for key, value in content.items() if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        # Records under their ids may stand beside a shorter list of something else, such as classes.
        longest = max((len(content[key]) for key in lists), default=0)
        lists += [
            key
            for key, value in content.items()
            if isinstance(value, dict)
            and len(value) > longest
            and all(isinstance(each, dict) for each in value.values())
        ]
        if len(lists) != 1 or not longest:
            raise DataError(
                f"{path} should hold one list of records, but has {len(lists)} among the keys {list(content)[:10]}. "
                "Name the key of the records as `records_key`."
            )
        content = content[lists[0]]
    if not isinstance(content, list):
        raise DataError(f"{path} should hold a list of records, not {content!r:.60}")
    return content


def is_coco(content: Any) -> bool:
    """Whether the parsed JSON `content` has COCO's layout."""
    return isinstance(content, dict) and "images" in content and ("annotations" in content or "categories" in content)


def read_coco(content: dict[str, Any], path: AnyPath) -> Listing:
    """List the parsed `content` of the file `path`: by image if it has boxes, and otherwise by caption."""
    annotations = content.get("annotations", [])
    if not isinstance(annotations, list):
        raise DataError(f"{path}: `annotations` should be a list, not {annotations!r:.60}")
    images = _images_by_id(content["images"], path)
    for number, annotation in enumerate(annotations, 1):
        image_id = annotation.get("image_id") if isinstance(annotation, dict) else None
        if not isinstance(image_id, int | float | str) or image_id not in images:
            raise DataError(f"{path}, annotation {number}: its image_id, {image_id!r}, is not among `images`")
    has_boxes = any("bbox" in annotation and "caption" not in annotation for annotation in annotations)
    if has_boxes or (not annotations and "categories" in content):
        sizes = dict.fromkeys(("image", "file_name"), ("width", "height"))
        records = _detection(images, annotations, path)
        return Listing(records, f"{path}, image {{}}", default_fields=_DETECTION_FIELDS, size_columns=sizes)
    captions = (images[annotation["image_id"]] | annotation for annotation in annotations)
    return Listing(captions, f"{path}, annotation {{}}", default_fields=_CAPTION_FIELDS)


def _images_by_id(images: Any, path: AnyPath) -> dict[Any, dict[str, Any]]:
    found: dict[Any, dict[str, Any]] = {}
    try:
        for number, image in enumerate(images, 1):
            columns = {key: image[key] for key in ("file_name", "width", "height") if key in image}
            if found.setdefault(_whole(image["id"]), columns) != columns:
                raise DataError(f"{path}, image {number}: another image has the id {image['id']!r} too")
    except (KeyError, TypeError):
        raise DataError(f"{path}: each entry of `images` needs an `id`") from None
    return found


def _detection(
    images: dict[Any, dict[str, Any]], annotations: list[Any], path: AnyPath
) -> Iterator[Record | DataError]:
    targets: dict[Any, dict[str, list[Any]]] = {image_id: {key: [] for key in _PER_BOX} for image_id in images}
    faults = {}
    for number, annotation in enumerate(annotations, 1):
        try:
            image, values = images[annotation["image_id"]], _object(annotation)
            size = stated_size(image.get("width"), image.get("height"))
            if size and (values[0][0] > size[0] or values[0][1] > size[1] or min(values[0][2:]) < 0):
                raise DataError(
                    f"its bbox, {annotation['bbox']}, lies wholly outside the picture of {size[0]}×{size[1]}"
                )
            for key, value in zip(_PER_BOX, values, strict=True):
                targets[annotation["image_id"]][key].append(value)
        except DataError as error:
            faults[annotation["image_id"]] = DataError(f"annotation {number}: {error}")
    for image_id, image in images.items():
        target = targets[image_id] | {"image_id": image_id}
        yield faults.get(image_id) or image | {"image": image.get("file_name"), "image_id": image_id, "target": target}


def _object(annotation: dict[str, Any]) -> tuple[list[float], int, float, int]:
    """An annotation's xyxy box, label, area and crowd flag."""
    box, label = annotation.get("bbox"), _whole(annotation.get("category_id"))
    area, crowd = annotation.get("area"), annotation.get("iscrowd") or 0
    if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box)) and min(box[2:]) >= 0):
        raise DataError(f"its bbox, {box!r:.60}, is not the four numbers x, y, width and height")
    if not (type(label) is int and crowd in (0, 1) and (area is None or _is_number(area))):
        raise DataError(
            f"it needs a whole category_id, a numeric area and an iscrowd of 0 or 1, not {(label, area, crowd)}"
        )
    x, y, width, height = map(float, box)
    return [x, y, x + width, y + height], label, width * height if area is None else float(area), int(crowd)


def _whole(value: Any) -> Any:
    """Turn a float that is a whole number into an int. Ids that have been through a data frame are often floats."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 1 << 53 else value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and isfinite(value))
