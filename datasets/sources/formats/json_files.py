"""Whole JSON files: a list of records, or COCO's layout."""

import json
from pathlib import Path
from typing import Any

from mmproc.core.errors import DataError
from mmproc.core.storage import storage
from mmproc.datasets.config.entry import Entry
from mmproc.datasets.sources.limits import MAX_JSON_BYTES, check_size
from mmproc.datasets.sources.packed import Listing
from mmproc.datasets.sources.parsing import parse_json
from mmproc.datasets.sources.unpacking import decode_utf8, utf8_blocks
from .coco import is_coco, read_coco


def load_json(path: Path, encoding: str) -> Any:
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
        hint = " If it has a record on each line, name it .jsonl." if cause.msg == "Extra data" else ""
        raise DataError(f"{path}, line {cause.lineno}: {error}.{hint}") from None


def read_json(path: Path, entry: Entry) -> Listing:
    """List the records of a JSON file."""
    content = load_json(path, entry.encoding)
    return read_coco(content, path) if is_coco(content) else Listing(records_in(content, path), f"{path}, record {{}}")


def records_in(content: Any, path: Path) -> list[Any]:
    """The file's list, or the one list of objects among its keys."""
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
    return content
