"""Today's training recipes, as mmproc and as each peer spells them."""

from importlib.util import find_spec

import torch
from harness import spec
from image_peers import BATCH, MEAN, PILLOW, STD, WORKERS, Dali, Spdl, data_loader, read_with_opencv
from PIL import Image
from torchvision import transforms as v1
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import v2

NORMALIZE = spec("Normalize", mean=MEAN, std=STD)


def sometimes(p, step):
    return spec("RandomApply", transforms=[step], p=p)


def view(size=224, scale=(0.08, 1.0), blur=0.5, solarize=0.2, how="bilinear"):
    """A self-supervised view. Peers read these arguments too."""
    return [
        spec("RandomResizedCrop", size=size, scale=list(scale), interpolation=how),
        spec("RandomHorizontalFlip"),
        sometimes(0.8, spec("ColorJitter", brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)),
        spec("RandomGrayscale", p=0.2),
        sometimes(blur, spec("GaussianBlur", kernel_size=23)),
        spec("RandomSolarize", threshold=128, p=solarize),
        spec("ToTensor"),
        NORMALIZE,
    ]


RAND_AUGMENT = [
    spec("RandomResizedCrop", size=224, interpolation="bicubic"),
    spec("RandomHorizontalFlip"),
    spec("RandAugment", interpolation="bilinear"),
    spec("ToTensor"),
    NORMALIZE,
    spec("RandomErasing", p=0.25),
]
SIMCLR = [(1, {})]
DINO = [(2, {"scale": (0.4, 1.0), "solarize": 0.0}), (8, {"size": 96, "scale": (0.05, 0.4), "solarize": 0.0})]
"""The number of views in each group, and the arguments of `view`."""


def composed(steps, module=v1):
    """The steps in torchvision. With v2 they work on the uint8 tensor that its own decoder gives."""

    def built(step):
        name, params = step["type"], dict(step["params"])
        if "transforms" in params:
            params["transforms"] = list(map(built, params["transforms"]))
        if "interpolation" in params:
            params["interpolation"] = v1.InterpolationMode(params["interpolation"])
        if module is v2 and name == "ToTensor":
            return v2.ToDtype(torch.float32, scale=True)
        return getattr(module, name)(**params, **{"inplace": True} if name in ("Normalize", "RandomErasing") else {})

    return module.Compose(list(map(built, steps)))


def albumentations_view(size=224, scale=(0.08, 1.0), blur=0.5, solarize=0.2):
    import albumentations as A

    transform = A.Compose(
        [
            A.RandomResizedCrop((size, size), scale=scale),
            A.HorizontalFlip(),
            A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur(
                sigma_limit=(0.1, 2.0), p=blur
            ),  # It sizes its kernel by sigma, which is faster than 23 taps.
            A.Solarize(p=solarize),
            A.Normalize(MEAN, STD),
        ]
    )
    return lambda pixels: transform(image=pixels)["image"]


def dali_view(images, size=224, scale=(0.08, 1.0), blur=0.5, solarize=0.2):
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug import augmentations

    images = fn.random_resized_crop(images, size=[size, size], random_area=list(scale))
    if fn.random.coin_flip(probability=0.8):
        factors = {name: fn.random.uniform(range=[0.6, 1.4]) for name in ("brightness", "contrast", "saturation")}
        images = fn.color_twist(images, hue=fn.random.uniform(range=[-36, 36]), **factors)
    if fn.random.coin_flip(probability=0.2):
        images = fn.hsv(images, saturation=0)
    if fn.random.coin_flip(probability=blur):
        images = fn.gaussian_blur(images, sigma=fn.random.uniform(range=[0.1, 2.0]))
    if solarize and fn.random.coin_flip(probability=solarize):
        images = augmentations.solarize.op(images, types.Constant(128, types.UINT8))
    return Dali.finished(images, fn.random.coin_flip())


def dali_rand_augment(data):
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug import rand_augment

    images = fn.decoders.image_random_crop(data, random_area=[0.08, 1.0])
    images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_CUBIC)
    # It is spared the erasing.
    return Dali.finished(rand_augment.rand_augment(images, n=2, m=9, shape=[224, 224]), fn.random.coin_flip())


def _torchvision_peers(paths, groups, batch_size):
    def of_file(read, module):
        transforms = [transform for count, steps in groups for transform in [composed(steps, module)] * count]
        return lambda path: [transform(image) for image in [read(path)] for transform in transforms]

    return {
        PILLOW: data_loader(paths, of_file(lambda path: Image.open(path).convert("RGB"), v1), batch_size),
        "torchvision v2": data_loader(
            paths, of_file(lambda path: decode_jpeg(read_file(path), mode="RGB"), v2), batch_size
        ),
    }


def view_peers(paths, groups, batch_size=BATCH):
    """Each decodes a file once for all its views."""
    found = _torchvision_peers(paths, [(count, view(**options)) for count, options in groups], batch_size)
    views = [each for count, options in groups for each in [albumentations_view(**options)] * count]

    def all_views(path):
        pixels = read_with_opencv(path)
        return [each(pixels) for each in views]

    def as_tensors(path):
        return [torch.from_numpy(pixels).permute(2, 0, 1) for pixels in all_views(path)]

    found["albumentations"] = data_loader(paths, as_tensors, batch_size)
    found["SPDL + albumentations"] = Spdl(paths, all_views, batch_size)
    if find_spec("kornia") and groups is SIMCLR:
        from kornia import augmentation as K

        colours = K.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8), K.RandomGrayscale(p=0.2)
        found["Kornia"] = _kornia(
            paths,
            view(),
            *colours,
            K.RandomGaussianBlur(23, (0.1, 2.0)),
            K.RandomSolarize(p=0.2),
            K.Normalize(MEAN, STD),
        )
    if Dali.is_installed():

        def graph(data):
            from nvidia.dali import fn

            images = fn.decoders.image(data)
            return tuple(dali_view(images, **options) for count, options in groups for _ in range(count))

        found["DALI on the CPU"] = Dali(paths, graph, batch_size)
    return found


def rand_augment_peers(paths):
    """albumentations has no RandAugment."""
    found = _torchvision_peers(paths, [(1, RAND_AUGMENT)], BATCH)
    if Dali.is_installed():
        found["DALI on the CPU"] = Dali(paths, dali_rand_augment)
    if find_spec("kornia"):
        from kornia import augmentation as K

        # It picks the operations once for a whole batch, which is less work and less variety.
        steps = K.auto.RandAugment(2, 9), K.Normalize(MEAN, STD), K.RandomErasing(p=0.25)
        found["Kornia"] = _kornia(paths, RAND_AUGMENT, *steps)
    return found


def _kornia(paths, recipe, *steps):
    """Kornia works on batches, so torchvision does the recipe's crop and flip first."""
    crop, rest = composed([*recipe[:2], spec("ToTensor")], v2), torch.no_grad()(torch.nn.Sequential(*steps))

    def make_batch(some):
        return rest(torch.stack([crop(decode_jpeg(read_file(path), mode="RGB")) for path in some]))

    return torch.utils.data.DataLoader(
        paths, BATCH, num_workers=WORKERS, persistent_workers=True, collate_fn=make_batch
    )
