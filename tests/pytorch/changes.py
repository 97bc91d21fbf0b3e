"""Ways to change a Linear's weights. Each spares their first rows."""

import ctypes
import os

import numpy as np
import torch


def _later_rows(layer):
    change = torch.zeros_like(layer.weight)
    change[-1] = 1
    return change


def _step_of_fused_adam(layer):
    layer.weight.grad = _later_rows(layer)
    torch.optim.Adam([layer.weight], lr=0.5, fused=True).step()


def _load_in_inference_mode(layer):
    with torch.inference_mode():
        layer.load_state_dict({"weight": layer.weight + _later_rows(layer)}, strict=False)


def _through_numpy(layer):
    layer.weight.detach().numpy()[-1] += 1


CHANGES = {
    "in place": lambda layer: layer.weight[-1].add_(1),
    "data": lambda layer: layer.weight.data[-1].add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight + _later_rows(layer)),
    "new parameter": lambda layer: setattr(layer, "bias", torch.nn.Parameter(layer.bias + 1)),
    "fused adam": _step_of_fused_adam,
    "load_state_dict": _load_in_inference_mode,
    "numpy": _through_numpy,
}


def _numpy_writer(weight):
    return weight.detach().view(-1).numpy().__setitem__


def _dlpack_writer(weight):
    return np.from_dlpack(weight.detach().view(-1)).__setitem__


def _address_writer(weight):
    return (ctypes.c_float * weight.numel()).from_address(weight.data_ptr()).__setitem__


def _system_call_writer(weight):
    address = weight.data_ptr()

    def write(index, value):
        source, sink = os.pipe()
        os.write(sink, np.float32(value).tobytes())
        assert os.readv(source, [(ctypes.c_char * 4).from_address(address + 4 * index)]) == 4
        os.close(source)
        os.close(sink)

    return write


# Each takes a float32 tensor's address, and gives a `write(index, value)` that PyTorch never sees.
RAW_WRITERS = {
    "numpy": _numpy_writer,
    "dlpack": _dlpack_writer,
    "address": _address_writer,
    "system call": _system_call_writer,
}
