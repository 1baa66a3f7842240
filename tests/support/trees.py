"""Made structured samples, which worker processes can import."""

from dataclasses import dataclass

import torch

from mmproc import Flat, Indices, Padded, Permutation, RangeSample, Sequences, Shuffle, TensorData


@dataclass
class Relation(TensorData):
    pairs: Indices
    paths: Sequences


@dataclass(frozen=True, slots=True)
class Layer(TensorData):
    relations: dict[int, Relation]
    anchors: list[Indices]
    note: str | None = None


@dataclass
class Picture(TensorData):
    regions: Flat
    pixels: Padded
    order: Permutation


@dataclass
class DetectionSample(TensorData):
    """The indices come before their group, and lie four levels down."""

    id: torch.Tensor
    name: str
    layers: dict[str, Layer]
    picture: Picture
    words: Sequences
    word_order: Shuffle
    negatives: RangeSample


def scene(number, most=4, width=3):
    """Column 0 of the regions is the scene's number, and column 1 the region's own. Some scenes have none."""
    generator = torch.Generator().manual_seed(number)

    def draw(high, *shape):
        return torch.randint(high, shape, generator=generator)

    def size():
        return int(draw(most + 1))

    def pointers(*shape):
        return draw(count + 1, *shape) - 1

    count = size()
    regions = torch.rand(count, width, generator=generator)
    regions[:, 0], regions[:, 1] = number, torch.arange(count)
    relations = {
        key: Relation(
            Indices(pointers(size(), 2), into="regions"),
            Sequences([pointers(size()) for _ in range(1 + size())], into="regions"),
        )
        for key in (1, 7)
    }
    anchors = [Indices(pointers(*shape), into="regions", fixed=True) for shape in ((), (2, 3))]
    words = [draw(9, size()) for _ in range(size())]
    return DetectionSample(
        torch.tensor(number),
        f"scene {number}",
        {"near": Layer(relations, anchors)},
        Picture(Flat(regions, group="regions"), Padded(draw(9, 2, size(), size()), -1), Permutation("regions")),
        Sequences(words, pad_value=-1),
        Shuffle([len(word) for word in words]),
        RangeSample(size(), 10, 1000),
    )


def check_pointers(batch, examples):
    """Every shifted index selects the row that it selected in its own example."""
    rows, layer = batch.picture.regions.values, batch.layers["near"]

    def check(shifted, local, example):
        assert torch.equal(shifted < 0, local < 0) and (shifted[local < 0] == -1).all()
        assert torch.equal(rows[shifted[local >= 0]], example.picture.regions.values[local[local >= 0]])

    for position, example in enumerate(examples):
        own = example.layers["near"]
        for anchor, local in zip(layer.anchors, own.anchors, strict=True):
            check(anchor.values[position], local.values, example)
        for key, relation in layer.relations.items():
            check(
                relation.pairs.values[relation.pairs.example_index == position],
                own.relations[key].pairs.values,
                example,
            )
            paths = relation.paths.values[relation.paths.example_index == position]
            for path, local in zip(paths, own.relations[key].paths.values, strict=True):
                check(path[: len(local)], local, example)
                assert not path[len(local) :].any()


class Scenes(torch.utils.data.Dataset):
    def __init__(self, size, wrap=False, **options):
        self.size, self.wrap, self.options = size, wrap, options

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        made = scene(index, **self.options)
        return {"id": index, "scene": made} if self.wrap else made
