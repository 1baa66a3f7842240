"""What `mark_tokens` lists, against what the processors return."""

import random

import pytest

from mmproc import build_processor
from support import GOLDEN, TINY_MODEL, WORDS, make, vocab_spec
from support.parallel import byte_tokenizer, sentencepiece_model
from support.tiny_models import tiny_bert


def text_from(rng):
    return " ".join(rng.choices([*WORDS, "zebra", "☃"], k=rng.randrange(9)))


def kept(marked):
    return [place for place in range(len(marked.tokens)) if place not in marked.cut_off]


@pytest.mark.parametrize("limit", [1, 4, None])
def test_a_word_list(limit):
    processor, rng = build_processor(vocab_spec(max_length=limit)), random.Random(0)
    for _ in range(100):
        item = {"text": text_from(rng)}
        [marked], result = processor.mark_tokens(item), processor(item)
        assert [marked.tokens[place] for place in kept(marked)] == result["tokens"][: result["length"]]
        assert [place in marked.unknown for place in kept(marked)] == (result["text"] == 3)[: result["length"]].tolist()


def test_only_word_lists_have_unknown_tokens():
    item = {"tokens": ["the", "unheard", "the"]}
    [glove] = make("glove", max_length=2, vocab={"embedding_name": str(GOLDEN / "glove.6B.50d.txt")}).mark_tokens(item)
    [fasttext] = make("fasttext", max_length=2, model_file=str(TINY_MODEL)).mark_tokens(item)
    assert (glove.unknown, fasttext.unknown, list(glove.cut_off), list(fasttext.cut_off)) == ([1], [], [2], [2])


@pytest.mark.parametrize("limit", [2, 3, 4, 5, 12, 40])
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_texts_and_pairs_of_a_transformer(tmp_path, kind, limit):
    config = {"type": tiny_bert(tmp_path)}
    if kind == "roberta":
        config = {"type": byte_tokenizer(tmp_path), "params": {"pad_token": "</s>"}}
    processor, rng = make(f"{kind}_tokenizer", tokenizer_config=config, max_seq_length=limit), random.Random(limit)
    for _ in range(100):
        item = {"text": text_from(rng), "text_b": rng.choice([text_from(rng), None, " "])}
        [marked], result = processor.mark_tokens(item), processor(item)
        pieces = [token for token in result["tokens"] if token not in ("[CLS]", "[SEP]", "<s>", "</s>")]
        assert [marked.tokens[place] for place in kept(marked)] == pieces
        assert len(pieces) + marked.added == result["input_mask"].sum()
        assert [place in marked.unknown for place in kept(marked)] == [piece == "[UNK]" for piece in pieces]


def test_each_sentence_has_its_own_limit(tmp_path):
    processor = make("multi_sentence_bert_tokenizer", tokenizer_config={"type": tiny_bert(tmp_path)}, max_seq_length=4)
    assert [list(marked.cut_off) for marked in processor.mark_tokens({"text": ["a b c d", "a"]})] == [[2, 3], []]


def test_sentencepiece(tmp_path):
    model, item = sentencepiece_model(tmp_path), {"src": "the ☃ </s> bus", "tgt": None}
    best = make("sentencepiece", src_subword_model=model)
    drawing = make("sentencepiece", src_subword_model=model, src_subword_nbest=-1, src_subword_alpha=0.1)
    for processor, name in ((best, "src"), (drawing, "src, best split")):
        [marked] = processor.mark_tokens(item)
        assert (marked.name, marked.tokens) == (name, best(item)["src"])
        assert [marked.tokens[place] for place in marked.unknown] == ["☃"]


@pytest.mark.parametrize("limit", [3, 8, None])
def test_a_hugging_face_tokenizer(tmp_path, limit):
    processor, rng = make("huggingface_tokenize", path=tiny_bert(tmp_path), max_length=limit), random.Random(0)
    for _ in range(50):
        item = {"src": text_from(rng), "tgt": text_from(rng)}
        for marked in processor.mark_tokens(item):
            pieces = processor(item)[marked.name][1:-1]
            assert [marked.tokens[place] for place in kept(marked)] == pieces
            assert [place in marked.unknown for place in kept(marked)] == [piece == "[UNK]" for piece in pieces]
