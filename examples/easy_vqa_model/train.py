"""Trains a small model to answer questions about pictures of coloured shapes.

The data is easy-VQA, by Victor Zhou, under the MIT licence: https://github.com/vzhou842/easy-VQA.
It comes with `pip install easy-vqa`. Run this with: python examples/easy_vqa_model/train.py
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import easy_vqa
import torch
from torch import nn

from mmproc import build_dataset, build_loader, load_config

CONFIG = Path(__file__).with_name("config.yaml")


def write_annotations(work):
    """A file per split. Every tenth training picture is held out as `val`, with all its questions."""
    train = records(easy_vqa.get_train_questions(), easy_vqa.get_train_image_paths())
    splits = {
        "train": [record for record in train if record["image_id"] % 10],
        "val": [record for record in train if not record["image_id"] % 10],
        "test": records(easy_vqa.get_test_questions(), easy_vqa.get_test_image_paths()),
    }
    for split, chosen in splits.items():
        (work / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in chosen))


def records(questions, image_paths):
    return [
        {"question": question, "answer": answer, "image_id": image_id, "image": image_paths[image_id]}
        for question, answer, image_id in zip(*questions, strict=True)
    ]


def convolution(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Model(nn.Module):
    """The question's features gate the picture's, and a small network reads the answer from the product."""

    def __init__(self, words, answers, width=128):
        super().__init__()
        self.look = nn.Sequential(
            convolution(3, 16, stride=2),
            convolution(16, 32, stride=2),
            convolution(32, 64, stride=1),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(64, width),
            nn.BatchNorm1d(width),
        )
        self.read = nn.Sequential(
            nn.EmbeddingBag(words, width, mode="sum", padding_idx=0),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
        )
        self.answer = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, answers))

    def forward(self, batch):
        picture = self.look(batch.image.contiguous(memory_format=torch.channels_last))  # faster on a CPU
        question = self.read(batch.text)
        return self.answer(torch.cat([picture * question, question], 1))


def train_epoch(model, loader, optimizer, schedule):
    """Returns the seconds spent waiting for batches."""
    model.train()
    waited, asked = 0.0, perf_counter()
    for batch in loader:
        waited += perf_counter() - asked
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), batch.targets).backward()
        optimizer.step()
        schedule.step()
        asked = perf_counter()
    return waited


@torch.no_grad()
def accuracy(model, dataset):
    model.eval()
    right = sum((model(batch).argmax(1) == batch.targets).sum().item() for batch in build_loader(dataset, 256))
    return right / len(dataset)


def run(work, overrides):
    began = perf_counter()
    overrides = [f"dataset_config.easy_vqa.data_dir={work}", *overrides]
    write_annotations(work)
    subprocess.run([sys.executable, "-m", "mmproc", "vocab", CONFIG, *overrides], check=True)

    config = load_config(CONFIG, overrides)
    settings = config.training
    train, val, test = (build_dataset(config, split=split) for split in ("train", "val", "test"))
    loader = build_loader(
        train, settings.batch_size, shuffle=True, drop_last=True, seed=settings.seed, num_workers=settings.workers
    )
    torch.manual_seed(settings.seed)
    model = Model(train.text_processor.get_vocab_size(), train.answer_processor.get_vocab_size())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.learning_rate, settings.epochs * len(loader))

    waited = trained = 0.0
    for epoch in range(1, settings.epochs + 1):
        epoch_began = perf_counter()
        waited += train_epoch(model, loader, optimizer, schedule)
        trained += perf_counter() - epoch_began
        print(f"Epoch {epoch}: {accuracy(model, val):.1%} on held-out training pictures", flush=True)
    print(f"Test accuracy: {accuracy(model, test):.2%}")
    print(f"Time: {perf_counter() - began:.0f} s, of which {trained:.0f} s in training")
    print(f"Waiting for data: {waited / trained:.1%} of the training time")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="Changes to config.yaml, such as training.seed=1.")
    parser.add_argument("--work", type=Path, help="A new folder, to keep the files in. Default: a temporary one.")
    options = parser.parse_args()
    if options.work is None:
        with tempfile.TemporaryDirectory() as work:
            run(Path(work), options.overrides)
    elif options.work.exists():
        parser.error(f"{options.work} exists already. Name a new folder.")
    else:
        options.work.mkdir(parents=True)
        run(options.work, options.overrides)


if __name__ == "__main__":
    main()
