"""The fused pass: an image whose resize and crop are deferred, and the kernels that do them."""
