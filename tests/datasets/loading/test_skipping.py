"""`on_error: skip`."""

import pytest

from mmproc import BadSample, DataError, build_loader, registry
from mmproc.datasets import BaseDataset
from mmproc.processors import BaseProcessor
from support import assert_same, chain, dataset_in, ids, spec, vocab_spec

PROCESSORS = {"words": vocab_spec(), "crop": chain(spec("RandomResizedCrop", size=8), "ToTensor")}
CAUSES = {"missing image": 1, "damaged image": 1, "bad record": 1, "bad text": 1}


@pytest.fixture
def damaged(photos):
    """Samples 1, 2, 3 and 7 are bad, each in its own way."""
    (photos / "img" / "1.jpg").unlink()
    (photos / "img" / "2.jpg").write_bytes((photos / "img" / "2.jpg").read_bytes()[:900])
    lines = (photos / "train.jsonl").read_text().splitlines()
    lines[3], lines[7] = '{"id": 3,', '{"id": 7, "image": "img/7.jpg", "text": null}'
    (photos / "bad.jsonl").write_text("\n".join(lines))
    return photos


def skipping(folder, split="train", **entry):
    return dataset_in(
        folder, split, **{"annotations": "bad.jsonl", "on_error": "skip", "processors": PROCESSORS} | entry
    )


@pytest.mark.parametrize("entry", [{}, {"stream": True}, {"cache": {"dir": "cache"}}])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "worker_type": "processes"}, {"bucket_by": "text"}])
def test_faults_are_counted_by_cause_and_logged_with_their_file(damaged, caplog, entry, options):
    loader = build_loader(skipping(damaged, **entry), 5, **options)
    assert sorted(number for batch in ids(loader) for number in batch) == [0, 4, 5, 6, 8, 9, 10, 11]
    assert (loader.stats.kept, loader.stats.dropped, loader.stats.skipped) == (8, {"on_error": 4}, CAUSES)
    assert len(caplog.records) == 4
    assert all(name in caplog.text for name in ("1.jpg", "2.jpg", "bad.jsonl, line 4", "bad.jsonl, line 8"))


def test_the_other_samples_keep_their_draws(damaged):
    (batch,) = build_loader(skipping(damaged), 12)
    (expected,) = build_loader(dataset_in(damaged, processors=PROCESSORS), 12, sampler=batch.id.tolist())
    assert_same(batch, expected)


def test_images_that_no_stage_reads_and_direct_indexing(damaged, caplog):
    dataset = skipping(damaged, processors={})
    assert [sample and sample.id for sample in dataset[:5]] == [0, None, None, None, 4]
    assert len(caplog.records) == 3


def test_there_is_a_cap(damaged):
    assert len(list(build_loader(skipping(damaged, max_errors=4), 5))) == 3
    for run in (lambda dataset: list(build_loader(dataset, 5)), list):
        with pytest.raises(DataError, match=r"4 samples were skipped, more than `max_errors` \(3\).*line 8"):
            run(skipping(damaged, max_errors=3))


def test_ranks_stay_in_step(damaged):
    ranks = [list(build_loader(skipping(damaged, "val"), 1, rank=rank, world_size=2)) for rank in (0, 1)]
    assert list(map(len, ranks)) == [6, 6]
    assert sum(batch.valid.sum() for batches in ranks for batch in batches) == 8


@pytest.mark.parametrize(
    ("processor", "kind"),
    [
        (spec("fail_at", id=5, error="ZeroDivisionError"), ZeroDivisionError),
        (vocab_spec(preprocessor=None), DataError),
        (spec("fasttext_sentence_vector", model_file="nowhere.bin", download_initially=False), FileNotFoundError),
        (chain("ToTensor", spec("Normalize", mean=[0, 0], std=[1, 1])), RuntimeError),
    ],
)
def test_it_hides_no_mistake_in_config_or_code(photos, processor, kind, caplog):
    with pytest.raises(kind):
        list(build_loader(dataset_in(photos, on_error="skip", processors={"p": processor}), 4))
    assert not caplog.records


def test_users_processors_and_datasets_can_name_a_bad_sample(damaged):
    @registry.register_processor("picky")
    class Picky(BaseProcessor):
        def __call__(self, item):
            if item["image"].width % 2:
                raise BadSample("the width is odd", "odd width")
            return {}

    @registry.register_dataset("own")
    class Own(BaseDataset):
        def __getitem__(self, index):
            return self.picky(self.raw_sample(index)) | {"id": index}

    for kind in (None, "own"):
        loader = build_loader(
            skipping(damaged, type=kind, annotations="train.jsonl", processors={"picky": {"type": "picky"}}), 12
        )
        assert ids(loader) == [[0, 4, 6, 8, 10]]
        assert loader.stats.skipped == {"missing image": 1, "damaged image": 1, "odd width": 5}
