"""A config and inputs for every built-in processor, for the contract test. Each module here has a list `CASES`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module


@dataclass
class Case:
    spec: dict | Callable
    """Built with tests/golden as `data_dir`. A function gets a scratch folder, and returns the spec."""
    inputs: list
    """Dicts that suit a pipeline. For a batch processor, batches."""
    name: str = ""
    """The registered name, if `spec` is a function."""
    in_chain: bool = False
    """It also works as a step of `torchvision_transforms`, on the inputs' `image`."""
    on_batches: bool = False

    @property
    def type(self):
        return self.name or self.spec["type"]


def all_cases():
    return [
        case for module in pkgutil.iter_modules(__path__) for case in import_module(f"{__name__}.{module.name}").CASES
    ]
