import io
import random
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.transforms import CenterCrop

from mmproc import DataError, build_loader, build_processor
from support import chain, dataset_in, dataset_of, noise


def saved(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def pixels(data, **decode):
    """What user code sees, checked to be what the fused and the plain path see."""
    source = [{"image": data}]
    seen = dataset_of(source, decode=decode)[0].image
    assert seen.mode == "RGB"
    for fuse in (True, False):
        tensor = dataset_of(source, decode=decode, processors={"p": chain("PILToTensor", fuse=fuse)})[0].image
        np.testing.assert_array_equal(tensor.permute(1, 2, 0), seen)
    return np.asarray(seen)


def test_16_bit_grey_is_scaled():
    assert pixels(saved(Image.fromarray(np.full((2, 2), 32768, np.uint16))))[0, 0].tolist() == [128] * 3


def test_transparency_is_blended_on_the_background():
    data = saved(Image.fromarray(np.array([[[255, 0, 0, 0], [255, 0, 0, 128]]], np.uint8)))
    assert pixels(data).tolist() == [[[255, 255, 255], [255, 127, 127]]]
    assert pixels(data, background=[0, 0, 9])[0, 0].tolist() == [0, 0, 9]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(4, 8), kind, exif=exif)
    stored = Image.open(io.BytesIO(data))
    np.testing.assert_array_equal(pixels(data), ImageOps.exif_transpose(stored))
    np.testing.assert_array_equal(pixels(data, orientation=False), stored)


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("L", "JPEG"), ("P", "GIF"), ("1", "BMP")])
def test_colour_models(mode, kind):
    data = saved(noise(9, 7).convert(mode), kind)
    np.testing.assert_array_equal(pixels(data), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:1200]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:1200] + b"\xff\xd9"), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:1200] + bytes(9000)), "truncated"),
        (lambda path: path.write_text("<html>404</html>"), "no known image format"),
        (lambda path: path.write_bytes(b""), "the file is empty"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_bad_image_names_its_file_and_record(photos, fuse, damage, cause):
    damage(photos / "img" / "3.jpg")
    dataset = dataset_in(photos, processors={"resize": chain("ToTensor", fuse=fuse)})
    with pytest.raises(DataError, match=rf"'resize'.*train\.jsonl, line 4.*3\.jpg.*{cause}"):
        list(build_loader(dataset, 4, num_workers=2))


def test_a_file_that_is_cut_below_the_crop_is_still_an_error():
    data = saved(noise(400, 80), "JPEG")
    dataset = dataset_of([{"image": data[:-500]}], processors={"p": chain({"type": "CenterCrop", "params": [8]})})
    with pytest.raises(DataError, match="truncated"):
        dataset[0]


def test_a_jpeg_with_a_damaged_header_gives_pillows_picture_or_an_error():
    """mmproc reads the header itself, and hands the decoder a buffer of the size that it found."""
    original, agreed = saved(noise(90, 80), "JPEG"), 0
    crop = build_processor(chain({"type": "CenterCrop", "params": [20]}))
    for seed in range(500):
        rng, data = random.Random(seed), bytearray(original)
        data[rng.choice([rng.randrange(640), rng.randrange(158, 180)])] = rng.choice([0, 1, 3, 0xC0, 0xFF])
        try:
            ours = crop(bytes(data))
        except DataError:
            continue
        with suppress(OSError):  # It may stumble over damage below the crop.
            assert ours.tobytes() == CenterCrop(20)(Image.open(io.BytesIO(data)).convert("RGB")).tobytes(), seed
            agreed += 1
    assert agreed > 100
