"""The fused pass: an image whose resize and crop are put off, and the kernels that do them."""
