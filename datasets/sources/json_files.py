"""Whole JSON files: a list of records, or COCO captions."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.errors import DataError
from .packed import Listing
from .records import Record

_COCO_FIELDS = {"image": "file_name", "text": "caption", "id": "id", "image_id": "image_id"}


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        hint = " If it has a record on each line, name it .jsonl." if error.msg == "Extra data" else ""
        raise DataError(
            f"{path}, line {error.lineno}: not valid JSON: {error.msg} at column {error.colno}.{hint}"
        ) from None
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 ({error.reason})") from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply") from None


def read_json(path: Path) -> Listing:
    content = load_json(path)
    if isinstance(content, dict) and "images" in content and "annotations" in content:
        return Listing(_coco_captions(content, path), f"{path}, annotation {{}}", default_fields=_COCO_FIELDS)
    if isinstance(content, dict):
        lists = [
            key for key, value in content.items() if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        if len(lists) != 1:
            raise DataError(
                f"{path} should hold one list of records, but has {len(lists)} among the keys {list(content)[:10]}"
            )
        content = content[lists[0]]
    if not isinstance(content, list):
        raise DataError(f"{path} should hold a list of records, not {content!r:.60}")
    return Listing(content, f"{path}, record {{}}")


def _coco_captions(content: dict[str, Any], path: Path) -> Iterator[Record]:
    """A record per caption, with the columns of its image."""
    try:
        images = {
            image["id"]: {key: image[key] for key in ("file_name", "width", "height") if key in image}
            for image in content["images"]
        }
    except (KeyError, TypeError):
        raise DataError(f"{path}: each entry of `images` needs an `id`") from None
    for number, annotation in enumerate(content["annotations"], 1):
        image_id = annotation.get("image_id") if isinstance(annotation, dict) else None
        if not isinstance(image_id, int | str) or image_id not in images:
            raise DataError(f"{path}, annotation {number}: its image_id, {image_id!r}, is not among `images`")
        yield images[image_id] | annotation
