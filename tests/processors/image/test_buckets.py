import math

import pytest
from PIL import Image

from mmproc import ConfigError, build_loader, build_processor, export_dataset
from mmproc.core.images.jpeg import Jpeg
from support import assert_same, chain, dataset_in, differ, noise, spec, write_jsonl

STEPS = {"bucket": spec("aspect_bucket", size=32, step=8), "tensor": chain("ToTensor")}


@pytest.fixture
def folder(tmp_path):
    for number in range(40):
        exif = Image.Exif()
        exif[0x112] = 6 if number % 7 == 0 else 1
        noise(10 + number * 37 % 90, 10 + number * 53 % 80, seed=number).save(tmp_path / f"{number}.jpg", exif=exif)
    write_jsonl(tmp_path / "train.jsonl", [{"id": number, "image": f"{number}.jpg"} for number in range(40)])
    return tmp_path


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_sample_says_how_pillow_would_make_it(folder, split):
    data = dataset_in(folder, split, processors={"bucket": STEPS["bucket"]})
    shapes = data.bucket.shapes
    assert (32, 32) in shapes and all(h * w <= 32 * 32 and h % 8 == w % 8 == 0 for h, w in shapes)
    for index, sample in enumerate(data):
        whole, (top, left), (height, width) = (
            data.raw_sample(index).image,
            *(sample[k].tolist() for k in ("crop_offset", "target_size")),
        )
        assert sample.original_size.tolist() == [whole.height, whole.width]
        nearest = min(
            shapes, key=lambda shape: abs(math.log(shape[0] / shape[1]) - math.log(whole.height / whole.width))
        )
        assert (height, width) == shapes[sample.bucket] == nearest
        scale = max(height / whole.height, width / whole.width)
        resized = whole.resize((round(whole.width * scale), round(whole.height * scale)), Image.Resampling.BICUBIC)
        assert_same(sample.image, resized.crop((left, top, left + width, top + height)))
    first = list(data)
    data.set_epoch(1)
    assert differ(list(data), first) == (split == "train")


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"is_export": True}])
def test_each_batch_has_one_shape(folder, options, monkeypatch):
    data = dataset_in(folder, processors=STEPS, stream="stream" in options)
    if "is_export" in options:
        export_dataset(data, folder / "export")
        data = dataset_in(folder, annotations="export")
    with monkeypatch.context() as patched:
        patched.setattr(Jpeg, "decode", None)
        loader = build_loader(data, 4, bucket_by="bucket", shuffle=True, num_workers=2, shuffle_buffer=16)
    batches = list(loader)
    assert sorted(number for batch in batches for number in batch.id.tolist()) == list(range(40))
    assert all(
        len(batch.bucket.unique()) == 1 and list(batch.image.shape[2:]) == batch.target_size[0].tolist()
        for batch in batches
    )
    assert len(batches) < 20


def test_mistakes_are_named(folder):
    with pytest.raises(ConfigError, match="multiple of `step`"):
        build_processor(spec("aspect_bucket", size=100))
    with pytest.raises(ConfigError, match="numbers buckets"):
        build_loader(dataset_in(folder, processors=STEPS), bucket_by="bucket", max_tokens=9)
