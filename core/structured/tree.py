"""Samples and batches as trees of dicts, lists, tuples, dataclasses and our own nodes."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from types import NoneType
from typing import Any, Self

import torch
from torch.utils import _pytree

_PLAIN = frozenset({str, bytes, int, float, bool, NoneType})


def register_pytree(
    cls: type,
    take_apart: Callable[[Any], tuple[Mapping[Any, Any], Mapping[str, Any]]],
    put_together: Callable[[dict[Any, Any], dict[str, Any]], Any],
    key_type: Callable[[Any], Any],
) -> None:
    """`take_apart` gives an instance's parts, and the settings that torch is to carry along unchanged."""

    def flatten(value: Any) -> tuple[list[Any], Any]:
        parts, settings = take_apart(value)
        return list(parts.values()), (tuple(parts), tuple(settings.items()))

    def flatten_with_keys(value: Any) -> tuple[list[Any], Any]:
        children, context = flatten(value)
        return list(zip(map(key_type, context[0]), children, strict=True)), context

    _pytree.register_pytree_node(
        cls,
        flatten,
        lambda children, context: put_together(dict(zip(context[0], children, strict=True)), dict(context[1])),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


class Node:
    """A field type or a TensorData. It knows whether it is one example or a batch."""

    _batched = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(
            cls,
            lambda node: (node._parts(), node._settings() | {"_batched": node._batched}),
            lambda parts, settings: cls._of(settings | parts),
            _pytree.GetAttrKey,
        )

    @property
    def is_batched(self) -> bool:
        return self._batched

    def _parts(self) -> dict[str, Any]:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        return {}

    @classmethod
    def _of(cls, attributes: Mapping[str, Any]) -> Self:
        return filled(object.__new__(cls), attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        # A frozen dataclass with slots would pickle its fields alone, and forget that it is a batch.
        return self._of, (vars(self) | self._parts(),)


def filled(target: Any, attributes: Mapping[str, Any]) -> Any:
    """Sets attributes, even those of a frozen dataclass."""
    for name, value in attributes.items():
        object.__setattr__(target, name, value)
    return target


def is_record(value: Any) -> bool:
    """Whether it is an instance of a dataclass."""
    return hasattr(type(value), "__dataclass_fields__")


def record_parts(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """The children by key, name or position. None for a leaf."""
    if isinstance(value, torch.Tensor) or type(value) in _PLAIN:
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Node):
        return value._parts()
    if isinstance(value, dict | Mapping):
        return value
    return record_parts(value) if is_record(value) else None


def rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    """A container like `value`, with these children."""
    if isinstance(value, list):
        return list(parts.values())
    if isinstance(value, tuple):
        return type(value)(*parts.values()) if hasattr(value, "_fields") else tuple(parts.values())
    if isinstance(value, Node):
        return value._of(vars(value) | parts)
    if isinstance(value, dict):
        made = value.copy()
        dict.update(made, parts)
        return made
    return parts if isinstance(value, Mapping) else filled(copy.copy(value), parts)


def joined_path(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _is_plain_list(value: Any) -> bool:
    """Lists of tokens are long and common, so they are passed over in one step."""
    if not isinstance(value, list):
        return False
    types = set(map(type, value))
    return _PLAIN.issuperset(map(type, chain.from_iterable(value)) if types == {list} else types)


def walk(root: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The root and the values below it, upper levels first."""
    queue = [root]
    for value in queue:
        yield value
        if not _is_plain_list(value) and (parts := parts_of(value)) is not None and enters(value):
            queue.extend(parts.values())


def holds_batches(value: Any) -> bool:
    return any(isinstance(each, Node) and each._batched for each in walk(value))


def is_per_sample(value: Any) -> bool:
    """In a batch: whether this is a list with an entry per sample, and not one that was collated by position."""
    return isinstance(value, list) and not holds_batches(value)


def lists_hold_nodes(column: Iterable[Any]) -> bool:
    """Whether the samples' lists hold nodes. The first sample that leaves no doubt speaks for all."""
    for value in column:
        if isinstance(value, list | tuple) and value:
            types = _leaf_types(value)
            if not types <= _PLAIN and any(issubclass(kind, Node) for kind in types):
                return True
            if NoneType not in types:
                return False
    return False


def _leaf_types(values: Any) -> set[type]:
    """An empty container counts as None: either may stand where another sample has a node."""
    types = set(map(type, values))
    if types <= _PLAIN:
        return types or {NoneType}
    for value in values:
        if isinstance(value, list | tuple):
            types |= _leaf_types(value)
        elif not isinstance(value, Node) and (parts := parts_of(value)) is not None:
            types |= _leaf_types(parts.values())
    return types


def mapped(value: Any, call: Callable[[Any], Any], method: str = "") -> Any:
    """The tree with `call` applied to each tensor, and to each object of another library that has `method`."""
    is_ours = isinstance(value, Node) or hasattr(type(value), "uncollate")
    if isinstance(value, torch.Tensor) or (hasattr(type(value), method) and not is_ours):
        return call(value)
    if _is_plain_list(value) or (parts := parts_of(value)) is None:
        return value
    results = {key: mapped(part, call, method) for key, part in parts.items()}
    return rebuilt(value, results) if is_ours or any(results[key] is not parts[key] for key in results) else value


def moved(tree: Any, device: torch.device | str | int, non_blocking: bool) -> Any:
    device = torch.device(device)
    # A copy to the CPU that does not block could be read before it has arrived.
    flag = {"non_blocking": non_blocking and device.type != "cpu"}
    return mapped(tree, lambda value: value.to(device, **flag if isinstance(value, torch.Tensor) else {}), "to")


def called(tree: Any, method: str) -> Any:
    return mapped(tree, lambda value: getattr(value, method)(), method)
