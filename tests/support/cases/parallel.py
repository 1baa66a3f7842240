import torch

from support import spec
from support.cases import Case
from support.parallel import byte_tokenizer, pairs, sentencepiece_model

SAMPLES = [*pairs(3), *pairs(3, 1, as_lists=True), {"id": 0, "src": "", "tgt": "", "align": ""}]
SOURCES = [{"src": record["src"]} for record in SAMPLES]
BATCHES = [{"image": torch.arange(240.0).view(4, 3, 4, 5), "targets": torch.tensor([0, 2, 1, 2])}]
SPECS = [
    spec("filtertoolong", src_seq_length=6),
    spec("filtertooshort", src_seq_length=4, tgt_seq_length=4),
    spec("prefix", src_prefix="<de>", tgt_prefix="<a> <b>"),
    spec("suffix", src_suffix="</s>"),
    spec("uppercase", upper_corpus_ratio=0.5),
    spec("tokendrop", tokendrop_temperature=0.2),
    spec("tokenmask", tokenmask_temperature=0.2),
    spec("switchout", switchout_temperature=0.2, src_vocab="words.txt"),
    spec("clean"),
    spec("bart", mask_ratio=0.3, mask_length="span-poisson", insert_ratio=0.1, rotate_ratio=0.5),
]


def pieces(**params):
    return lambda folder: spec("sentencepiece", src_subword_model=sentencepiece_model(folder), **params)


CASES = [
    *(Case(each, inputs) for each in SPECS for inputs in (SAMPLES, SOURCES)),
    Case(pieces(), SAMPLES, "sentencepiece"),
    Case(pieces(src_subword_nbest=-1, src_subword_alpha=0.1), SAMPLES, "sentencepiece"),
    Case(lambda folder: spec("huggingface_tokenize", path=byte_tokenizer(folder)), SAMPLES, "huggingface_tokenize"),
    Case(spec("mask_tensor", block=[-1, 2, 2]), BATCHES, on_batches=True),
    Case(spec("mixup", num_classes=3), BATCHES, on_batches=True),
    Case(spec("cutmix", num_classes=3), BATCHES, on_batches=True),
    Case(spec("mixup_or_cutmix", num_classes=3), BATCHES, on_batches=True),
    Case(spec("as_tuple", fields=["image", "targets"]), BATCHES, on_batches=True),
]
