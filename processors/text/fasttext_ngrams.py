"""The rows of a fastText model that hold a word's character n-grams and a sentence's word n-grams.

Both kinds are found by the 32-bit FNV-1a hash of the UTF-8 bytes, with each byte taken as signed.
"""

import numpy as np

from .fasttext_file import FastTextFile

END = b"</s>"

_SEED, _PRIME = 2166136261, 16777619
_WORD_MULTIPLIER = 116049371


def word_rows(file: FastTextFile, words: list[bytes], ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The model's rows for all of `words` in one array, and how many belong to each word.

    A word has its own row if it is in the dictionary, followed by the rows of its character n-grams.
    """
    data = np.frombuffer(b"<%b>" % b"><".join(words), np.int8)
    starts = np.flatnonzero(data >= -64)  # The others are UTF-8's continuation bytes.
    word_ends = np.searchsorted(starts, np.cumsum([len(word) + 2 for word in words]))
    firsts = np.append(0, word_ends[:-1])
    sizes = word_ends - firsts
    lengths = np.arange(max(file.min_n, 1), min(file.max_n, sizes.max()) + 1)

    # This table has a line per character. Column 0 is the word's own row, and the others are the n-grams by length.
    rows = np.full((len(starts), 1 + len(lengths)), -1)
    rows[firsts, 0] = [word_id if word_id < file.words + file.buckets else -1 for word_id in ids]
    if len(lengths):
        ends = np.arange(len(starts))[:, None] + lengths
        limits = np.repeat(np.where([word == END for word in words], 0, word_ends), sizes)[:, None]
        byte_counts = np.append(starts, len(data)).take(ends, mode="clip") - starts[:, None]
        buckets = _hashes(data, starts, byte_counts) % file.buckets
        rows[:, 1:] = np.where(ends <= limits, buckets.astype(np.int64) + file.words, -1)
        if lengths[0] == 1:  # `<` and `>` do not count as n-grams on their own.
            rows[firsts, 1] = rows[word_ends - 1, 1] = -1
    used = rows >= 0
    return rows[used], np.add.reduceat(used.sum(axis=1), firsts)


def _hashes(data: np.ndarray, starts: np.ndarray, byte_counts: np.ndarray) -> np.ndarray:
    """The hash of `data[starts[i] : starts[i] + byte_counts[i, j]]` for every i and j."""
    values = data.astype(np.uint32).take(starts + np.arange(byte_counts.max())[:, None], mode="clip")
    code, prime = np.uint32(_SEED), np.uint32(_PRIME)
    for step in values:
        step ^= code
        step *= prime
        code = step
    found: np.ndarray = values[byte_counts - 1, np.arange(len(starts))[:, None]]
    return found


def word_ngram_rows(file: FastTextFile, words: list[bytes]) -> list[int]:
    """The rows of a sentence's word n-grams, in a supervised model that was trained with `wordNgrams` above 1."""
    data = np.frombuffer(b"".join(words), np.int8)
    sizes = np.array([len(word) for word in words])
    codes = _hashes(data, np.cumsum(sizes) - sizes, sizes[:, None])[:, 0].astype(np.int32).tolist()
    rows = []
    for i, code in enumerate(codes):
        for following in codes[i + 1 : i + file.word_ngrams]:
            code = (code * _WORD_MULTIPLIER + following) % (1 << 64)
            rows.append(file.words + code % file.buckets)
    return rows
