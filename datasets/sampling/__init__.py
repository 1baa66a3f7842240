"""Planning an epoch: which samples go into which batch, on which rank."""

from .agreement import PlanCheck, post_steps
from .batch_sampler import BatchSampler
from .grouping import Grouping, require_count
from .lengths import DROPPED, lengths_in, unpadded
from .packing import packed_rows, rows_in_order
from .partitions import batch_count, partition_tasks, tasks_in_order, trial_samples
from .ranks import RankOptions, Ranks, group_size, on_any_rank
from .samplers import UserSampler
from .schedule import SKIPPED, Handover, IndexSchedule, Mark, Task
from .stream_position import StreamPosition
from .streaming import StreamSchedule
