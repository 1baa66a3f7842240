"""Writing an export, and going on with one that was cut short."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import ConfigError, DataError
from ...core.files import PathLike, require_new_folder, under
from ...core.iteration import groups_of
from ...core.randomness import Draws
from ...core.stats import Stats
from ..caching.fingerprint import digest
from ..loading.batching import Loaded
from ..loading.fetching import draws_of, innermost, is_built_in_reader, stream_of
from ..loading.sampling import require_count
from ..loading.schedule import Task
from ..loading.shares import parts_in, shares_of
from ..loading.state import first_difference
from ..loading.workers import Workers, choose_workers
from ..reading import most_faults, nothing_left, report_faults
from .folder import MANIFEST, is_left_over, is_shard, place_of, shard_name
from .planning import fitting_shard_size, processed, traits_of, trial_table
from .shard import align_types, counts_of, footer_of, recipe_of, table_of, write_shard

StartWorkers = Callable[[Any, int], Workers]
"""Takes the job and the number of workers."""


def start_processes(job: Any, count: int) -> Workers:
    """Never threads: little crosses the pipe here, and making Arrow arrays holds the GIL."""
    return choose_workers(None, count, "processes", prefetch=1).start(job)


def export_dataset(dataset: Any, folder: PathLike, *, num_workers: int = 0, **options: Any) -> Stats:
    """Write the processed samples to Parquet shards, or finish doing so. `Export` lists the options."""
    export = Export(dataset, folder, **options)
    for _ in export.run(export.tasks(num_workers), num_workers):
        pass
    return export.stats


class Export:
    def __init__(
        self,
        dataset: Any,
        folder: PathLike,
        *,
        batch_size: int = 64,
        shard_size: int | None = None,
        epoch: int = 0,
        overwrite: bool = False,
    ) -> None:
        for name, value, least in (("batch_size", batch_size, 1), ("shard_size", shard_size, 1), ("epoch", epoch, 0)):
            require_count(name, value, least)
        self.folder, self._dataset = under(None, folder), dataset
        self._draws = draws_of(dataset, epoch)
        self.stats = Stats()
        """The counts of the whole export so far, earlier runs included."""
        self.shards: dict[str, int] = {}
        """At the end: the size of each file that holds samples."""
        self._names: list[str] = []
        self.reused = 0
        """The shards that an earlier run had written."""

        earlier = self._earlier(overwrite)
        trial = trial_table(dataset, self._draws)  # A mistake shows now, before anything is deleted.
        shard_size = shard_size or earlier.get("the shard size") or fitting_shard_size(dataset, trial)
        self._traits = traits_of(dataset, trial)
        self._traits |= {"the batch size": batch_size, "the shard size": shard_size, "the epoch": epoch}
        if earlier and (difference := first_difference(earlier, self._traits)):
            raise ConfigError(
                f"{self.folder} holds another export: {difference}. Name another folder, or pass --overwrite."
            )
        if overwrite and MANIFEST.is_in(self.folder):
            self._clear()
        if not earlier:
            self._write_manifest(None)
        self._job = _ShardWriter(dataset, self.folder, shard_size, batch_size, digest(self._traits))

    def _earlier(self, overwrite: bool) -> dict[str, Any]:
        """What the export in the folder was made from, if it is to be continued."""
        for part in innermost(self._dataset):
            sources = getattr(part.records, "paths", ()) if is_built_in_reader(part) else ()
            if any(path.resolve().parent == self.folder.resolve() for path in sources):
                raise ConfigError(f"the dataset reads from {self.folder}. Name another folder.")
        if MANIFEST.is_in(self.folder):
            return {} if overwrite else MANIFEST.read(self.folder)["made_from"]
        if not (self.folder.is_dir() and all(map(is_left_over, self.folder.iterdir()))):
            require_new_folder(self.folder)
        return {}

    def _clear(self) -> None:
        MANIFEST.write(self.folder, {"made_from": {"what was to be overwritten": "there"}, "shards": None})
        for path in filter(is_shard, self.folder.iterdir()):
            path.unlink()

    def _write_manifest(self, shards: dict[str, int] | None) -> None:
        counts = {name: getattr(self.stats, name) for name in ("read", "kept", "dropped", "skipped", "counters")}
        MANIFEST.write(self.folder, {"made_from": self._traits, "counts": counts if shards else None, "shards": shards})

    def tasks(self, workers: int) -> list[Task]:
        return [Task([share], self._draws) for share in shares_of(self._dataset, self._job.shard_size, workers)]

    def run(self, tasks: list[Task], workers: int, start: StartWorkers = start_processes) -> Iterator[None]:
        """Yields once for each task that is done."""
        waiting = []
        for task in tasks:
            name = shard_name(0, task.samples[0].first)
            if stream_of(self._dataset) is None and (stats := self._job.counts_in(name)):
                self._count(Loaded([_Shard(name, was_there=True, has_samples=stats.kept > 0)], stats))
                yield
            else:
                waiting.append(task)
        running = start(self._job, min(workers, len(waiting))) if waiting else Workers(self._job)
        try:
            for loaded in running.run(iter(waiting)):
                self._count(loaded)
                yield
        finally:
            running.close()
        self._finish()

    def _count(self, loaded: Loaded) -> None:
        self.stats += loaded.stats
        for name, was_there, has_samples in loaded.batch:
            if not (self.folder / name).is_file():
                raise DataError(f"a worker wrote {name}, but it is not in {self.folder}. Is that folder shared?")
            if has_samples:
                self.reused += was_there
                self._names.append(name)
        report_faults(loaded.stats.faults, self.stats.skipped.total(), most_faults(innermost(self._dataset)))

    def _finish(self) -> None:
        if not self.stats.kept:
            raise nothing_left(self.stats)
        paths = [self.folder / name for name in sorted(self._names, key=place_of)]
        align_types(paths)
        self.shards = {path.name: path.stat().st_size for path in paths}
        self._write_manifest(self.shards)
        for path in self.folder.iterdir():
            # A shard with no sample has kept its counts until now. Other tools would take its columns for everyone's.
            if is_left_over(path) or (is_shard(path) and path.name not in self.shards):
                path.unlink(missing_ok=True)


class _Shard(NamedTuple):
    name: str
    was_there: bool
    has_samples: bool


@dataclass
class _ShardWriter:
    """A worker's job. It gives the same file wherever and however often it runs."""

    dataset: Any
    folder: Path
    shard_size: int
    batch_size: int
    recipe: str

    def __call__(self, task: Task) -> Loaded:
        """In the place of a batch, it gives a list of `_Shard`."""
        if not MANIFEST.is_in(self.folder):
            raise DataError(f"a worker cannot see {self.folder}. All machines must share that folder, under that path.")
        (share,) = task.samples
        total, shards = Stats(), []
        for part, samples in parts_in(share, self.dataset, self.shard_size, task.draws):
            name = shard_name(share.file, part)
            earlier = self.counts_in(name)
            stats = earlier or self._write(name, samples, task.draws)
            total += stats
            shards.append(_Shard(name, was_there=earlier is not None, has_samples=stats.kept > 0))
        return Loaded(shards, total)

    def counts_in(self, name: str) -> Stats | None:
        """None if the shard has yet to be written.

        Without `on_error: skip`, one that skipped samples is done again, since they may have been mended.
        """
        path = self.folder / name
        try:
            if not (path.is_file() and recipe_of(footer := footer_of(path), path) == self.recipe):
                return None
        except DataError:
            return None
        stats = counts_of(footer)
        return stats if most_faults(innermost(self.dataset)) or not stats.faults else None

    def _write(self, name: str, samples: list[Any], draws: Draws) -> Stats:
        stats = Stats(read=len(samples))
        chunks = [processed(self.dataset, batch, draws, stats) for batch in groups_of(samples, self.batch_size)]
        stats.kept = sum(map(len, chunks))
        write_shard(self.folder / name, table_of(chunks), stats, self.recipe)
        return stats
