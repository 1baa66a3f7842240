import random
from collections import Counter
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmproc import ConfigError, DataError, build_loader, registry
from mmproc.processors import BaseProcessor
from mmproc.processors.answers.vqa import VQAAnswerProcessor
from support import GOLDEN, assert_same, dataset_of, make, spec

VQA = {"vocab_file": str(GOLDEN / "answers.txt"), "preprocessor": {"type": "simple_word"}}
M4C = VQA | {"vocab_file": str(GOLDEN / "m4c_words.txt"), "num_answers": 3, "max_length": 6, "max_copy_steps": 3}
ENTRIES = ["<unk>", *(GOLDEN / "answers.txt").read_text(encoding="utf-8").splitlines()]
M4C_WORDS = (GOLDEN / "m4c_words.txt").read_text(encoding="utf-8").splitlines()


def leave_one_out(answer, given):
    return sum(min(1, (given[:i] + given[i + 1 :]).count(answer) / 3) for i in range(len(given))) / len(given)


def written(folder, *lines):
    (folder / "entries.txt").write_text("\n".join(lines))
    return str(folder / "entries.txt")


def test_scores_are_the_mean_accuracy_with_one_annotator_left_out():
    processor, rng = make("soft_copy_answer", max_length=3, **VQA), random.Random(0)
    for _ in range(300):
        answers = rng.choices(["yes", "no", "2", "odd", "rare"], k=rng.randrange(1, 16))
        given = [answers[i % len(answers)] for i in range(max(10, len(answers)))]
        result = processor({"answers": answers, "tokens": ["odd", "yes", "odd", "no"]})
        expected = [0, *(leave_one_out(entry, given) for entry in [*ENTRIES[1:], "odd", "yes", "odd"])]
        assert result["answers"] == given and len(result["answers_indices"]) == len(given)
        assert_same(result["answers_scores"], torch.tensor(expected), 1e-7)
        assert_same(processor.compute_answers_scores(result["answers_indices"]), result["answers_scores"][:-3])


def test_members_and_numbering(tmp_path):
    processor = make("vqa_answer", vocab_file=written(tmp_path, "a", " B ", "a", "<s>"))
    vocab = processor.answer_vocab
    assert (vocab.word_list, vocab.PAD_INDEX, len(vocab)) == (["<unk>", "a", "B", "a", "<s>"], None, 5)
    assert vocab.tokenize_and_index("A b?") == [3, 0]
    assert (processor.PAD_IDX, processor.BOS_IDX, processor.EOS_IDX) == (0, 4, 5)
    assert processor.convert_idx_to_answer(torch.tensor(2)) == processor.idx2word(processor.word2idx("B")) == "B"
    with pytest.raises(DataError, match="not an index"):
        processor.idx2word(-1)


def test_the_accessors_of_mmf(tmp_path):
    processor = make("soft_copy_answer", vocab_file=written(tmp_path, "yes", "<unk>", "no"), max_length=4)
    vocab = processor.answer_vocab
    assert (processor.get_true_vocab_size(), processor.get_vocab_size()) == (3, 7)
    assert (vocab.get_size(), vocab.num_vocab, vocab.get_unk_index(), vocab.get_unk_token()) == (3, 3, 1, "<unk>")
    assert (vocab.word2idx_dict, vocab.itos) == ({"yes": 0, "<unk>": 1, "no": 2}, ["yes", "<unk>", "no"])


def test_soft_copy_works_without_tokens_or_answers():
    item = {"answers": ["yes"], "tokens": ["yes"]}
    assert_same(make("soft_copy_answer", max_length=0, **VQA)(item), make("vqa_answer", **VQA)(item))
    assert not make("soft_copy_answer", **VQA)(item | {"answers": []})["answers_scores"].any()


@pytest.mark.parametrize(
    ("params", "answers", "message"),
    [
        ({}, "yes", "list of strings"),
        ({}, [{"answer": "yes"}], "list of strings"),
        ({"preprocessor": None}, ["yes"], "needs a `preprocessor`"),
        ({"preprocessor": {"type": "simple_sentence"}}, ["yes"], "must return a string"),
    ],
)
def test_bad_answers_are_named(params, answers, message):
    with pytest.raises(DataError, match=message):
        make("vqa_answer", **VQA | params)({"answers": answers})


def test_a_subclass_may_score_its_own_way():
    @registry.register_processor("votes")
    class Votes(VQAAnswerProcessor):
        def compute_answers_scores(self, indices):
            return indices.bincount(minlength=self.get_vocab_size()).float()

    dataset = dataset_of([{"answers": ["yes", "no"]}], processors={"answers_processor": spec("votes", **VQA)})
    assert next(iter(build_loader(dataset, 1))).answers_scores[0, :4].tolist() == [0, 5, 5, 0]


def test_a_random_preprocessor_draws_by_sample_not_by_batch():
    @registry.register_processor("guess")
    class Guess(BaseProcessor):
        def __call__(self, item):
            return {"text": random.choice(ENTRIES)}

    stage = spec("vqa_answer", **VQA | {"preprocessor": {"type": "guess"}})
    dataset = dataset_of([{"answers": ["?"] * 10}] * 4, processors={"scorer": stage})
    singly, together = (torch.cat([batch.answers_indices for batch in build_loader(dataset, size)]) for size in (1, 4))
    assert torch.equal(singly, together) and len(together.unique(dim=0)) == 4


