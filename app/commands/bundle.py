"""`mmproc bundle`: the evaluation processors, in a folder to ship with a model."""

from pathlib import Path

from mmproc import build_dataset, save_bundle
from mmproc.tools.bundle.folder import MANIFEST
from .selection import Selected
from .terminal import print_table


def write_bundle(data: Selected, out: Path, files: list[str], allow_random: bool) -> None:
    """Save the bundle in `out`, and print its files and the plugins that it needs."""
    manifest = MANIFEST.read(save_bundle(build_dataset(*data), out, files=files, allow_random=allow_random))
    print_table(("file", "bytes"), [(file, f"{about['bytes']:,}") for file, about in manifest["files"].items()])
    print(f"\nSaved the processors of the split {data.split!r}. Load them with mmproc.load_bundle({str(out)!r}).")
    for registered, origin in manifest["classes"].items():
        if origin:
            print(f"It needs the plugin that registers {registered!r} ({origin}).")
