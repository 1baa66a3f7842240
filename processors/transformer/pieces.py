"""Texts to the ids of their pieces, remembered per word where that changes nothing.

Ids travel as the bytes of int32s, which Python joins and cuts far faster than lists.
"""

from array import array
from functools import partial
from typing import TYPE_CHECKING

from mmproc.core.errors import BadSample
from mmproc.processors.text.memory import WordCache

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ID_BYTES = 4


def packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()


def _encode(tokenizer: "Tokenizer", text: str) -> bytes:
    try:
        # Not the batch call: that starts a thread pool, and a process forked after it can hang.
        return packed(tokenizer.encode(text, add_special_tokens=False).ids)
    except TypeError:
        raise BadSample(f"the text is not valid Unicode: {text!r:.80}", "bad text") from None


class Splitter:
    """Called on texts, it gives each one's packed ids, with no special tokens added."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        from tokenizers.normalizers import BertNormalizer
        from tokenizers.pre_tokenizers import BertPreTokenizer, ByteLevel

        self._encode = partial(_encode, tokenizer)
        self._memory = WordCache(self._encode)
        normalizer, cutter = tokenizer.normalizer, tokenizer.pre_tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        spellings = [token.content for token in added]
        if normalizer is not None:
            spellings += [normalizer.normalize_str(token.content) for token in added if token.normalized]
        stays_in_words = not any(" " in spelling for spelling in spellings)
        self._drops_spaces = (
            stays_in_words and isinstance(cutter, BertPreTokenizer) and isinstance(normalizer, BertNormalizer | None)
        )
        self._leads_with_spaces = (
            stays_in_words
            and isinstance(cutter, ByteLevel)
            and cutter.use_regex
            and normalizer is None
            and not any(token.rstrip or token.single_word for token in added)
        )

    def __call__(self, texts: list[str]) -> list[bytes]:
        join, recall = b"".join, self._memory.__getitem__
        if self._drops_spaces:
            return [join(map(recall, text.split(" "))) for text in texts]
        if self._leads_with_spaces:
            # A lone space goes with the word after it. Any other whitespace depends on its neighbours.
            return [
                join(map(recall, text.replace(" ", "\0 ").split("\0")))
                if text.isprintable() and "  " not in text
                else self._encode(text)
                for text in texts
            ]
        return list(map(self._encode, texts))
