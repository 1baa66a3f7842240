"""Splitting texts into the ids of their pieces. Ids are cached per word if that gives the same result.

Ids are packed as the bytes of int32s, which Python joins and slices far faster than lists.
"""

from array import array
from functools import partial
from typing import TYPE_CHECKING

from mmproc.core.errors import BadSample
from mmproc.processors.text.word_cache import WordCache

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ID_BYTES = 4


def packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()


def _encode(tokenizer: "Tokenizer", text: str) -> bytes:
    try:
        # encode_batch is avoided because it starts a thread pool, and a process forked after that can hang.
        return packed(tokenizer.encode(text, add_special_tokens=False).ids)
    except TypeError:
        raise BadSample(f"the text is not valid Unicode: {text!r:.80}", "bad text") from None


class Splitter:
    """Turns each text into its packed ids, without special tokens."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        from tokenizers.normalizers import BertNormalizer
        from tokenizers.pre_tokenizers import BertPreTokenizer, ByteLevel

        self._encode = partial(_encode, tokenizer)
        self._cache = WordCache(self._encode)
        normalizer, pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        spellings = [token.content for token in added]
        if normalizer is not None:
            spellings += [normalizer.normalize_str(token.content) for token in added if token.normalized]
        stays_in_words = not any(" " in spelling for spelling in spellings)
        # Words can be cached if no piece spans a space: BERT drops spaces, and RoBERTa puts them before words.
        self._drops_spaces = (
            stays_in_words
            and isinstance(pre_tokenizer, BertPreTokenizer)
            and isinstance(normalizer, BertNormalizer | None)
        )
        self._leads_with_spaces = (
            stays_in_words
            and isinstance(pre_tokenizer, ByteLevel)
            and pre_tokenizer.use_regex
            and normalizer is None
            and not any(token.rstrip or token.single_word for token in added)
        )

    def __call__(self, texts: list[str]) -> list[bytes]:
        join, ids_of = b"".join, self._cache.__getitem__
        if self._drops_spaces:
            return [join(map(ids_of, text.split(" "))) for text in texts]
        if self._leads_with_spaces:
            # A lone space goes with the word after it. Any other whitespace depends on its neighbours.
            return [
                join(map(ids_of, text.replace(" ", "\0 ").split("\0")))
                if text.isprintable() and "  " not in text
                else self._encode(text)
                for text in texts
            ]
        return list(map(self._encode, texts))
