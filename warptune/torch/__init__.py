"""Tuned kernels in PyTorch: in a whole model, in single layers, or as an operator."""

from warptune.torch._op import as_op
from warptune.torch._optimize import explain, optimize, prepare
from warptune.torch._swapping import MissingKernelError, SwapReport, layer_workloads, swap_layers
from warptune.torch._watching import assume_no_raw_writes

__all__ = [
    "MissingKernelError",
    "SwapReport",
    "as_op",
    "assume_no_raw_writes",
    "explain",
    "layer_workloads",
    "optimize",
    "prepare",
    "swap_layers",
]
