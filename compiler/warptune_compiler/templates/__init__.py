"""Parameterised tile programs. `registry` says which apply to a workload."""
