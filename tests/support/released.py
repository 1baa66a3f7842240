"""The runs behind the files in tests/released, which version 0.1.0 wrote. They use public names alone."""

import hashlib
from pathlib import Path

import torch
from torch.utils.data import ConcatDataset, RandomSampler, Subset

from mmproc import Flat, Indices, Padded, Sequences, build_loader, registry
from mmproc.core.stats import TokenCounts
from mmproc.datasets import Mix
from mmproc.processors import BaseProcessor
from support import NORMALIZE, ROOT, WORDS, chain, dataset_in, noise, numbered_records, spec, vocab_spec, write_jsonl

RELEASED = ROOT / "tests" / "released"


@registry.register_processor("released_lexicon")
class Lexicon(BaseProcessor):
    def __init__(self, config, *args, **kwargs):
        self.words = Path(self.data_dir, config.lexicon_file).read_text().split()

    def __call__(self, item):
        return {"known": sum(word in self.words for word in item["text"].split())}


@registry.register_processor("released_parity")
class Parity(BaseProcessor):
    def __call__(self, item):
        return {"targets": item["id"] % 2}


def write_data(folder):
    records = numbered_records(24)
    for record in records:
        number = record["id"]
        noise(30 + number, 50 - number, seed=number).save(folder / f"{number}.png")
        record |= {"image": f"{number}.png", "src": f"{record['text']} . {record['text']}", "tgt": record["text"]}
    write_jsonl(folder / "train.jsonl", records)
    (folder / "words.txt").write_text("\n".join(WORDS))
    (folder / "vec.txt").write_text("".join(f"{word} {i} 1\n" for i, word in enumerate(WORDS)))


def text_dataset(folder, split="train", users=True, **entry):
    own = {"lexicon": spec("released_lexicon", lexicon_file="words.txt"), "parity": "released_parity"}
    glove = {"embedding_name": "vec"}
    processors = (own if users else {}) | {
        "glove": spec("glove", vocab=glove, max_length=9, preprocessor={"type": "simple_sentence"})
        | {"outputs": {"text": "vectors"}},
        "words": vocab_spec(vocab={"type": "random", "vocab_file": "words.txt"}, max_length=9),
    }
    return dataset_in(folder, split, fields={"id": "id", "text": "text"}, processors=processors, **entry)


def loaders(folder):
    def images(*steps):
        return dataset_in(folder, fields={"id": "id", "image": "image"}, processors={"p": chain(*steps)})

    def drawing():
        return dataset_in(folder, fields={"id": "id"}, processors={"draw": "draw_from_all"})

    crop = spec("RandomResizedCrop", size=8)
    noisy = {
        "drop": spec("tokendrop"),
        "bart": spec("bart", mask_ratio=0.3, insert_ratio=0.2, permute_sent_ratio=1, mask_length="span-poisson"),
        "long": spec("filtertoolong", src_seq_length=16),
    }
    pairs = dataset_in(folder, fields={"src": "src", "tgt": "tgt"}, processors=noisy)
    detr = spec(
        "detr_image_and_target",
        train_image_sizes=[12, 16],
        train_resize_random_sizes=[20, 24],
        train_crop_size=[8, 16],
        test_image_size=8,
        max_size=30,
    )
    masked = spec("bert_tokenizer", tokenizer_config={"type": "bert-base-uncased"}, max_seq_length=12)
    masked["params"]["mask_probability"] = 0.4
    text, shuffled = text_dataset(folder), {"batch_size": 4, "shuffle": True, "seed": 5}
    return {
        "fused": build_loader(images(crop, "RandomHorizontalFlip", "ToTensor", NORMALIZE), **shuffled),
        "unfused": build_loader(images(crop, spec("RandomInvert"), "PILToTensor"), **shuffled),
        "detection": build_loader(dataset_in(folder, fields={"image": "image"}, processors={"p": detr}), 1),
        "masked": build_loader(dataset_in(folder, fields={"text": "text"}, processors={"p": masked}), **shuffled),
        "noise": build_loader(pairs, bucket_by="src", max_tokens=60, shuffle=True),
        "buckets": build_loader(text, bucket_by="text", **shuffled),
        "stream": build_loader(text_dataset(folder, stream=True), shuffle_buffer=7, bucket_by="text", **shuffled),
        "wrapped": build_loader(ConcatDataset([Subset(drawing(), [3, 3, -1, 7]), drawing()]), **shuffled),
        "mix": build_loader(Mix([drawing(), Subset(drawing(), [0, 1])], [1, 1]), **shuffled),
        "sampler": build_loader(text, 4, sampler=RandomSampler(text), rank=1, world_size=2),
        "filler": build_loader(text_dataset(folder, "val"), 1, rank=4, world_size=5),
    }


def digest_of(batches):
    def plain(value):
        if isinstance(value, torch.Tensor):
            return str(value.dtype), (value.double() * 1000).round().tolist()
        return sorted((key, plain(part)) for key, part in value.items()) if isinstance(value, dict) else value

    return hashlib.sha256(repr(list(map(plain, batches))).encode()).hexdigest()[:16]


def field_samples():
    """The classes that an export stores under their module's name."""
    return [
        {
            "padded": Padded(torch.arange(i)),
            "flat": Flat(torch.ones(i), group="g"),
            "indices": Indices(torch.arange(i), into="g"),
            "sequences": Sequences([[1] * i, [2]]),
            "counts": TokenCounts(i),
        }
        for i in (1, 2)
    ]
