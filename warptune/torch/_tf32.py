"""PyTorch's switches for TF32."""

from __future__ import annotations

import torch


def allows_tf32(device: torch.device, is_convolution: bool) -> bool:
    """By default, PyTorch allows it for a GPU's convolutions and not for its products."""
    switch = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul
    return bool(device.type == "cuda" and switch.fp32_precision == "tf32")
