import random
import re

import pytest

from mmproc import DataError
from support import make


def test_simple_sentence_follows_its_rule_on_random_text():
    def by_the_rule(text):
        text = text.lower().replace("'s", " 's").replace(",", "").replace("?", "")
        return [run.strip() for run in re.split(r"(\W+)", text) if run.strip()]

    rng, processor = random.Random(0), make("simple_sentence")
    for alphabet in ("ab Z9 .", "as' ,?._-!\t\n\x1c\xa0é\u0301東İΣ"):
        for _ in range(1500):
            texts = ["".join(rng.choices(alphabet, k=rng.randrange(9))) for _ in range(3)]
            expected = list(map(by_the_rule, texts))
            assert [processor({"text": text})["text"] for text in texts] == expected, texts
            assert processor.process_batch({"text": texts})["text"] == expected, texts


def test_call_keywords():
    assert make("simple_word")({"text": "A, b!"}, remove=["!"]) == {"text": "a, b"}
    result = make("simple_sentence")({"text": "don't go-on!"}, keep=["n't"], remove=["!"], regex=re.compile(r"(\s)"))
    assert result == {"text": ["do", "n't", "go-on"]}


def test_simple_processor_splits_at_each_single_space():
    assert make("simple_processor")({"text": "Two  dogs\t run\n"}) == {"text": ["Two", "", "dogs", "run"]}


@pytest.mark.parametrize(("item", "message"), [({"txt": "a"}, "no 'text'"), ({"text": 7}, "a string"), ("a", "a dict")])
def test_bad_input(item, message):
    with pytest.raises(DataError, match=message):
        make("simple_word")(item)
