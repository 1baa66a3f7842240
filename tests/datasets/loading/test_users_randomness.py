"""Generators that users' code holds, loaders in background threads, and samplers that repeat indices."""

import functools
import itertools
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Sampler

from mmproc import build_loader, registry
from mmproc.datasets import BaseDataset
from mmproc.processors import BaseProcessor
from support import chain, dataset_of, spec

RECORDS = [{"id": i} for i in range(12)]
MODULE_RNG = np.random.default_rng(0)


def from_the_module():
    return MODULE_RNG.random()


def enclosing(rng):
    return lambda: rng.random()


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)


HOLDERS = {
    "Generator": (np.random.default_rng, lambda held: held.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox(1)), lambda held: held.normal()),
    "RandomState": (lambda: np.random.RandomState(0), lambda held: held.randn()),
    "RandomState of PCG64": (lambda: np.random.RandomState(np.random.PCG64()), lambda held: held.randn()),
    "torch": (torch.Generator, lambda held: torch.rand((), generator=held).item()),
    "random": (random.Random, lambda held: held.gauss()),
    "nested": (lambda: {"a": [SimpleNamespace(b=Slotted())]}, lambda held: held["a"][0].b.rng.random()),
    "long list": (lambda: [random.Random(i) for i in range(300)], lambda held: held[-1].random()),
    "method": (lambda: np.random.default_rng(0).random, lambda held: held()),
    "closure": (lambda: enclosing(random.Random(0)), lambda held: held()),
    "spawn": (np.random.default_rng, lambda held: held.spawn(1)[0].random()),
    "SeedSequence": (np.random.SeedSequence, lambda held: np.random.default_rng(held.spawn(1)[0]).random()),
    "cached": (lambda: functools.cache(random.Random), lambda held: held(0).random()),
    "running": (lambda: (rng.random() for rng in [random.Random(0)] for _ in itertools.count()), next),
    "global": (lambda: from_the_module, lambda held: held()),
}


def draws(dataset, epochs=2, batch_size=3, **options):
    loader = build_loader(dataset, batch_size, **options)
    return [draw for _ in range(epochs) for batch in loader for draw in batch["draw"].tolist()]


def assert_seeded(make):
    alone = draws(make())
    assert len(set(alone)) == 2 * len(RECORDS)
    assert draws(make(), num_workers=2) == alone == draws(make(), batch_size=5)
    assert set(draws(make(), seed=1)).isdisjoint(alone)


def with_processor(cls):
    registry.register_processor("mine", replace=True)(cls)
    return lambda: dataset_of(RECORDS, processors={"p": "mine"})


@pytest.mark.parametrize("name", HOLDERS)
def test_a_held_generator_goes_by_seed_epoch_and_sample(name):
    make, draw = HOLDERS[name]

    class Holding(BaseProcessor):
        thread_safe = True  # It uses no global generator, but threads would share this one.

        def __init__(self):
            self.held = make()

        def __call__(self, item):
            return {"draw": draw(self.held)}

    assert_seeded(with_processor(Holding))


def test_a_generator_that_is_made_in_the_first_call():
    class Late(BaseProcessor):
        rng = None

        def __call__(self, item):
            self.rng = self.rng or np.random.default_rng(0)
            self.count("calls")
            item["total"] += 1
            return {"draw": self.rng.random()}

    registry.register_processor("late")(Late)

    def make():
        return dataset_of([record | {"total": torch.zeros(1)} for record in RECORDS], processors={"p": "late"})

    assert_seeded(make)
    loader = build_loader(make(), 12)
    assert [batch.total.sum() for batch in loader] == [12] and loader.stats.counters == {"p.calls": 12}


class Drawing:
    def __init__(self, is_late=False):
        self.rng = None if is_late else random.Random(0)

    def __len__(self):
        return len(RECORDS)

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(0)
        return {"draw": self.rng.random()}