def test_the_graph_file_is_found_checked_and_never_unpickled(tmp_path, monkeypatch):
    def build(concat_scores=True):
        return make("graph_vqa_answer", graph_vocab_file="graph.pth", concat_scores=concat_scores, **VQA)

    monkeypatch.delenv("MMF_DATA_DIR", raising=False)
    with pytest.raises(ConfigError, match=r"graph\.pth' was not found"):
        build()
    monkeypatch.setenv("MMF_DATA_DIR", str(tmp_path))
    (tmp_path / "datasets").mkdir()
    for content, message in (([Fraction(1)], "torch.save"), ([1], "collection of strings"), (["odd"], "such as 'odd'")):
        torch.save(content, tmp_path / "datasets" / "graph.pth")
        with pytest.raises(ConfigError, match=message):
            build()
    torch.save({"yes", "no"}, tmp_path / "datasets" / "graph.pth")
    assert build()({"answers": ["yes"]})["answers_scores"][len(ENTRIES) :].tolist() == [0, 1]
    assert len(build(False)({"answers": ["yes"]})["answers_scores"]) == len(ENTRIES)


@pytest.mark.parametrize("through", ["loader", "direct call"])
def test_m4c_draws_evenly_among_all_annotators_spellings(through):
    record = {"answers": ["old bus", "old bus", "old"], "tokens": ["bus", "x", "old"]}
    dataset = dataset_of([record] * 3000, processors={"scorer": spec("m4c_answer", **M4C)})
    if through == "loader":
        drawn = next(iter(build_loader(dataset, 3000))).sampled_idx_seq
    else:
        np.random.seed(0)
        drawn = [dataset.scorer(record)["sampled_idx_seq"] for _ in range(3000)]
    olds, buses = (M4C_WORDS.index("old"), len(M4C_WORDS) + 2), (M4C_WORDS.index("bus"), len(M4C_WORDS))
    expected = {(old, bus): 600 for old in olds for bus in buses} | {(old,): 300 for old in olds}
    assert Counter(drawn) == pytest.approx(expected, abs=90)
    best = leave_one_out("old bus", record["answers"])
    assert dataset.scorer(record)["answers_scores"][0, olds].tolist() == pytest.approx([best] * 2)


def test_m4c_keeps_20_spellings_and_ignores_late_tokens():
    record = {"answers": ["x x"] * 3, "tokens": ["x"] * 9}
    dataset = dataset_of([record] * 500, processors={"scorer": spec("m4c_answer", **M4C)})
    drawn = set(next(iter(build_loader(dataset, 500))).sampled_idx_seq)
    assert drawn == {(len(M4C_WORDS) + i // 6, len(M4C_WORDS) + i % 6) for i in range(20)}


def test_m4c_copies_come_after_repeated_lines(tmp_path):
    vocab_file = written(tmp_path, "<pad>", "<s>", "</s>", "<unk>", "a", "a")
    processor = make("m4c_answer", **M4C | {"vocab_file": vocab_file})
    assert processor({"answers": ["x"] * 3, "tokens": ["x"]})["sampled_idx_seq"] == (6,)


@pytest.mark.parametrize("workers", [0, 1])
def test_m4c_samples_of_every_kind_collate(workers):
    records = [{"answers": answers, "tokens": []} for answers in (["bus"] * 3, ["old bus"] * 3, ["nowhere"] * 3, [])]
    dataset = dataset_of(records, processors={"scorer": spec("m4c_answer", **M4C)})
    batch = next(iter(build_loader(dataset, 4, num_workers=workers)))
    assert batch.sampled_idx_seq == [(6,), (9, 6), (), None]
    assert batch.train_loss_mask.sum(1).tolist() == [2, 3, 0, 0]
    assert_same(dataset.scorer({"answers": []}), {"sampled_idx_seq": None, "train_prev_inds": torch.zeros(3).long()})


def test_m4c_refuses_a_wrong_vocabulary_or_count(tmp_path):
    with pytest.raises(ConfigError, match="list <s>, </s> and <unk>"):
        make("m4c_answer", **M4C | {"vocab_file": written(tmp_path, "<pad>", "<s>", "</s>")})
    with pytest.raises(DataError, match="`num_answers` is 3"):
        make("m4c_answer", **M4C)({"answers": ["bus"], "tokens": []})


@pytest.mark.parametrize("lines", [["cat", "dog"], ["<unk>", "cat", "dog"], ["cat", "<unk>", "dog"]])
def test_labels_are_numbered_without_unk_and_unknown_ones_refused(tmp_path, lines):
    processor = make("multi_class_from_file", vocab_file=written(tmp_path, *lines))
    assert [int(processor(label)["class_index"]) for label in ("cat", "dog")] == [0, 1]
    for label, message in (("Dog", "Did you mean 'dog'"), ("<unk>", "is not in"), (1, "must be a string")):
        with pytest.raises(DataError, match=message):
            processor({"label": label})


def test_argmax_takes_objects_and_string_ids():
    processor, scores = make("prediction.argmax"), torch.tensor([[0.0, 2, 2], [3, 1, 0]])
    predictions = processor(SimpleNamespace(id=["a", "b"], scores=scores))
    assert predictions == [{"id": "a", "answer": 1}, {"id": "b", "answer": 0}]
    with pytest.raises(DataError, match="a row for each of 1 ids"):
        processor({"id": [1], "scores": scores})
    with pytest.raises(DataError, match="no 'id'"):
        processor({"scores": scores})
