"""A small model learns to fill the gaps in waves, from one tensor and no labels.

Run it with: python examples/self_supervised.py
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from mmproc import build_loader

STEPS = 32
# The one part of a TensorDataset is named `x`. Each epoch hides other runs of 4 steps.
BATCH_PROCESSORS = {
    "hide": {"type": "mask_tensor", "params": {"probability": 0.25, "block": [4]}},
    "pair": {"type": "as_tuple", "params": {"fields": ["masked", "x"]}},
}


def waves(count):
    cycles, phase = 1 + 2 * torch.rand(count, 1), torch.rand(count, 1)
    return torch.sin(2 * torch.pi * (cycles * torch.linspace(0, 1, STEPS) + phase))


@torch.no_grad()
def error_in_gaps(model, loader):
    """The mean squared error where the input was hidden. Guessing zero gives 0.5."""
    loader.set_epoch(0)  # The same gaps every time.
    return torch.cat([(model(x) - y)[x != y] for x, y in loader]).square().mean().item()


def main(epochs=10):
    torch.manual_seed(0)
    train = build_loader(TensorDataset(waves(4096)), 64, shuffle=True, batch_processors=BATCH_PROCESSORS)
    held_out = build_loader(TensorDataset(waves(512)), 256, batch_processors=BATCH_PROCESSORS)
    model = nn.Sequential(nn.Linear(STEPS, 96), nn.GELU(), nn.Linear(96, 96), nn.GELU(), nn.Linear(96, STEPS))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    untrained = error = error_in_gaps(model, held_out)
    print(f"untrained: error in the gaps {untrained:.3f}")
    for epoch in range(epochs):
        for x, y in train:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        error = error_in_gaps(model, held_out)
        print(f"epoch {epoch}: error in the gaps {error:.3f}")
    return untrained, error


if __name__ == "__main__":
    main()
