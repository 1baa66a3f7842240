"""From `{type, params}` to a processor."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from mmproc.core.config import check_each, convert, param, require, resolved_config, to_plain
from mmproc.core.dependencies import recording
from mmproc.core.errors import ConfigError, MMProcError, config_path, located
from mmproc.core.mmf import construct, processor_arguments
from mmproc.core.registry import registry
from mmproc.core.rng import batch_seed
from mmproc.core.storage import PathLike
from .base import BaseProcessor, declares_params
from .records import complete_record
from .traits import trait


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


def build_processor(spec: Any, data_dir: PathLike | None = None, *, training: bool = True) -> BaseProcessor:
    """Build one processor. A mistake in its params is a ConfigError that names the key.

    Args:
        spec: `{type, params}` with a registered name as the type, or that name alone.
        data_dir: The folder in which files that the params name are looked for.
        training: False turns off what a processor does only in training, such as noise.

    Returns:
        An instance of the registered class. A class of your own need not derive from BaseProcessor.

    Example:
        >>> build_processor("simple_sentence")({"text": "Two dogs."})
        {'text': ['two', 'dogs', '.']}
    """
    spec = parse_spec(spec)
    with config_path("type"):
        cls = registry.get_processor_class(spec.type)
    with config_path("params"):
        try:
            # A few of MMF's types take a model's name in place of their params.
            is_bare = isinstance(spec.params, str) and (key := trait(cls, "bare_param"))
            params = {key: spec.params} if is_bare else convert(spec.params or {}, dict[str, Any])
            with recording() as record:
                processor = _construct(cls, params, data_dir, training)
            complete_record(record, processor, spec.type, params, data_dir)
        except MMProcError:
            raise
        except Exception as error:
            error.add_note(located(f"raised while building {spec.type!r}"))
            raise
    return processor


def _construct(cls: type, params: dict[str, Any], data_dir: PathLike | None, training: bool) -> BaseProcessor:
    config = resolved_config(params)

    def prepare(processor: Any) -> None:
        if not callable(processor):
            raise ConfigError(f"{cls.__name__} is registered as a processor, but has no __call__")
        if isinstance(processor, BaseProcessor):
            processor.config, processor.data_dir, processor.training = config, data_dir, training
            for hook in filter(partial(hasattr, cls), processor.unsupported_hooks):
                raise ConfigError(
                    f"{cls.__name__} overrides MMF's `{hook}`, which would never be called. Override __call__."
                )
            if declares_params(cls):
                processor.params  # noqa: B018 (checks them now, whatever __init__ does)

    args, kwargs = processor_arguments(cls, config, params, data_dir, issubclass(cls, BaseProcessor))
    return construct(cls, prepare, *args, **kwargs)


def build_part(owner: BaseProcessor, key: str) -> Any:
    """The processor that the owner's param `key` describes, such as a preprocessor. None if that is null."""
    with config_path(key):
        spec = getattr(owner.params, key)
        return spec and build_processor(spec, owner.data_dir, training=owner.training)


def listed_specs(block: Any) -> dict[str, Any]:
    """A `processors:` block by member name, without its null and empty entries."""
    return {str(name): entry for name, entry in convert(to_plain(block) or {}, dict[str, Any]).items() if entry}


def parse_specs(block: Any) -> dict[str, ProcessorSpec]:
    return check_each(listed_specs(block).items(), parse_spec)


def build_processors(block: Any, data_dir: PathLike | None = None, *, training: bool = True) -> dict[str, Any]:
    return check_each(listed_specs(block).items(), partial(build_processor, data_dir=data_dir, training=training))


class BatchProcessor(BaseProcessor):
    """The base of processors that run on a collated batch, under `batch_processors`.

    Its arguments are those of BaseProcessor. Those that its param `processors` lists are in `self.processors`.
    """

    class Params:
        processors: dict[str, Any] | None = param("Processors for its own use, by name.", None)

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        with config_path("processors"):
            block = getattr(self.params, "processors", None)
            self.processors = build_processors(block, self.data_dir, training=self.training)

    def generator(self) -> torch.Generator:
        """A generator with this batch's seed. Using it in place of the global ones lets a loader use threads."""
        seed = batch_seed.get()
        return torch.default_generator if seed is None else torch.Generator().manual_seed(seed)
