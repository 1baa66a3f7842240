"""Compiled code checks no bounds, so the same source is run here as plain Python, where every access is checked."""

import importlib.util
import random

import numba
import numpy as np
import pytest

from mmproc.processors.image.fused import kernels
from mmproc.processors.image.fused.simd import LANES, TILE, WEIGHT_BITS


def inside(array, row, column, rows, columns):
    assert array.strides[1] == 1
    assert 0 <= row <= array.shape[0] - rows and 0 <= column <= array.shape[1] - columns
    return array[row : row + rows, column : column + columns]


def transpose_tile(source, row, column, target, to_row, to_column):
    inside(target, to_row, to_column, TILE, TILE)[:] = inside(source, row, column, TILE, TILE).T


def blend_lanes(source, row, column, weights, target, to_row):
    total = weights[to_row] @ inside(source, row, column, weights.shape[1], LANES).astype(np.int64)
    inside(target, to_row, column, 1, LANES)[:] = ((total + (1 << WEIGHT_BITS - 1)) >> WEIGHT_BITS).clip(0, 255)


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(numba, "njit", lambda *args, **options: lambda function: function)
    module = importlib.util.module_from_spec(kernels.__spec__)
    kernels.__spec__.loader.exec_module(module)
    module.transpose_tile, module.blend_lanes = transpose_tile, blend_lanes
    return module


def test_no_size_makes_a_kernel_leave_its_arrays(checked):
    for seed in range(400):
        rng = random.Random(seed)
        old_height, old_width, height, width = (
            rng.choice([1, 2, 15, 16, 17, 21, 22, 63, 64, 65, 90]) for _ in range(4)
        )
        channels, top, left = rng.choice([1, 3]), rng.randrange(height), rng.randrange(width)
        window = top, left, rng.randint(1, height - top), rng.randint(1, width - left)
        # A reduced decode gives spans that start and end inside a pixel.
        rows, columns = ((rng.choice([0, 0.375]), side - rng.choice([0, 0.5])) for side in (old_height, old_width))
        source = np.random.default_rng(seed).integers(0, 256, (old_height, old_width * channels), np.uint8)
        mirrored, method = rng.random() < 0.5, rng.choice([0, 2, 3])
        arguments = (
            source,
            channels,
            rows,
            columns,
            mirrored,
            (height, width),
            window,
            method,
            seed % 3 == 0,
            seed % 2 == 0,
        )
        plain, compiled = (
            module.resize(*arguments)[: window[2], : window[3] * channels] for module in (checked, kernels)
        )
        np.testing.assert_array_equal(plain, compiled)

        table = np.arange(768, dtype=np.uint16).reshape(3, 256)
        written = np.zeros((2, 3, min(window[2], 2), window[3]), np.uint16)
        checked.write_planes(plain, channels, mirrored, table, written[0])
        kernels.write_planes(plain, channels, mirrored, table, written[1])
        np.testing.assert_array_equal(*written)
