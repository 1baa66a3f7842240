"""`evalai_answer`, `phoc` and `caption`."""

import random

import numpy as np
import pytest
import torch

from mmproc import DataError
from support import WORDS, make


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The Two dogs!", "2 dogs"),
        ("black-and-white", "black and white"),
        ("t-shirt - red", "tshirt red"),
        ("a/b (c)", "b c"),
        ("3.5 p.m.", "3.5 pm"),
        ("x" + "." * 40, "x"),
        ("somebody'd im ive it's whats", "somebodyd im ive it 's what's"),
        ("couldnt've couldn'tve couldntve yall", "couldn't've couldn't've couldntve y'all"),
    ],
)
def test_evalai_answer(answer, expected):
    processor = make("evalai_answer")
    assert (processor(answer), processor({"text": answer})) == (expected, {"text": expected})


def phoc_entries(word):
    """The rule, one float32 at a time."""
    entries, n = set(), np.float32(len(word))
    for size, level, first in ((1, 2, 0), (1, 3, 72), (1, 4, 180), (1, 5, 324), (2, 2, 504)):
        numbers = {"e": 4, "h": 7, "t": 19, "0": 26} if size == 1 else {"th": 0, "he": 1, "te": 19, "et": 26}
        for i in range(len(word) - size + 1):
            start, end = np.float32(i) / n, np.float32(i + size) / n
            for region in range(level):
                low, high = np.float32(region) / np.float32(level), np.float32(region + 1) / np.float32(level)
                if word[i : i + size] in numbers and (min(end, high) - max(start, low)) / (end - start) >= 0.5:
                    entries.add(first + region * (36 if size == 1 else 50) + numbers[word[i : i + size]])
    return sorted(entries)


def test_phoc_follows_the_rule_at_every_length():
    rng = random.Random(0)
    words = ["".join(rng.choices("eht0", k=length)) for length in [*range(30)] * 5 + [200]]
    vectors = make("phoc", max_length=None)({"tokens": [f"é{word.upper()}!" for word in words]})["text"]
    assert [vector.nonzero()[:, 0].tolist() for vector in vectors] == list(map(phoc_entries, words))


def test_caption_takes_a_tensor_and_refuses_what_is_no_index():
    processor = make("caption", vocab={"type": "random", "vocab_file": "words.txt"})
    assert processor(torch.tensor([1, 4, 0, 3, 2, -1]))["caption"] == f"{WORDS[0]} <unk>"
    for wrong in (torch.ones(2, 2).long(), [4.5], "the bus", [9999], [-1]):
        with pytest.raises(DataError, match="ind"):
            processor(wrong)
