"""The models and token lists that the processors load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from mmproc.core.errors import ConfigError, config_path
from mmproc.core.files import find_asset
from mmproc.core.storage import PathLike
from mmproc.processors.text.vocabulary import SPECIALS, read_lines

Value = TypeVar("Value")


class Reloadable(Generic[Value]):
    """The result of `load(*arguments)`. A pickle holds only the arguments, and loads it again."""

    def __init__(self, load: Callable[..., Value], *arguments: Any) -> None:
        self._call = load, *arguments
        self.value = load(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reloadable, self._call


def listed_tokens(path: Path, min_count: int = 0) -> list[str]:
    """The distinct tokens of a file, without those under `min_count`. A line may go on with a tab and a count."""
    tokens = []
    for line in filter(None, read_lines(path)):
        token, _, count = line.partition("\t")
        if min_count and not count.isdecimal():
            raise ConfigError(f"a threshold needs a token, a tab and a count on each line, but {path} has {line!r:.60}")
        if not min_count or int(count) >= min_count:
            tokens.append(token)
    return list(dict.fromkeys(tokens))


def load_replacements(name: str, data_dir: PathLike | None, key: str) -> Reloadable[list[str]]:
    """Load the tokens that noise may put in at random, from the file `name` that the param `key` gave."""
    with config_path(key):
        return Reloadable(_ordinary_tokens, find_asset(name, data_dir))


def _ordinary_tokens(path: Path) -> list[str]:
    specials = {*SPECIALS, "<blank>", "<mask>"}
    tokens = [token for token in listed_tokens(path) if token not in specials]
    if len(tokens) < 2:
        raise ConfigError(f"{path} must list at least two tokens besides the special ones")
    if spaced := next((token for token in tokens if " " in token), None):
        raise ConfigError(f"{path} has {spaced!r:.60}, but a token has no space. A count comes after a tab.")
    return tokens
