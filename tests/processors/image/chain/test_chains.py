import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from mmproc import ConfigError, DataError, ProcessorError, as_transform, build_loader, build_processor, registry
from mmproc.processors import BaseProcessor
from support import assert_same, chain, dataset_in, dataset_of, make, noise, spec

HALF = spec("Normalize", mean=[0.5], std=[0.5])


def run(image, *steps, **params):
    return build_processor(chain(*steps, **params))(image)


@registry.register_processor("invert_dict")
class InvertDict(BaseProcessor):
    def __call__(self, item):
        return {"image": 1 - item["image"]}


@registry.register_processor("invert_bare")
class InvertBare(BaseProcessor):
    wants_bare_value = True

    def __call__(self, image):
        return 1 - image


@registry.register_processor("drop_tall")
class DropTall(BaseProcessor):
    def __call__(self, item):
        return None if item["image"].height > item["image"].width else item


@pytest.mark.parametrize("name", ["invert_dict", "invert_bare"])
def test_a_processor_works_in_our_chain_in_a_compose_and_at_top_level(name):
    image = noise(4, 5)
    expected = 1 - v1.ToTensor()(image)
    assert_same(run(image, "ToTensor", name), expected)
    assert_same(v1.Compose([v1.ToTensor(), as_transform(make(name))])(image), expected)
    dataset = dataset_of([{"image": image}], processors={"first": chain("ToTensor"), "second": {"type": name}})
    assert_same(dataset[0].image, expected)


def test_any_processor_can_be_wrapped():
    assert v1.Compose([str.upper, as_transform(make("simple_sentence"), key="text")])("a b") == ["a", "b"]


def test_a_step_can_drop_the_sample(photos):
    steps = [spec("RandomApply", transforms=["drop_tall"], p=1), spec("Resize", size=[4, 4]), "ToTensor"]
    loader = build_loader(dataset_in(photos, processors={"p": chain(*steps)}), 12)
    (batch,) = loader
    assert (batch.id.tolist(), batch.image.shape, loader.stats.dropped) == (list(range(8)), (8, 3, 4, 4), {"p": 4})
    with pytest.raises(ProcessorError, match="a Compose cannot drop"):
        as_transform(make("drop_tall"))(noise(5, 4))


def test_it_serves_as_an_image_folders_transform(tmp_path):
    (tmp_path / "cat").mkdir()
    noise(9, 9).save(tmp_path / "cat" / "0.png")
    ours = ImageFolder(tmp_path, transform=build_processor(chain(spec("Resize", size=4), "ToTensor")))
    assert_same(ours[0], ImageFolder(tmp_path, transform=v1.Compose([v1.Resize(4), v1.ToTensor()]))[0])


def test_only_the_image_changes():
    item = {"ids": torch.tensor([[[1, 2]]]), "image": torch.tensor([[[1, 2]]])}
    result = run(item, spec("v2.RandomHorizontalFlip", p=1))
    assert (result["ids"].tolist(), result["image"].tolist()) == ([[[1, 2]]], [[[2, 1]]])


def test_names_and_values_that_yaml_cannot_spell():
    nested = spec("RandomChoice", transforms=[spec("Resize", size=3, interpolation="InterpolationMode.BICUBIC")])
    steps = build_processor(
        chain(nested, spec("ToDtype", dtype="torch.float16"), spec("Pad", padding=1, fill=[1, 2, 3]))
    ).transforms
    assert steps[0].transforms[0].interpolation is v1.InterpolationMode.BICUBIC
    assert (type(steps[0]), type(steps[1]), steps[1].dtype) == (v1.RandomChoice, v2.ToDtype, torch.float16)
    assert steps[2](noise(1, 1)).getpixel((0, 0)) == (1, 2, 3)
    assert run(noise(4, 4), {"type": "Resize", "params": [2, 3]}, v1.ToTensor()).shape == (3, 2, 2)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["ToTensr"], r"params\.transforms\.0: unknown transform 'ToTensr'\. Did you mean 'ToTensor'"),
        (["ToTensor", spec("Resize", sise=3)], r"transforms\.1\.params\.sise: .*Did you mean 'size'"),
        (["Resize"], r"params\.size: is required by Resize"),
        ([spec("Resize", size="(224, 224)")], r"write \[224, 224\]"),
        ([spec("CenterCrop", size=0)], "whole numbers above 0"),
        ([spec("Resize", size=8, max_size=8)], "max_size: must be"),
        ([spec("Resize", size=3, interpolation="cubic")], "Did you mean 'bicubic'"),
        ([spec("ColorJitter", hue=3)], "ColorJitter refuses"),
        ([spec("RandomHorizontalFlip", p=50)], r"params\.p: "),
        ([spec("RandomApply", transforms=["Nope"])], r"0\.params\.transforms\.0: unknown"),
        (["ToImage", spec("ToDtype", dtype="float32"), HALF], r"transforms\.1: .*Add `scale: true`"),
        (["ToTensor", spec("Normalize", mean=[0], std=[0])], "divide by zero"),
    ],
)
def test_mistakes_are_refused_when_built(steps, message):
    with pytest.raises(ConfigError, match=message):
        build_processor(chain(*steps))


