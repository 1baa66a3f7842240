"""Bundles, exports and Hugging Face's `map`, against the same work written with Pillow, torchvision and Arrow."""

import json
import shutil
import subprocess
import sys
from functools import partial
from itertools import cycle, islice

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Row, dataset_from, one_pass, race, ratio_row, seconds, spec
from image_peers import BATCH, MEAN, PILLOW, STD, WORKERS, data_loader, pillow_chain
from made_models import captions

import datasets
from mmproc import build_dataset, build_loader, export_dataset, load_bundle, save_bundle
from mmproc.frameworks.datasets import map_processors, with_processors

STEPS = [spec("Resize", size=256), spec("CenterCrop", size=224), "ToTensor", spec("Normalize", mean=MEAN, std=STD)]
PICTURES = {"image_processor": spec("torchvision_transforms", transforms=STEPS)}
PHOTOS, TEXTS = 2048, 500_000


def best(actions, samples, rounds):
    """Samples a second for each of the functions."""
    return race({name: Repeated(action) for name, action in actions.items()}, samples, rounds)[0]


class Repeated:
    def __init__(self, action):
        self.action = action

    def __iter__(self):
        yield self.action()


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def exporting(dataset, out):
    shutil.rmtree(out, ignore_errors=True)
    export_dataset(dataset, out, num_workers=WORKERS)


def plain_export(batches, file):
    """One file, with no checksums and no resuming."""
    writer = None
    for batch in batches:
        table = pa.table({"image": [image.numpy().tobytes() for image in batch]})
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        writer = writer or pq.ParquetWriter(file, table.schema, **options)
        writer.write_table(table)
    writer.close()


def picture_rows(setting):
    folder, transform = setting.scratch, pillow_chain(train=False)
    files = sorted(map(str, (setting.data / "captions" / "images").iterdir()))
    paths = list(islice(cycle(files), PHOTOS))
    write_records(folder / "photos.jsonl", ({"image": path} for path in paths))
    entry = {"data_dir": str(folder), "annotations": "photos.jsonl", "processors": PICTURES}
    dataset = build_dataset({"dataset_config": {"bench": entry}}, split="val")

    bundle = load_bundle(save_bundle(dataset, folder / "bundle"))
    calls = {"mmproc": lambda: [bundle({"image": f}) for f in files], PILLOW: lambda: list(map(transform, files))}
    speeds = best(calls, len(files), setting.rounds)
    yield ratio_row("A bundle, one JPEG a call", speeds["mmproc"], PILLOW, speeds[PILLOW], None)

    loader, peer = data_loader(paths, transform), f"{PILLOW} + Arrow"
    calls = {"mmproc": lambda: exporting(dataset, folder / "photos"), peer: lambda: plain_export(loader, folder / "p")}
    speeds = best(calls, PHOTOS, setting.rounds)
    yield ratio_row("Exporting JPEGs as 224 × 224 tensors", speeds["mmproc"], peer, speeds[peer], None)
    yield read_back_row("Reading those back, shuffled", dataset, folder / "photos", WORKERS, setting.rounds)

    hub_style = datasets.Dataset.from_dict({"image": paths[:512]}).cast_column("image", datasets.Image(decode=False))
    plain = hub_style.with_transform(lambda batch: {"image": [transform(file["path"]) for file in batch["image"]]})
    lazy = with_processors(hub_style, PICTURES)
    calls = {"mmproc": lambda: one_pass(lazy.iter(BATCH)), PILLOW: lambda: one_pass(plain.iter(BATCH))}
    speeds = best(calls, 512, setting.rounds)
    yield ratio_row("JPEGs in `with_transform`", speeds["mmproc"], PILLOW, speeds[PILLOW], None)


def read_back_row(work, dataset, out, workers, rounds):
    built = []
    opening = seconds(lambda: built.append(dataset_from(out.parent, out.name, {})))
    loaders = {
        name: build_loader(each, BATCH, shuffle=True, num_workers=workers)
        for name, each in enumerate([*built, dataset])
    }
    speeds, _ = race(loaders, len(dataset), rounds)
    ours = f"{speeds[0]:,.0f}/s, after {opening:.2f} s to open"
    return Row(work, ours, f"processing them anew: {speeds[1]:,.0f}/s", speeds[0] / speeds[1])


def text_rows(setting):
    folder, texts = setting.scratch, list(islice(cycle(captions(setting.data)), TEXTS))
    words = sorted({word for text in texts[:5000] for word in text.lower().split()})
    (folder / "words.txt").write_text("\n".join(words))
    vocab = spec("vocab", vocab={"type": "random", "vocab_file": str(folder / "words.txt")}, max_length=20)
    vocab["params"]["preprocessor"] = {"type": "simple_sentence"}
    processors = {"text_processor": vocab | {"outputs": {"tokens": None}}}
    write_records(folder / "texts.jsonl", ({"text": text} for text in texts))
    dataset = dataset_from(folder, "texts.jsonl", processors)
    speed = best({"mmproc": lambda: exporting(dataset, folder / "texts")}, TEXTS, setting.rounds)["mmproc"]
    yield Row(f"Exporting {TEXTS:,} captions as word indices", f"{speed:,.0f}/s")
    yield read_back_row("Reading those back, shuffled", dataset, folder / "texts", 0, 1)

    index, split = dict(dataset.text_processor.vocab.stoi), dataset.text_processor.preprocessor

    def encode(batch):
        rows = [[index.get(word, 3) for word in split({"text": text})["text"][:20]] for text in batch["text"]]
        return {"text": [row + [0] * (20 - len(row)) for row in rows], "length": list(map(len, rows))}

    datasets.disable_progress_bars()
    hub_style, peer = datasets.Dataset.from_dict({"text": texts[:100_000]}), "a batched function"
    calls = {"mmproc": lambda: map_processors(hub_style, processors), peer: lambda: hub_style.map(encode, batched=True)}
    speeds = best(calls, len(hub_style), setting.rounds)
    yield ratio_row("Captions to word indices in `map`", speeds["mmproc"], peer, speeds[peer], None)


def command_row(setting):
    """Whole commands, with their start-up, over the photos of `picture_rows`."""
    config = setting.scratch / "photos.yaml"
    entry = {"annotations": "photos.jsonl", "processors": PICTURES}
    config.write_text(json.dumps({"dataset_config": {"bench": entry}}))
    command = [sys.executable, "-P", "-m", "mmproc", "run", config, "--out", setting.scratch / "shards", "--overwrite"]
    on_ray, local = (
        seconds(partial(subprocess.run, [*command, *flags], capture_output=True, check=True))
        for flags in (["--ray"], [])
    )
    work = f"`mmproc run --out --ray` over {PHOTOS:,} JPEGs, on one machine"
    return Row(work, f"{on_ray:.1f} s", f"without `--ray`: {local:.1f} s", local / on_ray)


def rows(setting):
    torch.set_num_threads(1)
    yield from picture_rows(setting)
    yield command_row(setting)
    yield from text_rows(setting)
