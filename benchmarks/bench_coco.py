"""The shipped COCO config against the same work written with Pillow, torchvision and fastText."""

import json
import subprocess
import sys

import fasttext
import torch
from harness import Row, one_pass, race, ratio_row, seconds
from image_peers import BATCH, WORKERS, data_loader, pillow_chain
from made_models import large_model

from mmproc import build_dataset, build_loader, load_config

PEER = "Pillow + torchvision + fastText"


def run_command(overrides):
    """The samples a second that `mmproc run` prints, and the seconds that the whole command takes."""
    command, printed = [sys.executable, "-P", "-m", "mmproc", "run", "coco_captions", *overrides], []
    total = seconds(lambda: printed.append(subprocess.run(command, capture_output=True, text=True, check=True).stdout))
    return float(printed[0].partition("Speed:")[2].split()[0].replace(",", "")), total


def rows(setting):
    folder, model_file = setting.data / "captions", large_model(setting.data, setting.scratch)
    content = json.loads((folder / "captions.json").read_text())
    files = {image["id"]: str(folder / "images" / image["file_name"]) for image in content["images"]}
    model = fasttext.load_model(str(model_file))

    for split in ("val", "train"):
        transform = pillow_chain(split == "train")

        def sample(record, transform=transform):
            vector = torch.from_numpy(model.get_sentence_vector(record["caption"].replace("\n", " ")))
            return {
                "image": transform(files[record["image_id"]]),
                "text": vector,
                "id": record["id"],
                "image_id": record["image_id"],
            }

        overrides = [
            f"dataset_config.coco_captions.{text}"
            for text in (
                f"data_dir={folder}",
                f"annotations.{split}=captions.json",
                f"images.{split}=images",
                f"processors.text_processor.params.model_file={model_file}",
            )
        ]
        dataset = build_dataset(load_config("coco_captions", overrides), split=split)
        contenders = {
            "mmproc": build_loader(dataset, BATCH, num_workers=WORKERS),
            PEER: data_loader(content["annotations"], sample),
        }
        speeds, first_pass = race(contenders, len(dataset), setting.rounds + 2)
        yield ratio_row(f"COCO captions config, {split}", speeds["mmproc"], PEER, speeds[PEER], 2)

    speed, total = run_command(overrides)
    peer_speed = len(dataset) / first_pass[PEER]
    yield ratio_row(
        "`mmproc run`: one cold pass of 730 samples, against the peer's first", speed, PEER, peer_speed, None
    )

    # The same captions ten times, so that the workers' start and the first touch of memory count for less.
    longer = content | {"annotations": content["annotations"] * 10}
    (setting.scratch / "longer.json").write_text(json.dumps(longer))
    long_speed = run_command(
        [*overrides, f"dataset_config.coco_captions.annotations.train={setting.scratch}/longer.json"]
    )[0]
    peer_speed = len(longer["annotations"]) / seconds(lambda: one_pass(data_loader(longer["annotations"], sample)))
    yield ratio_row("`mmproc run`: one cold pass of 7,300 samples, against the peer's", long_speed, PEER, peer_speed, 2)
    yield Row("Start-up of that command, imports included", f"{total - len(dataset) / speed:.1f} s")
