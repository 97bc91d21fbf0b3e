"""A language model as ONNX Runtime GenAI's builder writes it: a folder with genai_config.json."""

from __future__ import annotations

import json
import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np

from warptune.errors import InputError
from warptune.internal.files import read_json
from warptune.workloads import Range
from warptune_service.importers.onnx_model.axes import Axes, choose_axes
from warptune_service.importers.onnx_model.loading import Model
from warptune_service.importers.options import ModelOptions, Size
from warptune_service.optimizer.examples import Examples, random_inputs
from warptune_service.optimizer.library import LIBRARY_FILE

CONFIG_FILE = "genai_config.json"

_TUNED_TOKENS = 256  # a longer prompt is taken in chunks of this, which are as fast
_EXAMPLE_TOKENS = 128


class GenAiFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, read_json(folder / CONFIG_FILE)
        try:
            described = self._config["model"]
            self._decoder, self._context = described["decoder"], int(described["context_length"])
            self._head_size, self._words = (
                int(self._decoder["head_size"]),
                int(described["vocab_size"]),
            )
            self._options = self._decoder.setdefault("session_options", {})
            self.model_path: Path = folder / self._decoder["filename"]
            providers = [
                name for each in self._options.get("provider_options", ()) for name in each
            ]
            parts = (
                x for x in described.values() if isinstance(x, dict) and x is not self._decoder
            )
            nested = [each["filename"] for each in parts if "/" in each.get("filename", "")]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"does not describe a decoder in one file: {type(error).__name__}: {error}"
            raise InputError(str(folder / CONFIG_FILE), cause) from None
        if nested:
            raise InputError(
                str(folder), f"has {nested[0]} in a subfolder, which would not be copied"
            )
        if others := [name for name in providers if name.lower() != "cpu"]:
            cause = (
                f"was built for {others[0]}, and `optimize` is for the CPU: build it with -e cpu"
            )
            raise InputError(str(folder), cause)
        if self._options.get("custom_ops_library"):
            cause = "already has a custom_ops_library, and GenAI takes only one"
            raise InputError(str(folder), cause)

    def axes(self, model: Model, options: ModelOptions) -> Axes:
        """For decoding and for prompts. No kernel of a product depends on the cache's length."""
        axes = choose_axes(model, options)
        tokens = options.dim.get(
            "sequence_length", Range(min=1, max=min(_TUNED_TOKENS, self._context))
        )
        sizes: dict[str, Size] = {"sequence_length": tokens, "total_sequence_length": tokens}
        sizes |= {"past_sequence_length": 1, "kv_cache_dim": self._head_size}
        named = {axis for shape in axes.shapes.values() for axis in shape}
        found = Axes(axes.shapes, {**{x: sizes[x] for x in sizes if x in named}, **axes.sizes})
        found.require_all_set()
        return found

    def examples(self, model: Model, axes: Axes) -> Examples:
        length, rng = min(_EXAMPLE_TOKENS, self._context // 2), np.random.default_rng(0)
        names, examples = self._decoder.get("inputs", {}), Examples()
        cases = {f"a prompt of {length} tokens": (length, 0), "the token after it": (1, length)}
        for label, (new, past) in cases.items():
            sizes = dict.fromkeys(axes.sizes, 1) | {"kv_cache_dim": self._head_size}
            sizes |= {"sequence_length": new, "past_sequence_length": past}
            examples[label] = {
                **random_inputs(model, axes, sizes | {"total_sequence_length": past + new}),
                names.get("input_ids", "input_ids"): rng.integers(self._words, size=(1, new)),
                names.get("position_ids", "position_ids"): np.arange(past, past + new)[None],
            }
        return examples

    def write(self, folder: Path, model_file: str, model_files: Collection[Path]) -> None:
        """Writes the new config, and copies every file but the model's, such as the tokenizer."""
        for each in self._folder.iterdir():
            if each.is_file() and each not in model_files and not (folder / each.name).exists():
                shutil.copyfile(each, folder / each.name)
        self._decoder["filename"], self._options["custom_ops_library"] = model_file, LIBRARY_FILE
        text = json.dumps(self._config, indent=4, ensure_ascii=False)
        (folder / CONFIG_FILE).write_text(text, encoding="utf-8")
