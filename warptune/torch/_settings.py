"""What `mode` and `options` ask for, and how Inductor is set up for a graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from warptune.errors import InputError

_PREFER_OURS = "warptune.prefer_ours"


@dataclass(frozen=True)
class Settings:
    inductor: Mapping[str, Any]
    replays: bool  # runs on a GPU as a CUDA graph
    prefers_ours: bool  # whatever the times say

    @staticmethod
    def of(mode: str | None, options: Mapping[str, Any] | None) -> Settings:
        """The two are those of `torch.compile`, with one more option of ours."""
        from torch._inductor import config, list_mode_options

        modes = list_mode_options()
        if (mode or "default") not in modes:
            raise InputError("mode", f"must be one of {', '.join(modes)}")
        if not isinstance(options, Mapping | None):
            raise InputError("options", "must be a dict")
        stated = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
        chosen = {**modes[mode or "default"], **stated}
        for name in chosen.keys() - config.get_config_copy().keys() - {_PREFER_OURS}:
            raise InputError("options", f"{name} is not an option of Inductor")
        replays = bool(chosen.pop("triton.cudagraphs", config.triton.cudagraphs))
        prefers_ours = bool(chosen.pop(_PREFER_OURS, False))
        return Settings(chosen, replays, prefers_ours)

    def launches_from_python(self, device: torch.device) -> bool:
        """Whether Python will run between the kernels of a model on this device."""
        return not (self._wraps_in_cpp(device) or (self.replays and device.type == "cuda"))

    def for_inductor(
        self, layers: Sequence[torch.device], inputs: Collection[torch.device]
    ) -> dict[str, Any]:
        """For a graph that has our layers, and its inputs, on these devices."""
        is_on_one_device = len({*layers, *inputs}) == 1
        # The C++ wrapper takes seconds to compile, which one launch does not repay.
        in_cpp = len(layers) > 1 and is_on_one_device and self._wraps_in_cpp(layers[0])
        options = {**self.inductor, "cpp_wrapper": in_cpp, "triton.cudagraphs": False}
        if in_cpp and layers[0].type == "cuda":
            # Or Inductor may run the graph while it compiles, with no addresses in the table.
            options["triton.autotune_at_compile_time"] = True
        return options

    def _wraps_in_cpp(self, device: torch.device) -> bool:
        is_useful = device.type == "cpu" or (not self.replays and _has_cuda_toolkit())
        return bool(self.inductor.get("cpp_wrapper", is_useful))


def _has_cuda_toolkit() -> bool:
    """Inductor's C++ wrapper needs its headers."""
    from torch.utils.cpp_extension import CUDA_HOME

    return CUDA_HOME is not None and Path(CUDA_HOME, "include", "cuda.h").exists()
