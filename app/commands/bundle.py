"""`mmproc bundle`: the evaluation processors, in a folder to ship with a model."""

from pathlib import Path

from mmproc import build_dataset, load_config, save_bundle
from mmproc.datasets.config.splits import evaluation_split, find_entry
from mmproc.tools.bundle.folder import MANIFEST

from .terminal import print_table


def write_bundle(
    config: str,
    overrides: list[str] | None,
    name: str | None,
    split: str | None,
    out: Path,
    files: list[str],
    allow_random: bool,
) -> None:
    loaded = load_config(config, overrides)
    split = split or evaluation_split(find_entry(loaded, name)[1])
    manifest = MANIFEST.read(
        save_bundle(build_dataset(loaded, name, split), out, files=files, allow_random=allow_random)
    )
    print_table(("file", "bytes"), [(file, f"{about['bytes']:,}") for file, about in manifest["files"].items()])
    print(f"\nSaved the processors of the split {split!r}. Load them with mmproc.load_bundle({str(out)!r}).")
    for registered, origin in manifest["classes"].items():
        if origin:
            print(f"It needs the plugin that registers {registered!r} ({origin}).")
