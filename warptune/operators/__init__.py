"""One module for each operator, behind one registry. `warptune.workloads` has the public names.

An operator owns what is true of it on any device. docs/adding-an-operator.md shows how to add one.
"""
