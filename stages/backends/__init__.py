"""What layers need from a device, and three ways to provide it: PyTorch, native CPU kernels and Triton."""
