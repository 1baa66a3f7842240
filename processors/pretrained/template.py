"""Finding what any chat template makes of the assistant's turns.

No answer is searched for. The conversation is rendered again with markers in place of the answers, and whatever
differs is the assistant's.
"""

import os
import re
import warnings
from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mmproc.core.errors import BadSample, ConfigError
from .library import Library
from .messages import Turn, is_trained, text_of, text_part

# Digits come through a template that changes case, escapes or trims.
_MARKER = "7305918264470391"


class Span(NamedTuple):
    """The characters of an answer, and of what ends its turn."""

    start: int
    stop: int
    blank: int = 0
    """If only blanks end the turn, their number. A token is trained if it lies wholly inside those."""


class Template:
    """The chat template of a model, or `source` in its place. `variables` are passed to it."""

    def __init__(self, library: Library, source: str | None, variables: Mapping[str, Any]) -> None:
        owners = [owner for owner in (library.loaded, library.tokenizer) if source or owner.chat_template]
        if not owners:
            raise ConfigError(
                "has no chat template. Name its instruction-tuned version, or give one with `chat_template`.", "model"
            )
        self._owner, self._options = owners[0], {"chat_template": source, **variables}
        self._image_token, self._tokenizer = library.image_token or "", library.tokenizer
        opening, between, closing = self._trial(tries_parts=library.is_whole)
        self._endings = self._find_endings(opening, between, closing)
        if not "".join(self._endings).strip():
            advice = "Give a `chat_template` that ends it with the model's end token."
            warnings.warn(
                f"No token ends an answer in this chat template, so a model cannot learn to stop. {advice}",
                stacklevel=2,
            )
        bos = self._tokenizer.bos_token
        self.adds_special_tokens = library.is_whole and not (bos and opening.startswith(bos))
        """Whether the library would still add the tokenizer's own, such as that which begins a text."""

    def _trial(self, tries_parts: bool) -> tuple[str, str, str]:
        """What comes before the first question, between an answer and the next question, and after the last answer."""
        turns = [{"role": role, "content": [text_part(_MARKER)]} for role in ("user", "assistant") * 2]
        failure: object = "it does not show each turn once"
        for self._takes_parts in (True, False) if tries_parts else (False, True):
            try:
                text = self.render(turns)
            except BadSample as error:
                failure = error
                continue
            # A template that expects the other form prints the list itself.
            if len(pieces := text.split(_MARKER)) == 5 and "'type'" not in text.lower():
                return pieces[0], pieces[2], pieces[4]
        key = "chat_template" if self._options["chat_template"] else "model"
        raise ConfigError(f"the chat template cannot render a plain conversation: {failure}", key)

    def _find_endings(self, opening: str, between: str, closing: str) -> list[str]:
        """The texts that may end an assistant's turn: up to a special token if there is one, or else plain text."""
        tokens = sorted((t for t in self._tokenizer.get_added_vocab() if t.strip()), key=len, reverse=True)
        special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        common, eos = _common_start(between, closing), self._tokenizer.eos_token
        if eos and eos in common:
            return [common[: common.index(eos) + len(eos)]]
        if not (last := special.search(closing)):
            return [common.rstrip() or common]
        # The last turn may end in another token than the others do, or be the only one that ends in any.
        other = special.match(between, len(between) - len(between.lstrip()))
        only_opens = opening.removeprefix(self._tokenizer.bos_token or "").strip() == between.strip()
        endings = [closing[: last.end()], between[: other.end()] if other and not only_opens else ""]
        return [*filter(None, endings), common if common.isspace() else ""]

    def with_tools(self, tools: Any) -> "Template":
        """The same template for a conversation that has these `tools`."""
        other = copy(self)
        other._options = self._options | {"tools": tools}
        return other

    def render(self, turns: list[Turn], add_generation_prompt: bool = False) -> str:
        """The text of `turns`, with one token for each picture."""
        if not self._takes_parts:
            turns = [turn | {"content": text_of(turn, self._image_token)} for turn in turns]
        try:
            options = self._options | {"tokenize": False, "add_generation_prompt": add_generation_prompt}
            return str(self._owner.apply_chat_template(turns, **options))
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadSample(f"the chat template refuses it: {error}", "refused by the template") from None

    def spans(self, turns: list[Turn], text: str) -> list[Span]:
        """Where the assistant's turns lie in `text`, which `render` made of `turns`."""
        numbers = [number for number, turn in enumerate(turns) if is_trained(turn)]
        marker = _MARKER
        while marker in text:
            marker += "5"
        has_calls = any("tool_calls" in turn for turn in turns)
        if not has_calls and (found := self._unchanged_answers(turns, numbers, text, marker)) is not None:
            return [self._with_ending(start, stop, text) for start, stop in found]
        return list(filter(None, (self._rewritten_answer(turns, number, text, marker) for number in numbers)))

    def _around(self, turns: list[Turn], numbers: list[int], marker: str) -> list[str]:
        """The pieces of the text around the answers in the turns with these `numbers`."""
        marked = {"role": "assistant", "content": [text_part(marker)]}
        return self.render([marked if n in numbers else turn for n, turn in enumerate(turns)]).split(marker)

    def _unchanged_answers(self, turns: list[Turn], numbers: list[int], text: str, marker: str) -> list[Any] | None:
        """One more rendering serves all turns, if the template has at most trimmed the answers."""
        first, *pieces = self._around(turns, numbers, marker)
        if len(pieces) != len(numbers) or not text.startswith(first):
            return None
        found, start = [], len(first)
        for number, piece in zip(numbers, pieces, strict=True):
            answer = text_of(turns[number])
            shown = next((each for each in (answer, answer.strip()) if text.startswith(each + piece, start)), None)
            if shown is None:
                return None
            found.append((start, start + len(shown)))
            start += len(shown) + len(piece)
        return found if start == len(text) else None

    def _rewritten_answer(self, turns: list[Turn], number: int, text: str, marker: str) -> Span | None:
        """None if the template leaves this turn out."""
        try:
            pieces = self._around(turns, [number], marker)
        except BadSample:  # It takes no tool's result without the call. So the turn is what it adds to those before.
            prompt, whole = self.render(turns[:number], add_generation_prompt=True), self.render(turns[: number + 1])
            if not text.startswith(prompt):
                raise
            return Span(len(prompt), len(_common_start(text, whole).rstrip()))
        if len(pieces) == 1:
            return None
        if len(pieces) > 2:
            raise BadSample(f"the chat template shows turn {number + 1} more than once", "refused by the template")
        start = len(_common_start(text, pieces[0]))
        if start < len(pieces[0]) and number:
            # What comes before depends on the answer, as a block of reasoning does. The model writes that too.
            prompt = self.render(turns[:number], add_generation_prompt=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return self._with_ending(start, max(start, len(text) - len(_common_start(text[::-1], pieces[1][::-1]))), text)

    def _with_ending(self, start: int, stop: int, text: str) -> Span:
        ending = next((ending for ending in self._endings if text.startswith(ending, stop)), "")
        return Span(start, stop, len(ending)) if ending.isspace() else Span(start, stop + len(ending))


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (they are texts, not paths)
