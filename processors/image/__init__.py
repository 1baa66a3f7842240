"""Images: decoding, the torchvision bridge and its fused pass. torchvision and Numba load when a chain is built."""
