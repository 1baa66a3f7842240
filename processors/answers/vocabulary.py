"""Answer vocabularies, with MMF's numbering."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np

from mmproc.core.errors import ConfigError, DataError
from mmproc.core.files import find_file, places_of
from mmproc.core.storage import PathLike
from mmproc.processors.text.counting import ANY_WORD, CountingIndex, counting_key
from mmproc.processors.text.simple import split_sentence
from mmproc.processors.text.vocabulary import SPECIALS, Vocab, read_lines


def read_entries(vocab_file: str, data_dir: PathLike | None) -> list[str]:
    if counting_key(vocab_file):
        return [*SPECIALS, ANY_WORD]
    entries = read_lines(find_file(vocab_file, places_of(vocab_file, data_dir), "vocab_file"))
    if not any(entries):
        raise ConfigError(f"{vocab_file} has no entries", "vocab_file")
    return entries


class AnswerVocab:
    """A list of answers, numbered from 0. `<unk>` is put first if it is missing. A repeat gets its last number."""

    PAD_TOKEN, UNK_TOKEN = Vocab.PAD_TOKEN, Vocab.UNK_TOKEN
    START_TOKEN, END_TOKEN = Vocab.SOS_TOKEN, Vocab.EOS_TOKEN

    def __init__(self, entries: list[str], vocab_file: str | None = None) -> None:
        self.word_list = self.itos = entries if self.UNK_TOKEN in entries else [self.UNK_TOKEN, *entries]
        self.word2idx_dict = self.stoi = {word: index for index, word in enumerate(self.word_list)}
        self.num_vocab = len(self.word_list)
        self.UNK_INDEX = self.stoi[self.UNK_TOKEN]
        self.PAD_INDEX = self.stoi.get(self.PAD_TOKEN)
        self.counting_key = counting_key(vocab_file)
        if self.counting_key:
            self.word2idx_dict = self.stoi = CountingIndex(self.stoi, self.counting_key)

    @property
    def uncounted_stoi(self) -> dict[str, int]:
        """`stoi` without counting for `mmproc vocab`. Built-ins use it, and count each given answer once themselves."""
        return CountingIndex(self.stoi) if self.counting_key else self.stoi

    def __len__(self) -> int:
        return self.num_vocab

    def get_size(self) -> int:
        return self.num_vocab

    def get_unk_index(self) -> int:
        return self.UNK_INDEX

    def get_unk_token(self) -> str:
        return self.UNK_TOKEN

    def word2idx(self, word: str) -> int:
        return self.stoi.get(word, self.UNK_INDEX)

    def idx2word(self, index: int) -> str:
        if not 0 <= index < self.num_vocab:
            raise DataError(f"{int(index)} is not an index of this vocabulary, which has {self.num_vocab} entries")
        return self.word_list[index]

    def indices(self, words: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(self.uncounted_stoi.get, words, repeat(self.UNK_INDEX)), np.int64)

    def tokenize_and_index(self, sentence: str) -> list[int]:
        return list(map(self.word2idx, split_sentence(sentence)))
