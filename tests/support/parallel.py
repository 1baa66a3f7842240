"""Made sentence pairs, and small tokenizers trained on them."""

import random

import pytest

from mmproc import build_loader
from support import WORDS, dataset_of

PLAIN_WORDS = [word for word in WORDS if word.isascii() and word.isalpha()]


def pairs(count, seed=0, as_lists=False):
    """No word is twice in a sentence. The target is the source shuffled, and each word is linked to itself."""
    rng, records = random.Random(seed), []
    for number in range(count):
        source = rng.sample(PLAIN_WORDS, rng.randint(1, 12))
        target = rng.sample(source, len(source))
        align = " ".join(f"{i}-{target.index(word)}" for i, word in enumerate(source))
        sides = (source, target) if as_lists else (" ".join(source), " ".join(target))
        records.append({"id": number, "src": sides[0], "tgt": sides[1], "align": align})
    return records


def split(side):
    return side.split() if isinstance(side, str) else side


def links(sample):
    return [tuple(map(int, link.split("-"))) for link in sample["align"].split()]


def linked_tokens(sample):
    source, target = split(sample["src"]), split(sample["tgt"])
    return [(source[i], target[j]) for i, j in links(sample)]


def samples_of(loader):
    return [dict(zip(batch, values, strict=True)) for batch in loader for values in zip(*batch.values(), strict=True)]


def run(records, split="train", **processors):
    """The samples that are kept, and the loader's counts."""
    loader = build_loader(dataset_of(records, split, processors=processors), 64)
    return samples_of(loader), loader.stats


def _sentences():
    return [record["src"] for record in pairs(300)]


def sentencepiece_model(folder, kind="unigram", sentences=None, size=34, **options):
    library = pytest.importorskip("sentencepiece")
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences or _sentences()),
        model_prefix=str(folder / kind),
        vocab_size=size,
        model_type=kind,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return str(folder / f"{kind}.model")


def byte_tokenizer(folder):
    """Like RoBERTa's: bytes, a few merges, and a start and an end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    merges = [("Ġ", "t"), ("h", "e"), ("e", "r"), ("i", "n"), ("Ġ", "b"), ("Ġt", "he")]
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0), add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder / "tokenizer.json")
