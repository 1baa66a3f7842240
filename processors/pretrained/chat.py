"""Conversations, with or without pictures, as a chat model's inputs and labels."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from operator import add
from typing import Any

import numpy as np
import torch

from mmproc.core.errors import BadSample, ConfigError
from mmproc.core.files import find_data
from mmproc.core.layout import BatchLayout
from mmproc.core.pipeline import Item
from mmproc.core.processor import KEEP, Columns, param, registry
from mmproc.core.stats import MarkedTokens
from mmproc.core.storage import storage
from .base import Pretrained
from .labels import after_expansion, trained_tokens
from .library import Library
from .messages import IMAGE_MARK, count_pictures, require_marks, text_of, tools_in, turns_of
from .template import Span, Template

IGNORED = -100


@dataclass
class ChatCounts:
    """What `chat` has made of its samples. A loader keeps it in `stats.custom`, under the member's name."""

    tokens: int = 0
    trained: int = 0
    cut: int = 0
    """The samples that `max_length` made shorter, and that were kept."""

    @property
    def share(self) -> float:
        return self.trained / max(self.tokens, 1)

    def merge(self, other: "ChatCounts") -> "ChatCounts":
        return ChatCounts(*map(add, astuple(self), astuple(other)))

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens kept, {self.share:.1%} trained, {self.cut:,} sample{'s' * (self.cut != 1)} cut"


@dataclass
class _Conversation:
    text: str
    pictures: list[Any]
    spans: list[Span]
    answer: str = ""


@dataclass
class _Labelled:
    result: dict[str, Any]
    trained: np.ndarray
    """The positions of the trained tokens."""
    pictures_before: np.ndarray
    """For each of those."""

    @property
    def length(self) -> int:
        return int(self.result["input_ids"].shape[1])


