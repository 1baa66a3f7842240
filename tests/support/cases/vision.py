import numpy as np
import torch

from support import NORMALIZE, noise, spec
from support.cases import Case

MEAN_STD = NORMALIZE["params"]
RNG = np.random.default_rng(0)


def floats(*shape):
    return torch.from_numpy(RNG.random(shape, np.float32))


def target(count):
    boxes = [[1 + i, 2, 9 + 4 * i, 15] for i in range(count)]
    return {"boxes": boxes, "labels": list(range(count)), "area": [50] * count, "iscrowd": [0] * count, "image_id": 7}


BOX = {"bounding_box": {"top_left_x": 1, "top_left_y": 2, "width": 3, "height": 4}}
PICTURES = [{"image": noise(20 + i, 30, mode, seed=i)} for i, mode in enumerate(("RGB", "L", "RGB"))]
PLANES = [{"image": floats(3, 4 + i, 5)} for i in range(3)]
SCENES = [item | {"target": target(2 * i)} for i, item in enumerate(PICTURES)]
CLIPS = [{"video": floats(3, 2, 6 + i, 7)} for i in range(3)]
FRAMES = [{"video": (floats(2, 6 + i, 7, 3) * 255).byte()} for i in range(3)]
FLIP, RESIZE = spec("detection_random_horizontal_flip"), spec("detection_random_resize", sizes=[9, 12, [7, 8]])
CROP = spec("detection_random_size_crop", min_size=4, max_size=12)
DETR = spec(
    "detr_image_and_target",
    train_image_sizes=[10, 14, 18],
    train_resize_random_sizes=[16, 24],
    train_crop_size=[8, 20],
    test_image_size=12,
    max_size=22,
)
VIDEO_STEPS = ["video_to_tensor", spec("RandomCrop", size=4), "video_random_horizontal_flip", NORMALIZE]

CASES = [
    Case(spec("bbox", max_length=2), [{"info": [BOX] * count} for count in (0, 1, 3)]),
    Case(spec("transformer_bbox"), [{"bbox": floats(n, 4), "image_width": 4, "image_height": 3} for n in (0, 2)]),
    Case(spec("copy", max_length=3), [{"blob": floats(n, 2).numpy()} for n in (0, 2, 5)]),
    Case(spec("masked_region", mask_probability=0.5), [{"image_feature": floats(n, 3)} for n in (0, 9, 20)]),
    Case(
        spec("multi_view", views={"a": {"count": 2, "transforms": [spec("RandomCrop", size=5), "ToTensor"]}}), PICTURES
    ),
    Case(spec("vilt_image_processor", size=[6, 5]), PICTURES, in_chain=True),
    *(Case(spec("ResizeShortest", min_size=size, max_size=14), PICTURES, in_chain=True) for size in (6, [5, 7, 9])),
    Case(spec("NormalizeBGR255", **MEAN_STD, to_bgr255=True, pad_size=6), PLANES, in_chain=True),
    Case(spec("frcnn_preprocess", input={"min_size_test": 8}), PICTURES, in_chain=True),
    *(Case(step, SCENES, in_chain=True) for step in (spec("detection_to_tensor"), FLIP, RESIZE, CROP, DETR)),
    Case(spec("detection_normalize", **MEAN_STD), [item | {"target": target(1)} for item in PLANES], in_chain=True),
    Case(spec("detection_compose", transforms=[FLIP, CROP, RESIZE, "detection_to_tensor"]), SCENES, in_chain=True),
    Case(spec("detection_random_select", transforms1=CROP, transforms2=[FLIP, RESIZE]), SCENES, in_chain=True),
    *(Case(spec(name), FRAMES) for name in ("video_to_tensor", "permute_and_rescale")),
    *(Case(spec(name, size=[4, 5]), CLIPS) for name in ("video_resize", "video_center_crop", "video_random_crop")),
    Case(spec("video_random_horizontal_flip"), CLIPS),
    Case(spec("video_normalize", **MEAN_STD), CLIPS),
    Case(spec("video_pad", padding=[1, 2, 0, 1]), CLIPS),
    Case(spec("video_transforms", transforms=VIDEO_STEPS), FRAMES),
    Case(spec("truncate_or_pad", output_size=5), [{"audio": floats(2, n)} for n in (0, 3, 8)]),
]
