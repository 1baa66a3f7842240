"""Processors as users write them. They are importable, so spawned workers find them."""

import os
import random
import signal
from dataclasses import dataclass

import numpy as np
import torch

from mmproc import registry
from mmproc.processors import BaseProcessor


@registry.register_processor("draw_from_all")
class DrawFromAll(BaseProcessor):
    def __call__(self, item):
        return {"draws": torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])}


@registry.register_processor("drop_ids")
class DropIds(BaseProcessor):
    """Drops the samples whose id is in `ids`, or is a multiple of `every`."""

    def __call__(self, item):
        ids, every = self.config.get("ids", []), self.config.get("every")
        self.count("seen")
        return None if item["id"] in ids or (every and item["id"] % every == 0) else item


class FussyError(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"{code}: {detail}")


@registry.register_processor("fail_at")
class FailAt(BaseProcessor):
    def __call__(self, item):
        if item["id"] != self.config.id:
            return {}
        if self.config.error == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.config.error == "fussy":
            raise FussyError(7, detail="on purpose")
        errors = {error.__name__: error for error in (KeyError, IndexError, StopIteration, ZeroDivisionError)}
        raise errors[self.config.error]("on purpose")


@dataclass
class Longest:
    words: int

    def merge(self, other):
        return Longest(max(self.words, other.words))

    def __str__(self):
        return f"the longest text has {self.words} words"


@registry.register_processor("report_longest")
class ReportLongest(BaseProcessor):
    def __call__(self, item):
        self.report(Longest(len(item["text"].split())))
        return {}
