"""The resampling filters that the fused pass has, under Pillow's codes."""

NEAREST, BILINEAR, BICUBIC = 0, 2, 3
