"""Runs a function that was written with the builder and belongs to no workload."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from warptune.internal.bundle import Code
from warptune.internal.launchers import copy_to_host, open_launcher
from warptune.internal.route import make_route
from warptune.internal.tensors import HOST, Layout, Memory, address_of
from warptune_compiler.ir.function import Function, Program
from warptune_compiler.module import compile_module
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.targets import Target


def run_function(function: Function, target: Target, **arguments: NDArray[Any] | int) -> None:
    """Arguments are its tensors, which are updated in place, and its sizes."""
    run_program(lower(function, target), target, **arguments)


def run_program(program: Program, target: Target, **arguments: NDArray[Any] | int) -> None:
    module = compile_module(program, target)
    plan, files = (
        module.plan("kernel", 1),
        {f"kernel.{s}": data for s, data in module.files.items()},
    )
    launcher = open_launcher(Code({**target.to_json(), "arch": module.arch}, (plan,), files))
    sizes = {name: value for name, value in arguments.items() if isinstance(value, int)}
    given = {
        name: Memory(address_of(array), Layout((array.nbytes,), "uint8", HOST))
        for name, array in arguments.items()
        if not isinstance(array, int)
    }
    device = launcher.device_for({})
    placed = {name: launcher.keep(memory, device) for name, memory in given.items()}
    route = make_route(launcher, device, plan, sizes, (), placed)
    workspace = launcher.allocate(Layout((route.workspace_bytes,), "uint8", device))
    launcher.settle(route, workspace.pointer)
    for name, memory in given.items():
        copy_to_host(memory.pointer, placed[name])
