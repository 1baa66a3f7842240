"""Writing the preview page, after the imports. Its time should go by `--limit`, and not by the size of the dataset."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

from harness import Row, one_pass, seconds, spec
from made_models import captions

from mmproc import build_dataset, build_loader, load_config
from mmproc.commands.check import write_preview
from mmproc.commands.common import Selected

LIMIT = 2000
NORMALIZE = spec("Normalize", mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])


def write_config(folder, texts, photos, count):
    with (folder / "preview.jsonl").open("w") as stream:
        for number in range(count):
            record = {"text": texts[number % len(texts)], "image": str(photos[number % len(photos)])}
            stream.write(json.dumps(record) + "\n")
    (folder / "words.txt").write_text("\n".join(dict.fromkeys(" ".join(texts[:200]).lower().split())))
    vocab = {"type": "random", "vocab_file": "words.txt"}
    steps = [spec("RandomResizedCrop", size=224), "RandomHorizontalFlip", "ToTensor", NORMALIZE]
    processors = {
        "words": spec("vocab", vocab=vocab, preprocessor={"type": "simple_sentence"}, max_length=20),
        "crop": spec("torchvision_transforms", transforms=steps),
    }
    entry = {"annotations": "preview.jsonl", "processors": processors}
    (folder / "preview.yaml").write_text(json.dumps({"dataset_config": {"bench": entry}}))
    return folder / "preview.yaml"


def preview(config):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        write_preview(Selected.of(str(config), None, None, "train"), config.with_suffix(".html"), 6, 4, LIMIT, 64, 2)


def load(config, count):
    one_pass(build_loader(build_dataset(load_config(config)), 64, num_workers=2, num_samples=min(count, LIMIT)))


def rows(setting):
    texts = captions(setting.data)
    for kind, folder, count in (
        ("photos", "captions/images", LIMIT),
        ("photos", "captions/images", 1_000_000),
        ("large photos", "large_photos", 16),
    ):
        config = write_config(setting.scratch, texts, sorted((setting.data / folder).glob("*.jpg")), count)
        ours, plain = (
            min(seconds(action) for _ in range(setting.rounds))
            for action in (partial(preview, config), partial(load, config, count))
        )
        size = config.with_suffix(".html").stat().st_size / 1000
        peer = f"Loading {min(count, LIMIT):,} of them: {plain:.2f} s"
        yield Row(f"Preview of {count:,} captioned {kind}", f"{ours:.2f} s, {size:,.0f} kB", peer, plain / ours)
