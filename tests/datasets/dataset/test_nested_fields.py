"""Lists of pictures, columns inside others, and defaults."""

import csv
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mmproc import ConfigError, DataError, build_loader, registry
from mmproc.core.images.jpeg import Jpeg
from mmproc.processors import BaseProcessor
from support import assert_same, chain, dataset_in, differ, spec, write_jsonl

PICTURES = {"images": {"column": "image", "dtype": "images"}}


def test_images_are_always_a_list(photos):
    values = ["img/0.jpg", ["img/1.jpg", "img/2.jpg"], None, [], ""]
    write_jsonl(photos / "train.jsonl", [*({"image": value} for value in values), {"other": 1}])
    opened = [Image.open(photos / "img" / f"{number}.jpg").convert("RGB") for number in range(3)]
    [batch] = build_loader(dataset_in(photos, fields=PICTURES), 6)
    assert_same(batch.images, [opened[:1], opened[1:], [], [], [], []])


def test_a_table_and_a_pattern(photos):
    with (photos / "train.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("id", "image"), (0, "[1, 2]"), (1, ""), (2, "3")])
    pq.write_table(pa.table({"image": [[1, 2], None, [3]]}), photos / "train.parquet")
    fields = {"images": PICTURES["images"] | {"pattern": "img/{}.jpg"}}
    for name in ("train.csv", "train.parquet"):
        data = dataset_in(photos, annotations=name, fields=fields)
        assert [[image.height for image in sample.images] for sample in data] == [[43, 46], [], [49]]


def test_pictures_are_decoded_only_when_they_are_read(photos, monkeypatch):
    @registry.register_processor("drop")
    class Drop(BaseProcessor):
        def __call__(self, item):
            return None

    monkeypatch.setattr(Jpeg, "decode", None)
    assert dataset_in(photos, fields=PICTURES, processors={"drop": "drop"})[0] is None


def test_a_chain_gives_each_picture_its_own_random_numbers(photos):
    write_jsonl(photos / "train.jsonl", [{"image": ["img/0.jpg"] * 2}, {}])
    steps = {"crop": chain(spec("RandomCrop", size=8)), "tensor": chain("ToTensor")}
    data = dataset_in(photos, fields=PICTURES, processors=steps)
    first, second = data[0].images
    assert first.shape == (3, 8, 8) and differ(first, second)
    assert_same(next(iter(build_loader(data, 2, num_workers=2))).images, [[first, second], []])


def test_nested_columns_and_defaults(tmp_path):
    records = [
        {"json": {"similarity": 0.5, "tags": ["a"]}, "a.b": 1},
        {"json": {"similarity": None}, "a.b": 2},
        {"a.b": 3},
    ]
    write_jsonl(tmp_path / "train.jsonl", records)
    fields = {
        "score": {"column": "json.similarity", "dtype": "float32", "default": 0},
        "tag": {"column": "json.tags.0", "default": None},
        "dotted": "a.b",
        "weight": {"default": 2},
    }
    samples = list(dataset_in(tmp_path, fields=fields))
    assert [list(sample.values()) for sample in samples] == [[0.5, "a", 1, 2], [0, None, 2, 2], [0, None, 3, 2]]
    with pytest.raises(DataError, match=r"line 3.*no 'json'"):
        dataset_in(tmp_path, fields={"score": "json.similarity"})[2]
    with pytest.raises(ConfigError, match=r"no 'json.similarty'. Did you mean 'similarity'"):
        dataset_in(tmp_path, fields={"score": "json.similarty"})
    with pytest.raises(ConfigError, match="no column 'jsonn"):
        dataset_in(tmp_path, fields={"score": {"column": "jsonn.similarity", "default": 0}})
    with pytest.raises(ConfigError, match="Did you mean 'similarity'"):
        dataset_in(tmp_path, fields={"score": {"column": "json.similarty", "default": 0}})


def test_inside_a_shards_member(tmp_path):
    with tarfile.open(tmp_path / "train.tar", "w") as archive:
        for number in range(3):
            member = tarfile.TarInfo(f"{number}.json")
            member.size = len(data := json.dumps({"similarity": number / 4} if number else {}).encode())
            archive.addfile(member, io.BytesIO(data))
    data = dataset_in(tmp_path, annotations="train.tar", fields={"score": {"column": "json.similarity", "default": 9}})
    assert [sample.score for sample in data] == [9, 0.25, 0.5]
