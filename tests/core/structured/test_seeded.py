from collections import Counter

import pytest
import torch

from mmproc import DataError, Flat, Permutation, RangeSample, Shuffle, collate
from support.trees import scene

KINDS = [lambda **options: Permutation("g", **options), lambda **options: Shuffle([30], **options)]


def orders(field, ids, name="x", seed=0):
    """Each sample's random values, counted within the sample."""
    drawn = collate([{name: field, "rows": Flat(torch.zeros(30), "g")}] * len(ids), ids=ids, seed=seed)[name]
    return (drawn.values % 30).view(len(ids), -1).tolist()


@pytest.mark.parametrize("size", [1, 2, 9])
def test_permutations_stay_within_their_example_and_can_be_undone(size):
    batch = collate(map(scene, range(size)))
    order, rows = batch.picture.order, batch.picture.regions
    shuffled = order.shuffle(rows.values)
    assert sorted(order.values.tolist()) == list(range(len(rows)))
    assert torch.equal(shuffled[:, 0], rows.values[:, 0]) and torch.equal(order.unshuffle(shuffled), rows.values)
    assert torch.equal(order.mask, rows.mask) and not order.padded[~rows.mask].any()

    words, vectors = batch.word_order, torch.rand(*batch.words.mask.shape, 3)
    mixed = words.shuffle(vectors)
    assert torch.equal(words.mask, batch.words.mask) and torch.equal(mixed[~words.mask], vectors[~words.mask])
    assert torch.equal(words.unshuffle(mixed), vectors)


@pytest.mark.parametrize("make", [*KINDS, lambda **options: RangeSample(20, 0, 30, **options)])
def test_random_values_depend_on_seed_sample_path_and_salt(make):
    a, b = orders(make(), ["é", "猫"])
    assert a != b and orders(make(), ["猫", 3, "é"])[::2] == [b, a]
    others = orders(make(), ["é"], seed=1), orders(make(), ["é"], name="y"), orders(make(salt="1"), ["é"])
    assert [a] not in others
    assert orders(make(), torch.tensor([4, 5])) == orders(make(), [4, 5])


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("by_sample", [False, True])
@pytest.mark.parametrize("by_batch", [False, True])
def test_both_flags_count(make, by_sample, by_batch):
    field = make(by_sample=by_sample, by_batch=by_batch)
    first, second = orders(field, [1, 2])
    assert (first != second, first != orders(field, [1, 3])[0]) == (by_sample, by_batch)


def test_a_bare_collate_draws_from_torch_and_only_if_it_must():
    def draw():
        return collate([RangeSample(5, 0, 1000)] * 2).values.tolist()

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    collate([Flat([1], "g")])
    assert draw() == first != second and first[:5] != first[5:]


def test_ids_of_dropped_samples_are_passed_over():
    field = RangeSample(5, 0, 1000)
    assert collate([None, field], ids="ab") == collate([field], ids="b")
    with pytest.raises(DataError, match="1 ids for 2 samples"):
        collate([field, field], ids=[1])


def test_the_three_kinds_of_sampling():
    within = collate([RangeSample(4, 3, 7), RangeSample(0, 0, 0), RangeSample(2, -2, 0)])
    assert (sorted(within.values[:4].tolist()), sorted(within.values[4:].tolist())) == ([3, 4, 5, 6], [-2, -1])
    assert within.lengths.tolist() == [4, 0, 2]
    across = collate([RangeSample((n, 2), 0, 12, unique="batch") for n in (1, 2, 3)])
    assert across.values.shape == (6, 2) and sorted(across.values.flatten().tolist()) == list(range(12))
    assert set(collate([RangeSample(99, 5, 7, unique=None)], seed=0).values.tolist()) == {5, 6}
    assert collate([RangeSample(2, 0, 10**15)]).values.shape == (2,)


def test_all_orders_are_about_as_likely():
    batch = collate([{"rows": Flat([0, 1, 2], "g"), "p": Permutation("g"), "s": Shuffle([3])}] * 1200, seed=0)
    for drawn in (batch.p.padded % 3, batch.s.values):
        counts = Counter(map(tuple, drawn.tolist()))
        assert len(counts) == 6 and all(150 < count < 250 for count in counts.values())
