"""Removes the dropouts that drop nothing from Dynamo's graph.

Such a dropout returns its very input, so a later write to its result also changes that input.
AOTAutograd traces it as a copy, and would lose the write.
"""

from __future__ import annotations

import inspect

import torch
from torch.nn import functional

_FUNCTIONAL = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
)
_BUILT_IN = (torch.dropout, torch.alpha_dropout, torch.feature_dropout, torch.feature_alpha_dropout)
_SIGNATURES = {
    **{each: inspect.signature(each) for each in _FUNCTIONAL},
    **dict.fromkeys(_BUILT_IN, inspect.signature(lambda input, p, train: None)),
}


def remove_idle_dropouts(module: torch.fx.GraphModule) -> None:
    for function, signature in _SIGNATURES.items():
        for node in module.graph.find_nodes(op="call_function", target=function):
            call = signature.bind(*node.args, **node.kwargs)
            call.apply_defaults()
            x, probability, is_training = call.args[:3]
            if is_training is False or probability == 0:
                node.replace_all_uses_with(x)
                module.graph.erase_node(node)
    module.recompile()
