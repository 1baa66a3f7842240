"""Sentence vectors and word indices on one core, through a loader and in a direct call."""

import json
import re
import timeit
from collections import Counter

import fasttext
import torch
from harness import Row, dataset_from, race, ratio_row, spec
from image_peers import Mapped
from made_models import captions, large_model
from torch.utils.data import DataLoader

from mmproc import build_loader

NON_WORD = re.compile(r"(\W+)")
LENGTH = 14


def plain_split(text):
    text = text.lower().replace("'s", " 's").replace(",", "").replace("?", "")
    return [token for run in NON_WORD.split(text) if (token := run.strip())]


def token_loop(stoi):
    """The same three results as `vocab`, with the tensor filled token by token, as in MMF."""

    def process(text):
        tokens = plain_split(text)[:LENGTH]
        indices = torch.zeros(LENGTH, dtype=torch.int64)
        for position, token in enumerate(tokens):
            indices[position] = stoi.get(token, 3)
        return {"text": indices, "tokens": tokens + ["<pad>"] * (LENGTH - len(tokens)), "length": len(tokens)}

    return process


def plain_vocab(stoi):
    """The same again, tuned: the loop fills a list, which becomes a tensor in one call."""

    def process(text):
        tokens = plain_split(text)[:LENGTH]
        missing = LENGTH - len(tokens)
        indices = torch.tensor([stoi.get(token, 3) for token in tokens] + [0] * missing)
        return {"text": indices, "tokens": tokens + ["<pad>"] * missing, "length": len(tokens)}

    return process


def listed(folder, name, texts):
    (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def compare(setting, texts, name, processor, plain):
    dataset = dataset_from(setting.scratch, listed(setting.scratch, name, texts), {"text_processor": processor})
    contenders = {"ours": build_loader(dataset, 64), "peer": DataLoader(Mapped(texts, plain), 64)}
    speeds, first_pass = race(contenders, len(texts), setting.rounds + 2)
    return dataset, speeds["ours"], speeds["peer"], len(texts) / first_pass["ours"]


def call_row(work, processor, plain, texts):
    def each(call):
        return min(timeit.repeat(lambda: [call(text) for text in texts], number=1, repeat=7)) / len(texts) * 1e6

    ours, theirs = each(lambda text: processor({"text": text})), each(plain)
    return Row(
        f"Direct call, {work}",
        f"{ours:.1f} µs",
        f"plain code: {theirs:.1f} µs",
        None,
        "at most 10 µs more",
        ours - theirs <= 10,
    )


def rows(setting):
    torch.set_num_threads(1)
    texts = captions(setting.data)
    questions = (setting.data / "text" / "vqa2_questions.txt").read_text().splitlines()
    model_file = large_model(setting.data, setting.scratch)
    model = fasttext.load_model(str(model_file))

    def plain_vector(text):
        return {"text": torch.from_numpy(model.get_sentence_vector(text))}

    sentence = spec("fasttext_sentence_vector", model_file=str(model_file))
    dataset, ours, peer, first = compare(setting, texts, "captions.jsonl", sentence, plain_vector)
    yield ratio_row("Sentence vectors of captions, second pass", ours, "fastText", peer, 8, 15)
    yield ratio_row("The same, first pass", first, "fastText", peer, None)
    yield call_row("sentence vector", dataset.text_processor, plain_vector, texts[:2000])
    _, ours, peer, _ = compare(setting, questions, "questions.jsonl", sentence, plain_vector)
    yield ratio_row("Sentence vectors of questions, second pass", ours, "fastText", peer, None)
    files = sorted((setting.data / "text" / "multilingual").glob("*.txt"))
    paragraphs = [line for file in files for line in file.read_text().splitlines()]
    _, ours, peer, first = compare(setting, paragraphs, "paragraphs.jsonl", sentence, plain_vector)
    yield ratio_row("Sentence vectors of paragraphs in 17 languages, first pass", first, "fastText", peer, None)
    yield ratio_row("The same, second pass", ours, "fastText", peer, None)

    words = [word for word, _ in Counter(word for text in texts for word in plain_split(text)).most_common(5000)]
    (setting.scratch / "words.txt").write_text("\n".join(words))
    vocab = spec(
        "vocab",
        max_length=LENGTH,
        vocab={"type": "random", "vocab_file": "words.txt"},
        preprocessor={"type": "simple_sentence"},
    )
    stoi = {word: index for index, word in enumerate(words, 4)}
    plain = plain_vocab(stoi)
    fourteen = [text for text in texts if len(plain_split(text)) == LENGTH] * 12
    _, ours, peer, _ = compare(setting, fourteen, "fourteen.jsonl", vocab, token_loop(stoi))
    yield ratio_row("`vocab` on captions of 14 words", ours, "per-token loop", peer, 4, 10)
    dataset, ours, peer, _ = compare(setting, fourteen, "fourteen2.jsonl", vocab, plain)
    yield ratio_row("The same, against a tuned loop", ours, "list comprehension", peer, None)
    _, ours, peer, _ = compare(setting, questions, "questions2.jsonl", vocab, plain)
    yield ratio_row("`vocab` on questions, against a tuned loop", ours, "list comprehension", peer, None)
    yield call_row("`vocab`", dataset.text_processor, plain, fourteen[:2000])
    yield call_row("`simple_sentence`", dataset.text_processor.preprocessor, plain_split, texts[:2000])
