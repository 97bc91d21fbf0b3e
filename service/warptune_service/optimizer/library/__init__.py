"""Builds a model's library of ONNX Runtime operators, from its kernels and its weights.

The kernels are compiled again from their bundles' sources, without OpenMP, so that the library
needs nothing but the C library.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from warptune.internal.bundle import Bundle
from warptune.internal.export import c_templates, cpu_features
from warptune.internal.host import host_cpu
from warptune.internal.route import WORKSPACE_ALIGN
from warptune.workloads import Workload
from warptune_compiler.toolchain import cc
from warptune_service.optimizer.library.binding import BoundKernel
from warptune_service.optimizer.library.weight_file import WeightFile
from warptune_service.optimizer.replacement import Call

LIBRARY_FILE = "libwarptune_ops.so"

_HERE = Path(__file__).parent
_FOR_ANY_CPU = ["-std=gnu11", "-O2", "-fPIC", f"-I{_HERE}"]
_MODEL_FILES = ("model.c", "weights.bin")


class LibraryBuilder:
    """Keeps compiled code in `folder`, so that a second library of the same kernels is quick."""

    def __init__(self, bundles: Mapping[Workload, Bundle], folder: Path) -> None:
        self._bundles, self._folder = bundles, folder

    def build(self, calls: Sequence[Call], path: Path) -> str:
        """Writes the library, whose layers are `calls` in order, and gives its operators' domain.

        The domain has a hash of the library. So a graph refuses any other library, and one session
        can have those of several models.
        """
        kernels = {
            each.workload: BoundKernel(self._bundles[each.workload], each.dimensions)
            for each in {call.workload: call for call in calls}.values()
            if each.workload
        }
        targets = [self._bundles[each].manifest.target for each in kernels]
        isa = _isa(targets)
        domain = self._write_model(calls, kernels, _needs([{"isa": isa}, *targets]))
        sources = {name: text for each in kernels.values() for name, text in each.sources.items()}
        objects = self._compile(sources, isa)
        linking = ["-T", f"{_HERE}/library.ld", "-Xlinker", f"--version-script={_HERE}/exports.map"]
        files = ["model.c", str(_HERE / "registration.c"), *objects]
        arguments = [*_FOR_ANY_CPU, "-shared", "-pthread", *linking, *files, "-lm"]
        cc.run([*arguments, "-o", str(path.absolute())], folder=self._folder)
        for name in _MODEL_FILES:
            (self._folder / name).unlink()
        return domain

    def _write_model(
        self, calls: Sequence[Call], kernels: Mapping[Workload, BoundKernel], needs: dict[str, Any]
    ) -> str:
        with (self._folder / "weights.bin").open("wb") as file:
            weights = WeightFile(file)
            layers = [{"name": _c_string(each.node.name), **each.parameters} for each in calls]
            for fields, call in zip(layers, calls, strict=True):
                if call.workload:
                    fields["kernel"] = f"&kernel_{list(kernels).index(call.workload)}"
                    fields |= weights.add(kernels[call.workload], call.weights())
        templates = c_templates(_HERE)
        templates.filters["initializer"] = _initializer
        source = templates.get_template("model.c.jinja").render(
            needs,
            kernels=kernels.values(),
            layers=layers,
            packed_bytes=weights.packed_bytes,
            align=WORKSPACE_ALIGN,
        )
        digest = hashlib.sha256(b"".join([source.encode(), *weights.digests]))
        domain = f"warptune.{digest.hexdigest()[:16]}"
        (self._folder / "model.c").write_text(f'{source}const char wt_domain[] = "{domain}";\n')
        return domain

    def _compile(self, kernels: Mapping[str, str], isa: str) -> list[str]:
        flags = [each for each in cc.flags(isa) if each != "-fopenmp"]
        own = (each for each in sorted(_HERE.glob("*.c")) if each.name != "registration.c")
        jobs = {
            f"{x.stem}-{isa}.o": (["-O3", "-fno-math-errno"], f'#include "{x.name}"') for x in own
        }
        jobs |= {f"{name}.o": ([], source) for name, source in kernels.items()}

        def compile_one(name: str) -> None:
            extra, source = jobs[name]
            arguments = [*_FOR_ANY_CPU, *flags, *extra, "-pipe", "-c", "-xc", "-", "-o", name]
            cc.run(arguments, source, self._folder)

        with ThreadPoolExecutor(host_cpu().threads) as pool:
            list(pool.map(compile_one, (x for x in jobs if not (self._folder / x).exists())))
        return list(jobs)


def _isa(targets: Sequence[Mapping[str, Any]]) -> str:
    """All kernels are of one device, and so of one instruction set."""
    return str(targets[0]["isa"]) if targets else host_cpu().isa


def _needs(targets: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The instructions that the library needs, each with a test for it in C."""
    target = {name: value for each in targets for name, value in each.items()}
    features = (name for name in cpu_features(target) if name != "f16c")  # Clang cannot ask for it
    tests = {name: f'__builtin_cpu_supports("{name}")' for name in features}
    if target.get("int8_dot"):
        tests["the int8 dot product"] = "wt_has_int8_dot()"
    return {"target": target, "tests": tests}


def _c_string(name: str) -> str:
    """A node's name, for messages. It comes from the model, so only plain characters are kept."""
    return json.dumps(re.sub(r"[^\w./: -]", "_", name[:200], flags=re.ASCII))


def _initializer(value: object) -> str:
    """In C. A string is an expression."""
    match value:
        case dict():
            fields = (f".{name} = {_initializer(each)}" for name, each in value.items())
            return "{" + ", ".join(fields) + "}"
        case tuple():
            return "{" + ", ".join(map(_initializer, value)) + "}"
    return value if isinstance(value, str) else json.dumps(value)
