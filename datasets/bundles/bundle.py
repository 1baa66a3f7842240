"""A loaded bundle: raw inputs to the tensors that evaluation gave."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import fields as dataclass_fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ...core.chunk import Chunk, columns_of
from ...core.config import check_extent
from ...core.errors import DataError, MissingFileError, config_path, suggest
from ...core.files import PathLike, SealedFolder, under
from ...core.params import parse_params
from ...core.pipeline import Pipeline
from ...core.randomness import Draws
from ...core.sample import Sample
from ...core.stage import Stage
from ..build import attach_block
from ..entry import Entry
from ..fields import Fields
from ..loading.batching import Finisher
from ..reading import own_copy
from ..sources.objects import GivenRecords
from .folder import CONFIG, FILES, MANIFEST, Description, check_classes, check_files
from .packing import with_paths


def load_bundle(folder: PathLike) -> "Bundle":
    """The bundle in `folder`, once every file has passed its checksum. No code in the folder is run."""
    folder = under(None, folder)
    if not folder.is_dir():
        raise MissingFileError(f"{folder} is no folder. Name the one that holds {MANIFEST.file_name}.")
    content = MANIFEST.read(folder)
    description = Description(**{field.name: content[field.name] for field in dataclass_fields(Description)})
    check_files(folder, description.files)
    check_classes(folder, description.classes)
    return Bundle(folder, description)


def _read_config(file: Path) -> Any:
    """Not through OmegaConf, so that nothing in it is resolved."""
    text = file.read_text(encoding="utf-8")
    try:
        check_extent(text)
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise DataError(f"{file} is not a valid config: {error}") from None


class Bundle:
    """Call it on a dict of raw fields. Each processor is a member, as in the dataset that it was saved from."""

    def __init__(self, folder: Path, description: Description) -> None:
        self._folder, self._description = folder, description
        ((name, block),) = _read_config(folder / CONFIG)["dataset_config"].items()
        self.dataset_name, self.dataset_type = name, description.split
        block = with_paths(block, {path: str(folder / FILES / path) for path in description.full_paths})
        with config_path("dataset_config", name):
            entry = parse_params(Entry, block)
            attach_block(self, block, description.split, SealedFolder(folder / FILES))
            self._fields = Fields(entry, GivenRecords(), has_folder=False)
        self._draws = Draws(entry.seed)
        self._stages: list[Stage] = self._mmproc_members.stages(self)
        self._finisher = Finisher(self, [], cut_padding=False)

    if TYPE_CHECKING:

        def __getattr__(self, member: str) -> Any: ...

    def __call__(self, item: Mapping[str, Any], *, index: int = 0) -> Sample | None:
        """The sample, or None if a filter drops it. A random stage draws as it did for the sample `index`."""
        chunk = self._run([item], [index])
        return Sample(chunk.rows()[0]) if chunk.indices else None

    def batch(
        self, items: Sequence[Mapping[str, Any]], *, indices: Sequence[int] | None = None, batch_processors: bool = True
    ) -> Any:
        """The batch that a loader would make of these inputs, with a row for each."""
        if isinstance(items, Mapping) or not (items := list(items)):
            raise DataError("a batch is made from a list of one or more dicts")
        indices = list(range(len(items)) if indices is None else indices)
        if len(indices) != len(items):
            raise DataError(f"there are {len(indices)} indices for {len(items)} inputs")
        chunk = self._run(items, indices)
        if len(chunk) < len(items):
            raise DataError(
                f"{' and '.join(map(repr, chunk.stats.dropped))} dropped the inputs "
                f"{sorted(set(indices) - set(chunk.indices))}, so the batch's rows would not match its inputs"
            )
        return self._finisher.narrowed(chunk.columns, batch_processors)(chunk)

    def _run(self, items: Sequence[Mapping[str, Any]], indices: list[int]) -> Chunk:
        if self._description.own_getitem:
            raise DataError(
                f"{self._description.own_getitem} calls its processors in its own __getitem__, which a bundle does "
                f"not hold. Call the members as it does: {', '.join(self._mmproc_members.specs)}."
            )
        for item in items:
            self._check_keys(item)
        columns, patchy = columns_of([own_copy(dict(item)) for item in items])
        if patchy:
            raise DataError(f"only some of the inputs have {min(patchy)!r}")
        chunk = Chunk(indices, self._fields.typed(columns, patchy), patchy, self._draws)
        for position, stage in enumerate(self._stages):
            if self._has_to_run(stage, chunk.columns.keys(), self._stages[position + 1 :]):
                chunk = Pipeline([stage]).run(chunk)
        return chunk.resolved()

    def _check_keys(self, item: Any) -> None:
        names = self._fields.names
        if not isinstance(item, Mapping) or not item:
            example = f", with some of the keys {', '.join(names)}" if names else ""
            raise DataError(f"a bundle takes a dict of raw fields{example}; got {item!r:.60}")
        for key in item:
            if names and key not in names:
                raise DataError(f"the bundle has no field {key!r}.{suggest(key, names)}")

    def _has_to_run(self, stage: Stage, given: Set[str], later: Sequence[Stage]) -> bool:
        """A stage that lacks an input, such as the one for the labels, is left out if that changes no other result.

        Otherwise it runs, and its error names what is missing.
        """
        if not stage.sources(given):
            return False
        keys = self._description.stage_keys.get(stage.name, {})
        if given >= set(keys.get("needs", ())):
            return True
        feeds_others = any(each.sources(keys["changes"]) for each in later if each.inputs or each.reads)
        return not given.isdisjoint(keys["changes"]) or (feeds_others and not given.isdisjoint(keys["needs"]))

    def __repr__(self) -> str:
        return f"Bundle({str(self._folder)!r}: {self.dataset_name!r}, split={self.dataset_type!r})"
