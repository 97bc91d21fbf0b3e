"""Inputs for each operator, and what it must make of them. NumPy only."""
