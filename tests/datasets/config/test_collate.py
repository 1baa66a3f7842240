import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from mmproc import ConfigError, DataError, Flat, Indices, Padded, RangeSample, build_loader, registry
from mmproc.datasets import BaseDataset, Collator
from mmproc.processors import BaseProcessor
from support import assert_same, chain, dataset_in, dataset_of, spec, write_jsonl
from support.trees import Scenes, check_pointers, scene

RECORDS = [
    {"ids": [1, 2], "target": {"boxes": [[0, 0, 1, 1]], "links": [[0, 0]]}, "words": [[5], [6, 7]]},
    {"ids": [], "target": {"boxes": [], "links": []}, "words": []},
    {"ids": [3], "target": {"boxes": [[0, 0, 2.5, 2], [1, 1, 2, 2]], "links": [[1, -1]]}, "words": [[8]]},
]


def first_batch(collate, source=RECORDS, **entry):
    return next(iter(build_loader(dataset_of(source, collate=collate, **entry), 8)))


def test_json_lists_are_batched_as_declared(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", RECORDS)
    declared = {
        "ids": {"type": "pad", "pad_value": -100},
        "target.boxes": {"type": "flatten", "group": "boxes", "dtype": "float32"},
        "target.links": {"type": "indices", "into": "boxes"},
        "words": "sequences",
    }
    dataset = dataset_in(tmp_path, collate=declared)
    (batch,) = build_loader(dataset, 3, num_workers=1, worker_type="processes")
    assert_same(batch.ids.values, torch.tensor([[1, 2], [-100, -100], [3, -100]]))
    assert_same(batch.target.boxes.values, torch.tensor([[0, 0, 1, 1], [0, 0, 2.5, 2], [1, 1, 2, 2]]))
    assert batch.target.links.values.tolist() == [[0, 0], [2, -1]]
    assert (batch.words.values.tolist(), batch.words.counts.tolist()) == ([[5, 0], [6, 7], [8, 0]], [2, 0, 1])
    assert dataset[0].ids == [1, 2]
    assert next(iter(DataLoader(dataset, 3, collate_fn=Collator(dataset)))) == batch


def test_images_are_padded_whether_or_not_their_sizes_differ(photos):
    processors = {"image_processor": chain("ToTensor")}
    dataset = dataset_in(photos, processors=processors, collate={"image": "pad", "id": "list"})
    batch, last = build_loader(dataset, 11)
    assert batch.image.values.shape == (11, 3, 70, 70) and batch.id == list(range(11))
    assert batch.image.mask_along(-2, -1).sum((1, 2)).tolist() == [(40 + 3 * i) * (70 - i) for i in range(11)]
    assert_same([sample.image.values for sample in batch.uncollate()], [dataset[i].image for i in range(11)])
    assert isinstance(last.image, Padded) and last.image.mask.all()
    with pytest.raises(DataError, match=r"train.jsonl.*`collate: \{image: pad\}`"):
        list(build_loader(dataset_in(photos, processors=processors), 2))


def test_a_list_keeps_one_target_per_sample_and_moves_with_the_batch():
    source = [{"target": {"boxes": torch.ones(n, 4)}} for n in (1, 2)]
    batch = first_batch({"target": "list"}, source)
    assert_same(batch.target, [record["target"] for record in source])
    assert batch.get_batch_size() == 2 and batch.to("meta").target[1]["boxes"].is_meta
    assert first_batch({"target": "flatten"}, source).target.values["boxes"].shape == (3, 4)


def test_an_optional_field_and_a_split_without_the_field():
    assert first_batch({"target.boxes": "pad", "x": "pad"}, [{"target": None, "x": None}]).x == [None]
    assert first_batch({"x": "pad"}, [{"y": 1}], splits={"train": {"collate": {"x": None}}}).y.tolist() == [1]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"idz": "pad"}, "idz: samples have no field 'idz'. Did you mean 'ids'"),
        ({"targets.boxes": "pad"}, "targets.boxes: .*Did you mean 'target'"),
        ({"ids": "padd"}, "ids: unknown type 'padd'. Did you mean 'pad'"),
        ({"ids": 3}, "ids: expected a string or a mapping"),
        ({"ids": {"type": "pad", "padvalue": 1}}, "ids.padvalue: .*Did you mean 'pad_value'"),
        ({"ids": {"type": "list", "pad_value": 1}}, "ids.pad_value: unknown key"),
        ({"ids": {"type": "pad", "dtype": "uint8", "pad_value": -1}}, "ids.pad_value: uint8 cannot hold -1"),
        ({"ids": "indices"}, "ids.into: is required"),
        ({"words": {"type": "sequences", "start": 1}}, "words.start: .*beside `into`"),
        ({"target": {"boxes": "pad"}}, "target: needs a `type`.*`target.name`"),
        ({"target": "list", "target.boxes": "pad"}, "target.boxes: lies inside 'target'"),
        ({key: {"type": "flatten", "group": "g"} for key in ("ids", "words")}, "words.group: 'ids' has the group"),
    ],
)
def test_mistakes_are_refused_when_the_dataset_is_built(declared, message):
    with pytest.raises(ConfigError, match=f"^dataset_config.made.collate.{message}"):
        dataset_of(RECORDS, collate=declared)


