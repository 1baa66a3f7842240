"""MMF's own Hateful Memes dataset with its processors, with ours through the plugin, and its file in our loader."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

from harness import race, ratio_row, spec
from image_peers import BATCH, WORKERS
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from mmproc import build_dataset, build_loader, load_config
from mmproc.core.config import merge, to_plain

TEXT = {
    "word indices": {"params": {"vocab": {"type": "random"}}},
    "BERT": spec("bert_tokenizer", tokenizer_config=spec("bert-base-uncased"), mask_probability=0, max_seq_length=128),
}
OURS = {
    "fields": {"image": "img", "text": "text", "targets": "label"},
    "pipeline": ["text_processor", "image_processor"],
}


def write_data(old_mmf, setting):
    content = json.loads((setting.data / "captions" / "captions.json").read_text())
    files = {image["id"]: image["file_name"] for image in content["images"]}
    records = [
        {"id": number, "img": f"coco/{files[each['image_id']]}", "text": each["caption"], "label": number % 2}
        for number, each in enumerate(content["annotations"])
    ]
    words = sorted({word for record in records for word in record["text"].lower().split()})
    images = old_mmf.write_memes(setting.scratch / "mmf", records, words)
    (images / "coco").symlink_to(setting.data / "captions" / "images")
    os.environ["MMF_DATA_DIR"] = os.environ["MMF_CACHE_DIR"] = str(setting.scratch / "mmf")
    return len(records)


def mmf_loader(entry):
    from mmf.common.batch_collator import BatchCollator
    from mmf.datasets.builders.hateful_memes.dataset import HatefulMemesImageDataset
    from mmf.utils.build import build_processors

    dataset = HatefulMemesImageDataset(entry, "train")
    vars(dataset).update(build_processors(entry.processors, data_dir=entry.data_dir))
    dataset.image_db.transform = dataset.image_processor
    collator = BatchCollator("hateful_memes", "train")
    return DataLoader(dataset, BATCH, num_workers=WORKERS, collate_fn=collator, persistent_workers=True)


def rows(setting):
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    (old_mmf := import_module("old_mmf")).install()
    count, base = write_data(old_mmf, setting), load_config("configs/datasets/hateful_memes/defaults.yaml")
    entries = {
        name: OmegaConf.create(
            merge(to_plain(base.dataset_config.hateful_memes), {"processors": {"text_processor": text}})
        )
        for name, text in TEXT.items()
    }
    theirs = {name: mmf_loader(entry) for name, entry in entries.items()}
    import_module("mmproc.frameworks.mmf")
    for name, entry in entries.items():
        dataset = build_dataset({"dataset_config": {"memes": OmegaConf.merge(entry, OURS)}})
        ours = build_loader(dataset, BATCH, num_workers=WORKERS)
        speeds, _ = race({"MMF": theirs[name], "plugin": mmf_loader(entry), "ours": ours}, count, setting.rounds)
        yield ratio_row(
            f"MMF's dataset with the plugin, pictures and {name}", speeds["plugin"], "MMF", speeds["MMF"], None
        )
        yield ratio_row(f"MMF's file in our loader, pictures and {name}", speeds["ours"], "MMF", speeds["MMF"], 2)
