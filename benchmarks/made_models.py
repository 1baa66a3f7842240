"""fastText models of real size. Their vectors are random, which changes nothing about the time that they take."""

import struct
from collections import Counter
from pathlib import Path

import numpy as np


def captions(data: Path) -> list[str]:
    return (data / "text" / "multi30k_captions.en.txt").read_text().splitlines()


def write_model(path: Path, texts: list[str], word_count: int, buckets: int, dim: int = 300) -> Path:
    """Skip-gram with 3- to 6-grams, like wiki.en.bin. The texts' words come first, and made-up ones fill it up."""
    if path.exists():
        return path
    words = [word for word, _ in Counter(word for text in texts for word in text.split()).most_common(word_count)]
    words += [f"w{number:x}y" for number in range(word_count - len(words))]
    block = np.random.default_rng(0).standard_normal((10_007, dim), np.float32).tobytes()
    with path.open("wb") as file:
        file.write(struct.pack("<2i12id", 793712314, 12, dim, 5, 5, 5, 5, 1, 2, 2, buckets, 3, 6, 100, 1e-4))
        file.write(struct.pack("<3i2q", word_count, word_count, 0, 5 * word_count, -1))
        file.write(b"".join(word.encode() + struct.pack("<xqb", 5, 0) for word in words))
        for rows in (word_count + buckets, word_count):
            file.write(struct.pack("<?2q", False, rows, dim))
            for start in range(0, 4 * rows * dim, len(block)):
                file.write(block[: 4 * rows * dim - start])
    return path


def large_model(data: Path, scratch: Path) -> Path:
    """2.4 GB, with 200,000 words."""
    return write_model(scratch / "large.bin", captions(data), 200_000, 1_600_000)
