"""Label maps keep their class numbers, and boxes fit their pictures."""

import io
import json

import numpy as np
import png
import pytest
import torch
from PIL import Image

from mmproc import DataError, build_loader, build_processor, load_bundle, save_bundle
from support import chain, dataset_in, dataset_of, noise, spec, write_jsonl

CLASSES = np.array([[2, 1, 0, 0], [3, 3, 0, 1]], np.uint8)
MASK = {"image": "image", "mask": {"dtype": "mask"}}
FLIP = chain(spec("RandomHorizontalFlip", p=1), masks="mask")


def with_palette():
    image = Image.fromarray(CLASSES)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 9, 9, 9])
    return image


def as_png(image, **options):
    image.save(stream := io.BytesIO(), "PNG", **options)
    return stream.getvalue()


def with_2_bits():
    png.Writer(4, 2, greyscale=True, bitdepth=2).write(stream := io.BytesIO(), CLASSES.tolist())
    return stream.getvalue()


FILES = {
    "palette": (as_png(with_palette(), transparency=0), CLASSES),
    "grey": (as_png(Image.fromarray(CLASSES)), CLASSES),
    "grey as RGB": (as_png(Image.fromarray(CLASSES).convert("RGB")), CLASSES),
    "16 bits": (as_png(Image.fromarray(CLASSES * np.uint16(20_000))), CLASSES * np.uint16(20_000)),
    "2 bits": (with_2_bits(), CLASSES),
    "PGM with few levels": (b"P5 4 2 20 " + CLASSES.tobytes(), CLASSES),
    "1 bit": (as_png(Image.fromarray(CLASSES > 1)), CLASSES > 1),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_mask_keeps_its_numbers_from_any_source(tmp_path, kind):
    data, expected = FILES[kind][0], torch.from_numpy(FILES[kind][1].astype(np.int64))
    (tmp_path / "mask.png").write_bytes(data)
    np.save(tmp_path / "mask.npy", FILES[kind][1])
    for value in ("mask.png", "mask.npy", data, {"bytes": data}, Image.open(io.BytesIO(data)), FILES[kind][1]):
        source = [{"image": noise(2, 4), "mask": value}]
        mask = dataset_of(source, data_dir=str(tmp_path), fields=MASK)[0].mask
        assert mask.dtype == torch.int64 and mask.equal(expected)
    flipped = build_processor(FLIP)({"image": noise(2, 4), "mask": tmp_path / "mask.png"})
    assert flipped["mask"].equal(expected.flip(1))


def test_a_mask_of_colours_and_a_missing_one_are_refused(tmp_path):
    with pytest.raises(DataError, match="must hold class numbers, but this one has colours"):
        dataset_of([{"mask": as_png(noise(2, 4))}], fields={"mask": {"dtype": "mask"}})[0]
    write_jsonl(tmp_path / "train.jsonl", [{"mask": "a.png"}])
    with pytest.raises(FileNotFoundError, match="none of the first masks"):
        dataset_in(tmp_path, fields={"mask": {"dtype": "mask"}})


def coco(folder, size, box=(1, 1, 5, 5), **entry):
    exif = Image.Exif()
    exif[274] = 6
    if not (folder / "a.jpg").exists():
        noise(40, 80).save(folder / "a.jpg", exif=exif)
    images = [{"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}]
    content = {"images": images, "annotations": [{"image_id": 1, "category_id": 1, "bbox": box}]}
    (folder / "a.json").write_text(json.dumps(content))
    return dataset_in(folder, annotations="a.json", **entry)


@pytest.mark.parametrize("orientation", [False, True])
@pytest.mark.parametrize("processors", [None, {"p": "detection_to_tensor"}])
def test_a_photo_is_turned_as_its_annotations_say(tmp_path, orientation, processors):
    for size in ((40, 80), (80, 40), (40, 80)):
        entry = {"decode": {"orientation": orientation}, "processors": processors, "cache": {"dir": "cache"}}
        image = coco(tmp_path, size, **entry)[0].image
        assert (image.shape[:0:-1] if processors else image.size) == size


def test_boxes_for_another_size_or_outside_the_picture_are_bad_samples(tmp_path):
    with pytest.raises(DataError, match=r"for a picture of 160×80, but .*a\.jpg is 80×40"):
        list(build_loader(coco(tmp_path, (160, 80))))
    with pytest.raises(DataError, match="wholly outside the picture of 80×40"):
        coco(tmp_path, (80, 40), box=(10, 60, 5, 5))[0]
    assert coco(tmp_path, (0, 0))[0].image.size == (40, 80)


def test_a_dataset_with_masks_can_be_bundled(tmp_path):
    (tmp_path / "a.png").write_bytes(FILES["palette"][0])
    write_jsonl(tmp_path / "train.jsonl", [{"image": "a.png", "mask": "a.png"}])
    save_bundle(dataset_in(tmp_path, "val", fields=MASK), tmp_path / "bundle")
    sample = load_bundle(tmp_path / "bundle")(dict.fromkeys(MASK, FILES["palette"][0]))
    assert sample.mask.tolist() == CLASSES.tolist()
