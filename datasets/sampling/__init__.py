"""Planning an epoch: which samples go into which batch, on which rank."""

from .batch_sampler import BatchSampler
from .grouping import Grouping, require_count
from .lengths import DROPPED, unpadded
from .partitions import batch_count, partition_tasks, tasks_in_order, trial_samples
from .ranks import RankOptions, group_size
from .samplers import UserSampler
from .schedule import IndexSchedule, Task
from .streaming import StreamSchedule
