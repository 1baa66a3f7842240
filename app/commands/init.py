"""`mmproc init`: write a config for some data, say what was chosen, and try it."""

import shlex
from pathlib import Path

from omegaconf import OmegaConf

from mmproc import build_dataset, build_loader, load_config
from mmproc.core.errors import ConfigError, MMProcError, redacted
from mmproc.core.structured.field import describe_fields
from mmproc.tools.init.columns import Pictures
from mmproc.tools.init.proposal import Proposal, propose
from mmproc.tools.init.task import Flags
from mmproc.tools.init.writing import ConfigText
from .common import Selected, print_table
from .vocab import write_vocabulary

_TRIAL_BATCH_SIZE = 4


def write_config(path: str, settings: list[str], flags: Flags, out: Path) -> None:
    """Write the config for the data at `path` to `out`. `settings` are further keys of its entry, as `key=value`."""
    for setting in (setting for setting in settings if "=" not in setting):
        raise ConfigError(f"{setting!r} should look like key=value. For many files, give one pattern in quotes.")
    flags.entry = dict(OmegaConf.to_container(OmegaConf.from_dotlist(settings)))  # type: ignore[arg-type]
    _require_new(out)
    text = ConfigText(proposal := propose(path, flags), flags.model, out)
    if text.label_file:
        _require_new(text.label_file)
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write(str(text))
    print(redacted("\n".join([*_choices(proposal, text.model), f"Wrote {out}.", ""])))
    try:
        if text.label_file:
            write_vocabulary(
                Selected.of(str(out), None, None, "train"), "label_processor", text.label_file, 1, None, 0, False
            )
        batch = next(iter(build_loader(build_dataset(load_config(out)), _TRIAL_BATCH_SIZE)))
    except MMProcError as error:
        error.add_note(f"That was a trial of {out}, which is kept for you to edit.")
        raise
    print("A first batch has:")
    print_table(("field", "shape", "dtype"), describe_fields(batch))
    print(f"\nNext: mmproc check {shlex.quote(str(out))} --all-splits")


def _require_new(file: Path) -> None:
    if file.exists() or file.is_symlink():
        raise ConfigError(f"{file} exists, and is never overwritten. Choose another name with --out.")


def _choices(proposal: Proposal, model: str | None) -> list[str]:
    lines = [f"Task: {proposal.task} (--task)", *[f"Model: {model} (--model)"] * bool(model)]
    for split in proposal.columns:
        places = [
            proposal.annotations.get(split),
            ", ".join(each or "." for each in proposal.images.get(split, Pictures()).folders),
        ]
        lines.append(f"Split {split}: {', with the pictures in '.join(str(each) for each in places if each)}")
    for role, column in proposal.roles.items():
        lines.append(f"{role.capitalize()}: the column {column!r}" + f" (--{role})" * hasattr(Flags, role))
    used = {part for column in proposal.roles.values() for part in (column, column.partition(".")[0])}
    names = proposal.columns["train"].values
    if unused := [name for name in names if name not in used and name.rpartition(".")[0] not in names]:
        lines.append(f"Not used: {', '.join(map(repr, unused))}")
    return [*lines, *proposal.notes]
