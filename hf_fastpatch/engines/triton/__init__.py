"""The Triton engine, for CUDA."""
