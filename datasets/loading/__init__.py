"""Running an epoch: workers, batches, counts and resuming."""

from .assembly import BatchAssembler, BatchMaker, Collator, Job, TaskResult
from .build import build_loader
from .loader import Loader
from .passes import DatasetPass, ShowProgress, processes, workers_for
from .state import first_difference
from .workers import Workers
