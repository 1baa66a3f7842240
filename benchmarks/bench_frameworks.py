"""An epoch through each adapter, against the same loader with no adapter, and against the two timed apart."""

import gc
import logging
import warnings
from functools import partial
from operator import itemgetter

import lightning
import torch
import transformers
from fastai.callback.progress import Learner
from fastai.data.core import DataLoaders as PlainDataLoaders
from harness import Setting, one_pass, ratio_row, seconds, spec

from mmproc import build_dataset, build_loader
from mmproc.commands.demo import make_demo_data
from mmproc.frameworks.accelerate import Accelerator
from mmproc.frameworks.fastai import DataLoaders
from mmproc.frameworks.lightning import DataModule
from mmproc.frameworks.trainer import Trainer

BATCH = 32


class Model(lightning.LightningModule):
    """So small that the epoch is all overhead."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, text, labels=None):
        loss = (text.mean() * self.scale) ** 2
        return loss if labels is None else {"loss": loss}

    def training_step(self, batch):
        return self(batch["text"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def in_lightning(data):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(Model(), data)


def in_accelerate(batches):
    accelerator, model = Accelerator(cpu=True), Model()
    model, optimizer, batches = accelerator.prepare(model, model.configure_optimizers(), batches)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["text"]))
            optimizer.step()
            optimizer.zero_grad()


def in_trainer(folder, dataset, ready=None):
    options = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(folder, BATCH, num_train_epochs=1, use_cpu=True, **options)
    trainer = Trainer(Model(), arguments, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    if ready is not None:
        trainer.get_train_dataloader = lambda: ready
    trainer.train()


def in_fastai(dls):
    learn = Learner(dls, Model(), lambda loss, labels: loss)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)


def rows(setting: Setting):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    gc.freeze()  # Each collection would otherwise walk all four frameworks.
    folder = make_demo_data(setting.scratch / "frameworks", count=64).parent
    words = spec("fasttext_sentence_vector", model_file="vectors.bin")
    for copies in (10, 200):
        (folder / f"{copies}.jsonl").write_text((folder / "captions.jsonl").read_text() * copies)
        entry = {"data_dir": str(folder), "annotations": f"{copies}.jsonl", "processors": {"words": words}}
        yield from _rows(
            setting, {"dataset_config": {"bench": entry | {"fields": {"text": "caption", "labels": "shape"}}}}
        )


def _rows(setting, config):
    data, dataset = DataModule(config, batch_size=BATCH), build_dataset(config)
    loader = build_loader(dataset, BATCH, shuffle=True)
    ready, size = list(loader), len(dataset)
    contenders = {
        "Lightning": (lambda: in_lightning(data), lambda batches: in_lightning(_Fed(batches))),
        "Accelerate": (lambda: in_accelerate(loader), lambda batches: in_accelerate(_Fed(batches))),
        "Trainer": (
            lambda: in_trainer(setting.scratch, dataset),
            lambda batches: in_trainer(setting.scratch, dataset, _Fed(batches)),
        ),
        "fastai": (
            lambda: in_fastai(DataLoaders(loader, x="text", y="labels")),
            lambda batches: in_fastai(PlainDataLoaders(_Fed(batches, itemgetter("text", "labels")), [])),
        ),
    }
    for name, (adapted, plain) in contenders.items():
        runs = adapted, partial(plain, loader), partial(plain, ready), partial(one_pass, loader)
        times = [list(map(seconds, runs)) for _ in range(setting.rounds + 1)]
        ours, together, framework, alone = map(min, zip(*times[1:], strict=True))
        work = f"{name}, {size:,} captions"
        yield ratio_row(work, size / ours, "our loader, no adapter", size / together, 0.9)
        yield ratio_row(work, size / ours, "loader and framework timed apart", size / (framework + alone), None)


class _Fed:
    """The least that each framework takes."""

    def __init__(self, batches, convert=dict):
        self._batches, self._convert = batches, convert

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        return map(self._convert, self._batches)
