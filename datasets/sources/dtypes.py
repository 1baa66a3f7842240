"""Values as the text or tensor type that a field declares. A value that would change is a ValueError."""

from decimal import Decimal
from typing import Any

import numpy as np
import torch

TENSOR_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_TRUTH = {"true": 1, "false": 0}
_EXACT_IN_FLOAT = 1 << 53


def as_text(value: Any) -> str:
    """The value as a string. Raises ValueError for None, a list or a dict."""
    if value is None or isinstance(value, list | dict):
        raise ValueError("it is no text or number")
    return value.decode() if isinstance(value, bytes) else str(value)


def as_dtype(value: Any, dtype: str) -> torch.Tensor:
    """The value as a tensor of `dtype`. It may be a number, a string that spells one, or nested lists of those."""
    whole = not dtype.startswith("float")
    exact = np.array(_numbers(value, whole))
    if exact.dtype.kind not in "biuf":
        raise ValueError("it is no number in range")
    with np.errstate(invalid="ignore", over="ignore"):
        array = exact.astype(dtype)
    kept = array == exact if whole else np.isfinite(array) == np.isfinite(exact)
    if not kept.all():
        raise ValueError("its value would change")
    return torch.from_numpy(array)


def _numbers(value: Any, whole: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_numbers(item, whole) for item in value]
    if isinstance(value, str | Decimal):
        value = _parsed(str(value).strip().lower(), whole)
    if whole and isinstance(value, float):
        if abs(value) >= _EXACT_IN_FLOAT:
            raise ValueError("it is a float too large to be exact")
        # One float in a list would make NumPy round the large whole numbers in it.
        return int(value) if value.is_integer() else value
    return value


def _parsed(text: str, whole: bool) -> int | float:
    if text in _TRUTH:
        return _TRUTH[text]
    if whole and text.lstrip("+-").isdecimal():
        return int(text)
    if "_" in text or "," in text:  # Python would read 1_2 as 12.
        raise ValueError("a number may have a decimal point, but no comma or other separator")
    number = float(text)
    if whole and "e" in text and int(Decimal(text).as_tuple().exponent) > 0:
        raise ValueError("its last digits are missing, as when a spreadsheet has rounded it")
    return number
