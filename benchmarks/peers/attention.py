"""PyTorch's attention kernels as peers. The timed inputs' `lengths` are all `kv_length`."""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from peers.arrays import PeerCall, attention_mask
from peers.pytorch import tensor


def default(workload, inputs, device, backends=None):
    """Keys before every window are cut off, and a mask is passed only where no flag says it."""
    keys, (_, queries, _) = workload.most_keys_seen, workload.sizes
    q, k, v = workload.by_head(inputs)
    is_causal = workload.causal and queries == keys and not workload.window
    is_causal &= workload.mask == "none"
    mask = None if is_causal else attention_mask(workload, inputs)
    mask = mask if mask is None else np.ascontiguousarray(mask[..., -keys:])
    options = {"is_causal": is_causal, "scale": workload.scale, "enable_gqa": workload.group > 1}

    def attend(q, k, v, mask):
        result = scaled_dot_product_attention(q, k, v, mask, **options)
        return result if workload.layout == "bhld" else result.transpose(1, 2)

    def attend_by_backend(*tensors):
        with sdpa_kernel(backends):
            return attend(*tensors)

    arrays = q, k[:, :, -keys:], v[:, :, -keys:], mask
    tensors = tuple(tensor(each, device) for each in arrays)
    return PeerCall(attend_by_backend if backends else attend, tensors)


def flash(workload, inputs, device):
    return default(workload, inputs, device, SDPBackend.FLASH_ATTENTION)


def cudnn(workload, inputs, device):
    return default(workload, inputs, device, SDPBackend.CUDNN_ATTENTION)


def grouped(workload, inputs, device):
    """One query, with the heads that share keys as the rows of one head, to read the keys once."""
    _, (q, k, v, _) = default(workload, inputs, device)
    shape = workload.batch, workload.kv_heads, workload.group, workload.head_dim

    def attend(q, k, v):
        return scaled_dot_product_attention(q, k, v, scale=workload.scale)

    return PeerCall(attend, (torch.reshape(q, shape), k, v))
