"""Opening a large fastText model, each time in a new process. The file is in the page cache, and imports are done."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import fasttext
from harness import Row, private_megabytes, spec
from made_models import captions, large_model, write_model

from mmproc import build_processor, registry


def open_and_use(ours, path, texts):
    """Seconds to the first vector, and the private megabytes that were added by the end of all the texts."""
    registry.processors()
    before, began = private_megabytes(), perf_counter()
    if ours:
        processor = build_processor(spec("fasttext_sentence_vector", model_file=str(path)))
        vector_of = lambda text: processor({"text": text})  # noqa: E731
    else:
        vector_of = fasttext.load_model(str(path)).get_sentence_vector
    vector_of(texts[0])
    elapsed = perf_counter() - began
    for text in texts:
        vector_of(text)
    return elapsed, private_megabytes() - before


def in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(open_and_use, *args).result()


def rows(setting):
    texts = captions(setting.data)
    wordy = write_model(setting.scratch / "wordy.bin", texts, 900_000, 200_000)
    # More distinct words than are remembered, so that the memory figure is the most there can be.
    texts += [" ".join(f"new{i}x{j}" for j in range(10)) for i in range(7000)]
    for path, words in ((large_model(setting.data, setting.scratch), "200,000"), (wordy, "900,000")):
        os.sync()  # Until it is written out, a mapped file counts as private memory.
        size = path.stat().st_size / 1e6
        (ours, our_memory), (theirs, their_memory) = (
            min(in_new_process(side, path, texts) for _ in range(2)) for side in (True, False)
        )
        name = f"{size / 1000:.1f} GB model of {words} words"
        peer = f"fasttext.load_model: {theirs:.2f} s"
        yield Row(
            f"First vector of a {name}", f"{ours:.3f} s", peer, theirs / ours, "20× (goal 100×)", theirs / ours >= 20
        )
        memory = f"{our_memory:.0f} MB, {our_memory / size:.1%} of the file"
        yield Row(
            "Private memory for it",
            memory,
            f"fastText: {their_memory:,.0f} MB",
            None,
            "under 5%",
            our_memory < 0.05 * size,
        )
    wordy.unlink()
