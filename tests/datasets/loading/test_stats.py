import pytest

from mmproc import DataError, build_loader
from support import ids, numbered, spec
from support.users import Longest


def filtered(count):
    return numbered(
        count, thirds=spec("drop_ids", every=3), evens=spec("drop_ids", every=2), longest=spec("report_longest")
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_counts_are_exact_and_prefetching_does_not_inflate_them(workers):
    loader = build_loader(filtered(60), 6, num_workers=workers)
    batches = iter(loader)
    next(batches)
    assert (loader.stats.read, loader.stats.kept) == (6, 2)
    for _ in (list(batches), list(loader)):
        stats = loader.stats
        assert (stats.read, stats.kept, stats.dropped) == (60, 20, {"thirds": 20, "evens": 20})
        assert (stats.counters, stats.custom) == ({"thirds.seen": 60, "evens.seen": 40}, {"longest": Longest(8)})
    assert "dropped by evens: 20" in str(stats) and "the longest text has 8 words" in str(stats)


def test_counts_add_up_across_ranks():
    whole, *ranks = (build_loader(filtered(31), 2, rank=r, world_size=n) for r, n in ((0, 1), (0, 2), (1, 2)))
    for loader in (whole, *ranks):
        list(loader)
    assert sum(loader.stats for loader in ranks) == whole.stats != ranks[0].stats


def test_one_rank_leaves_out_a_batch_that_is_wholly_dropped():
    assert ids(build_loader(numbered(6, filter=spec("drop_ids", ids=[1, 2, 3])), 2)) == [[0], [4, 5]]


@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2}])
def test_a_filter_that_drops_everything_is_an_error(ranks):
    with pytest.raises(DataError, match="all 8 samples were dropped: 8 by 'filter'"):
        list(build_loader(numbered(8, filter=spec("drop_ids", every=1)), 3, **ranks))


def test_dropping_nearly_everything_is_a_warning():
    with pytest.warns(UserWarning, match="Nearly all.*dropped by filter: 29"):
        list(build_loader(numbered(30, filter=spec("drop_ids", ids=list(range(29)))), 3))
