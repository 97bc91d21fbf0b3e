"""Loads and runs tuned kernels, and talks to the service that tunes them."""

__version__ = "0.1.0"
