"""What a user changes between epochs is seen, and a state is refused for other records."""

import pytest
import torch
from torch.utils.data import TensorDataset, WeightedRandomSampler
from torchvision.transforms import RandomHorizontalFlip

import datasets
from mmproc import ConfigError, build_loader
from support import NORMALIZE, chain, dataset_in, dataset_of, ids, noise, spec, write_jsonl


@pytest.mark.parametrize("workers", [0, 2])
def test_the_steps_of_a_chain_may_be_edited(workers):
    steps = chain(spec("Resize", size=[8, 8]), "ToTensor", NORMALIZE)
    dataset = dataset_of([{"image": noise(20, 20)}] * 8, processors={"p": steps})
    loader = build_loader(dataset, 8, num_workers=workers)
    [first] = loader
    dataset.p.transforms[2].mean[0] += 0.229
    [second] = loader
    torch.testing.assert_close(second.image[:, 0], first.image[:, 0] - 1)
    dataset.p.transforms[0].size = (12, 12)
    dataset.p.transforms.insert(0, RandomHorizontalFlip())
    [third] = loader
    assert third.image.shape == (8, 3, 12, 12) and len(third.image.unique(dim=0)) == 2
    loader.set_epoch(2)
    assert next(iter(loader)).image.equal(third.image)


def test_a_sampler_may_be_edited_after_the_length_was_asked_for():
    sampler = WeightedRandomSampler([1.0, 0.0], 3)
    loader = build_loader([{"id": 0}, {"id": 1}], 3, sampler=sampler)
    assert len(loader) == 1
    sampler.weights[:] = torch.tensor([0.0, 1.0])
    assert ids(loader) == [[1, 1, 1]]


class Own:
    def __init__(self, records):
        self.records, self.reads = records, 0

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.reads += 1
        return self.records[index] | {"reads": self.reads}


SOURCES = {
    "list": lambda records, folder: records,
    "list as a source": lambda records, folder: dataset_of(records),
    "tensors": lambda records, folder: TensorDataset(torch.tensor([record["id"] for record in records])),
    "Hugging Face": lambda records, folder: dataset_of(datasets.Dataset.from_list(records)),
    "stream": lambda records, folder: dataset_in(write_jsonl(folder / "train.jsonl", records).parent, stream=True),
    "own dataset": lambda records, folder: Own(records),
    "own dataset as a source": lambda records, folder: dataset_of(Own(records)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_state_is_refused_for_other_records_however_they_came_in(tmp_path, kind):
    def loader_for(numbers):
        return build_loader(SOURCES[kind]([{"id": i, "text": "a" * 99} for i in numbers], tmp_path), 4)

    numbers = list(range(1000, 3000))
    state = loader_for(numbers).state_dict()
    loader_for(numbers).load_state_dict(state)
    # A dataset with its own code is compared on a few samples, and all others on every record.
    numbers[1500 if "own" in kind else 1501] = 9999
    with pytest.raises(ConfigError, match="the content of the samples of the dataset has changed"):
        loader_for(numbers).load_state_dict(state)


def test_records_in_a_list_may_move_to_another_folder():
    state = build_loader([{"file": "/here/a.jpg"}]).state_dict()
    build_loader([{"file": "/some/where/else/a.jpg"}]).load_state_dict(state)
    with pytest.raises(ConfigError, match="has changed"):
        build_loader([{"file": "/here/b.jpg"}]).load_state_dict(state)
