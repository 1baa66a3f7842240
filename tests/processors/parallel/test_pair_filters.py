import random

import numpy as np
import pytest
import torch

from mmproc import BadSample, ConfigError, DataError, build_loader
from support import TINY_MODEL, dataset_of, make, numbered, numbered_records, public, spec, vocab_spec
from support.parallel import run

GOOD = {"src": "The house stands near the river .", "tgt": "Das Haus steht nahe am Fluss ."}


@pytest.mark.parametrize("form", [list, " ".join])
def test_the_limits_are_eoles(form):
    def kept(kind, source, target):
        sample = {"src": form(["a"] * source)} | ({} if target is None else {"tgt": form(["b"] * target)})
        return make(kind, src_seq_length=5, tgt_seq_length=5)(sample) is not None

    sizes = [(5, 3), (6, 3), (5, 4), (4, 3), (5, 2), (5, None)]
    assert [kept("filtertoolong", *size) for size in sizes] == [True, False, False, True, True, True]
    assert [kept("filtertooshort", *size) for size in sizes] == [True, True, True, False, False, True]


@pytest.mark.parametrize("value", ["a b  c", ["a b", "c", "d"], torch.ones(3, 9), np.ones(3), 3, torch.tensor(3)])
def test_any_field_has_a_length(value):
    assert [make("filtertoolong", fields={"f": limit})({"f": value}) for limit in (2, 3)] == [None, {}]
    assert [make("filtertooshort", fields={"f": limit})({"f": value}) for limit in (3, 4)] == [{}, None]


def test_each_filter_counts_under_its_own_name():
    kept, stats = run(
        numbered_records(50),
        words=vocab_spec(),
        long=spec("filtertoolong", fields={"length": 5}),
        short=spec("filtertooshort", fields={"length": 3}),
    )
    lengths = [int(sample.length) for sample in numbered(50, words=vocab_spec())]
    long, short = sum(length > 5 for length in lengths), sum(length < 3 for length in lengths)
    assert long and short and len(kept) == 50 - long - short
    assert stats.dropped == {"long": long, "short": short}
    assert stats.counters == {"long.length": long, "short.length": short}


def test_sides_are_checked_beside_fields_only_if_asked():
    sample = {"src": ["a"] * 200, "tags": [1]}
    assert make("filtertoolong", fields={"tags": 1})(sample) == {}
    assert make("filtertoolong", fields={"tags": 1}, src_seq_length=199)(sample) is None
    assert make("filtertoolong", src_seq_length=None)(sample | {"tgt": None}) == {}


def test_a_filter_names_what_is_wrong():
    with pytest.raises(ConfigError, match=r"no 'txt'.*Did you mean 'text'"):
        numbered(3, long=spec("filtertoolong", fields={"txt": 3}))
    for value in (2.5, None, np.float32(2), torch.tensor(2.5)):
        with pytest.raises(BadSample, match="'f' has no length"):
            make("filtertoolong", fields={"f": 3})({"f": value})
    with pytest.raises(DataError, match="all 5 samples were dropped: 5 by 'short'"):
        list(build_loader(dataset_of([GOOD] * 5, processors={"short": spec("filtertooshort")})))


@pytest.mark.parametrize("side", ["src", "tgt"])
@pytest.mark.parametrize(
    ("text", "rule", "lenient"),
    [
        ("  ", "empty", None),
        ("The house stands soooo near .", "same_char", {"same_char": False}),
        ("very nice very nice very nice", "same_word", {"same_word": False}),
        ("The house stands near the река .", "scripts", {"scripts_ok": ["Latin", "Cyrillic", "Common"]}),
        ("The house stands near the река .", "scripts", {"scripts_nok": ["Greek"]}),
        ("a b c d e f g", "avg_tok", {"avg_tok_min": 1}),
        (" ".join(letter + "abcdefghij" * 2 for letter in "stuvw"), "avg_tok", {"avg_tok_max": 30}),
        ("Yes indeed", "src_tgt_ratio", {"src_tgt_ratio": 3}),
    ],
)
def test_clean_drops_by_each_rule_and_heeds_its_params(side, text, rule, lenient):
    kept, stats = run([GOOD, GOOD | {side: text}], clean=spec("clean"))
    assert kept == [GOOD] and stats.counters == {f"clean.{rule}": 1}
    assert lenient is None or make("clean", **lenient)(GOOD | {side: text}) == {}


def test_clean_on_equal_sides_lists_numbers_and_loose_accents():
    same = {"src": GOOD["src"], "tgt": GOOD["src"].split()}
    assert make("clean")(same) is None and make("clean", src_eq_tgt=False)(same) == {}
    assert make("clean")({"src": "The cafe\u0301 costs 100000 euros"}) == {}
    assert make("clean", scripts_nok=["Latin"])({"src": "plain words"}) is None
    assert make("clean", scripts_ok=["Greek", "Common"])({"src": "plain words"}) is None


def test_repeats_are_found_as_a_plain_search_finds_them():
    rng, clean = random.Random(0), make("clean")
    for _ in range(1500):
        words = rng.choices(["one", "two", "six"], k=rng.randint(1, 14))
        phrases = [(start, words[start:end]) for end in range(len(words) + 1) for start in range(end)]
        repeats = any(words[start : start + 3 * len(phrase)] == phrase * 3 for start, phrase in phrases)
        assert (clean({"src": words}) is None) == repeats


def test_runs_of_a_character_are_found_in_a_batch_as_a_plain_search_finds_them():
    rng = random.Random(0)
    texts = ["".join(rng.choices("aa7é😀", k=rng.randint(1, 8))) for _ in range(1500)]
    kept, _ = run([{"src": text} for text in texts], clean=spec("clean", avg_tok_min=0))
    assert [sample["src"] for sample in kept] == [t for t in texts if not any(c * 4 in t for c in "aé😀")]


def test_clean_checks_the_language_with_the_model_that_is_named():
    model = str(public("vectors/lid.176.ftz"))
    french = GOOD | {"tgt": "La maison se trouve\nprès de la rivière ."}
    kept, stats = run([GOOD, french], clean=spec("clean", langid=["en", "de"], langid_model=model))
    assert kept == [GOOD] and stats.counters == {"clean.langid": 1}
    with pytest.raises(ConfigError, match=r"no language 'eng'.*Did you mean 'en'"):
        make("clean", langid=["eng"], langid_model=model)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"langid": ["en"]}, "langid_model: is required"),
        ({"langid_model": "lid.ftz"}, "langid: is required"),
        ({"langid": ["en"], "langid_model": "lid.ftz"}, "langid_model: 'lid.ftz' was not found"),
        ({"langid": ["en"], "langid_model": str(TINY_MODEL)}, "is not a classifier"),
        ({"scripts_ok": ["Latn1"]}, "scripts_ok: 'Latn1' is not a Unicode script"),
        ({"avg_tok_min": 30}, "nothing could pass"),
    ],
)
def test_clean_refuses_a_wrong_config(params, message):
    with pytest.raises(ConfigError, match=message):
        make("clean", **params)