def test_what_only_the_samples_can_tell_is_refused_with_the_first_batch():
    with pytest.raises(DataError, match=r"names 'target.boxs'.*Did you mean 'target.boxes'"):
        first_batch({"target.boxs": "pad"})
    with pytest.raises(DataError, match=r"field 'words'.*unlike lengths. Those are `sequences`"):
        first_batch({"words": "pad"})


def test_datasets_that_are_loaded_together_must_agree():
    padded, again, flat = (dataset_of(RECORDS, collate={"ids": kind}) for kind in ("pad", "pad", "flatten"))
    assert next(iter(build_loader(ConcatDataset([padded, again]), 6))).ids.values.shape == (6, 2)
    with pytest.raises(ConfigError, match="differently"):
        build_loader(ConcatDataset([padded, flat]), 6)


def test_a_dataset_that_reads_for_itself_has_declarations_too():
    @registry.register_dataset("made")
    class Made(BaseDataset):
        def __getitem__(self, index):
            return {"own": [1] * index}

    assert first_batch({"own": "flatten"}).own.lengths.tolist() == [0, 1, 2]


def test_a_processor_returns_field_types_and_buckets_go_by_their_rows():
    @registry.register_processor("chain_graph")
    class ChainGraph(BaseProcessor):
        def __call__(self, item):
            return {"nodes": Flat(torch.ones(item["n"]), "nodes"), "last": Indices([item["n"] - 1], "nodes")}

    dataset = dataset_of([{"n": n} for n in (1, 9, 1, 9)], processors={"graph": spec("chain_graph")})
    batches = build_loader(dataset, 2, bucket_by="nodes")
    assert sorted(batch.last.values.tolist() for batch in batches) == [[0, 1], [8, 17]]


@pytest.mark.parametrize("width", [3, 40_000])  # The wide regions travel in shared memory.
def test_a_deep_tree_is_right_through_two_workers(width):
    dataset = Scenes(14, width=width)
    batches = list(build_loader(dataset, 4, shuffle=True, num_workers=2, worker_type="processes"))
    assert batches == list(build_loader(dataset, 4, shuffle=True))
    for batch in batches:
        examples = [scene(number, width=width) for number in batch.id.tolist()]
        check_pointers(batch, examples)
        assert batch.uncollate() == examples


def test_draws_go_by_seed_epoch_and_sample_alone():
    def draws(loader):
        parts = ((batch.id.tolist(), batch.x.padded.tolist()) for batch in loader)
        return dict(pair for ids, rows in parts for pair in zip(ids, rows, strict=True))

    source = [{"id": i, "x": RangeSample(4, 0, 10**6)} for i in range(9)]
    loader, state = build_loader(source, 2), torch.get_rng_state()
    first, second = draws(loader), draws(loader)
    assert torch.equal(state, torch.get_rng_state())
    assert first == draws(build_loader(source, 5, shuffle=True, num_workers=2, pad_last=True))
    reseeded = draws(build_loader(source, 2, seed=1))
    assert len({tuple(row) for epoch in (first, second, reseeded) for row in epoch.values()}) == 27
    plain = DataLoader(source, 9, collate_fn=Collator(source))
    assert draws(plain) != draws(plain)


@pytest.mark.parametrize("wrap", [False, True])
def test_a_padded_last_batch(wrap):
    *_, last = build_loader(Scenes(6, wrap), 4, pad_last=True)
    batch, valid = (last.scene, last.valid) if wrap else last
    assert valid.tolist() == [True, True, False, False]
    check_pointers(batch, [scene(number) for number in (4, 5, 4, 5)])


def test_fillers_in_evaluation():
    options = {"training": False, "steps_per_epoch": 2, "num_workers": 1}
    _, filler = build_loader(Scenes(2, wrap=True), 2, **options)
    assert filler.valid.tolist() == [False] and filler.scene.batch_size == 1
    _, filler = build_loader(Scenes(2), 2, **options)
    assert (filler.batch_size, filler.name, filler.uncollate(), len(filler.picture.regions.padded)) == (0, [], [], 0)


def test_batch_processors_see_the_fields_of_a_dataclass():
    @registry.register_processor("count_regions")
    class CountRegions(BaseProcessor):
        def __call__(self, batch):
            return {"regions": batch.picture.regions.lengths}

    (batch,) = build_loader(Scenes(3), 3, batch_processors={"count": spec("count_regions")})
    assert batch.regions.tolist() == [len(scene(number).picture.regions) for number in range(3)]