def test_generators_of_datasets_and_of_steps_in_a_chain():
    assert_seeded(Drawing)
    assert_seeded(lambda: Drawing(is_late=True))
    assert_seeded(lambda: dataset_of(Drawing()))
    assert_seeded(lambda: type("Own", (Drawing, BaseDataset), {"__init__": BaseDataset.__init__, "rng": None})({}))

    @registry.register_processor("step")
    class Step(BaseProcessor):
        rng = np.random.default_rng(0)

        def __call__(self, item):
            return torch.tensor(self.rng.random())

    stage = chain("step") | {"outputs": {"image": "draw"}}
    assert_seeded(lambda: dataset_of([{"image": torch.zeros(1, 1, 1)}] * len(RECORDS), processors={"p": stage}))


def test_held_generators_are_left_as_they_were_and_twins_stay_in_step():
    class Three(BaseProcessor):
        def __init__(self):
            self.rngs = [random.Random(0), random.Random(0), random.Random(1)]

        def __call__(self, item):
            return {"draw": [rng.random() for rng in self.rngs]}

    dataset = with_processor(Three)()
    assert all(first == second != third for first, second, third in (sample.draw for sample in dataset))
    assert dataset.p.rngs[0].random() == random.Random(0).random()


def slow_draw():
    time.sleep(0.001)
    return torch.rand(()).item()


class Slow(BaseProcessor):
    def __call__(self, item):
        return {"draw": slow_draw(), "length": 1 + item["id"] % 3}


class SlowSampler(Sampler):
    def __iter__(self):
        return (int(slow_draw() * 12) for _ in range(12))


@pytest.mark.parametrize("case", ["stage", "handed over", "sampler", "buckets", "filling"])
def test_a_loader_in_a_background_thread_and_the_trainer_keep_their_own_draws(case):
    dataset = with_processor(Slow)()
    options = {
        "sampler": {"sampler": SlowSampler(), "num_workers": 2},
        "buckets": {"bucket_by": "length", "max_tokens": 6},
        "filling": {"steps_per_epoch": 6},
    }.get(case, {})
    expected = draws(dataset, 1, **options)
    batches = iter(build_loader(dataset, 3, **options))
    got, noise = next(batches)["draw"].tolist() if case == "handed over" else [], []
    torch.manual_seed(0)
    thread = threading.Thread(target=lambda: got.extend(draw for batch in batches for draw in batch["draw"].tolist()))
    thread.start()
    while thread.is_alive():
        noise.append(slow_draw())
    torch.manual_seed(0)
    assert got == expected and noise == [torch.rand(()).item() for _ in noise]


def test_a_stream_in_a_background_thread_keeps_its_state_and_leaves_the_generators_alone():
    class Counting(IterableDataset):
        epochs = 0

        def __iter__(self):
            self.epochs += 1
            return iter([{"draw": self.epochs, "seed": torch.initial_seed()}])

    got, loader = [], build_loader(Counting())
    torch.manual_seed(5)
    thread = threading.Thread(target=lambda: got.extend([*loader, *loader]))
    thread.start()
    thread.join()
    assert [(batch["draw"], batch["seed"]) for batch in got] == [(1, 5), (2, 5)]


def test_what_a_processor_draws_once_to_keep_comes_from_its_own_seed():
    class Projecting(BaseProcessor):
        def __init__(self):
            self.rng, self.weight = random.Random(3), None

        def __call__(self, item):
            self.weight = self.weight or self.rng.random()
            return {"weight": self.weight, "draw": self.rng.random()}

    assert_seeded(make := with_processor(Projecting))
    weights = {weight for batch in build_loader(make(), 3, num_workers=2) for weight in batch.weight.tolist()}
    assert weights == {random.Random(3).random()}


@pytest.mark.parametrize(("wrap", "batch_size"), [(False, 8), (False, 1), (True, 8)])
def test_equal_runs_in_a_plain_data_loader_give_equal_draws_when_indices_repeat(wrap, batch_size):
    order = random.Random(0).choices(range(6), k=400)

    def run(workers):
        dataset = dataset_of(RECORDS, processors={"p": spec("draw_from_all")})
        dataset = ConcatDataset([dataset]) if wrap else dataset
        loader = DataLoader(dataset, batch_size, sampler=order, num_workers=workers, persistent_workers=workers > 0)
        return [draw for _ in range(2) for batch in loader for draw in batch["draws"][:, 1].tolist()]

    first = run(2)
    assert first == run(2) and len(set(first)) > 795
    assert wrap or batch_size == 1 or first == run(0)
