"""Collating ragged graphs and padded sequences on one core. Each result is first checked against the peer's."""

from dataclasses import dataclass
from functools import partial

import torch
from harness import race, ratio_row
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import default_collate
from torch_geometric.data import Batch, Data

from mmproc import Flat, Indices, Padded, Sequences, TensorData, collate

SIZE, REPEATS = 256, 20


@dataclass
class Graph(TensorData):
    nodes: Flat
    edges: Indices
    edge_features: Flat
    label: torch.Tensor


class Repeated:
    def __init__(self, action):
        self.action = action

    def __iter__(self):
        return (self.action() for _ in range(REPEATS))


def compare(setting, work, ours, peer_name, peer, required):
    assert_close(ours(), peer(), rtol=0, atol=0)
    speeds, _ = race({"ours": Repeated(ours), "peer": Repeated(peer)}, SIZE * REPEATS, setting.rounds + 4)
    return ratio_row(work, speeds["ours"], peer_name, speeds["peer"], required)


def lengths(low, high):
    return torch.randint(low, high + 1, (SIZE,)).tolist()


def graph_row(setting):
    raw = [
        (torch.rand(n, 32), torch.randint(n, (3 * n, 2)), torch.rand(3 * n, 4), torch.tensor(n)) for n in lengths(5, 60)
    ]
    graphs = [Graph(Flat(x, "nodes"), Indices(edges, "nodes"), Flat(attr), y) for x, edges, attr, y in raw]
    theirs = [Data(x, edges.T.contiguous(), attr, y) for x, edges, attr, y in raw]

    def ours():
        batch = collate(graphs)
        nodes = batch.nodes
        return (
            nodes.values,
            batch.edges.values.T,
            batch.edge_features.values,
            batch.label,
            nodes.example_index,
            nodes.offsets,
        )

    def peer():
        batch = Batch.from_data_list(theirs)
        return batch.x, batch.edge_index, batch.edge_attr, batch.y, batch.batch, batch.ptr[:-1]

    return compare(setting, f"{SIZE} graphs of 5 to 60 nodes", ours, "Batch.from_data_list", peer, 2)


def padding_row(setting, work, examples, tensors, required=1):
    """The peer gets a ready list, and makes no lengths or mask."""
    peer = partial(pad_sequence, tensors, batch_first=True)
    return compare(setting, work, lambda: collate(examples).values, "pad_sequence", peer, required)


def rows(setting):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield graph_row(setting)

    words = [[torch.randint(999, (n,)) for n in lengths(1, 20)[:count]] for count in lengths(1, 8)]
    flat = [word for sample in words for word in sample]
    yield padding_row(setting, f"Sequences, {SIZE} samples of 1 to 8", list(map(Sequences, words)), flat)
    ids = [torch.randint(999, (n,)) for n in lengths(5, 60)]
    yield padding_row(setting, f"Sequences, {SIZE} samples of 1", [Sequences([each]) for each in ids], ids)
    yield padding_row(setting, f"Padded, {SIZE} token lists", list(map(Padded, ids)), ids)
    vectors = [torch.rand(n, 256) for n in lengths(10, 100)]
    yield padding_row(setting, f"Padded, {SIZE} × up to 100 vectors", list(map(Padded, vectors)), vectors)
    sounds = [torch.rand(n) for n in lengths(500, 4000)]
    yield padding_row(setting, f"Padded, {SIZE} × up to 4,000 numbers", list(map(Padded, sounds)), sounds)

    plain = [{"id": i, "x": torch.rand(16), "in": {"y": i / 2}} for i in range(SIZE)]
    ours, peer = partial(collate, plain), partial(default_collate, plain)
    yield compare(setting, f"{SIZE} plain dicts", ours, "default_collate", peer, None)
