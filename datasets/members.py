"""Processors as members of a dataset."""

from collections.abc import Mapping
from typing import Any

from ..core.build import ProcessorSpec, build_processors, parse_specs
from ..core.config import to_plain
from ..core.errors import ConfigError, config_path, suggest
from ..core.files import PathLike
from ..core.iteration import strings_in
from ..core.registry import is_built_in, registry
from ..core.stage import Stage

_RESERVED = {"config", "dataset_name", "dataset_type", "data_dir", "training", "seed", "entry"}


class Members:
    """What a dataset's config says about its processors. The processors themselves are the dataset's attributes."""

    def __init__(self, block: Mapping[str, Any]) -> None:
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
                    f"{name!r} is listed twice, and would make the same draws twice", "pipeline", position
                )

    def attach(self, dataset: Any, data_dir: PathLike | None, training: bool) -> None:
        for key, specs in (("processors", self.specs), ("batch_processors", self.batch_specs)):
            with config_path(key):
                for name in specs:
                    inherited = getattr(type(dataset), name, None)
                    if name in _RESERVED or inherited is not None or (specs is self.batch_specs and name in self.specs):
                        raise ConfigError(f"the dataset already has a member {name!r}. Choose another name.", name)
                for name, processor in build_processors(specs, data_dir, training=training).items():
                    setattr(dataset, name, processor)
        dataset._mmproc_members = self

    def stages(self, dataset: Any) -> list[Stage]:
        names = self._order
        if names is None:
            names = [name for name in self.specs if getattr(getattr(dataset, name), "runs_by_default", True)]
        return [_stage(dataset, name, self.specs[name]) for name in names]

    def batch_stages(self, dataset: Any) -> list[Stage]:
        return [_stage(dataset, name, spec) for name, spec in self.batch_specs.items()]


def members_of(dataset: Any) -> Members | None:
    return getattr(dataset, "_mmproc_members", None)


def runs_user_code(stage: Stage) -> bool:
    """Its own class, or a step or preprocessor in its params."""
    if not is_built_in(type(stage.processor)):
        return True
    users = {name for name, cls in registry.processors().items() if not is_built_in(cls)}
    return not users.isdisjoint(strings_in(to_plain(stage.processor.config)))


def _stage(dataset: Any, name: str, spec: ProcessorSpec) -> Stage:
    return Stage(name, getattr(dataset, name), spec.inputs, spec.outputs)
