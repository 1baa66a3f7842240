"""JPEG files to normalised 224×224 batches of 64 on two workers, as each peer does it best."""

import os
import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import v2

BATCH, WORKERS = 64, 2
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PILLOW = "Pillow + torchvision"

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
warnings.filterwarnings("ignore", message="(?s).*decod.*deprecated")


class Mapped(torch.utils.data.Dataset):
    def __init__(self, items, function):
        self.items, self.function = items, function

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


def data_loader(items, function, batch_size=BATCH):
    return DataLoader(Mapped(items, function), batch_size, num_workers=WORKERS, persistent_workers=True)


def geometry(module, train):
    if train:
        return [module.RandomResizedCrop(224), module.RandomHorizontalFlip()]
    return [module.Resize(256), module.CenterCrop(224)]


def pillow_chain(train, *extra):
    transform = v1.Compose([*geometry(v1, train), *extra, v1.ToTensor(), v1.Normalize(MEAN, STD)])
    return lambda path: transform(Image.open(path).convert("RGB"))


def v2_chain(train):
    steps = [*geometry(v2, train), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    transform = v2.Compose(steps)
    return lambda path: transform(decode_jpeg(read_file(path), mode="RGB"))


def read_with_opencv(path):
    import cv2

    cv2.setNumThreads(0)
    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def albumentations_chain(train, read=read_with_opencv):
    """It does not antialias, so its pixels are not torchvision's."""
    import albumentations as A

    steps = (
        [A.RandomResizedCrop((224, 224)), A.HorizontalFlip()]
        if train
        else [A.SmallestMaxSize(256), A.CenterCrop(224, 224)]
    )
    transform = A.Compose([*steps, A.Normalize(MEAN, STD)])
    return lambda path: transform(image=read(path))["image"]


class Spdl:
    """`function` in SPDL's threads. It gives a list of views, which stay channels-last to spare a transposing copy."""

    def __init__(self, items, function, batch_size=BATCH):
        self.items, self.function, self.batch_size = items, function, batch_size

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        def make_batch(items):
            batches = None
            for row, views in enumerate(map(self.function, items)):
                batches = batches or [np.empty((len(items), *view.shape), np.float32) for view in views]
                for batch, view in zip(batches, views, strict=True):
                    batch[row] = view
            return [torch.from_numpy(batch).permute(0, 3, 1, 2) for batch in batches]

        builder = PipelineBuilder().add_source(self.items).aggregate(self.batch_size)
        pipeline = builder.pipe(make_batch, concurrency=WORKERS).add_sink(2).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline


class Dali:
    """Runs `steps` on the files' bytes, on the CPU. Its batches are not even copied into torch tensors."""

    def __init__(self, paths, steps, batch_size=BATCH):
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=batch_size, num_threads=WORKERS, device_id=None, enable_conditionals=True)
        def graph():
            return steps(fn.readers.file(files=paths)[0])

        self.graph, self.steps = graph, len(paths) // batch_size

    @staticmethod
    def is_installed():
        return bool(find_spec("nvidia") and find_spec("nvidia.dali"))

    @staticmethod
    def finished(images, mirror, **options):
        from nvidia.dali import fn, types

        levels = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
        return fn.crop_mirror_normalize(images, mirror=mirror, dtype=types.FLOAT, **levels, **options)

    def __iter__(self):
        """A new pipeline each time, since one that lived on would work ahead during another's turn."""
        pipeline = self.graph()
        pipeline.build()
        return (pipeline.run() for _ in range(self.steps))


def dali_chain(train, data):
    """It decodes only the crop where it can."""
    from nvidia.dali import fn

    if train:
        images = fn.resize(fn.decoders.image_random_crop(data, random_area=[0.08, 1.0]), size=[224, 224])
        return Dali.finished(images, fn.random.coin_flip())
    return Dali.finished(fn.resize(fn.decoders.image(data), resize_shorter=256), 0, crop=[224, 224])


def pillow_draft_chain(train):
    """Pillow's own reduced decode, at the smallest scale that leaves enough pixels for the smallest crop."""
    transform = v1.Compose([*geometry(v1, train), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    side = round(224 / 0.08**0.5) if train else 256

    def load(path):
        image = Image.open(path)
        image.draft("RGB", (side, side))
        return transform(image.convert("RGB"))

    return load


def peers_on_pixels(paths, train):
    """Peers that hold in memory what our cache holds: whole pictures for training, and crops for evaluation."""
    import albumentations as A

    decoded = [read_with_opencv(path) for path in paths]
    if train:
        function = albumentations_chain(True, read=lambda pixels: pixels)
    else:
        crop, normalize = A.Compose([A.SmallestMaxSize(256), A.CenterCrop(224, 224)]), A.Normalize(MEAN, STD)
        decoded = [np.ascontiguousarray(crop(image=pixels)["image"]) for pixels in decoded]

        def function(pixels):
            return normalize(image=pixels)["image"]

    return {
        "albumentations on pixels": data_loader(
            decoded, lambda pixels: torch.from_numpy(function(pixels)).permute(2, 0, 1)
        ),
        "SPDL + albumentations on pixels": Spdl(decoded, lambda pixels: [function(pixels)]),
    }


def peers(paths, train):
    found = {PILLOW: data_loader(paths, pillow_chain(train)), "torchvision v2": data_loader(paths, v2_chain(train))}
    if not (find_spec("albumentations") and find_spec("spdl")):
        raise SystemExit('The peers are missing. Install them with: pip install -e ".[bench]"')
    function = albumentations_chain(train)
    found["albumentations"] = data_loader(paths, lambda path: torch.from_numpy(function(path)).permute(2, 0, 1))
    found["SPDL + albumentations"] = Spdl(paths, lambda path: [function(path)])
    if Dali.is_installed():
        found["DALI on the CPU"] = Dali(paths, partial(dali_chain, train))
    return found
