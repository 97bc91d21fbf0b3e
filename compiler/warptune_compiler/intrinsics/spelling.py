"""Helpers for writing an intrinsic's definition."""

from __future__ import annotations

from collections.abc import Sequence

from warptune_compiler.ir.types import I32, Type

# The CUDA printer's prelude defines `shared_address`.


def device(signature: str, *body: str) -> str:
    lines = "".join(f"  {line}\n" for line in body)
    return f"__device__ __forceinline__ {signature} {{\n{lines}}}"


def inline(signature: str, *body: str) -> str:
    lines = "".join(f"  {line}\n" for line in body)
    return f"static inline __attribute__((always_inline)) {signature} {{\n{lines}}}"


def asm(
    text: str,
    outputs: Sequence[str] = (),
    inputs: Sequence[str] = (),
    *,
    volatile: bool = True,
    memory: bool = False,
) -> str:
    """An inline PTX statement. `memory` keeps the compiler's own accesses on their side of it."""
    sections = [", ".join(outputs), ", ".join(inputs), '"memory"' if memory else ""]
    while sections and not sections[-1]:
        sections.pop()
    operands = "".join(f" : {section}".rstrip() for section in sections)
    keyword = "asm volatile" if volatile else "asm"
    return f'{keyword}("{text}"{operands});'


def registers(first: int, count: int) -> str:
    """A braced list of operands, such as {%0, %1}."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def elements(constraint: str, array: str, count: int) -> list[str]:
    return [f'"{constraint}"({array}[{i}])' for i in range(count)]


def vector_operands(constraint: str, variable: str, count: int) -> tuple[str, list[str]]:
    """The opcode's suffix, such as .v4, and an operand for each lane. A scalar has no suffix."""
    if count == 1:
        return "", [f'"{constraint}"({variable})']
    return f".v{count}", elements(constraint, f"{variable}.lanes", count)


def shared(pointer: str) -> str:
    return f'"r"(shared_address({pointer}))'


def updated(type: Type) -> str:
    """The constraint of a 32-bit operand that an instruction reads and writes."""
    return "+f" if type.is_float else "+r"


def c_type(type: Type) -> str:
    return "int" if type == I32 else str(type)
