"""The processor contract."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from omegaconf import DictConfig

from .chunk import Column
from .config import frozen_text, to_plain
from .errors import DataError, ProcessorError, suggest
from .files import PathLike
from .params import parse_params
from .registry import is_built_in
from .stats import Statistic, running_stage

KEEP = "__keep__"
"""In the result of a batch path: a true or false per sample. False drops it."""

Reads = Sequence[str | tuple[str, ...]]


class Padding(NamedTuple):
    """Results that are padded along their first axis. With length buckets, a loader cuts the padding short."""

    keys: tuple[str, ...]
    length: str | None
    """The key of the unpadded length, or of a mask that sums to it. None if the padding is all-zero rows."""


class Columns(dict[str, Column]):
    """What a batch path receives: for each key, one entry per sample."""

    __slots__ = ("seeds", "size")

    def __init__(self, columns: Mapping[str, Column], size: int, seeds: list[int] | None = None) -> None:
        super().__init__(columns)
        self.size = size
        self.seeds = seeds
        """A seed per sample. None in a direct call, which draws from the caller's generators."""

    def __missing__(self, key: str) -> Column:
        raise missing_key((key,), self)


def missing_key(keys: Sequence[str], present: Iterable[str]) -> DataError:
    return DataError(f"the input has no {' or '.join(map(repr, keys))}.{suggest(keys[-1], present)}")


class BaseProcessor:
    """Turns a dict into a dict. Define `__call__`, or `process_batch`, or both; all else is optional.

    No subclass has to call `__init__`: `config`, `params`, `data_dir` and `training` are there before it runs.
    """

    @dataclass
    class Params:
        """Subclasses declare their params in a dataclass of this name."""

    data_dir: PathLike | None = None
    training: bool = True
    """False in a dataset whose split is not for training."""

    # Claims. Each holds only for the class that makes it, and for subclasses that override none of its methods.
    deterministic: bool = False
    """The result depends on the input and the params alone. It needs no seeding, and can be cached."""
    thread_safe: bool = False
    """Several threads may call it at once, and it draws from no global generator."""
    reads: Reads | None = None
    """The keys that it needs. Of a tuple, the first that is present."""
    writes: Sequence[str] | None = None
    """The keys that it returns."""
    takes_files: bool = False
    """Its batch path decodes image files itself."""

    padding: Padding | None = None
    reads_unencoded: ClassVar[Sequence[str]] = ()
    """Inputs that are not meant to come from a text encoder, though one returns a key of the same name."""
    lacks_hooks: ClassVar[Sequence[str]] = ()
    """Methods that MMF's class calls and this one does not. A subclass that overrides one is refused."""
    wants_bare_value: ClassVar[bool] = False
    """It is called on the image itself, not on `{"image": ...}`."""
    runs_by_default: ClassVar[bool] = True
    """False for decoders, which are members of a dataset but not stages of its pipeline."""
    worth_caching: ClassVar[bool] = True
    """False if it computes a result faster than a cache could read it back."""

    def __init__(self, config: Any = None, *args: Any, data_dir: PathLike | None = None, **kwargs: Any) -> None:
        if config is not None or kwargs:
            given = kwargs if config is None else config
            self.config = given if isinstance(given, DictConfig) else frozen_text(to_plain(given))
        if data_dir is not None:
            self.data_dir = data_dir
        self.params = self._parse_params()

    @cached_property
    def config(self) -> DictConfig:
        """The params as they were written."""
        return frozen_text({})

    @cached_property
    def params(self) -> Any:
        """The params, checked, as an instance of `Params`."""
        return self._parse_params()

    def _parse_params(self) -> Any:
        return parse_params(self.Params, to_plain(self.config), allow_extra=not declares_params(type(self)))

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        """Process one sample. None drops it. By default: `process_batch` on a batch of one."""
        if type(self).process_batch is BaseProcessor.process_batch:
            return item
        if not isinstance(item, dict | Mapping):
            raise DataError(f"{type(self).__name__} takes a dict, not {type(item).__name__}")
        result = self.process_batch(Columns({key: [value] for key, value in item.items()}, 1))
        if KEEP in result and not result[KEEP][0]:
            return None
        return {key: column[0] for key, column in result.items() if key != KEEP}

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        """Process many samples at once: columns in, columns out."""
        raise NotImplementedError

    def count(self, name: str, amount: int = 1) -> None:
        """Add to the counter `member.name` of `loader.stats`."""
        if stage := running_stage.get():
            stage[0].counters[f"{stage[1]}.{name}"] += amount

    def report(self, statistic: Statistic) -> None:
        """Merge a statistics object into `loader.stats.custom[member]`."""
        if stage := running_stage.get():
            stage[0].report(stage[1], statistic)

    def __repr__(self) -> str:
        shown = to_plain(self.config)
        if declares_params(type(self)) and dataclasses.is_dataclass(self.params):
            shown = vars(self.params) | shown
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"


def declares_params(cls: type) -> bool:
    return "Params" in vars(cls) or is_built_in(cls)


def claim(processor: object, name: str) -> Any:
    """The attribute `name`, or None if a method was overridden below the class that set it.

    A subclass inherits its parent's batch path and claims, but they describe the parent's code.
    """
    if name in getattr(processor, "__dict__", ()):
        return getattr(processor, name)
    lineage = type(processor).__mro__
    owner = next((cls for cls in lineage if name in vars(cls)), None)
    if owner is None or owner is BaseProcessor:
        return None
    if is_built_in(owner):
        # A built-in answers for what it inherits from other built-ins.
        owner = next(cls for cls in lineage if is_built_in(cls) and issubclass(cls, owner))
    for method, code in inspect.getmembers_static(owner, _is_code):
        if _is_hook(method) and inspect.getattr_static(processor, method) is not code:
            return None
    return getattr(processor, name)


_NO_HOOKS = {"deterministic", "thread_safe", "reads", "writes", "takes_files"}
_NO_HOOKS |= {"get_vocab_size", "count_tokens", "mark_tokens"}


def _is_hook(name: str) -> bool:
    return name == "__call__" or not (name.startswith("__") or name in _NO_HOOKS)


def _is_code(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, staticmethod | classmethod | property)


def keys_read(reads: Reads, present: Iterable[str]) -> list[str]:
    """Which of the `present` keys a processor with these `reads` uses."""
    present = set(present)
    chosen = []
    for wanted in reads:
        options = (wanted,) if isinstance(wanted, str) else wanted
        key = next((key for key in options if key in present), None)
        if key is None:
            raise missing_key(options, present)
        chosen.append(key)
    return chosen


def checked_columns(result: Any, size: int) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise ProcessorError(f"process_batch must return a dict of columns, not {type(result).__name__}")
    for key, column in result.items():
        if isinstance(column, str) or not hasattr(column, "__len__") or len(column) != size:
            raise ProcessorError(f"process_batch must return one {key!r} for each of its {size} samples")
    return result
