"""Reading the files in tests/golden."""

import json

import numpy as np
import torch
from PIL import Image


def _revive(value):
    if "__tensor__" in value:
        return torch.tensor(value["__tensor__"], dtype=getattr(torch, value["dtype"]))
    if "__ndarray__" in value:
        return np.array(value["__ndarray__"], value["dtype"])
    if "__image__" in value:
        return Image.fromarray(np.array(value["__image__"], np.uint8))
    return value


def load_golden(path):
    return json.loads(path.read_text(encoding="utf-8"), object_hook=_revive)
