"""The libraries that a tuned kernel is timed beside. Constants are packed beforehand, as ours are.

Each peer is a function from a workload, its inputs and a PyTorch device to a call with no
arguments. A call returns its result in the workload's layout.
"""

import numpy as np

from warptune_workers.backends.cpu import aligned_copy
from warptune_workers.reference import int4


def peers_for(workload, on_gpu, with_compile=False):
    """By the name that the table shows."""
    if workload.op == "conv2d":
        found = {"cuDNN" if on_gpu else "PyTorch": torch_convolution}
        if not on_gpu:
            found["oneDNN prepacked"] = onednn_convolution
        elif workload.bias and workload.activation == "relu":
            found["cuDNN fused"] = cudnn_fused
    elif getattr(workload, "quant", None) and on_gpu:
        found = {"PyTorch int4 (bfloat16)": torch_int4, "cuBLAS (16-bit weights)": torch_product}
    else:
        found = (
            {"cuBLAS": torch_product}
            if on_gpu
            else {"NumPy": numpy_product, "PyTorch": torch_product}
        )
        fusable = workload.batch == 1 and workload.bias and workload.activation in ("relu", "gelu")
        if on_gpu and fusable:
            found["cuBLASLt fused"] = cublas_fused
        if not on_gpu and workload.batch == 1 and workload.constants not in ((), ("bias",)):
            found["oneDNN prepacked"] = onednn_linear
    return found | ({"torch.compile": torch_compiled} if with_compile else {})


def matrices(workload, inputs):
    """Views of a as [batch, m, k] and of b as [batch, k, n]. Int4 weights are decoded in full."""
    a = inputs["a"].swapaxes(1, 2) if workload.layout[0] == "t" else inputs["a"]
    if getattr(workload, "quant", None):
        weights = int4.dequantize(workload, inputs, slice(0, workload.n)).astype(a.dtype)
        return a, aligned_copy(weights)[None].swapaxes(1, 2)
    return a, inputs["b"].swapaxes(1, 2) if workload.layout[1] == "t" else inputs["b"]


def numpy_product(workload, inputs, device):
    if workload.bias or workload.activation != "none":
        raise NotImplementedError("NumPy has no fused epilogue")
    a, b = matrices(workload, inputs)
    out = aligned_copy(np.zeros(workload.output.shape, a.dtype))
    return lambda: np.matmul(a, b, out=out)


def tensor(array, device, dtype=None):
    """With the array's strides, since libraries choose their kernels by them."""
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device, dtype)
    return torch.from_numpy(array).to(device, dtype)


def activation(workload):
    from torch.nn import functional as f

    known = {"none": lambda x: x, "relu": f.relu_, "silu": lambda x: f.silu(x, inplace=True)}
    return known.get(workload.activation, lambda x: f.gelu(x, approximate="tanh"))


def bias_of(workload, inputs, device, dtype=None):
    return tensor(inputs["bias"], device, dtype) if workload.bias else None


def torch_product(workload, inputs, device):
    import torch

    (a, b), bias = (
        (tensor(x, device) for x in matrices(workload, inputs)),
        bias_of(workload, inputs, device),
    )
    out, activate = a.new_empty(workload.output.shape), activation(workload)
    plain, biased = torch.bmm, torch.baddbmm
    if workload.batch == 1:
        a, b, out, plain, biased = a[0], b[0], out[0], torch.mm, torch.addmm
    if bias is None:
        return lambda: activate(plain(a, b, out=out))
    return lambda: activate(biased(bias, a, b, out=out))


def cublas_fused(workload, inputs, device):
    import torch

    (a, b), bias = (
        (tensor(x, device)[0] for x in matrices(workload, inputs)),
        bias_of(workload, inputs, device),
    )
    return lambda: torch._addmm_activation(bias, a, b, use_gelu=workload.activation == "gelu")


