"""Joining whole samples into rows that a causal language model of transformers keeps apart.

It does so by `position_ids` that restart, but only if it gets no `attention_mask` and makes no cache.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mmproc.core.chunk import ABSENT, Chunk, Column, entries
from mmproc.core.errors import DataError
from mmproc.core.layout import BatchLayout, Join, Pieces, pieces_of
from mmproc.datasets.sampling import rows_in_order

IGNORED = -100
PACKING_KEYS = ("position_ids", "use_cache", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""What a packed batch may have besides the fields of its samples. The model must get them all."""
_DEFAULT_JOINS = {
    "input_ids": Join("tokens", 2),
    "labels": Join("tokens", 2, IGNORED),
    "token_type_ids": Join("tokens", 2),
}
"""For samples that no built-in has tokenized."""


@dataclass
class PackFill:
    """How full the packed rows are. A loader with `pack` keeps it in `stats.custom["pack"]`."""

    rows: int
    tokens: int
    capacity: int
    """Of all the rows together."""

    @property
    def share(self) -> float:
        return self.tokens / max(self.capacity, 1)

    def merge(self, other: "PackFill") -> "PackFill":
        return PackFill(self.rows + other.rows, self.tokens + other.tokens, self.capacity + other.capacity)

    def __str__(self) -> str:
        return f"{self.rows:,} rows, {self.share:.1%} full"


@dataclass
class Packer:
    """Makes rows of up to `capacity` tokens. With `cuts_padding` they are as long as the fullest, and else as that."""

    layout: BatchLayout
    capacity: int
    cuts_padding: bool

    def __post_init__(self) -> None:
        self._joins = _DEFAULT_JOINS | dict(self.layout.joins) | {"labels": _DEFAULT_JOINS["labels"]}

    def rows(self, chunk: Chunk) -> Chunk:
        """A chunk of rows. A field that is no model input has a list for each row, with an entry for each sample."""
        samples = [self._prepared(row, chunk, position) for position, row in enumerate(chunk.rows())]
        lengths = [len(sample["input_ids"]) for sample in samples]
        rows = rows_in_order(lengths, self.capacity)
        filled = [sum(lengths[position] for position in row) for row in rows]
        chunk.stats.report("pack", PackFill(len(rows), sum(lengths), len(rows) * self.capacity))
        width = max(filled) if self.cuts_padding else self.capacity
        columns: dict[str, Column] = {}
        for key in dict.fromkeys(["input_ids", *(key for sample in samples for key in sample)]):
            values = [[samples[position].get(key, ABSENT) for position in row] for row in rows]
            join = self._joins.get(key)
            if key == "position_ids":
                # The padding counts as further samples, so that its positions are none that the model lacks.
                steps = torch.arange(width) % max(*lengths, 1)
                paddings = [steps[: width - n].expand(*values[0][0].shape[:-1], -1) for n in filled]
                columns[key] = torch.stack([torch.cat([*row, p], -1) for row, p in zip(values, paddings, strict=True)])
            elif join and join.kind == "tokens":
                columns[key] = torch.full((len(rows), width), join.pad_value)
                for target, row, length in zip(entries(columns[key]), rows, filled, strict=True):
                    own = [samples[p].get(key, torch.zeros(lengths[p], dtype=torch.long)) for p in row]
                    target[:length] = torch.cat(own)
            elif join:
                columns[key] = [Pieces(piece for value in row for piece in pieces_of(value)) for row in values]
            else:
                columns[key] = [[None if value is ABSENT else _plain(value) for value in row] for row in values]
        return replace(chunk, indices=[chunk.indices[row[0]] for row in rows], columns=columns, partial_keys=set())

    def finish(self, batch: Any) -> None:
        """Add to the collated `batch` what the model needs besides its rows."""
        places = batch["position_ids"]
        if places.ndim == 3:
            batch["position_ids"], places = places.transpose(0, 1).contiguous(), places[:, 0]
        batch["use_cache"] = False
        if len(places) > 1:  # Flash attention finds the samples by their positions only in a batch of one row.
            starts = (places.flatten() == 0).nonzero()[:, 0]
            bounds = torch.nn.functional.pad(starts, (0, 1), value=places.numel()).int()
            batch.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
            batch["max_length_q"] = batch["max_length_k"] = int(places.max()) + 1

    def _prepared(self, sample: dict[str, Any], chunk: Chunk, position: int) -> dict[str, Any]:
        def fault(cause: str) -> DataError:
            return DataError(f"{chunk.describe(chunk.indices[position])} cannot be packed: {cause}")

        ids = sample["input_ids"] = torch.as_tensor(sample["input_ids"])
        if "position_ids" in sample:
            raise fault("it has `position_ids` of its own")
        if "pixel_values" in sample and "pixel_values" not in self._joins:
            raise fault(
                "it is not known how its model takes the pictures. Make it with `chat`, or read an export of that"
            )
        if not torch.as_tensor(sample.pop("attention_mask", True)).all():
            raise fault("it is padded. Leave the padding out")
        sample.setdefault("labels", ids)
        for key in sample.keys() & self._joins.keys():
            if self._joins[key].kind == "tokens":
                value = sample[key] = torch.as_tensor(sample[key])
                if value.shape != (ids.numel(),) or value.is_floating_point():
                    raise fault(f"{key!r} must have a whole number for each token, not the shape {list(value.shape)}")
        # The model would learn to predict it from the end of the sample before.
        sample["labels"] = sample["labels"].to(torch.long, copy=True)
        sample["labels"][:1] = IGNORED
        merge_size = self.layout.grid_merge_size
        sample["position_ids"] = _grid_positions(sample, merge_size) if merge_size else torch.arange(len(ids))
        return sample


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and not value.ndim else value


def _grid_positions(sample: dict[str, Any], merge_size: int) -> torch.Tensor:
    """[4, tokens]: each token's place in the sample, and then its frame, row and column, as Qwen2-VL takes them."""
    length = len(sample["input_ids"])
    kinds = sample["mm_token_type_ids"].numpy() if "mm_token_type_ids" in sample else np.zeros(length)
    if (kinds > 1).any():
        raise DataError("samples with video or audio cannot be packed for this model")
    positions = np.tile(np.arange(length), (4, 1))
    places, done = np.flatnonzero(kinds), 0
    for _, rows, columns in sample["image_grid_thw"].reshape(-1, 3).tolist() if len(places) else ():
        rows, columns, start = rows // merge_size, columns // merge_size, places[done]
        end, done = start + rows * columns, done + rows * columns
        positions[1:, start:end] = positions[1, start] + np.indices((1, rows, columns)).reshape(3, -1)
        positions[1:, end:] -= rows * columns - max(rows, columns)
    return torch.from_numpy(positions)
