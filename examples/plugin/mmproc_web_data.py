"""Processors for captions and pictures from the web. Importing this module registers them."""

import html
import re
from dataclasses import dataclass

from mmproc import registry
from mmproc.processors import BaseProcessor, param

LINK = re.compile(r"\b(?:https?://|www\.)\S*[^\s.,;:!?)]", re.IGNORECASE)


@registry.register_processor("clean_web_text")
class CleanWebText(BaseProcessor):
    """Decodes the HTML entities in `text`, replaces its links, and leaves one space between its words."""

    @dataclass
    class Params:
        link: str = param("What takes the place of a link. An empty string removes it.", "URL")

    # Optional traits: they let mmproc check keys early, skip seeding, and use threads.
    deterministic = thread_safe = True
    reads = writes = ("text",)

    def __call__(self, item):
        text, links = LINK.subn(lambda _: self.params.link, html.unescape(item["text"]))
        self.count("links", links)
        return {"text": " ".join(text.split())}


@registry.register_processor("drop_odd_images")
class DropOddImages(BaseProcessor):
    """Drops a sample whose `image` is as small as an icon or as narrow as a banner. Put it before any transform."""

    @dataclass
    class Params:
        min_side: int = param("The fewest pixels on the shorter side.", 64, minimum=1)
        max_aspect: float = param("The most that the longer side may be, as a multiple of the shorter.", 3.0, minimum=1)

    deterministic = thread_safe = True
    reads, writes = ("image",), ()

    def __call__(self, item):
        shorter, longer = sorted(item["image"].size)
        is_odd = shorter < self.params.min_side or longer > shorter * self.params.max_aspect
        return None if is_odd else {}
