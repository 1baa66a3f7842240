"""Runs MMF's trainer with each YAML file that is named, with its own processors and ours. It saves the batches."""

import os
import pickle
import sys
from multiprocessing import get_context
from pathlib import Path

import torch

from support import old_mmf


def train(config, with_mmproc):
    from mmf.common.registry import registry
    from mmf_cli.run import run

    os.environ["WITH_MMPROC"] = "1" * with_mmproc
    options = {"config": config, "model": "recorder", "dataset": "hateful_memes", "env.user_dir": Path(__file__).parent}
    run([f"{key}={value}" for key, value in (options | {"run_type": "train"}).items()])
    members = [registry.get(f"hateful_memes_{name}_processor").processor for name in ("text", "image")]
    members = pickle.loads(pickle.dumps(members)) if with_mmproc else members
    modules = [type(getattr(member, "processor", member)).__module__ for member in members]
    torch.save((modules, registry.get_model_class("recorder").seen), f"{config}.{with_mmproc}.pt")


if __name__ == "__main__":
    old_mmf.install()
    __import__("mmf_cli.run")
    for config in sys.argv[1:]:
        for with_mmproc in (False, True)[config.startswith("only_ours") :]:
            (process := get_context("fork").Process(target=train, args=(config, with_mmproc))).start()
            process.join()
            assert process.exitcode == 0
