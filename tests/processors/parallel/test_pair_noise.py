import math
from collections import Counter
from itertools import permutations

import pytest

from mmproc import BadSample, ConfigError
from support import GOLDEN, WORDS, make, spec
from support.parallel import linked_tokens, pairs, run

VOCAB = str(GOLDEN / "words.txt")
TOKENS = [f"w{number}" for number in range(30)]
NOISE = [
    spec("uppercase", upper_corpus_ratio=1),
    spec("tokendrop", tokendrop_temperature=0),
    spec("tokenmask", tokenmask_temperature=0),
    spec("switchout", switchout_temperature=0, src_vocab=VOCAB),
    spec("bart", mask_ratio=0.5),
]


@pytest.mark.parametrize("noise", NOISE, ids=lambda noise: noise["type"])
@pytest.mark.parametrize("as_lists", [False, True])
def test_noise_keeps_the_form_and_is_only_for_training(noise, as_lists):
    records = pairs(20, as_lists=as_lists)
    noisy, stats = run(records, noise=noise)
    assert noisy != records and stats.counters
    assert {type(sample[side]) for sample in noisy for side in ("src", "tgt")} == {list if as_lists else str}
    quiet, stats = run(records, "val", noise=noise)
    assert quiet == records and not stats.counters


@pytest.mark.parametrize("noise", NOISE, ids=lambda noise: noise["type"])
def test_noise_takes_an_empty_or_absent_side_and_refuses_numbers(noise):
    processor = make(noise["type"], **noise["params"])
    assert processor({"src": []}) == {"src": []}
    assert processor({"src": "", "tgt": None}) == {"src": "", "tgt": None}
    for wrong in ([1, 2], None, 7):
        with pytest.raises(BadSample, match="must be a string or a list of strings"):
            processor({"src": wrong})


def test_uppercase_removes_accents_but_not_the_marks_of_other_scripts():
    result = make("uppercase", upper_corpus_ratio=1)({"src": "Straße élan ελληνικά", "tgt": ["हिंदी", "한국어", "が"]})
    assert result == {"src": "STRASSE ELAN ΕΛΛΗΝΙΚΑ", "tgt": ["हिंदी", "한국어", "が"]}


def test_uppercase_draws_once_for_both_sides():
    samples, stats = run([{"src": "a", "tgt": "b"}] * 4000, upper=spec("uppercase", upper_corpus_ratio=0.25))
    seen = Counter(sample["src"] + sample["tgt"] for sample in samples)
    assert seen.keys() == {"ab", "AB"} and 900 < seen["AB"] < 1100
    assert stats.counters == {"upper.samples": seen["AB"]}


@pytest.mark.parametrize("temperature", [0, 0.3, 1, 50])
def test_tokendrop_follows_its_distribution_on_each_side_alone(temperature):
    size, tokens = 6000, TOKENS[:5]
    samples, stats = run(
        [{"src": tokens, "tgt": tokens}] * size, drop=spec("tokendrop", tokendrop_temperature=temperature)
    )
    weights = [math.exp(-k * temperature) for k in range(5)]
    odds = [weight / sum(weights) for weight in weights]
    for side in ("src", "tgt"):
        amounts = Counter(5 - len(sample[side]) for sample in samples)
        assert [amounts[k] / size for k in range(6)] == pytest.approx([*odds, 0], abs=0.02)
        stayed = Counter(token for sample in samples for token in sample[side]).values()
        assert max(stayed) - min(stayed) < 0.04 * size
    alike = sum(len(sample["src"]) == len(sample["tgt"]) for sample in samples) / size
    assert alike == pytest.approx(sum(p * p for p in odds), abs=0.02)
    assert stats.counters["drop.dropped"] == 10 * size - sum(len(s["src"]) + len(s["tgt"]) for s in samples)


def test_tokenmask_masks_only_the_source():
    samples, stats = run([{"src": TOKENS, "tgt": TOKENS}] * 50, hide=spec("tokenmask", mask_token="[M]"))
    assert all(new in (old, "[M]") for sample in samples for old, new in zip(TOKENS, sample["src"], strict=True))
    assert all(sample["tgt"] == TOKENS for sample in samples)
    assert stats.counters == {"hide.tokens": 1500, "hide.masked": sum(s["src"].count("[M]") for s in samples)}


