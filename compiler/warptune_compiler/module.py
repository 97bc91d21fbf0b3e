"""Prints and compiles verified kernels, and describes the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warptune.errors import CompileError
from warptune.internal.cuda import nvrtc
from warptune.internal.plan import Plan, Size
from warptune_compiler.allocator import place
from warptune_compiler.codegen.c import c_source, needed_extension, python_entry
from warptune_compiler.codegen.cuda import cuda_source, needs_hopper
from warptune_compiler.ir import walk
from warptune_compiler.ir.function import Kernel, Program
from warptune_compiler.ir.stmt import Roles, View
from warptune_compiler.ir.text import expr_text
from warptune_compiler.targets import CpuTarget, CudaTarget, Target
from warptune_compiler.toolchain import cc


@dataclass(frozen=True)
class Module:
    program: Program
    arch: str
    files: dict[str, bytes]  # by suffix
    provenance: dict[str, Any]
    kernels: list[dict[str, Any]]

    def plan(self, name: str, when: Size) -> Plan:
        launches = tuple(kernel.launch for kernel in self.program.kernels)
        return Plan(when=when, module=name, workspace=self.program.workspace, launches=launches)


def compile_module(program: Program, target: Target) -> Module:
    return (
        _for_cpu(program, target) if isinstance(target, CpuTarget) else _for_cuda(program, target)
    )


def _for_cpu(program: Program, target: CpuTarget) -> Module:
    source = c_source(program, target)
    return Module(
        program,
        needed_extension(program) or target.isa,
        {"c": source.encode(), "so": cc.compile_c(source + python_entry(), target.isa)},
        {"toolchain": cc.version(), "flags": cc.flags(target.isa)},
        [_describe(kernel, 0, None) for kernel in program.kernels],
    )


def _for_cuda(program: Program, target: CudaTarget) -> Module:
    capability = nvrtc.known_capability(target.capability)
    arch = "sm_90a" if needs_hopper(program) else f"sm_{capability}"
    source = cuda_source(program)
    compiled = nvrtc.compile_cuda(source, arch)
    for kernel in program.kernels:
        _check_registers(kernel, compiled.usage[kernel.name])
    return Module(
        program,
        arch,
        {"cu": source.encode(), "ptx": compiled.ptx, "cubin": compiled.cubin},
        {"toolchain": nvrtc.version()},
        [_describe(k, target.max_shared_bytes, compiled.usage[k.name]) for k in program.kernels],
    )


def _check_registers(kernel: Kernel, usage: nvrtc.Usage) -> None:
    """Roles share out what the launch was given. ptxas accepts more, and the kernel then hangs."""
    given = usage.registers * kernel.region.threads
    for stmt in walk.statements(kernel.region.body):
        if isinstance(stmt, Roles):
            asked = sum((role.registers or usage.registers) * role.threads for role in stmt.roles)
            if asked > given:
                raise CompileError(
                    f"the roles of {kernel.name} ask for {asked} registers, "
                    f"but its launch has {given}"
                )


def _describe(kernel: Kernel, shared_limit: int, usage: nvrtc.Usage | None) -> dict[str, Any]:
    views = [stmt for stmt in walk.statements(kernel.region.body) if isinstance(stmt, View)]
    unmerged = place([(view.buffer.bytes, view.buffer.align) for view in views], lambda i, j: True)
    return {
        "kernel": kernel.name,
        "blocks": expr_text(kernel.region.blocks),
        "threads": kernel.region.threads,
        "shared_bytes": kernel.launch.shared_bytes,
        "unmerged_bytes": unmerged.bytes,
        "shared_limit": shared_limit,
        "registers": usage and usage.registers,
        "spill_bytes": usage and usage.spill_bytes,
        "shared_map": [
            {"name": view.buffer.name, "offset": view.offset, "bytes": view.buffer.bytes}
            for view in views
        ],
    }
