"""Labels both ways, in a dataset and in its bundle."""

from torchvision.datasets import ImageFolder

from mmproc import load_bundle, save_bundle
from support import chain, dataset_in, noise, spec, write_jsonl


def test_a_label_file(tmp_path):
    (tmp_path / "labels.txt").write_text("dog\n<unk>\ncat\n")
    write_jsonl(tmp_path / "train.jsonl", [{"label": "cat"}, {"label": "dog"}])
    dataset = dataset_in(tmp_path, "val", processors={"labels": spec("multi_class_from_file", vocab_file="labels.txt")})
    bundle = load_bundle(save_bundle(dataset, tmp_path / "bundle"))
    for owner in (dataset, bundle):
        assert [owner.labels.labels[sample.class_index] for sample in dataset] == ["cat", "dog"]


def test_an_image_folder_whose_evaluation_lacks_a_class(tmp_path):
    for name in ("train/cat", "train/Dog", "train/emu", "val/emu"):
        (tmp_path / name).mkdir(parents=True)
        noise(8, 8).save(tmp_path / name / "a.png")
    entry = {"annotations": None, "images": {"train": "train", "val": "val"}, "processors": {"p": chain("ToTensor")}}
    dataset = dataset_in(tmp_path, "val", **entry)
    bundle = load_bundle(save_bundle(dataset, tmp_path / "bundle"))
    assert dataset.labels == bundle.labels == ImageFolder(tmp_path / "train").classes
    assert bundle.labels[dataset[0].label] == "emu"
    assert dataset_in(tmp_path, annotations=None, images="val/emu").labels is None
