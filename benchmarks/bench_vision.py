"""Regions, pictures, detection and clips in a direct call on one core, against plain torch and torchvision."""

import random

import numpy as np
import torch
from harness import race, ratio_row, spec
from image_peers import MEAN, STD
from PIL import Image
from torch.nn.functional import interpolate, pad
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from mmproc import build_processor

CAFFE = [102.9801, 115.9465, 122.7717]
SCALES = list(range(480, 801, 32))
BOXES = torch.tensor([[10.0 * i, 8 * i, 10 * i + 120, 8 * i + 90] for i in range(8)])
TARGET = {"boxes": BOXES, "labels": torch.arange(8), "area": torch.ones(8), "iscrowd": torch.zeros(8).long()}


class Calls:
    """Each pass calls a function on every input, with the same draws."""

    def __init__(self, function, inputs):
        self.function, self.inputs = function, inputs

    def __iter__(self):
        random.seed(0)
        torch.manual_seed(0)
        return map(self.function, self.inputs)


def opened(path):
    return Image.open(path).convert("RGB")


def region_work():
    features = [torch.rand(100, 2048)] * 100
    info = [{"bounding_box": {"top_left_x": i, "top_left_y": i, "width": 9, "height": 5}} for i in range(20)]
    located = {"bbox": np.random.default_rng(0).random((100, 4), np.float32), "image_width": 640, "image_height": 480}

    def bbox(item):
        boxes = (entry["bounding_box"] for entry in item["info"])
        rows = torch.tensor([[b["top_left_x"], b["top_left_y"], b["width"], b["height"]] for b in boxes]).float()
        rows = pad(rows, (0, 0, 0, 50 - len(rows)))
        return torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:]], 1), rows[:, 2], rows[:, 3], ["xyxy"] * 50

    def transformer_bbox(item):
        boxes = torch.from_numpy(item["bbox"]) / torch.tensor([item["image_width"], item["image_height"]] * 2)
        return item | {"bbox": torch.cat([boxes, (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True)], 1)}

    def masked_region(item):
        rows, rolls = item["image_feature_0"].clone(), torch.rand(100)
        rows[rolls < 0.135] = 0
        return rows, torch.where(rolls < 0.15, 1, -1)

    yield "20 boxes", spec("bbox"), bbox, [{"info": info}] * 500
    yield "100 boxes", spec("transformer_bbox"), transformer_bbox, [located] * 500
    yield "100×2048", spec("copy", max_length=128), lambda rows: pad(rows, (0, 0, 0, 28)), features
    yield "100×2048", spec("masked_region"), masked_region, [{"image_feature_0": rows} for rows in features]


def picture_work(paths, pictures, planes):
    vilt = v1.Compose([opened, v1.Resize([384, 384]), v1.ToTensor(), v1.Normalize([0.5], [0.5])])
    resize, plain_resize = spec("ResizeShortest", min_size=800, max_size=1333), v1.Resize(800, max_size=1333)
    bgr = spec("NormalizeBGR255", mean=CAFFE, std=[1, 1, 1], to_bgr255=True)

    def plain_bgr(image):
        return functional.normalize(image.flip(0).mul_(255), CAFFE, [1, 1, 1], inplace=True)

    def frcnn(pixels):
        image = functional.resize(pixels.permute(2, 0, 1).flip(0).float(), 800, max_size=1333, antialias=False)
        return functional.normalize(image.contiguous(), CAFFE, [1, 1, 1], inplace=True)

    yield "JPEG to 384×384", spec("vilt_image_processor", size=[384, 384]), vilt, paths
    yield "PIL to 800", resize, plain_resize, pictures
    yield "tensor", bgr, plain_bgr, planes
    chain = spec("torchvision_transforms", transforms=[resize, "ToTensor", bgr])
    yield "those two on a JPEG", chain, v1.Compose([opened, plain_resize, v1.ToTensor(), plain_bgr]), paths
    yield "tensor to 800", spec("frcnn_preprocess"), frcnn, [torch.from_numpy(np.array(image)) for image in pictures]


def with_boxes(*steps):
    """v2's steps on Pillow's pixels, which are the ones that the detection processors must give."""
    transform = v2.Compose(steps)

    def run(item):
        image = item["image"] if isinstance(item["image"], Image.Image | torch.Tensor) else opened(item["image"])
        boxes = tv_tensors.BoundingBoxes(BOXES, format="xyxy", canvas_size=v2.functional.get_size(image))
        return transform({"image": image, "boxes": boxes, "labels": TARGET["labels"]})

    return run


def as_float(sample):
    return sample | {"image": functional.to_tensor(sample["image"])}


def random_size_crop(least, most):
    def crop(sample):
        width, height = (random.randint(min(least, side), min(most, side)) for side in sample["image"].size)
        return v2.SanitizeBoundingBoxes()(v2.RandomCrop((height, width))(sample))

    return crop


