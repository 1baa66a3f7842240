"""Which task some columns are for, and the column of each of its roles."""

from dataclasses import dataclass, field
from typing import Any

from mmproc.core.errors import ConfigError, some_of
from .columns import Columns, has_usual_name

NEEDS = {
    "classification": ("label",),
    "image-text": ("image", "text"),
    "chat": (),
    "detection": ("image", "target"),
    "self-supervised": ("image",),
}
"""The roles that each task cannot do without, apart from the turns of a chat."""
BOXES = "Boxes are read only from COCO's JSON files, so convert those of YOLO or VOC first."
Roles = dict[str, str | None]


@dataclass
class Flags:
    """What the user has said. `entry` has further keys of the config, such as `skip_rows`."""

    task: str | None = None
    model: str | None = None
    image: str | None = None
    text: str | None = None
    label: str | None = None
    images: str | None = None
    entry: dict[str, Any] = field(default_factory=dict)


def task_and_roles(columns: Columns, flags: Flags) -> tuple[str, dict[str, str]]:
    image = columns.choose("image", flags.image, columns.is_picture) or columns.choose("image", None, columns.pictures)
    turns = _turns(columns, flags) if flags.task == "chat" or not (flags.task or flags.text or flags.label) else {}
    task = flags.task or ("chat" if turns else "detection" if columns.has_boxes() else None)
    found: Roles = {"image": image} | turns
    if task == "chat" and not turns:
        raise _none_found(columns, "conversations", "Name the prompts with --text, and the responses with --label.")
    if task == "detection":
        found["target"] = "target" if columns.has_boxes() else None
    if task in (None, "classification", "image-text"):
        found["text"] = columns.choose(
            "text", flags.text, lambda name: name not in (image, flags.label) and columns.is_text(name)
        )
    if task in (None, "classification"):
        # Beside pictures with texts, only a column that is called a label makes the task classification.
        needs_name, taken = not task and image and found["text"], list(found.values())

        def fits(name: str) -> bool:
            return name not in taken and columns.is_label(name) and (not needs_name or has_usual_name("label", name))

        found["label"] = columns.choose("label", flags.label, fits)
    task = task or next(
        (task for task, needs in NEEDS.items() if needs and all(map(found.get, needs))), "classification"
    )
    if task == "self-supervised" and not flags.task and len(columns.values) > 1:
        mend = "Name one with --label or --text. To use the pictures alone, pass --task self-supervised."
        raise _none_found(columns, "labels or texts", mend)
    for role in (*NEEDS[task], *["text"] * (task == "classification" and not image)):
        if not found.get(role):
            raise _none_found(
                columns,
                *(("boxes", BOXES) if role == "target" else (f"{role}s", f"If one has them, name it with --{role}.")),
            )
    return task, {role: name for role, name in found.items() if name}


def _turns(columns: Columns, flags: Flags) -> Roles:
    """The column of conversations, or those of prompts and responses. It is empty if there are neither."""
    if not (flags.text or flags.label) and (messages := columns.messages()):
        return {"messages": messages}
    prompt = (
        (flags.text and columns.choose("text", flags.text, bool)) or columns.named("prompt") or columns.named("context")
    )
    response = (flags.label and columns.choose("label", flags.label, bool)) or columns.named("response")
    if not response and (label := columns.named("label")):  # Classes repeat, and free answers seldom do.
        response = label if flags.task or 2 * len(set(columns.values[label])) > columns.count else None
    context = columns.named("context")
    return (
        {"prompt": prompt, "context": None if context == prompt else context, "response": response}
        if prompt and response
        else {}
    )


def _none_found(columns: Columns, what: str, mend: str) -> ConfigError:
    return ConfigError(f"none of the columns seems to hold {what}. They are: {some_of(list(columns.values))}. {mend}")
