"""Shards as GNU tar, appending and WebDataset's writer make them."""

import gzip
import io
import os
import random
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset

from mmproc import DataError, build_loader, registry
from mmproc.processors import BaseProcessor
from support import chain, dataset_in, noise


def png(seed, mode="RGB"):
    noise(4, 4, mode, seed).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def pack(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def pairs(*numbers, key=None):
    return [(f"{key or n}.{kind}", data) for n in numbers for kind, data in (("png", png(n)), ("txt", b"%d" % n))]


def read(path, **entry):
    """The texts, each of which must be the seed of its picture."""
    samples = list(dataset_in(path.parent, annotations=path.name, **entry))
    assert all(sample.image.tobytes() == noise(4, 4, seed=int(sample.text)).tobytes() for sample in samples)
    return sorted(int(sample.text) for sample in samples)


@pytest.mark.parametrize("kind", ["", "gz", "bz2", "xz"])
def test_the_files_may_come_in_any_order(tmp_path, kind):
    random.Random(0).shuffle(files := pairs(*range(150)))
    assert read(pack(tmp_path / f"a.tar.{kind}".rstrip("."), files, f"w:{kind}")) == list(range(150))


@pytest.mark.parametrize(
    "options", ["--format=gnu", "--format=pax", "--format=v7", "--sparse", "-h", "-z", "-b1", "-G"]
)
def test_gnu_tar_with_links_and_the_litter_of_macos(tmp_path, options):
    (folder := tmp_path / "data").mkdir()
    for name, data in [*pairs(1, 2), ("._1.png", b"junk"), (".DS_Store", b""), ("README.md", b"about")]:
        (folder / name).write_bytes(data)
    for kind in ("png", "txt"):
        os.link(folder / f"1.{kind}", folder / f"hard.{kind}")
        os.symlink(f"2.{kind}", folder / f"soft.{kind}")
    os.utime(folder / "2.png", (1e9, 1e9))
    subprocess.run(["tar", options, "-cf", "../a.tar", "."], cwd=folder, check=True)
    assert read(tmp_path / "a.tar") == [1, 1, 2, 2]


def test_joined_shards_and_repeated_names_lose_no_sample(tmp_path):
    parts = [pack(tmp_path / "part", pairs(n, key="a") + pairs(n + 1, key="b")).read_bytes() for n in (1, 3)]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    (tmp_path / "a.tgz").write_bytes(b"".join(map(gzip.compress, parts)))
    assert read(tmp_path / "a.tar") == read(tmp_path / "a.tgz") == [1, 2, 3, 4]
    assert read(pack(tmp_path / "b.tar", pairs(5, 6, key="a"))) == [5, 6]
    (tmp_path / "a.tar").write_bytes(parts[0] + b"junk" * 200)
    with pytest.raises(DataError, match="damaged"):
        read(tmp_path / "a.tar")


def test_a_file_that_was_appended_again_makes_its_sample_a_bad_one(tmp_path):
    path = pack(pack(tmp_path / "a.tar", pairs(1, 2)), [("1.txt", b"9")], "a")
    with pytest.raises(DataError, match=r"sample 1: some of its files .*\.txt: 2.* pack it again"):
        read(path)
    assert read(path, on_error="skip") == [2]


def test_what_webdataset_writes_is_read_as_it_reads_it(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for n in range(3):
            parts = {"png": png(n), "txt.gz": f"é {n}", "json.gz": {"n": n}, "cls": n, "npy": np.arange(n + 1), "id": n}
            writer.write({"__key__": f"folder.v1/{n}", **parts})
    theirs = list(webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False).decode())
    typed = {"array": {"column": "npy", "dtype": "npy"}, "id": {"dtype": "int64"}}
    fields = {"key": "__key__", "image": "png", "text": "txt.gz", "json": "json.gz", "cls": "cls", **typed}
    for ours, their in zip(dataset_in(tmp_path, annotations="a.tar", fields=fields), theirs, strict=True):
        got = [ours.key, ours.text, ours.json, ours.cls, ours.array.tolist(), ours.id]
        assert got == [*map(their.get, ("__key__", "txt.gz", "json.gz", "cls")), their["npy"].tolist(), their["id"]]
    assert [sample.text for sample in dataset_in(tmp_path, annotations="a.tar")] == ["é 0", "é 1", "é 2"]


@pytest.mark.parametrize("stage", [None, chain("ToTensor"), "mine"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_sample_that_lacks_a_file_is_an_ordinary_bad_sample(tmp_path, stage, size):
    registry.register_processor("mine")(
        type("Mine", (BaseProcessor,), {"__call__": lambda _, item: item["image"].size})
    )
    pack(tmp_path / "a.tar", [*pairs(1), ("2.txt", b"2"), *pairs(3)])
    entry = {"annotations": "a.tar", "processors": {"p": stage}}
    with pytest.raises(DataError, match="sample 2: it has no 'image'"):
        list(build_loader(dataset_in(tmp_path, **entry), size))
    loader = build_loader(dataset_in(tmp_path, on_error="skip", **entry), size)
    assert [text for batch in loader for text in batch.text] == ["1", "3"]
    assert loader.stats.skipped == {"missing member": 1}


def test_a_mask_never_takes_the_place_of_its_picture(tmp_path):
    files = [
        ("1.png", png(1, "L")),
        ("1.jpg", png(1)),
        ("2.jpg", png(2)),
        ("2.png", png(2, "L")),
        ("3.png", png(3, "L")),
    ]
    fields = {"image": "image", "mask": {"column": "png", "dtype": "mask"}}
    pack(tmp_path / "a.tar", files)
    samples = list(dataset_in(tmp_path, annotations="a.tar", fields=fields, on_error="skip"))
    assert [sample.image.tobytes() for sample in samples] == [noise(4, 4, seed=n).tobytes() for n in (1, 2)]
    assert samples[1].mask.tolist() == np.asarray(noise(4, 4, "L", 2)).tolist()
