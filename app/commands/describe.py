"""`mmproc list` and `mmproc describe`, and the reference pages, all from what the code declares."""

import dataclasses
import inspect
import json
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

import typer

from mmproc import registry
from mmproc.core.config import REQUIRED, describe_type
from mmproc.core.plugins import load_user_dir
from mmproc.core.processor import PARAMS_HEADING, ProcessorSpec
from mmproc.core.registry import is_built_in
from mmproc.datasets.config.entry import Entry
from .common import print_table

_HEADER = ("Param", "Type", "Default", "Meaning")


def print_list(user_dir: str | None) -> None:
    """Print a table of all processors, including those in `user_dir`."""
    if user_dir:
        load_user_dir(user_dir)
    rows = [(name, _family(cls), _doc(cls).partition("\n\n")[0].replace("\n", " ")) for name, cls in _sorted()]
    print_table(("Name", "Family", "What it does"), rows)


def print_description(name: str, user_dir: str | None) -> None:
    """Print the docstring and the params of the processor `name`."""
    if user_dir:
        load_user_dir(user_dir)
    cls = registry.get_processor_class(name)
    print(f"{name} ({cls.__module__}.{cls.__qualname__})\n\n{_doc(cls)}\n")
    if rows := list(_param_rows(getattr(cls, "Params", None))):
        print_table(_HEADER, rows)
    else:
        print("It declares no params.")


def reference_page() -> str:
    """The Markdown text of docs/reference/built-in-processors.md."""
    lines = [
        "# Keys and built-in processors",
        "",
        "This page is generated from the declared params. `mmproc describe NAME` prints one processor's entry.",
    ]
    lines += ["", "## A dataset's entry", "", *_markdown_table(Entry)]
    family = None
    for name, cls in _sorted():
        if is_built_in(cls):
            if _family(cls) != family:
                family = _family(cls)
                lines += ["", f"## Processors: {family}"]
            table = _markdown_table(getattr(cls, "Params", None))
            doc = _doc(cls).replace("Example:\n", "Example:\n\n")  # Markdown then shows it as code.
            lines += ["", f"### `{name}`", "", doc, *(["", *table] if table else [])]
    return "\n".join(lines) + "\n"


def options_page(app: typer.Typer) -> str:
    """The Markdown text of docs/reference/command-options.md, for the commands of `app`."""
    lines = [
        "# Command options",
        "",
        "This page is generated from the commands. `mmproc COMMAND --help` prints one entry.",
    ]
    group: Any = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        lines += [
            "",
            f"## mmproc {name}".strip(),
            "",
            command.help,
            "",
            "| Argument | Default | Meaning |",
            "|---|---|---|",
        ]
        for option in command.params:
            names = ", ".join(f"`{each if each.startswith('-') else each.upper()}`" for each in option.opts)
            default = (
                "required"
                if option.required
                else ""
                if option.default is None or option.default is False
                else option.default
            )
            lines.append(f"| {names} | {default} | {option.help} |")
    return "\n".join(lines) + "\n"


def _sorted() -> list[tuple[str, type]]:
    return sorted(registry.processors().items(), key=lambda entry: (_family(entry[1]), entry[0].lower()))


def _family(cls: type) -> str:
    return cls.__module__.split(".")[2] if is_built_in(cls) else "plugin"


def _doc(cls: type) -> str:
    return inspect.cleandoc(cls.__doc__ or "").partition(PARAMS_HEADING)[0]


def _markdown_table(declared: Any) -> list[str]:
    rows = [(f"`{name}`", *rest) for name, *rest in _param_rows(declared)]
    if not rows:
        return []
    return ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (_HEADER, ["---"] * 4, *rows)]


def _default_text(field: dataclasses.Field[Any]) -> str:
    default = field.default_factory() if callable(field.default_factory) else field.default
    if default is REQUIRED:
        return "required"
    return "" if dataclasses.is_dataclass(default) else json.dumps(default, default=str)


def _param_rows(declared: Any, prefix: str = "") -> Iterator[tuple[str, str, str, str]]:
    """Yield the name, type, default and meaning of each param of a dataclass, nested ones included."""
    if not dataclasses.is_dataclass(declared):
        return
    hints = get_type_hints(declared)
    for field in dataclasses.fields(declared):
        meaning = field.metadata.get("doc", "")
        for key, word in (("minimum", "least"), ("maximum", "most")):
            if field.metadata.get(key) is not None:
                meaning += f" At {word} {field.metadata[key]}."
        yield prefix + field.name, describe_type(hints[field.name]), _default_text(field), meaning
        for option in (hints[field.name], *get_args(hints[field.name])):
            if option is not ProcessorSpec:
                yield from _param_rows(option, f"{prefix}{field.name}.")