def test_levels_up_to_255_may_be_normalised_as_such():
    steps = ["ToImage", spec("ToDtype", dtype="float32"), spec("Normalize", mean=[127.5], std=[127.5])]
    assert run(np.full((1, 1, 1), 255, np.uint8), *steps).item() == 1


@pytest.mark.parametrize("fuse", [True, False])
def test_arrays_and_paths_are_converted_or_refused(tmp_path, fuse):
    image, resize = noise(8, 8), spec("v2.Resize", size=4)
    image.save(tmp_path / "a.png")
    flipped_twice = np.asarray(image)[:, ::-1, ::-1].copy()[:, ::-1, ::-1]
    for value in (np.asarray(image), flipped_twice, tmp_path / "a.png", (tmp_path / "a.png").read_bytes()):
        assert_same(run(value, resize, fuse=fuse), v2.Resize(4)(image))
    for value, steps in ((np.ones((8, 8, 3)), [resize]), (None, [resize]), (image, [spec("ToDtype", dtype="float32")])):
        with pytest.raises(DataError):
            run(value, *steps, fuse=fuse)


def test_steps_that_work_in_place_leave_the_source_alone():
    held = torch.ones(1, 2, 2)
    dataset = dataset_of([{"image": held}], processors={"p": chain(spec("Normalize", mean=[2], std=[1], inplace=True))})
    loader = build_loader(dataset)
    assert [batch.image.mean() for _ in range(3) for batch in loader] == [-1] * 3
    assert held.mean() == 1


def test_boxes_and_masks_move_with_the_image():
    image, boxes, labels = noise(30, 40), torch.tensor([[2.0, 3, 20, 25], [0, 0, 1, 1]]), torch.tensor([5, 6])
    masks = torch.randint(2, (2, 30, 40), dtype=torch.uint8)
    steps = [spec("RandomResizedCrop", size=16), "RandomHorizontalFlip", "SanitizeBoundingBoxes", "ToTensor"]
    processor = build_processor(chain(*steps, boxes="bbox", masks="mask", labels="classes"))
    native = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()])
    wrapped = tv_tensors.BoundingBoxes(boxes, format="xyxy", canvas_size=(30, 40))
    for seed in range(5):
        torch.manual_seed(seed)
        ours = processor({"image": image, "bbox": boxes.tolist(), "mask": masks, "classes": labels})
        torch.manual_seed(seed)
        theirs = native({"image": image, "bbox": wrapped, "mask": tv_tensors.Mask(masks), "labels": labels})
        assert_same(ours, {"image": v1.ToTensor()(theirs.pop("image")), "classes": theirs.pop("labels"), **theirs})
    empty = processor({"image": image, "bbox": [], "mask": masks[:0], "classes": []})
    assert (empty["bbox"].shape, empty["classes"].dtype) == ((0, 4), torch.int64)


def test_images_of_unlike_sizes_get_an_error_that_names_them(photos):
    dataset = dataset_in(photos, processors={"p": chain("ToTensor")})
    assert [sample.image.shape[1] for sample in dataset[:2]] == [40, 43]
    with pytest.raises(DataError, match=r"field 'image'.*line 1.*\[3, 40, 70\].*line 2.*\[3, 43, 69\]"):
        list(build_loader(dataset, 2))
