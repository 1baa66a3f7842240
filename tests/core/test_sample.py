import copy
import pickle
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from mmproc import DataError, Sample, SampleList, collate
from mmproc.core.sample import label_batch
from support import assert_same


def test_keys_are_attributes():
    sample = Sample(a=1)
    sample.info = {"deep": {"b": 2}}
    sample["items"] = 3
    assert (sample.info.deep.b, sample["items"], sample.fields()) == (2, 3, ["a", "info", "items"])
    del sample.a
    with pytest.raises(AttributeError, match="no field 'a'"):
        _ = sample.a


def test_each_kind_of_value_collates():
    def sample(i):
        pixels = np.arange(3, dtype=np.uint8)[::-1]
        return {
            "n": i,
            "x": i or 2.7,
            "on": bool(i),
            "a": pixels,
            "t": torch.tensor(i),
            "words": ["a"] * i,
            "in": {"s": "z"},
        }

    batch = collate([sample(0), None, sample(2)])
    expected = {
        "n": torch.tensor([0, 2]),
        "x": torch.tensor([2.7, 2], dtype=torch.float64),
        "on": torch.tensor([False, True]),
        "a": torch.tensor([[2, 1, 0]] * 2, dtype=torch.uint8),
        "t": torch.tensor([0, 2]),
        "words": [[], ["a", "a"]],
        "in": {"s": ["z", "z"]},
    }
    assert_same(batch, expected)
    assert isinstance(batch["in"], SampleList)
    assert_same(SampleList([sample(0), sample(2)]), expected)


def test_tuples_and_dataclasses_keep_their_type():
    @dataclass
    class Example:
        x: torch.Tensor
        note: str | None = None

    Pair = namedtuple("Pair", "x y")
    assert_same(collate([(1, "a"), (2, "b")]), (torch.tensor([1, 2]), ["a", "b"]))
    assert collate([Pair(1, 2)]).y.tolist() == [2]
    batch = collate([Example(torch.ones(2))] * 3)
    assert (batch.x.shape, batch.note) == ((3, 2), None)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"a": 1}, {"a": 1, "b": 1}, "field 'b': sample 1 has it, but sample 0 does not"),
        ({"a": {"b": 1}}, {"a": {"c": 1}}, "field 'a.[bc]'"),
        ({"a": torch.tensor(2)}, {"a": torch.tensor(2.7)}, "'a'.*int64.*float32"),
        ({"a": torch.ones(2, 3)}, {"a": torch.ones(2, 1)}, r"'a'.*\[2, 3\].*\[2, 1\]"),
        ({"a": 1}, {"a": None}, "'a'.*a number.*None"),
        ({"a": 1}, {"a": "1"}, "'a'.*a number.*a string"),
        ({"a": 1}, {"a": 2**63}, "cannot hold"),
        ({"a": 0.5}, {"a": 2**60 + 1}, "cannot hold"),
    ],
)
def test_nothing_is_cast_or_dropped_silently(first, second, message):
    with pytest.raises(DataError, match=message):
        collate([first, second])


def test_batch_methods():
    batch = SampleList({"scalar": torch.tensor(1), "nested": {"x": torch.ones(2, 3, requires_grad=True)}})
    assert (batch.get_batch_size(), batch.get_device().type) == (2, "cpu")
    batch.add_field("y", torch.zeros(2))
    with pytest.raises(DataError, match="3 rows"):
        batch.add_field("z", torch.zeros(3))
    assert batch.get_field("y") is batch["y"]
    assert batch.get_fields(["y"]).fields() == ["y"]
    assert batch.get_item_list("y").y.shape == (1, 2)
    assert batch.get_item_list("nested").x.shape == (1, 2, 3)
    assert batch.to("meta").nested.x.is_meta and not batch.nested.x.is_meta
    assert batch.copy().y is batch.y
    assert not batch.detach().nested.x.requires_grad
    assert type(batch.to_dict()["nested"]) is dict
    assert SampleList([("a", [1, 2])]).get_batch_size() == 2
    assert collate([batch]) is batch


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b)), lambda b: b.to("cpu")]
)
def test_a_batch_survives_copying_with_its_labels(clone):
    batch = collate([{"a": {"b": 1}}])
    label_batch(batch, "memes", "val")
    again = clone(batch)
    assert_same(again, batch)
    assert (type(again.a), again.dataset_name, again["dataset_type"], list(again)) == (
        SampleList,
        "memes",
        "val",
        ["a"],
    )
