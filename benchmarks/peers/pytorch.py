"""PyTorch as a peer, eager and compiled. On a GPU that is cuBLAS and cuDNN.

A convolution's result has PyTorch's axes, whatever its layout in memory.
"""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from peers.arrays import PeerCall, addends, matrices

_ACTIVATIONS = {
    "relu": functional.relu_,
    "silu": partial(functional.silu, inplace=True),
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "relu6": partial(functional.relu6, inplace=True),
    "hardswish": partial(functional.hardswish, inplace=True),
}


def tensor(array, device, dtype=None):
    """With the array's strides, since libraries choose their kernels by them."""
    if array is None:
        return None
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device, dtype)
    return torch.from_numpy(array).to(device, dtype)


def epilogue(workload, activated=False):
    """A function of a biased product and the residual, if it is still to be added."""
    activate = None if activated else _ACTIVATIONS.get(workload.activation)
    gated, widened = getattr(workload, "gated", False), workload.out_dtype is not None
    residual_first = workload.residual == "before_activation"

    def finish(y, residual=None):
        if widened:
            y = y.float()
        if residual is not None and residual_first:
            y = y.add_(residual)
        if gated:
            y, up = y.chunk(2, -1)
        if activate:
            y = activate(y)
        if gated:
            y = y * up
        if residual is not None and not residual_first:
            y = y.add_(residual)
        return y

    return finish


def product_tensors(workload, inputs, device):
    """a, b, the bias and the residual."""
    arrays = *matrices(workload, inputs), *addends(workload, inputs)
    return tuple(tensor(each, device) for each in arrays)


def convolution_tensors(workload, inputs, device):
    """x, w, the bias and the residual, with PyTorch's axes; and the padding still to be applied.

    `alpha` is folded into the weights. PyTorch pads opposite sides alike, so an image with other
    padding is padded here, outside the timing.
    """
    x, w, bias, residual = (
        tensor(inputs.get(name), device) for name in ("x", "w", "bias", "residual")
    )
    layout = torch.contiguous_format
    if workload.layout == "nhwc":
        layout, x, w = torch.channels_last, x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)
        residual = None if residual is None else residual.permute(0, 3, 1, 2)
    padding = workload.padding
    if len(padding) == 4:
        top, left, bottom, right = padding
        x, padding = functional.pad(x, (left, right, top, bottom)), (0, 0)
    x, w = (each.contiguous(memory_format=layout) for each in (x, w * workload.alpha))
    return (x, w, bias, residual), padding


def eager(workload, inputs, device):
    return (_convolution if workload.op == "conv2d" else _product)(workload, inputs, device)


def _product(workload, inputs, device):
    plain, biased = (torch.mm, torch.addmm) if workload.batch == 1 else (torch.bmm, torch.baddbmm)
    finish, alpha = epilogue(workload), workload.alpha
    linear = workload.activation == "none" and not workload.gated and not workload.out_dtype
    unused = torch.zeros((), dtype=getattr(torch, workload.dtype), device=device)

    def multiply(a, b, bias, residual):
        if bias is None and linear:  # the library adds the residual in the bias's place
            bias, residual = residual, None
        if bias is not None:
            y = biased(bias, a, b, alpha=alpha)
        elif alpha != 1:
            y = biased(unused, a, b, beta=0, alpha=alpha)
        else:
            y = plain(a, b)
        return finish(y, residual)

    return PeerCall(multiply, product_tensors(workload, inputs, device))


def _convolution(workload, inputs, device):
    tensors, padding = convolution_tensors(workload, inputs, device)
    window = workload.stride, padding, workload.dilation, workload.groups
    finish = epilogue(workload)

    def convolve(x, w, bias, residual):
        return finish(torch.conv2d(x, w, bias, *window), residual)

    return PeerCall(convolve, tensors)


def cublas_fused(workload, inputs, device):
    finish = epilogue(workload, activated=True)
    options = {"alpha": workload.alpha, "use_gelu": workload.activation == "gelu"}

    def multiply(a, b, bias, residual):
        return finish(torch._addmm_activation(bias, a, b, **options), residual)

    return PeerCall(multiply, product_tensors(workload, inputs, device))


def cudnn_fused(workload, inputs, device):
    tensors, padding = convolution_tensors(workload, inputs, device)
    window = workload.stride, padding, workload.dilation, workload.groups

    def convolve(x, w, bias, residual):
        if residual is None:
            return torch.cudnn_convolution_relu(x, w, bias, *window)
        return torch.cudnn_convolution_add_relu(x, w, residual, 1, bias, *window)

    return PeerCall(convolve, tensors)


def inductor(workload, inputs, device):
    return _compiled(workload, inputs, device, {})


def max_autotune(workload, inputs, device):
    return _compiled(workload, inputs, device, {"max_autotune": True})


class _Layer(torch.nn.Module):
    """Holds the constants as parameters, which Inductor's freezing packs."""

    def __init__(self, function, weights, bias):
        super().__init__()
        self.function = function
        self.weights = torch.nn.Parameter(weights, requires_grad=False)
        self.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)

    def forward(self, x, residual):
        return self.function(x, self.weights, self.bias, residual)


def _compiled(workload, inputs, device, options):
    torch.compiler.reset()  # or it would stop compiling after eight workloads
    function, (x, weights, bias, residual) = eager(workload, inputs, device)
    has_constant_weights = not {"b", "w", "qweight"}.isdisjoint(workload.constants)
    if device == "cuda" or not has_constant_weights:  # frozen weights would stay in a GPU's L2
        compiled = torch.compile(function, options=options, dynamic=False, fullgraph=True)
        return PeerCall(compiled, (x, weights, bias, residual))
    torch._inductor.config.freezing = True  # tracing reads it too, so it cannot be an option
    layer = _Layer(function, weights, bias).eval()
    compiled = torch.compile(layer, options=options, dynamic=False, fullgraph=True)
    return PeerCall(compiled, (x, residual))
