"""From `{type, params}` to a processor."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from .config import frozen_text, require, to_plain
from .errors import ConfigError, MMProcError, config_path, located
from .files import PathLike
from .needs import NeededProcessor, needs
from .params import check_keys, convert, param
from .processor import BaseProcessor, declares_params
from .randomness import batch_seed
from .registry import registry


@dataclass
class ProcessorSpec:
    """One entry of a `processors:` block."""

    type: str = param("The name of a registered processor.")
    params: dict[str, Any] | str | None = param("Its params.", None)
    inputs: dict[str, str] | None = param("The processor's key: the sample's key. It sees only these.", None)
    outputs: dict[str, str | None] | None = param("The processor's key: the sample's key, or null to discard.", None)
    # MMF's CLEVR config has one beside `params`.
    unused: ClassVar = ("preprocessor",)


def parse_spec(spec: Any) -> ProcessorSpec:
    if isinstance(spec, ProcessorSpec):
        return spec
    spec = {"type": spec} if isinstance(spec, str) else to_plain(spec)
    require(spec)
    parsed: ProcessorSpec = convert(spec, ProcessorSpec)
    return parsed


def build_processor(spec: Any, data_dir: PathLike | None = None, *, training: bool = True) -> Any:
    """Build one processor from `{type, params}`, or from a name alone."""
    spec = parse_spec(spec)
    with config_path("type"):
        cls = registry.get_processor_class(spec.type)
    with config_path("params"):
        try:
            params = _named_params(cls, spec.params)
            processor = _construct(cls, params, data_dir, training)
        except MMProcError:
            raise
        except Exception as error:
            error.add_note(located(f"raised while building {spec.type!r}"))
            raise
    needs().processors.append(NeededProcessor(spec.type, processor, params))
    return processor


def parse_specs(block: Any) -> dict[str, ProcessorSpec]:
    """A `processors:` block by member name, without its null and empty entries."""
    specs = {}
    for name, entry in convert(to_plain(block) or {}, dict[str, Any]).items():
        if entry:
            with config_path(name):
                specs[str(name)] = parse_spec(entry)
    return specs


def build_processors(block: Any, data_dir: PathLike | None = None, *, training: bool = True) -> dict[str, Any]:
    built = {}
    for name, spec in parse_specs(block).items():
        with config_path(name):
            built[name] = build_processor(spec, data_dir, training=training)
    return built


def _named_params(cls: type, params: dict[str, Any] | str | None) -> dict[str, Any]:
    """A few of MMF's types take a model's name in place of their params."""
    if isinstance(params, str) and hasattr(cls, "bare_param"):
        return {cls.bare_param: params}
    named: dict[str, Any] = convert(params or {}, dict[str, Any])
    return named


def _construct(cls: type, params: dict[str, Any], data_dir: PathLike | None, training: bool) -> Any:
    processor: Any = object.__new__(cls)
    if not callable(processor):
        raise ConfigError(f"{cls.__name__} is registered as a processor, but has no __call__")
    config = frozen_text(params)
    if isinstance(processor, BaseProcessor):
        processor.config, processor.data_dir, processor.training = config, data_dir, training
        for hook in filter(partial(hasattr, cls), processor.lacks_hooks):
            raise ConfigError(
                f"{cls.__name__} overrides MMF's `{hook}`, which would never be called. Override __call__."
            )
        if declares_params(cls):
            processor.params  # noqa: B018 (checked now, whatever __init__ does)
    args, kwargs = _init_arguments(cls, config, params, data_dir)
    cls.__init__(processor, *args, **kwargs)  # type: ignore[misc]
    return processor


def _init_arguments(
    cls: type, config: Mapping[Any, Any], params: dict[str, Any], data_dir: PathLike | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """MMF gives a class a config at top level and keywords in a transform list. Here either works anywhere."""
    if cls.__init__ is object.__init__:  # type: ignore[misc]
        check_keys(params, ())
        return (), {}
    _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
    extra = {"data_dir": data_dir} if any_keyword or "data_dir" in named else {}
    first = parameters[0] if parameters else None
    if first and first.kind is first.VAR_POSITIONAL:
        return (config,), extra | {key: value for key, value in params.items() if any_keyword or key in named}
    if (
        first
        and first.name in named
        and first.name not in params
        and (first.name in ("config", "cfg") or (first.default is first.empty and first.kind is not first.KEYWORD_ONLY))
    ):
        return (config,), extra
    if issubclass(cls, BaseProcessor) and not parameters:
        return (), {}
    check_keys(params, named, allow_extra=any_keyword)
    return (), extra | params


class BatchProcessor(BaseProcessor):
    """Runs on a collated batch. It may build processors of its own, which it finds in `self.processors`."""

    @dataclass
    class Params:
        processors: dict[str, Any] | None = param("Processors for its own use, by name.", None)

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        with config_path("processors"):
            block = getattr(self.params, "processors", None)
            self.processors = build_processors(block, self.data_dir, training=self.training)

    def generator(self) -> torch.Generator:
        """To draw from without touching the global generators, which lets a loader use threads. Ask once per call."""
        seed = batch_seed.get()
        return torch.default_generator if seed is None else torch.Generator().manual_seed(seed)