def test_switchout_always_draws_another_ordinary_token_of_that_side(tmp_path):
    (tmp_path / "src").write_text("<unk>\t9\na\t5\nb\t3\n</s>\t1\n")
    (tmp_path / "tgt").write_text("x\ny\n\nz\n")
    switch = spec("switchout", src_vocab=str(tmp_path / "src"), tgt_vocab=str(tmp_path / "tgt"))
    samples, stats = run([{"src": ["a"] * 9, "tgt": ["x"] * 9}] * 300, switch=switch)
    sources, targets = (Counter(token for sample in samples for token in sample[side]) for side in ("src", "tgt"))
    assert (sources.keys(), targets.keys()) == ({"a", "b"}, {"x", "y", "z"})
    assert stats.counters["switch.switched"] == sources["b"] + targets["y"] + targets["z"]


def noised(tokens, times=300, **params):
    return [sample["src"] for sample in run([{"src": tokens}] * times, bart=spec("bart", **params))[0]]


@pytest.mark.parametrize("mask_length", ["subword", "word", "span-poisson"])
@pytest.mark.parametrize("replace_length", [-1, 0, 1])
def test_bart_masks_exactly_its_share_anywhere(mask_length, replace_length):
    results = noised(TOKENS, mask_ratio=0.1, mask_length=mask_length, replace_length=replace_length)
    for result in results:
        left = [token for token in result if token != "<mask>"]
        assert len(left) == 27 and left == sorted(left, key=TOKENS.index)
    assert {token for result in results for token in TOKENS if token not in result} == set(TOKENS)
    masks = {result.count("<mask>") for result in results}
    if replace_length == 0 or mask_length != "span-poisson":
        assert masks == {3 * abs(replace_length)}
    else:
        assert min(masks) == (1 if replace_length == 1 else 3) and max(masks) > 3


def test_barts_spans_have_the_mean_length():
    results = noised(TOKENS * 40, 20, mask_ratio=0.5, mask_length="span-poisson", poisson_lambda=4, replace_length=1)
    assert 600 * 20 / sum(result.count("<mask>") for result in results) == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize("pieces", [["▁un", "do", "ne", "▁it"], ["un￭", "do", "￭ne", "it"]])
def test_bart_masks_whole_words(pieces):
    results = set(map(tuple, noised(pieces, mask_ratio=0.5, mask_length="word", mask_token="_")))
    assert results == {("_", "_", "_", pieces[3]), (*pieces[:3], "_")}


def test_bart_shuffles_sentences_inserts_and_rotates():
    assert set(noised("a b ? ! c ▁. d", permute_sent_ratio=1)) == {
        " ".join((first, second, third)) for first, second, third in permutations(["a b ? !", "c ▁.", "d"])
    }
    assert set(noised("a b", insert_ratio=0.5, mask_token="_")) == {"_ a b", "a _ b", "a b _"}
    assert set(noised("a b c", rotate_ratio=1)) == {"a b c", "b c a", "c a b"}
    drawn = Counter(token for r in noised(TOKENS, mask_ratio=1, random_ratio=0.25, src_vocab=VOCAB) for token in r)
    assert drawn.pop("<mask>") / 9000 == pytest.approx(0.75, abs=0.02) and drawn.keys() <= set(WORDS)


def test_a_mask_takes_the_links_of_what_it_hides():
    bart = make("bart", mask_ratio=1, mask_length="word", replace_length=1)
    assert linked_tokens(bart({"src": "▁a b ▁c", "tgt": "x y", "align": "0-1 1-1 2-0"})) == [
        ("<mask>", "y"),
        ("<mask>", "x"),
    ]


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("bart", {"random_ratio": 0.1}, "src_vocab: is required"),
        ("bart", {"replace_length": 2}, "expected -1 or 0 or 1"),
        ("tokenmask", {"mask_token": "a b"}, "must be one token"),
        ("switchout", {}, "src_vocab: is required"),
        ("switchout", {"src_vocab": "word.txt"}, "src_vocab: .*Did you mean 'words.txt'"),
        ("switchout", {"src_vocab": "glove.6B.50d.txt"}, "a token has no space"),
    ],
)
def test_a_wrong_config_is_refused(kind, params, message):
    with pytest.raises(ConfigError, match=message):
        make(kind, **params)
