"""SmolVLM-256M is fine-tuned on packed conversations about pictures of shapes, from the shipped config `chat`.

Run it with: python examples/chat_fine_tuning.py
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from mmproc import build_dataset, build_loader, load_config
from mmproc.commands.demo import make_demo_data


def write_data(folder, count):
    make_demo_data(folder, count)
    lines = []
    for record in map(json.loads, (folder / "captions.jsonl").read_text().splitlines()):
        _, _, colour, shape, _, background = record["caption"].split()
        texts = [
            "<image>What is this?",
            f"Shape: {shape}. Colour: {colour}.",
            "And behind it?",
            f"Ground: {background}.",
        ]
        turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
        lines.append(json.dumps({"image": f"images/{record['file']}", "conversations": turns}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines[4:]))
    (folder / "val.jsonl").write_text("".join(lines[:4]))


@torch.no_grad()
def held_out_loss(model, loader):
    [batch] = loader
    return model(**batch).loss.item()


def main(count=28, overrides=(), model=None):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder), count)
        # One tile for each picture, and not thirteen, keeps this to minutes on a CPU.
        settings = [f"data_dir={folder}", "processors.chat.params.options.do_image_splitting=false"]
        config = load_config("chat", [*(f"dataset_config.chat.{setting}" for setting in settings), *overrides])
        train = build_loader(build_dataset(config), pack=256, shuffle=True)
        held_out, prompts = (build_loader(build_dataset(config, split=split), 4) for split in ("val", "test"))

        model = model or AutoModelForImageTextToText.from_pretrained(config.model, dtype=torch.float32)
        model.model.vision_model.requires_grad_(False)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)

        before = held_out_loss(model, held_out)
        for step, batch in enumerate(train):
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            optimizer.step()
            print(f"step {step}: loss {loss.item():.2f}")
        after = held_out_loss(model, held_out)
        print(f"{train.stats}\nheld-out loss: {before:.2f} before, {after:.2f} after")

        [batch] = prompts
        answers = batch.pop("answer")
        written = model.generate(**batch, max_new_tokens=8)[:, batch.input_ids.shape[1] :]
        for row, answer in zip(written, answers, strict=True):
            print(f"wrote {prompts.dataset.chat.tokenizer.decode(row, skip_special_tokens=True)!r} for {answer!r}")
    return before, after


if __name__ == "__main__":
    main()
