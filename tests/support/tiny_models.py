"""A small BERT tokenizer and encoder, written to a folder."""

import json
import string

import pytest
import torch

from support import WORDS

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
PIECES = list(dict.fromkeys([*SPECIALS, *LETTERS, *(word for word in WORDS if word.isascii() and word.isalpha())]))


def tiny_bert(folder):
    folder = folder / "tiny-uncased"
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(PIECES))
    return str(folder)


def tiny_encoder(parent, pooling=None, steps=("Normalize",)):
    transformers = pytest.importorskip("transformers")
    folder = parent / tiny_bert(parent)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(PIECES), max_position_embeddings=40, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.BertModel(config).save_pretrained(folder)
    if pooling:
        modules = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in ("Pooling", *steps)]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "Pooling").mkdir(exist_ok=True)
        (folder / "Pooling" / "config.json").write_text(json.dumps(pooling))
    return str(folder)
