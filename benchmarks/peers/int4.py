"""Kernels for 4-bit weights: PyTorch's, and Marlin as vLLM ships it."""

import numpy as np
import torch

from peers.arrays import PeerCall, addends, int4_weights
from peers.pytorch import epilogue, tensor


def pytorch(workload, inputs, device, dtype=None):
    """PyTorch's kernel computes (code - 8) * scale + offset."""
    dtype = dtype or getattr(torch, workload.dtype)
    weights = int4_weights(workload, inputs)
    scales = weights.scales.astype(np.float32) * np.float32(workload.alpha)
    pairs = np.stack([scales, (8 - weights.zeros) * scales], 2).transpose(1, 0, 2)
    factors = tensor(np.ascontiguousarray(pairs), device, dtype)
    codes = tensor(weights.codes, device, torch.int32)
    if device == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        kernel = torch._weight_int4pack_mm_for_cpu
    else:
        octets = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        packed, kernel = torch._convert_weight_to_int4pack(octets, 8), torch._weight_int4pack_mm
    group_size = workload.group_size

    def multiply(a, packed, factors):
        return kernel(a, packed, group_size, factors)

    return _layer(workload, inputs, weights.order, multiply, packed, factors)


def pytorch_bfloat16(workload, inputs, device):
    return pytorch(workload, inputs, device, torch.bfloat16)


def marlin(workload, inputs, device):
    """By way of its AWQ entry, which takes any zero points."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
    from vllm.scalar_type import scalar_types

    weights, k, n = int4_weights(workload, inputs), workload.k, workload.columns
    codes, zeros = (tensor(each.T, device, torch.int32) for each in (weights.codes, weights.zeros))
    scales = tensor(weights.scales.T, device) * workload.alpha
    packed = marlin_utils_test.marlin_weights(codes, k, n, 4, marlin_utils_test.get_weight_perm(4))
    scales = marlin_utils.marlin_permute_scales(scales, k, n, workload.group_size)
    zeros = marlin_utils.marlin_zero_points(zeros, workload.groups, n, 4)
    no_order = torch.empty(0, dtype=torch.int32, device=device)
    workspace = marlin_utils.marlin_make_workspace_new(packed.device)

    def multiply(a, packed, scales, zeros):
        return marlin_utils.apply_awq_marlin_linear(
            a, packed, scales, zeros, no_order, no_order, workspace, scalar_types.uint4, n, k
        )

    return _layer(workload, inputs, weights.order, multiply, packed, scales, zeros)


def _layer(workload, inputs, order, multiply, packed, scales, *more):
    """`multiply(a, packed, scales, *more)` with the epilogue, in the type of the scales."""
    arrays = inputs["a"][0], *addends(workload, inputs)
    a, bias, residual = (tensor(each, scales.device, scales.dtype) for each in arrays)
    order, finish = tensor(order, scales.device), epilogue(workload)

    def layer(a, bias, residual, *weights):
        y = multiply(a if order is None else a.index_select(1, order), *weights)
        return finish(y if bias is None else y.add_(bias), residual)

    return PeerCall(layer, (a, bias, residual, packed, scales, *more))
