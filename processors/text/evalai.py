"""The normal form in which the VQA challenge compares answers."""

import re
from typing import Any

from mmproc.core.processor import registry
from mmproc.core.text import clean_word
from .simple import TextToText

_PUNCTUATION = frozenset(';/[]"{}()=+\\_-><@`!')
_FULL_STOP = re.compile(r"\.(?!\d)")
_ARTICLES = frozenset(("a", "an", "the"))
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_STEMS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'ll": "how it somebody someone something they what who why you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
    "n't've": "could had might should would",
    "'d've": "he it she somebody someone something there they we who you y'all",
    "": "ma'am o'clock 'twas y'all y'all'll 'ow's'at",
}
_CONTRACTIONS = [stem + ending for ending, stems in _STEMS.items() for stem in stems.split()]
_REPLACEMENTS = {
    **{form[:at] + form[at + 1 :]: form for form in _CONTRACTIONS for at, mark in enumerate(form) if mark == "'"},
    **{word: str(number) for number, word in enumerate(_NUMBERS)},
    "none": "0",
    "somebody'd": "somebodyd",  # The challenge's table has this pair reversed. Published scores depend on that.
}


def normalize_answer(text: str) -> str:
    text = original = clean_word(text).replace("\n", " ").replace("\t", " ")
    for mark in _PUNCTUATION.intersection(original):
        text = text.replace(mark, "" if f"{mark} " in original or f" {mark}" in original else " ")
    words = _FULL_STOP.sub("", text).split()
    return " ".join([_REPLACEMENTS.get(word, word) for word in words if word not in _ARTICLES])


@registry.register_processor("evalai_answer")
class EvalAIAnswerProcessor(TextToText):
    """Puts `text`, or a bare string, in the VQA challenge's normal form: digits, no articles, little punctuation."""

    _convert = staticmethod(normalize_answer)

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        return self._convert(item) if isinstance(item, str) else super().__call__(item)
