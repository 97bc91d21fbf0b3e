"""Quantized weights in NumPy: made from dense ones or read from files, as a kernel's inputs."""
