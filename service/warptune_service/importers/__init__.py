"""The workloads of whole models."""
