"""What the tests share: public data, small made datasets, and comparisons."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mmproc import build_dataset, build_processor

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"
TINY_MODEL = GOLDEN / "tiny_fasttext.bin"
WORDS = (GOLDEN / "words.txt").read_text().split()
NORMALIZE = {"type": "Normalize", "params": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}


def public(name):
    """A path under ../shared/data. The test is skipped if it is not there."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data ../shared/data/{name} is not there")
    return path


def spec(kind, **params):
    return {"type": kind, "params": params}


def chain(*steps, **params):
    return spec("torchvision_transforms", transforms=list(steps), **params)


def vocab_spec(**params):
    vocab = {"type": "random", "vocab_file": str(GOLDEN / "words.txt")}
    return spec("vocab", **{"vocab": vocab, "preprocessor": {"type": "simple_sentence"}} | params)


def make(kind, **params):
    return build_processor(spec(kind, **params), data_dir=GOLDEN)


def noise(height, width, mode="RGB", seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_photos(folder, count=12):
    """JPEGs of different sizes with captions, listed in train.jsonl. Returns the records."""
    (folder / "img").mkdir(parents=True)
    records = []
    for i in range(count):
        noise(40 + 3 * i, 70 - i, seed=i).save(folder / "img" / f"{i}.jpg")
        records.append({"id": i, "image": f"img/{i}.jpg", "text": " ".join(WORDS[i : i + 2 + i % 5])})
    write_jsonl(folder / "train.jsonl", records)
    return records


def dataset_in(folder, split="train", source=None, **entry):
    """The dataset of an entry, which reads train.jsonl unless it says otherwise."""
    entry = {"data_dir": str(folder), "annotations": "train.jsonl"} | entry
    return build_dataset({"dataset_config": {"made": entry}}, split=split, source=source)


def dataset_of(source, split="train", **entry):
    return build_dataset({"dataset_config": {"made": entry}}, split=split, source=source)


def numbered(count, split="train", **processors):
    """Samples with an id, and a text of 1 to 9 known words."""
    return dataset_of(numbered_records(count), split, processors=processors)


def numbered_records(count):
    return [{"id": i, "text": " ".join(WORDS[: 1 + i * i % 11 % 7 + i % 3])} for i in range(count)]


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def assert_same(actual, expected, atol=0.0):
    """Equal in structure, dtype and value. Floats may differ by `atol`."""
    if isinstance(expected, Mapping):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key], atol)
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple) and len(actual) == len(expected)
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right, atol)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert isinstance(actual, torch.Tensor) == isinstance(expected, torch.Tensor)
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol)
    elif isinstance(expected, Image.Image):
        assert (actual.mode, actual.size) == (expected.mode, expected.size)
        assert actual.tobytes() == expected.tobytes()
    else:
        assert actual == expected


def differ(left, right):
    try:
        assert_same(left, right)
    except AssertionError:
        return True
    return False
