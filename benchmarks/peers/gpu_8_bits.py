"""PyTorch's 8-bit products on a GPU. As in torchao, Inductor fuses the steps around them."""

import numpy as np
import torch

from peers.arrays import PeerCall, addends
from peers.pytorch import epilogue, tensor
from warptune.operators.quant import LARGEST

_CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def int_mm(workload, inputs, device):
    def multiply(a, codes, scales):
        rounded, row_scales = _rounded(a, "int8", workload.k)
        return torch._int_mm(rounded, codes.t()) * row_scales * scales.t()

    return _layer(workload, inputs, device, multiply)


def scaled_mm(workload, inputs, device):
    def multiply(a, codes, scales):
        rounded, by_row = _rounded(a, "fp8", workload.k)
        return torch._scaled_mm(rounded, codes.t(), by_row, scales.t(), out_dtype=torch.bfloat16)

    return _layer(workload, inputs, device, multiply)


def widened(workload, inputs, device):
    """For one row, Inductor makes a single kernel that widens the weights as it sums."""

    def multiply(a, codes, scales):
        if workload.quant.rounds_activations:
            rounded, row_scales = _rounded(a, workload.quant.activations, workload.group_size)
            a = _scaled(rounded, row_scales)
        if workload.m == 1:
            return (_scaled(codes, scales) * a).sum(1)[None]
        return a.to(dtype) @ _scaled(codes, scales).to(dtype).t()

    dtype = getattr(torch, workload.dtype)
    return _layer(workload, inputs, device, multiply)


def _rounded(a, format, group_size):
    groups = a.float().unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2, keepdim=True) / LARGEST[format]
    scaled = (groups / scales).clamp(-LARGEST[format], LARGEST[format])
    codes = (scaled.round() if format == "int8" else scaled).to(_CODES[format])
    return codes.flatten(1), scales.squeeze(2)


def _scaled(codes, scales):
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1)


def _layer(workload, inputs, device, multiply):
    finish, dtype = epilogue(workload), getattr(torch, workload.dtype)
    codes = tensor(inputs["qweight"].view(np.uint8), device).view(_CODES[workload.quant.format])
    arrays = inputs["a"][0], inputs["scales"], *addends(workload, inputs)

    def layer(codes, a, scales, bias, residual):
        y = multiply(a, codes, scales) * workload.alpha
        return finish(y if bias is None else y + bias, residual).to(dtype)

    torch.compiler.reset()  # or it would stop compiling after eight workloads
    compiled = torch.compile(layer, dynamic=False, fullgraph=True) if device == "cuda" else layer
    return PeerCall(compiled, (codes, *(tensor(each, device) for each in arrays)))
