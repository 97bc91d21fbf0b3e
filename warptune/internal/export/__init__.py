"""A bundle as a C header and source, for programs that have no Python."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from warptune.internal.bundle import Bundle
from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.plan import KeyArgument, Plan, Size
from warptune.internal.route import WORKSPACE_ALIGN

_C_OPERATORS = {"//": "/", "and": "&&", "or": "||"}
_CPU_FEATURES = {
    "avx512": ["avx512f", "avx512vl", "avx512bw", "avx512dq", "avx2", "fma", "f16c"],
    "avx2": ["avx2", "fma", "f16c"],
}
_BYTES_A_LINE = 32
_FIXED_THREADS = re.compile(r"num_threads\((\d+)\)")  # in bundles stored by earlier releases


def export_c(bundle: Bundle, name: str) -> dict[str, str]:
    """The text of `name`.h and `name`.c. The entry point is warptune_`name`."""
    manifest = bundle.manifest
    templates = c_templates()
    is_cuda = manifest.target["kind"] == "cuda"
    facts = {
        "file": name,
        "entry": "warptune_" + re.sub(r"\W", "_", name, flags=re.ASCII),
        "signature": manifest.signature,
        "target": manifest.target,
        "plans": manifest.plans,
        "files": bundle.files,
        "is_cuda": is_cuda,
        "align": WORKSPACE_ALIGN,
        "item_bytes": ITEM_BYTES,
        "features": cpu_features(manifest.target),
        "kernels": "" if is_cuda else "\n\n".join(dict.fromkeys(_cpu_definitions(bundle))),
        "constant_launches": lambda plan: constant_launches(plan, manifest.signature.constants),
        "has_keys": any(
            KeyArgument() in launch.arguments for plan in manifest.plans for launch in plan.launches
        ),
    }
    source = "cuda.c.jinja" if is_cuda else "cpu.c.jinja"
    return {
        f"{name}.{suffix}": templates.get_template(each).render(facts)
        for suffix, each in (("h", "header.h.jinja"), ("c", source))
    }


def c_templates(*folders: Path) -> jinja2.Environment:
    """The templates of C in this folder and in those. The filter `c` writes a plan's size."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"c": _expression, "octets": _octets}
    return templates


def cpu_features(target: Mapping[str, Any]) -> list[str]:
    """The x86 instruction sets that a target's code needs, as GCC names them."""
    features = _CPU_FEATURES.get(target.get("isa", ""), [])
    return [*features, "avx512bf16"] if target.get("bf16") else features


def _expression(size: Size) -> str:
    if not isinstance(size, tuple):
        return f"{size}LL" if isinstance(size, int) else f"(long long){size}"
    op, left, right = size[0], _expression(size[1]), _expression(size[2])
    return (
        f"wt_{op}({left}, {right})"
        if op in ("min", "max")
        else f"({left} {_C_OPERATORS.get(op, op)} {right})"
    )


def _octets(data: bytes) -> str:
    lines = (data[i : i + _BYTES_A_LINE] for i in range(0, len(data), _BYTES_A_LINE))
    return "\n".join("".join(f"{octet}," for octet in line) for line in lines)


def constant_launches(plan: Plan, constants: tuple[str, ...]) -> set[str]:
    """The kernels that only prepare constants, or what has been made of them."""
    known, found = set(constants), set()
    for launch in plan.launches:
        buffers = launch.buffers
        if launch.prepares and all(each.written or each.name in known for each in buffers):
            known.update(each.name for each in buffers)
            found.add(launch.kernel)
    return found


def _cpu_definitions(bundle: Bundle) -> Iterator[str]:
    """Every plan's source, a definition at a time. Kernels get their plan's name."""
    for plan in bundle.manifest.plans:
        source = bundle.files[f"{plan.module}.c"].decode().partition("\n")[2]
        source = _FIXED_THREADS.sub(r"num_threads(wt_threads_up_to(\1))", source)
        yield from _renamed(source, plan).strip().split("\n\n")


def _renamed(source: str, plan: Plan) -> str:
    names = "|".join(launch.kernel for launch in plan.launches)
    functions = rf"\b(?:{names})(?:_blocks\b|(?:_block|_on)?\()"
    source = re.sub(functions, rf"wt_{plan.module}_\g<0>", source)
    return re.sub(r"^void wt_", "static void wt_", source, flags=re.MULTILINE)
