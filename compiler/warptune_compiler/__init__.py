"""Turns a workload, a schedule and a target into a bundle. Internal: names may change."""
