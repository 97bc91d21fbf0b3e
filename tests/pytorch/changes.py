"""Ways to change a Linear's weights. Each spares their first rows."""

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
