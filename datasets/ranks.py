"""Asking torch.distributed, which may be absent or not initialised."""

import torch.distributed


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
