"""Asking torch.distributed, which may be absent or not initialised."""

import torch.distributed


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def group_size() -> int:
    return torch.distributed.get_world_size() if in_process_group() else 1
