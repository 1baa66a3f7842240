"""Writing preview pages, and reading what they show."""

import base64
import html
import io
import re

import numpy as np
import yaml
from PIL import Image

from mmproc.datasets.dataset.views import unwrap
from mmproc.tools.preview.samples import story_of
from support import write_jsonl


def write_config(folder, records=None, name="made", **entry):
    if records is not None:
        write_jsonl(folder / "train.jsonl", records)
    config = {"dataset_config": {name: {"annotations": "train.jsonl"} | entry}}
    (folder / "c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "c.yaml"


def write_page(mmproc, config, *options):
    out = config.parent / "page.html"
    status, output = mmproc("preview", config, "--out", out, "--overwrite", "--workers", 0, *options)
    assert status == 0, output
    return out


def text_of(page, section=None):
    """What a reader sees, with single spaces."""
    source = page.read_text(encoding="utf-8").partition("</head>")[2]
    if section:
        source = source.partition(f'<section id="{section}">')[2].partition("<section id=")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", source)).split())


def variants(dataset, key, index=0, draws=1):
    """What the last step that changed a field shows of it."""
    return [
        found for step in story_of(unwrap(dataset), index, draws).steps for name, found in step.fields if name == key
    ][-1]


def pixels_of(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.source.partition(",")[2])))).astype(int)


def red_patch(width=100, height=80):
    """A grey picture that is red within the corners (10, 20) and (40, 50)."""
    pixels = np.full((height, width, 3), 128, np.uint8)
    pixels[20:50, 10:40] = 255, 0, 0
    return Image.fromarray(pixels)


def red_corners(pixels):
    rows, columns = np.nonzero((pixels[..., 0] > 190) & (pixels[..., 1] < 64) & (pixels[..., 2] < 64))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
