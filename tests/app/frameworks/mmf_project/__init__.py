"""A `user_dir` for MMF, with a small model that writes down its batches and losses."""

import os

import torch
from mmf.common.registry import registry
from mmf.datasets.processors.processors import BaseProcessor
from mmf.models.base_model import BaseModel

if os.environ.get("WITH_MMPROC"):
    import mmproc.frameworks.mmf

    @mmproc.registry.register_processor("Negative")
    class Negative(mmproc.processors.BaseProcessor):
        """Registered after the import, and with mmproc alone."""

        def __call__(self, item):
            return {"image": -item["image"]}


@registry.register_processor("Darken")
class Darken(BaseProcessor):
    """Written for MMF's transform lists, which pass keywords and a bare image."""

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, image):
        return image * self.factor


@registry.register_model("recorder")
class Recorder(BaseModel):
    seen = []  # noqa: RUF012

    @classmethod
    def config_path(cls):
        return None

    def build(self):
        words = registry.get("hateful_memes_text_processor").get_vocab_size()
        self.embedding, self.head = torch.nn.EmbeddingBag(words, 5), torch.nn.Linear(8, 2)

    def forward(self, batch):
        scores = self.head(torch.cat([self.embedding(batch.get("input_ids", batch.text)), batch.image.mean((2, 3))], 1))
        self.seen.append({**batch, "loss": torch.nn.functional.cross_entropy(scores, batch.targets).item()})
        return {"scores": scores}