def onednn_linear(workload, inputs, device):
    import torch

    a, b = (tensor(x, device)[0] for x in matrices(workload, inputs))
    packed = torch.ops.mkldnn._reorder_linear_weight(b.T.contiguous(), workload.m)
    bias, activate = bias_of(workload, inputs, device), activation(workload)
    return lambda: activate(torch.ops.mkldnn._linear_pointwise(a, packed, bias, "none", [], ""))


def torch_int4(workload, inputs, device):
    """It takes only bfloat16, and computes (q - 8) scale + offset."""
    import torch

    codes, zeros, scales = int4.decode(workload, inputs, slice(0, workload.n))
    scales = scales.astype(np.float32)
    factors = np.ascontiguousarray(np.stack([scales, (8 - zeros) * scales], 2).transpose(1, 0, 2))
    a, factors = (tensor(x, device, torch.bfloat16) for x in (inputs["a"][0], factors))
    codes = tensor(np.ascontiguousarray(codes, np.int32), device)
    if device == "cpu":
        packed, multiply = (
            torch._convert_weight_to_int4pack_for_cpu(codes, 1),
            torch._weight_int4pack_mm_for_cpu,
        )
    else:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        packed, multiply = torch._convert_weight_to_int4pack(pairs, 8), torch._weight_int4pack_mm
    bias, activate = bias_of(workload, inputs, device, torch.bfloat16), activation(workload)
    if bias is None:
        return lambda: activate(multiply(a, packed, workload.group_size, factors))
    return lambda: activate(multiply(a, packed, workload.group_size, factors).add_(bias))


def images(workload, inputs, device):
    """x, w and the bias as PyTorch orders them, and what turns a result back."""
    import torch

    x, w, bias = (
        tensor(inputs["x"], device),
        tensor(inputs["w"], device),
        bias_of(workload, inputs, device),
    )
    if workload.layout == "nchw":
        return x, w, bias, lambda y: y
    w = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return x.permute(0, 3, 1, 2), w, bias, lambda y: y.permute(0, 2, 3, 1)


def torch_convolution(workload, inputs, device):
    import torch

    (x, w, bias, back), activate = images(workload, inputs, device), activation(workload)
    window = workload.stride, workload.padding, workload.dilation
    return lambda: back(activate(torch.conv2d(x, w, bias, *window)))


def cudnn_fused(workload, inputs, device):
    import torch

    x, w, bias, back = images(workload, inputs, device)
    window = workload.stride, workload.padding, workload.dilation
    return lambda: back(torch.cudnn_convolution_relu(x, w, bias, *window, 1))


def onednn_convolution(workload, inputs, device):
    import torch

    x, w, bias, back = images(workload, inputs, device)
    window = [list(pair) for pair in (workload.padding, workload.stride, workload.dilation)]
    packed = torch.ops.mkldnn._reorder_convolution_weight(w, *window, 1, list(x.shape))
    fused = (
        {"silu": "swish"}.get(workload.activation, workload.activation),
        [],
        "tanh" * (workload.activation == "gelu"),
    )
    return lambda: back(
        torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *window, 1, *fused)
    )


def torch_compiled(workload, inputs, device):
    import torch

    activate, mode = activation(workload), "max-autotune-no-cudagraphs"  # we capture the graph
    if workload.op == "conv2d":
        x, w, bias, back = images(workload, inputs, device)
        window = workload.stride, workload.padding, workload.dilation
        compiled = torch.compile(
            lambda x, w, bias: activate(torch.conv2d(x, w, bias, *window)), mode=mode, dynamic=False
        )
        return lambda: back(compiled(x, w, bias))
    (a, b), bias = (
        (tensor(x, device) for x in matrices(workload, inputs)),
        bias_of(workload, inputs, device),
    )
    compiled = torch.compile(
        lambda a, b, bias: activate(a @ b if bias is None else a @ b + bias),
        mode=mode,
        dynamic=False,
    )
    return lambda: compiled(a, b, bias)
