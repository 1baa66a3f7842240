"""A conversation in any of the usual forms, as the turns that a chat template takes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmproc.core.errors import BadSample, suggest

IMAGE_MARK = "<image>"
Turn = dict[str, Any]
"""A `role`, and a `content` that is a list of parts. Further keys, such as `tool_calls`, reach the template too."""

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_ROLES |= {"model": "assistant", "tool": "tool", "observation": "tool", "developer": "developer"}
_READ = ("role", "from", "content", "value")


def turns_of(messages: Any, has_marks: bool) -> list[Turn]:
    """The turns of `messages`. Unless it `has_marks`, an `<image>` is ordinary text."""
    if isinstance(messages, Mapping) and messages and all(isinstance(each, list) for each in messages.values()):
        messages = [dict(zip(messages, row, strict=True)) for row in zip(*messages.values(), strict=True)]
    if not isinstance(messages, list | tuple):
        advice = " If it is JSON text, give the field `dtype: json`." * isinstance(messages, str)
        raise _malformed(f"`messages` must be a list of turns, not {messages!r:.60}.{advice}")
    return [_turn(message, number, has_marks) for number, message in enumerate(messages, 1)]


def _turn(message: Any, number: int, has_marks: bool) -> Turn:
    # A table gives every turn the keys that any has, with nulls.
    given = {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if role is None or (content is None and "tool_calls" not in given):
        raise _malformed(f"turn {number} needs `role` and `content`, or `from` and `value`, but is {message!r:.80}")
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise BadSample(f"turn {number} has the unknown role {role!r}.{suggest(role, _ROLES)}", "unknown role")
    parts = []
    for part in content if isinstance(content, list | tuple) else ["" if content is None else content]:
        parts += _parts(part, number, has_marks)
    if known == "assistant" and any(part["type"] == "image" for part in parts):
        raise _malformed(f"turn {number} is the assistant's, and cannot have a picture")
    more = {key: value for key, value in given.items() if key not in _READ}
    return {**more, "role": known, "content": parts or [text_part("")]}


def _parts(part: Any, number: int, has_marks: bool) -> list[dict[str, str]]:
    if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
        return [{"type": "image"}]
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part
    if type(text) is int:  # An answer such as 3
        text = str(text)
    if not isinstance(text, str):
        raise _malformed(f"turn {number} has the content {part!r:.60}, which is neither a text nor a picture")
    parts = []
    for position, piece in enumerate(text.split(IMAGE_MARK) if has_marks else [text]):
        parts += [{"type": "image"}] * bool(position) + [text_part(piece)] * bool(piece)
    return parts


def tools_in(value: Any) -> list[Any]:
    """The schemas of a conversation's tools, which a table holds as JSON text."""
    with suppress(ValueError):
        if isinstance(tools := json.loads(value) if isinstance(value, str) else value, list):
            return tools
    raise _malformed(f"`tools` must be a list of schemas, not {value!r:.60}")


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(turn: Turn, image_token: str = "") -> str:
    """The content of `turn` as one string, with `image_token` for each picture."""
    return "".join(part.get("text", image_token) for part in turn["content"])


def is_trained(turn: Turn) -> bool:
    """Whether it is the assistant's, and is not left out by OpenAI's `weight: 0`."""
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def count_pictures(turns: list[Turn]) -> int:
    return sum(part["type"] == "image" for turn in turns for part in turn["content"])


def _malformed(message: str) -> BadSample:
    return BadSample(message, "malformed conversation")


def require_marks(marks: int, pictures: int, mark: str) -> None:
    """Refuse a sample whose text does not have one `mark` for each picture."""
    if marks != pictures:
        counts = f"{marks} {mark} mark{'s' * (marks != 1)}, but {pictures} picture{'s' * (pictures != 1)}"
        raise BadSample(
            f"it has {counts}. Each mark stands for the next of the sample's `images`.", "marks and pictures differ"
        )
