"""A small model that reads a picture's regions and the edges between them.

The pictures are made here. Each has two to six coloured squares, and an edge leads to each square from the one
nearest to it. The model names that neighbour's colour, which it can learn only if the edges of a batch are right.
"""

from dataclasses import dataclass

import torch
from torch import nn

from mmproc import Flat, Indices, TensorData, build_loader

COLOURS = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])
CELL, GRID = 8, 4


@dataclass
class DetectionSample(TensorData):
    regions: Flat  # pixels [n, 3, 8, 8] and answers [n]
    edges: Indices  # [n, 2]: from, to


def make_scene() -> DetectionSample:
    count = int(torch.randint(2, 7, ()))
    cells, colours = torch.randperm(GRID * GRID)[:count], torch.randint(len(COLOURS), (count,))
    corners = torch.stack([cells // GRID, cells % GRID], 1) * CELL
    picture = torch.rand(3, GRID * CELL, GRID * CELL) * 0.3
    crops = [picture[:, top : top + CELL, left : left + CELL] for top, left in corners.tolist()]
    for crop, colour in zip(crops, COLOURS[colours], strict=True):
        crop += 0.7 * colour[:, None, None]
    nearest = torch.cdist(corners.float(), corners.float()).fill_diagonal_(torch.inf).argmin(1)
    return DetectionSample(
        regions=Flat({"pixels": torch.stack(crops), "answers": colours[nearest]}, group="regions"),
        edges=Indices(torch.stack([nearest, torch.arange(count)], 1), into="regions"),
    )


class RegionModel(nn.Module):
    def __init__(self, uses_edges: bool, width: int = 16) -> None:
        super().__init__()
        self.uses_edges = uses_edges
        self.look = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, width), nn.Tanh())
        self.attend = nn.MultiheadAttention(width, 2, batch_first=True)
        self.answer = nn.Linear(3 * width, len(COLOURS))

    def forward(self, batch: DetectionSample) -> torch.Tensor:
        regions = batch.regions
        own = self.look(regions.values["pixels"])  # [N, width]: no work is spent on padding

        heard = torch.zeros_like(own)
        if self.uses_edges:
            sources, targets = batch.edges.values.T  # row numbers in the whole batch
            heard = heard.index_add(0, targets, own[sources])

        padded = regions.unflatten(own)  # [B, M, width]: attention stays within a picture
        context, _ = self.attend(padded, padded, padded, key_padding_mask=~regions.mask)
        return self.answer(torch.cat([own, heard, regions.flatten(context)], 1))


def accuracy_after_training(model: RegionModel, train: list[DetectionSample], test: list[DetectionSample]) -> float:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    loader = build_loader(train, 32, shuffle=True)
    for _ in range(4):
        for batch in loader:
            batch = batch.to(device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch.regions.values["answers"]).backward()
            optimizer.step()
    (batch,) = (batch.to(device) for batch in build_loader(test, len(test)))
    with torch.no_grad():
        return (model(batch).argmax(1) == batch.regions.values["answers"]).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    scenes = [make_scene() for _ in range(500)]
    print(next(iter(build_loader(scenes, 2))))
    for label, uses_edges in (("with", True), ("without", False)):
        accuracy = accuracy_after_training(RegionModel(uses_edges), scenes[:400], scenes[400:])
        print(f"Accuracy {label} edges: {accuracy:.2f}")


if __name__ == "__main__":
    main()
