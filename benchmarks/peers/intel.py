"""oneDNN with post-ops and MKL's packed product, through PyTorch's bindings to them."""

import torch

from peers.arrays import PeerCall, addends
from peers.pytorch import convolution_tensors, epilogue, product_tensors, tensor

_onednn = torch.ops.mkldnn

# oneDNN's name, scalars and algorithm for each activation.
_POST_OPS = {
    "none": ("none", [], ""),
    "relu": ("relu", [], ""),
    "silu": ("swish", [], ""),
    "gelu": ("gelu", [], "tanh"),
    "gelu_erf": ("gelu", [], "none"),
    "relu6": ("hardtanh", [0, 6], ""),
    "hardswish": ("hardswish", [], ""),
}


def onednn_linear(workload, inputs, device):
    a, b, bias, residual = product_tensors(workload, inputs, device)
    a, rows = a.contiguous(), (b.T * workload.alpha).contiguous()
    post_op, finish = _POST_OPS[workload.activation], epilogue(workload, activated=True)
    linear = _onednn._linear_pointwise
    if workload.gated:
        gate, up = (_onednn._reorder_linear_weight(half, workload.m) for half in rows.chunk(2))
        gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2)

        def gated():
            activated = linear.default(a, gate, gate_bias, *post_op)
            y = linear.binary(a, activated, up, up_bias, "mul")
            return y if residual is None else y.add_(residual)

        return PeerCall(gated)
    packed = _onednn._reorder_linear_weight(rows, workload.m)
    if residual is None:
        return PeerCall(linear.default, (a, packed, bias, *post_op))
    if workload.activation != "none" and workload.residual == "after_activation":
        return PeerCall(lambda: finish(linear.default(a, packed, bias, *post_op), residual))
    activate = epilogue(workload)
    return PeerCall(lambda: activate(linear.binary(a, residual, packed, bias, "add")))


def onednn_dynamic_linear(workload, inputs, device):
    """PyTorch's dynamic quantization, which rounds all of `a` with one scale."""
    torch.backends.quantized.engine = "onednn"
    a, codes, scales, bias, residual = (
        tensor(each, device)
        for each in (
            inputs["a"][0],
            inputs["qweight"],
            inputs["scales"],
            *addends(workload, inputs),
        )
    )
    scales, zeros = scales[:, 0].double() * workload.alpha, torch.zeros(len(codes), dtype=int)
    weights = torch._make_per_channel_quantized_tensor(codes, scales, zeros, 0)
    packed, finish = torch.ops.quantized.linear_prepack(weights, bias), epilogue(workload)
    return PeerCall(lambda: finish(torch.ops.quantized.linear_dynamic(a, packed), residual))


def mkl_linear(workload, inputs, device):
    a, b, bias, residual = product_tensors(workload, inputs, device)
    a, rows = a.contiguous(), (b.T * workload.alpha).contiguous()
    packed = torch.ops.mkl._mkl_reorder_linear_weight(rows, workload.m)
    linear, finish = torch.ops.mkl._mkl_linear.default, epilogue(workload)
    return PeerCall(lambda: finish(linear(a, packed, rows, bias, workload.m), residual))


def onednn_convolution(workload, inputs, device):
    x, residual, operands = _packed_convolution(workload, inputs, device)
    convolve, post_op = _onednn._convolution_pointwise, _POST_OPS[workload.activation]
    if residual is None:
        return PeerCall(convolve.default, (x, *operands, *post_op))
    if _activates_first(workload):
        return PeerCall(lambda: convolve.default(x, *operands, *post_op).add_(residual))
    return PeerCall(convolve.binary, (x, residual, *operands, *_sum_then(post_op)))


def onednn_convolution_in_place(workload, inputs, device):
    """Overwrites the residual with the result, as Inductor does where the residual dies."""
    x, residual, operands = _packed_convolution(workload, inputs, device)
    post_op, residual = _POST_OPS[workload.activation], residual.clone()
    if _activates_first(workload):
        convolve = _onednn._convolution_pointwise.default
        return PeerCall(lambda: residual.add_(convolve(x, *operands, *post_op)))
    convolve = _onednn._convolution_pointwise_.binary
    return PeerCall(convolve, (residual, x, *operands, *_sum_then(post_op)))


def _sum_then(post_op):
    name, scalars, algorithm = post_op
    return "add", 1, None if name == "none" else name, scalars, algorithm


def _activates_first(workload):
    """PyTorch's binding can only activate after it has added."""
    return workload.residual == "after_activation" and workload.activation != "none"


def _packed_convolution(workload, inputs, device):
    (x, w, bias, residual), padding = convolution_tensors(workload, inputs, device)
    window = list(padding), list(workload.stride), list(workload.dilation), workload.groups
    packed = _onednn._reorder_convolution_weight(w, *window, list(x.shape))
    return x, residual, (packed, bias, *window)
