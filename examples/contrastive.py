"""A small SigLIP model learns to match pictures of shapes with their captions, from the shipped config `image_text`.

Run it with: python examples/contrastive.py
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import SiglipConfig, SiglipModel

from mmproc import build_dataset, build_loader, load_config
from mmproc.commands.demo import make_demo_data

SIDE = 48
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_data(folder, count):
    make_demo_data(folder, count)
    records = map(json.loads, (folder / "captions.jsonl").read_text().splitlines())
    lines = [json.dumps({"image": f"images/{each['file']}", "text": each["caption"]}) + "\n" for each in records]
    (folder / "train.jsonl").write_text("".join(lines[64:]))
    (folder / "val.jsonl").write_text("".join(lines[:64]))


@torch.no_grad()
def evaluate(model, loader):
    """The loss, and the share of the pictures whose best caption of the 64 is their own."""
    [batch] = loader
    result = model(**batch, return_loss=True)
    found = batch.input_ids[result.logits_per_image.argmax(1)]
    return result.loss.item(), (found == batch.input_ids).all(1).float().mean().item()


def main(count=1088, epochs=12):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder), count)
        settings = [
            f"data_dir={folder}",
            f"processors.augment.params.transforms=[{{type: RandomResizedCrop, params: [{SIDE}, [0.9, 1.0]]}}]",
            f"processors.processor.params.options.size={{height: {SIDE}, width: {SIDE}}}",
            "processors.processor.params.max_length=10",
        ]
        config = load_config("image_text", [f"dataset_config.image_text.{setting}" for setting in settings])
        train = build_loader(build_dataset(config), 32, shuffle=True, num_workers=1)
        held_out = build_loader(build_dataset(config, split="val"), 64)

        vision = SIZES | {"image_size": SIDE, "patch_size": 8}
        model = SiglipModel(
            SiglipConfig(text_config=SIZES | {"bos_token_id": None, "eos_token_id": 1}, vision_config=vision)
        )
        model.logit_scale.data.fill_(2.3)  # The paper's starting values, which the library leaves at 0.
        model.logit_bias.data.fill_(-10.0)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)

        losses = [evaluate(model, held_out)[0]]
        print(f"untrained: held-out loss {losses[0]:.2f}")
        for epoch in range(epochs):
            for batch in train:
                optimizer.zero_grad()
                model(**batch, return_loss=True).loss.backward()
                optimizer.step()
            loss, accuracy = evaluate(model, held_out)
            losses.append(loss)
            print(f"epoch {epoch}: held-out loss {loss:.2f}, right caption {accuracy:.0%}")
    return losses


if __name__ == "__main__":
    main()
