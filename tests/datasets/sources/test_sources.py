import json
import os

import pytest
from torchvision.datasets import ImageFolder

from mmproc import ConfigError, DataError, build_dataset, build_loader, load_config
from support import dataset_in, noise, write_jsonl


def test_jsonl_as_editors_save_it(tmp_path):
    (tmp_path / "train.jsonl").write_bytes(b'\xef\xbb\xbf\r\n{"a": 1}\r\n \r\n\r\n  {"a": NaN}\r\n{"a": 3}\n\n')
    dataset = dataset_in(tmp_path)
    assert str([sample.a for sample in dataset]) == "[1, nan, 3]"
    assert dataset.records.where(1).endswith("train.jsonl, line 5")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1', "not valid JSON"),
        (b'{"a": 1},{"a": 2}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (b'{"b": 1}', "the record has no 'a'"),
    ],
)
def test_a_bad_record_names_its_file_and_line(tmp_path, line, cause):
    (tmp_path / "train.jsonl").write_bytes(b'{"a": 1}\n\n' + line + b'\n{"a": 1}\n')
    with pytest.raises(DataError, match=rf"train\.jsonl, line 3.*{cause}"):
        list(build_loader(dataset_in(tmp_path, fields={"a": "a"}), 3))


@pytest.mark.parametrize(("text", "message"), [("", "there are no records"), ("a,b\n1,2\n", r"line 1.*not valid JSON")])
def test_a_file_without_any_record_is_refused_when_built(tmp_path, text, message):
    (tmp_path / "train.jsonl").write_text(text)
    with pytest.raises((ConfigError, DataError), match=message):
        dataset_in(tmp_path)


def test_a_file_that_is_rewritten_in_place_is_noticed_and_one_that_is_replaced_is_not_read(tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", [{"a": i, "filler": "x" * 1000} for i in range(5000)])
    dataset = dataset_in(tmp_path)
    path.write_text('{"a": 1}\n')
    with pytest.raises(RuntimeError, match="has changed since"):
        dataset[4999]
    dataset = dataset_in(tmp_path)
    os.replace(write_jsonl(tmp_path / "new", [{"a": 2}]), path)
    assert dataset[0].a == 1


def test_small_files_and_datasets_hold_no_descriptors(tmp_path):
    for number in range(40):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"n": number}])
    before = len(os.listdir("/dev/fd"))
    datasets = [dataset_in(tmp_path, annotations="*.jsonl") for _ in range(5)]
    assert len(datasets[0]) == 40 and len(os.listdir("/dev/fd")) <= before


def test_several_files_and_patterns(tmp_path):
    for name, values in (("a0", [0, 1]), ("a1", [2]), ("b", [3])):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"n": n} for n in values])
    for annotations in (["a*.jsonl", "b.jsonl"], ["a{0..1}.jsonl", "b.jsonl"]):
        dataset = dataset_in(tmp_path, annotations=annotations)
        assert [sample.n for sample in dataset[[3, 0, 2, 1]]] == [3, 0, 2, 1]
        assert dataset.records.where(2).endswith("a1.jsonl, line 1")


def test_coco_captions(photos):
    images = [{"id": 9, "file_name": "1.jpg"}, {"id": 4, "file_name": "0.jpg"}]
    captions = [{"id": 1, "image_id": 4, "caption": "a"}, {"id": 2, "image_id": 9, "caption": "b"}]
    (photos / "c.json").write_text(json.dumps({"images": images, "annotations": captions}))
    samples = dataset_in(photos, annotations="c.json", images="img")[:]
    assert [(s.text, s.image.height, s.image_id) for s in samples] == [("a", 40, 4), ("b", 43, 9)]
    (photos / "c.json").write_text(json.dumps({"images": images[1:], "annotations": captions}))
    with pytest.raises(DataError, match=r"c\.json, annotation 2: its image_id, 9"):
        dataset_in(photos, annotations="c.json", images="img")


def test_parallel_text(tmp_path):
    (tmp_path / "a.en").write_text("one\n\nthree\n")
    (tmp_path / "a.de").write_text("eins\r\nzwei\r\ndrei")
    files = {"train": {"src": "a.en", "tgt": "a.de"}}
    assert [(s.src, s.tgt) for s in dataset_in(tmp_path, annotations=files)] == [
        ("one", "eins"),
        ("", "zwei"),
        ("three", "drei"),
    ]
    (tmp_path / "a.de").write_text("eins\n")
    with pytest.raises(DataError, match=r"a\.en has 3 lines but .*a\.de has 1"):
        dataset_in(tmp_path, annotations=files)


@pytest.fixture
def classes(tmp_path):
    for name in ("train/ant/b.JPG", "train/ant/a.png", "train/bee/deep/c.jpg", "train/cat/d.jpg", "val/cat/e.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        noise(9, 9).save(tmp_path / name)
    (tmp_path / "train/ant/notes.txt").write_text("no image")
    return tmp_path


def folder_dataset(folder, split):
    return build_dataset(load_config("image_folder", [f"dataset_config.image_folder.data_dir={folder}"]), split=split)


def test_an_image_folder_is_numbered_as_torchvision_does(classes):
    expected = ImageFolder(classes / "train").samples
    (classes / "train/.ipynb_checkpoints").mkdir()
    (classes / "train/ant/._a.png").write_text("left by macOS")
    dataset = folder_dataset(classes, "train")
    assert [
        (str(classes / "train" / dataset.records[i]["image"]), s.targets) for i, s in enumerate(dataset)
    ] == expected


def test_a_split_that_lacks_a_class_keeps_the_others_numbers(classes):
    assert folder_dataset(classes, "val")[0].targets == 2
    (classes / "val/cat").rename(classes / "val/Cat")
    with pytest.raises(DataError, match=r"has the class 'Cat'.*Did you mean 'cat'"):
        folder_dataset(classes, "val")


def test_a_flat_folder_has_no_labels(classes):
    assert [sample.fields() for sample in dataset_in(classes, annotations=None, images="train/ant")] == [["image"]] * 2
