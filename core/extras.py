"""Libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from .errors import ConfigError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which of mmproc's extras installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f'{purpose} needs {error.name}. In the mmproc clone, run: pip install -e ".[{extra}]"'
        ) from None
