"""Lets the real MMF 1.0.0rc10 run on today's Python, torch, transformers and OmegaConf.

Call `install` in a fresh process. Only what MMF's dependencies have lost since is put back.
"""

import collections
import collections.abc
import json
import os
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

FOLDER = Path(__file__).parents[2] / ".venv" / "mmf"
"""Where scripts/setup puts MMF."""


class _Unused(ModuleType):
    """A library that MMF imports for models and metrics which are not run here."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


def install():
    from omegaconf import DictConfig, OmegaConf

    sys.path.append(str(FOLDER))
    for name in ("Mapping", "MutableMapping", "Sequence", "MutableSequence", "Iterable"):
        setattr(collections, name, getattr(collections.abc, name))
    tokenizers = import_module("transformers").AutoTokenizer
    for name in (
        "configuration_auto",
        "configuration_bert",
        "modeling_auto",
        "modeling_bert",
        "optimization",
        "tokenization_auto",
    ):
        sys.modules[f"transformers.{name}"] = _Unused(name)
    sys.modules["transformers.tokenization_auto"].AutoTokenizer = tokenizers
    for name in ("demjson", "sklearn", "torchtext"):
        if find_spec(name) is None:
            sys.modules[name] = _Unused(name)
            sys.modules[f"{name}.metrics"] = _Unused(name)

    # OmegaConf 2.0 had `pretty` and the resolver `env`, and gave None for a key that an open config lacks.
    clear, get = OmegaConf.clear_resolvers, DictConfig.__getattr__

    def clear_resolvers():
        clear()
        OmegaConf.register_new_resolver("env", lambda name, default="": os.environ.get(name, default))

    def get_or_none(config, key):
        is_absent = not key.startswith("_") and not OmegaConf.is_struct(config) and key not in config.keys()  # noqa: SIM118
        return None if is_absent else get(config, key)

    OmegaConf.clear_resolvers, DictConfig.__getattr__ = clear_resolvers, get_or_none
    DictConfig.pretty = lambda config, resolve=False: OmegaConf.to_yaml(config, resolve=resolve)
    warnings.simplefilter("ignore")


def write_memes(data_dir, records, words):
    """The layout that MMF's Hateful Memes expects, with these records in each split. Returns the pictures' folder."""
    root = data_dir / "datasets" / "hateful_memes" / "defaults"
    for name in ("images/img", "annotations", "extras/vocabs"):
        (root / name).mkdir(parents=True)
    for split in ("train", "dev", "test"):
        (root / "annotations" / f"{split}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    (root / "extras" / "vocabs" / "vocabulary_100k.txt").write_text("".join(f"{word}\n" for word in words))
    return root / "images"