def detection_work(paths, pictures, planes):
    paths, pictures, planes = ([{"image": x, "target": TARGET} for x in form] for form in (paths, pictures, planes))
    flip, resize = spec("detection_random_horizontal_flip", p=1), spec("detection_random_resize", sizes=[800])
    crop, normalize = (
        spec("detection_random_size_crop", min_size=200, max_size=400),
        spec("detection_normalize", mean=MEAN, std=STD),
    )
    plain_flip, plain_resize, centred = (
        v2.RandomHorizontalFlip(1),
        v2.Resize(800),
        v2.ConvertBoundingBoxFormat("CXCYWH"),
    )
    ending = as_float, v2.Normalize(MEAN, STD, inplace=True), centred
    yield "PIL", spec("detection_to_tensor"), with_boxes(as_float), pictures
    yield "tensor", normalize, with_boxes(v2.Normalize(MEAN, STD), centred), planes
    yield "PIL", flip, with_boxes(plain_flip), pictures
    yield "PIL to 800", resize, with_boxes(plain_resize), pictures
    yield "PIL", crop, with_boxes(random_size_crop(200, 400)), pictures
    select = spec("detection_random_select", transforms1=resize, transforms2=flip, p=1)
    yield "PIL to 800", select, with_boxes(v2.RandomChoice([plain_resize, plain_flip], [1, 0])), pictures
    compose = spec("detection_compose", transforms=[flip, resize, "detection_to_tensor", normalize])
    yield "JPEG to 800", compose, with_boxes(plain_flip, plain_resize, *ending), paths

    sizes = {"train_image_sizes": SCALES, "train_resize_random_sizes": [400, 500, 600], "train_crop_size": [384, 600]}
    detr = spec("detr_image_and_target", **sizes, test_image_size=800, max_size=1333)
    augmenting = (
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.RandomShortestSize([400, 500, 600]), random_size_crop(384, 600)]),
        v2.RandomShortestSize(SCALES, 1333),
    )
    yield "JPEG, train", detr, with_boxes(*augmenting, *ending), paths * 3
    testing = [item | {"dataset_type": "val"} for item in paths]
    yield "JPEG, val", detr, with_boxes(v2.Resize(800, max_size=1333), *ending), testing


def clip_work():
    frames = [torch.randint(256, (16, 240, 320, 3), dtype=torch.uint8)] * 4
    mean, std = torch.tensor([MEAN, STD])[..., None, None, None]

    def to_tensor(clip):
        return clip.permute(3, 0, 1, 2).float() / 255

    clips, size = [to_tensor(frames[0])] * 4, "16×240×320"
    yield size, spec("video_to_tensor"), to_tensor, frames
    yield size, spec("video_resize", size=[128, 171]), lambda c: interpolate(c, (128, 171), mode="bilinear"), clips
    yield size, spec("video_center_crop", size=[112, 112]), v1.CenterCrop(112), clips * 100
    yield size, spec("video_random_crop", size=[112, 112]), v1.RandomCrop(112), clips * 100
    yield size, spec("video_random_horizontal_flip", p=1), functional.hflip, clips
    yield size, spec("video_normalize", mean=MEAN, std=STD), lambda clip: (clip - mean) / std, clips
    yield size, spec("video_pad", padding=[4] * 4), lambda clip: pad(clip, [4] * 4), clips
    steps = [spec("Resize", size=[140, 140]), spec("RandomCrop", size=112), spec("Normalize", mean=MEAN, std=STD)]
    on_frames = v1.Compose([v1.Resize([140, 140]), v1.RandomCrop(112), v1.Normalize(MEAN, STD)])
    chain = spec("video_transforms", transforms=["permute_and_rescale", *steps])
    yield size, chain, lambda clip: on_frames(to_tensor(clip).transpose(0, 1)).transpose(0, 1), frames
    audio = [torch.rand(2, 100_000)] * 200
    yield "2×100,000", spec("truncate_or_pad", output_size=160_000), lambda wave: pad(wave[0], (0, 60_000)), audio


def rows(setting):
    torch.set_num_threads(1)
    paths = sorted((setting.data / "captions" / "images").glob("*.jpg"))[:16]
    pictures = list(map(opened, paths))
    forms = paths, pictures, list(map(functional.to_tensor, pictures))
    for work, config, plain, inputs in (*region_work(), *picture_work(*forms), *detection_work(*forms), *clip_work()):
        contenders = {"ours": Calls(build_processor(config), inputs), "plain": Calls(plain, inputs)}
        speeds, _ = race(contenders, len(inputs), setting.rounds)
        yield ratio_row(f"`{config['type']}`, {work}", speeds["ours"], "plain", speeds["plain"], None)
