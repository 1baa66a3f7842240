"""JPEG files to normalised 224×224 batches of 64 on two workers, as each peer does it best."""

import os
import warnings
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


def albumentations_chain(train):
    """It does not antialias, so its pixels are not torchvision's."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = (
        [A.RandomResizedCrop((224, 224)), A.HorizontalFlip()]
        if train
        else [A.SmallestMaxSize(256), A.CenterCrop(224, 224)]
    )
    transform = A.Compose([*steps, A.Normalize(MEAN, STD)])
    return lambda path: transform(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"]


class Spdl:
    """albumentations in SPDL's threads. The batch is left channels-last, which spares it a transposing copy."""

    def __init__(self, paths, train):
        self.paths, self.function = paths, albumentations_chain(train)

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        def make_batch(paths):
            batch = np.empty((len(paths), 224, 224, 3), np.float32)
            for row, path in enumerate(paths):
                batch[row] = self.function(path)
            return torch.from_numpy(batch).permute(0, 3, 1, 2)

        builder = PipelineBuilder().add_source(self.paths).aggregate(BATCH).pipe(make_batch, concurrency=WORKERS)
        pipeline = builder.add_sink(2).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline


class Dali:
    """On the CPU, decoding only the crop where it can. Its batches are not even copied into torch tensors."""

    def __init__(self, paths, train):
        from nvidia.dali import fn, pipeline_def, types

        @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
        def graph():
            data, _ = fn.readers.file(files=paths)
            if train:
                images = fn.resize(fn.decoders.image_random_crop(data, random_area=[0.08, 1.0]), size=[224, 224])
            else:
                images = fn.resize(fn.decoders.image(data), resize_shorter=256)
            levels = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
            mirror = fn.random.coin_flip() if train else 0
            return fn.crop_mirror_normalize(images, crop=[224, 224], mirror=mirror, dtype=types.FLOAT, **levels)

        self.graph, self.steps = graph, len(paths) // BATCH

    def __iter__(self):
        """A new pipeline each time, since one that lived on would work ahead during another's turn."""
        pipeline = self.graph()
        pipeline.build()
        return (pipeline.run() for _ in range(self.steps))


def peers(paths, train):
    found = {PILLOW: data_loader(paths, pillow_chain(train)), "torchvision v2": data_loader(paths, v2_chain(train))}
    if not (find_spec("albumentations") and find_spec("spdl")):
        raise SystemExit('The peers are missing. Install them with: pip install -e ".[bench]"')
    function = albumentations_chain(train)
    found["albumentations"] = data_loader(paths, lambda path: torch.from_numpy(function(path)).permute(2, 0, 1))
    found["SPDL + albumentations"] = Spdl(paths, train)
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        found["DALI on the CPU"] = Dali(paths, train)
    return found
