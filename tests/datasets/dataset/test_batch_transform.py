import pytest

from mmproc import DataError, registry
from mmproc.datasets import BatchTransform
from mmproc.processors import VocabProcessor
from support import assert_same, dataset_of, vocab_spec

ENTRY = {"fields": {"text": "caption", "n": {"dtype": "int64"}}, "processors": {"words": vocab_spec(max_length=3)}}


def as_columns(rows):
    return {key: [row[key] for row in rows] for key in rows[0]}


@pytest.mark.parametrize("numbers", [["1", "2", "3"], ["1", "two", "3"]], ids=["by column", "by record"])
def test_both_ways_of_reading_give_the_datasets_samples(numbers):
    records, entry = [{"caption": "a dog runs far", "n": n} for n in numbers], ENTRY | {"on_error": "skip"}
    result = BatchTransform(entry)(as_columns(records), range(3))
    assert_same({key: list(column) for key, column in result.items()}, as_columns(list(dataset_of(records, **entry))))


def test_a_bad_record_is_named_and_faults_add_up_over_calls():
    bad = {"caption": ["a", "a"], "n": ["1", "two"]}
    with pytest.raises(DataError, match="sample 8: field 'n'"):
        BatchTransform(ENTRY)(bad, [7, 8])
    skipping = BatchTransform(ENTRY | {"on_error": "skip", "max_errors": 1})
    skipping(bad, [0, 1])
    with pytest.raises(DataError, match="more than `max_errors`"):
        skipping(bad, [2, 3])


def test_a_subclass_that_overrides_call_is_not_bypassed():
    @registry.register_processor("marking")
    class Marking(VocabProcessor):
        def __call__(self, item):
            return {"marked": True}

    transform = BatchTransform({"p": vocab_spec() | {"type": "marking"}})
    assert transform({"text": ["a", "b"]}) == {"text": ["a", "b"], "marked": [True, True]}
