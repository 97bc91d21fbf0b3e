"""Tuned kernels in PyTorch: in a whole model, in single layers, or as an operator."""

from warptune.torch._op import as_op
from warptune.torch._optimize import explain, optimize, prepare
from warptune.torch._swapping import MissingKernelError, SwapReport, layer_workloads, swap_layers

__all__ = [
    "MissingKernelError",
    "SwapReport",
    "as_op",
    "explain",
    "layer_workloads",
    "optimize",
    "prepare",
    "swap_layers",
]
