"""`mmproc vocab` against a Counter loop that is tuned for the same file, and writes the same vocabulary."""

import io
import json
import random
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import chain, cycle, islice

import orjson
from harness import ratio_row, seconds, spec
from made_models import captions

from mmproc.commands.common import Selected
from mmproc.commands.vocab import write_vocabulary

TOKEN = re.compile(r"\w+|[^\w\s](?:\W*[^\w\s])?")
WORDS = spec("vocab", max_length=None, preprocessor=spec("simple_sentence"), vocab={"type": "random"})
ANSWERS = spec("vqa_answer", preprocessor=spec("simple_word"))


def write_ranked(counts, out):
    out.write_text("".join(f"{word}\n" for word in sorted(sorted(counts), key=counts.get, reverse=True)))


def count_words(file, out):
    """Plain lines are split a block at a time, and only the others need the regular expression."""
    counts, is_plain = Counter(), re.compile(r"[a-z0-9 ]*\.?").fullmatch
    with file.open("rb") as lines:
        while block := list(islice(lines, 4096)):
            texts = "\0".join([orjson.loads(line)["text"] for line in block]).lower()
            plain = []
            for text in texts.replace("'s", " 's").replace(",", "").replace("?", "").split("\0"):
                if is_plain(text):
                    plain.append(text)
                else:
                    counts.update(TOKEN.findall(text))
            counts.update(" ".join(plain).replace(".", " .").split())
    write_ranked(counts, out)


def count_answers(file, out):
    """It cleans each distinct answer once, at the end."""
    with file.open("rb") as lines:
        raw = Counter(chain.from_iterable(orjson.loads(line)["answers"] for line in lines))
    counts = Counter()
    for answer, count in raw.items():
        counts[answer.lower().replace(",", "").replace("?", "").replace("'s", " 's").strip()] += count
    write_ranked(counts, out)


def compare(setting, work, records, member, peer, stream=False):
    folder = setting.scratch
    file, config, ours, theirs = (folder / name for name in ("records.jsonl", "vocab.yaml", "ours.txt", "theirs.txt"))
    lines = [orjson.dumps(record) for record in records]
    file.write_bytes(b"\n".join(lines))
    entry = {"annotations": file.name, "stream": stream, "processors": {"member": member}}
    config.write_text(json.dumps({"dataset_config": {"bench": entry}}))

    def command():
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            write_vocabulary(Selected.of(str(config), None, None, "train"), None, ours, 1, None, 2, True)

    times = [(seconds(command), seconds(partial(peer, file, theirs))) for _ in range(setting.rounds)]
    if ours.read_bytes() != theirs.read_bytes():
        raise RuntimeError(f"{work}: the two vocabularies differ")
    our_rate, peer_rate = (len(lines) / min(column) for column in zip(*times, strict=True))
    return ratio_row(f"`mmproc vocab`, {len(lines):,} {work}", our_rate, "Counter loop", peer_rate, None)


def rows(setting):
    texts, draw = captions(setting.data), random.Random(0)

    def made_captions(count):
        """Each starts with a made word, for the long tail that a large corpus has."""
        return ({"text": f"w{int(draw.paretovariate(0.3))} {text}"} for text in islice(cycle(texts), count))

    yield compare(setting, "captions", made_captions(2000), WORDS, count_words)
    yield compare(setting, "captions", made_captions(800_000), WORDS, count_words)
    yield compare(setting, "captions as a stream", made_captions(300_000), WORDS, count_words, stream=True)
    questions = json.loads((setting.data / "vqa" / "vqa2_val2014_annotations_first100.json").read_text())
    given = [{"answers": [vote["answer"] for vote in question["answers"]]} for question in questions["annotations"]]
    yield compare(setting, "questions of 10 answers", islice(cycle(given), 400_000), ANSWERS, count_answers)
