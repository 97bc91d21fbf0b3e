"""CUDA through its own libraries: the driver API, which runs a bundle, and NVRTC."""
