"""Processors as members of a dataset."""

from collections.abc import Mapping
from typing import Any

from mmproc.core.config import require
from mmproc.core.errors import ConfigError, config_path, suggest
from mmproc.core.pipeline import Pipeline, Stage, check_pipeline
from mmproc.core.processor import build_processors, parse_specs, trait
from mmproc.core.storage import PathLike
from mmproc.datasets.caching.cache import Cache, with_cached_stages
from mmproc.datasets.config.collate import check_fields, parse_rules
from mmproc.datasets.config.splits import is_training
from .access import access_for

_RESERVED = {"config", "dataset_name", "dataset_type", "data_dir", "training", "seed", "entry"}


class Members:
    """What an entry says about its processors. The processors themselves are attributes of their owner."""

    def __init__(self, block: Mapping[str, Any], split: str, data_dir: PathLike | None = None) -> None:
        self.data_dir, self.training = data_dir or block.get("data_dir"), is_training(block, split)
        require(self.data_dir, "data_dir")
        self.access = access_for(block)
        self.collate_rules = parse_rules(block.get("collate"))
        with config_path("processors"):
            self.specs = parse_specs(block.get("processors"))
        with config_path("batch_processors"):
            self.batch_specs = parse_specs(block.get("batch_processors"))
        self._order: list[str] | None = block.get("pipeline")
        for position, name in enumerate(self._order or ()):
            if name not in self.specs:
                raise ConfigError(f"there is no processor {name!r}.{suggest(name, self.specs)}", "pipeline", position)
            if name in (self._order or ())[:position]:
                raise ConfigError(
                    f"{name!r} is listed twice, and would get the same random numbers twice", "pipeline", position
                )

    def attach(self, owner: object) -> None:
        for key, specs in (("processors", self.specs), ("batch_processors", self.batch_specs)):
            with config_path(key), self.access.in_use():
                for name in specs:
                    inherited = getattr(type(owner), name, None)
                    if name in _RESERVED or inherited is not None or (specs is self.batch_specs and name in self.specs):
                        raise ConfigError(f"the dataset already has a member {name!r}. Choose another name.", name)
                for name, processor in build_processors(specs, self.data_dir, training=self.training).items():
                    setattr(owner, name, processor)
        owner._mmproc_members = self  # type: ignore[attr-defined]

    def processors(self, owner: object) -> dict[str, Any]:
        """The members and the batch processors, as the owner has them now."""
        return {name: getattr(owner, name) for name in self.specs | self.batch_specs}

    def stages(self, owner: object) -> list[Stage]:
        names = self._order
        if names is None:
            names = [name for name in self.specs if trait(getattr(owner, name), "runs_by_default")]
        return [Stage(name, getattr(owner, name), self.specs[name].inputs, self.specs[name].outputs) for name in names]

    def batch_stages(self, owner: object) -> list[Stage]:
        return [Stage(name, getattr(owner, name), spec.inputs, spec.outputs) for name, spec in self.batch_specs.items()]

    def pipeline(self, owner: object, fields: list[str] | None, cache: Cache | None, is_whole: bool = True) -> Pipeline:
        """The stages, checked against the `fields` of a record. Unless it `is_whole`, a dataset adds more fields."""
        stages = self.stages(owner)
        with config_path("processors"):
            check_pipeline(stages, fields)
        if fields is not None and is_whole:
            check_fields(self.collate_rules, fields, stages)
        return Pipeline(stages if cache is None else with_cached_stages(stages, cache))


def members_of(owner: object) -> Members | None:
    return getattr(owner, "_mmproc_members", None)
