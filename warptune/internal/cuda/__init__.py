"""Runs a CUDA bundle, through the driver API."""