@registry.register_processor("chat")
class ChatProcessor(Pretrained):
    """Replaces `messages`, and any `images` or `image`, by a chat model's inputs and `labels`.

    The labels are -100 except on the assistant's text and on the token that ends its turn.

    Example:
        >>> chat = ChatProcessor(model="HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> labels = chat({"messages": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]})["labels"]
        >>> chat.tokenizer.decode(labels[labels != -100])
        'Hello<|im_end|>'
    """

    class Params(Pretrained.Params):
        max_length: int | None = param("Cut a sample after its last trained token within this many.", None, minimum=1)
        generation_prompt: bool = param(
            "Give the prompt for the last answer, and that as `answer`, not `labels`.", False
        )
        chat_template: str | None = param("A Jinja template or a `.jinja` file, in place of the model's own.", None)
        template_options: dict[str, Any] = param("Variables for the template, such as `enable_thinking`.", {})

    uses_up = ("messages", "image", "images", "system", "tools")
    reads = ("messages",)
    also_reads = uses_up[1:]

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        library, source = Library(self.processor, {}), self.params.chat_template
        if library.tokenizer is None or not library.tokenizer.is_fast:
            raise ConfigError("needs a tokenizer with a tokenizer.json, which tells each token's characters", "model")
        if source and source.endswith(".jinja"):
            source = storage.read(find_data(source, self.data_dir, "chat_template")).decode()
        self._template = Template(library, source, self.params.template_options)
        if self.params.generation_prompt and not self.params.padding_side:
            library.tokenizer.padding_side = "left"  # A model goes on from the end of each row.
        self._added_ids = frozenset(library.tokenizer.get_added_vocab().values())
        self.plan  # noqa: B018  The trial is run now, and not in each worker.

    def _library(self) -> Library:
        return Library(self.processor, {} if self._template.adds_special_tokens else {"add_special_tokens": False})

    def _kinds(self, library: Library) -> list[str]:
        return [kind for kind in library.parts if kind in ("text", "images")]

    @property
    def batch_layout(self) -> BatchLayout:  # type: ignore[override]
        """The joins that its trial has shown, and that of the labels."""
        layout = super().batch_layout
        if self.params.generation_prompt:
            return replace(layout, packing_refusal="they are prompts, from whose end a model generates")
        return replace(layout, joins={**layout.joins, "labels": replace(layout.joins["input_ids"], pad_value=IGNORED)})

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        conversations = self._conversations(columns)
        labelled, limit = self._labelled(conversations), self.params.max_length or np.inf
        if self.params.generation_prompt:
            results = self._columns([each.result for each in labelled], columns)
            answers = [conversation.answer for conversation in conversations]
            return results | {"answer": answers, KEEP: [each.length <= limit for each in labelled]}
        keep, counts = [bool(len(each.trained) and each.trained[0] < limit) for each in labelled], ChatCounts()
        for position in np.flatnonzero(keep):
            if labelled[position].length > limit:
                labelled[position] = self._cut(labelled[position], conversations[position])
                counts.cut += 1
            counts.tokens += labelled[position].length
            counts.trained += len(labelled[position].trained)
        for each in labelled:
            ids = each.result["input_ids"].numpy()
            labels = np.full_like(ids, IGNORED)
            labels[0, each.trained] = ids[0, each.trained]
            each.result["labels"] = torch.from_numpy(labels)
        self.report(counts)
        return self._columns([each.result for each in labelled], columns) | {KEEP: keep}

    def _conversations(self, columns: Columns) -> list[_Conversation]:
        library, pictures = self.plan.encoder.library, self._pictures(columns) or [[]] * columns.size
        more = (columns.get(key, [None] * columns.size) for key in ("system", "tools"))
        return [
            self._conversation(library, *sample) for sample in zip(columns["messages"], pictures, *more, strict=True)
        ]

    def _conversation(
        self, library: Library, messages: Any, pictures: list[Any], system: Any, tools: Any
    ) -> _Conversation:
        if pictures and "images" not in library.parts:
            raise BadSample(f"it has a picture, but {self.params.model!r} takes only text", "marks and pictures differ")
        turns, answer = turns_of(messages, has_marks="images" in library.parts), ""
        if system and not (turns and turns[0]["role"] == "system"):
            turns = turns_of([{"role": "system", "content": system}], has_marks=False) + turns
        template = self._template.with_tools(tools_in(tools)) if tools else self._template
        require_marks(count_pictures(turns), len(pictures), IMAGE_MARK)
        answers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        if is_prompt := self.params.generation_prompt:
            if answers and answers[-1] == len(turns) - 1:
                answer = text_of(turns.pop())
        elif not answers:
            raise BadSample("the conversation has no assistant turn, so there is nothing to train", "no assistant turn")
        text = template.render(turns, add_generation_prompt=is_prompt)
        if library.image_token and library.image_token in text:
            require_marks(text.count(library.image_token), len(pictures), library.image_token)
        return _Conversation(text, pictures, [] if is_prompt else template.spans(turns, text), answer)

    def _labelled(self, conversations: list[_Conversation]) -> list[_Labelled]:
        encoder, texts = self.plan.encoder, [conversation.text for conversation in conversations]
        library, inputs = encoder.library, {"text": texts}
        if "images" in library.parts:
            inputs["images"] = [conversation.pictures for conversation in conversations]  # type: ignore[misc]
        options = library.options | {"return_offsets_mapping": True, "verbose": False}
        tokens = dict(library.tokenizer(texts, **options))
        offsets = tokens.pop("offset_mapping")
        mark_id = library.image_token and library.tokenizer.convert_tokens_to_ids(library.image_token)
        labelled = []
        for position, result in enumerate(encoder(inputs, tokens)):
            ids = tokens["input_ids"][position]
            trained = trained_tokens(ids, offsets[position], conversations[position].spans, self._added_ids)
            found = after_expansion(np.array(ids), trained, mark_id or None, result["input_ids"][0].numpy())
            labelled.append(_Labelled(result, *found))
        return labelled

    def _cut(self, whole: _Labelled, conversation: _Conversation) -> _Labelled:
        """Ending on a trained token never cuts through a picture, and what follows the last one teaches nothing."""
        count = int(np.searchsorted(whole.trained, self.params.max_length))
        length, kept, result = whole.trained[count - 1] + 1, whole.pictures_before[count - 1], whole.result
        if kept < len(conversation.pictures) and (mark := self.plan.encoder.library.image_token):
            text = mark.join(conversation.text.split(mark)[: kept + 1])
            [result] = self.plan.encoder({"text": [text], "images": [conversation.pictures[:kept]]})
        tokens = [key for key, join in self.plan.joins.items() if join.kind == "tokens" and key in result]
        result = result | {key: result[key][:, :length] for key in tokens}
        return _Labelled(result, whole.trained[:count], whole.pictures_before[:count])

    def mark_tokens(self, item: Mapping[str, Any]) -> list[MarkedTokens]:
        """The tokens of the conversation in `item`, with those that are trained and those that are cut off."""
        sample = item.undecoded() if isinstance(item, Item) else item
        [each] = self._labelled(self._conversations(Columns({key: [value] for key, value in sample.items()}, 1)))
        tokenizer, limit, ids = (
            self.plan.encoder.library.tokenizer,
            self.params.max_length,
            each.result["input_ids"][0].tolist(),
        )
        names = {number: tokenizer.decode([number]) for number in set(ids)}
        trained = each.trained[each.trained < (limit or len(ids))].tolist()
        end = len(ids) if limit is None or len(ids) <= limit else max(trained, default=-1) + 1
        return [MarkedTokens(list(map(names.__getitem__, ids)), (), range(end, len(ids)), limit, trained=trained)]
