"""Each processor for parallel text, and each batch processor, through a loader on one core."""

from itertools import chain

import sentencepiece
import torch
from harness import Row, dataset_from, race, ratio_row, spec
from tokenizers import BertWordPieceTokenizer
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.transforms import v2

from mmproc import build_loader

SIDES = {"src": "val.en", "tgt": "val.de"}
BATCH = 64


def text_processors(setting, files):
    scratch = setting.scratch
    sentencepiece.SentencePieceTrainer.train(
        input=files, model_prefix=scratch / "pieces", vocab_size=4000, minloglevel=2
    )
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train(files, vocab_size=4000, show_progress=False)
    tokenizer.save(str(scratch / "tokenizer.json"))
    model, languages = str(scratch / "pieces.model"), str(setting.data / "vectors" / "lid.176.ftz")
    pieces = sentencepiece.SentencePieceProcessor(model)
    sampling = {"src_subword_nbest": -1, "tgt_subword_nbest": -1, "src_subword_alpha": 0.1, "tgt_subword_alpha": 0.1}
    spans = {"mask_ratio": 0.3, "mask_length": "span-poisson", "replace_length": 1}
    processors = {
        "`filtertoolong`": spec("filtertoolong", src_seq_length=50, tgt_seq_length=50),
        "`filtertooshort`": spec("filtertooshort", src_seq_length=5, tgt_seq_length=5),
        "`prefix`": spec("prefix", src_prefix="<de>", tgt_prefix="<go>"),
        "`suffix`": spec("suffix", src_suffix="</s>", tgt_suffix="</s>"),
        "`uppercase`": spec("uppercase"),
        "`tokendrop`": spec("tokendrop"),
        "`tokenmask`": spec("tokenmask"),
        "`switchout`": spec("switchout", src_vocab=str(scratch / "pieces.vocab")),
        "`bart`": spec("bart", permute_sent_ratio=1, **spans),
        "`clean`": spec("clean"),
        "`clean` with `langid`": spec("clean", langid=["en", "de"], langid_model=languages),
        "`sentencepiece`": spec("sentencepiece", src_subword_model=model),
        "`sentencepiece`, sampled": spec("sentencepiece", src_subword_model=model, **sampling),
        "`huggingface_tokenize`": spec("huggingface_tokenize", path=str(scratch / "tokenizer.json")),
    }
    return processors, {
        "`sentencepiece`": lambda texts: pieces.encode(texts, out_type=str, num_threads=1),
        "`huggingface_tokenize`": lambda texts: [(each.tokens, each.ids) for each in map(tokenizer.encode, texts)],
    }


def text_rows(setting):
    folder = setting.data / "text" / "parallel"
    pairs = list(zip(*((folder / name).read_text().splitlines() for name in SIDES.values()), strict=True))
    processors, libraries = text_processors(setting, [str(folder / name) for name in SIDES.values()])
    for work, processor in {"Reading the pairs": None, **processors}.items():
        contenders = {
            name: build_loader(dataset_from(folder, {"train": files}, {"stage": processor}), BATCH)
            for name, files in (("plain", SIDES), ("aligned", SIDES | {"align": "val.en-de.talp"}))
        }
        if encode := libraries.get(work):
            contenders["peer"] = DataLoader(
                pairs, BATCH, collate_fn=lambda batch, encode=encode: encode([*chain(*batch)])
            )
        speeds, _ = race(contenders, len(pairs), setting.rounds)
        row = ratio_row(work, speeds["plain"], "the library alone", speeds["peer"], None) if encode else Row(work, "")
        row.ours = f"{speeds['plain']:,.0f}/s; {speeds['aligned']:,.0f}/s with `align`"
        yield row


def plain_masking(images, labels):
    return images.masked_fill(torch.rand(images.shape) < 0.15, 0), images


def plain_patches(images, labels):
    mask = (torch.rand(len(images), 1, 14, 14) < 0.15).repeat_interleave(16, 2).repeat_interleave(16, 3)
    return images.masked_fill(mask, 0), images


def batch_rows(setting):
    images = TensorDataset(torch.rand(4 * BATCH, 3, 224, 224), torch.randint(1000, (4 * BATCH,)))
    for work, processor, fields, peer_name, peer in (
        ("`as_tuple`", None, ["x", "y"], "DataLoader", lambda *batch: batch),
        ("`mask_tensor`", spec("mask_tensor"), ["masked", "x"], "plain torch", plain_masking),
        (
            "`mask_tensor`, patches",
            spec("mask_tensor", block=[-1, 16, 16]),
            ["masked", "x"],
            "plain torch",
            plain_patches,
        ),
        ("`mixup`", spec("mixup", num_classes=1000), ["x", "y"], "torchvision", v2.MixUp(num_classes=1000)),
        ("`cutmix`", spec("cutmix", num_classes=1000), ["x", "y"], "torchvision", v2.CutMix(num_classes=1000)),
    ):
        contenders = {
            "ours": build_loader(
                images, BATCH, training=True, batch_processors={"a": processor, "b": spec("as_tuple", fields=fields)}
            ),
            "peer": DataLoader(images, BATCH, collate_fn=lambda samples, peer=peer: peer(*default_collate(samples))),
        }
        speeds, _ = race(contenders, len(images), setting.rounds)
        yield ratio_row(f"{work}, 3×224×224", speeds["ours"], peer_name, speeds["peer"], None)


def rows(setting):
    torch.set_num_threads(1)
    yield from text_rows(setting)
    yield from batch_rows(setting)
