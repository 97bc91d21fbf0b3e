"""Decides what is fused into each product of a model, whichever framework holds the model.

An adapter shows its framework's graph as `graph.Node`s, and `fusing.fuse` returns the layers.
"""
