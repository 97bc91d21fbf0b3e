"""Splits host from device: a kernel per region, and its launch as plain data."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import get_args

from warptune.internal import plan
from warptune_compiler.errors import VerifyError
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Binary, Cast, Const, Expr, Var
from warptune_compiler.ir.function import Function, Kernel, Parameter, Program
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Buffer, Ref, TensorMap
from warptune_compiler.ir.stmt import Block, Region, Store
from warptune_compiler.ir.text import expr_text, kernel_text


def split(function: Function) -> Program:
    kernels = tuple(_kernel(function, stmt) for stmt in function.body if isinstance(stmt, Region))
    workspace = tuple(
        plan.Scratch(name=buffer.name, bytes=plan_size(buffer.size * buffer.type.bytes))
        for buffer in function.workspace
    )
    return Program(function.name, kernels, workspace)


def plan_size(expr: Expr) -> plan.Size:
    """An expression of the dynamic dimensions, as the launcher evaluates it."""
    match expr:
        case Const():
            return int(expr.value)
        case Var():
            return expr.name
        case Cast():
            return plan_size(expr.value)
        case Binary():
            for op in get_args(plan.Operator):
                if op == expr.op:
                    return op, plan_size(expr.left), plan_size(expr.right)
    raise VerifyError(f"the host cannot evaluate {expr_text(expr)}")


def _kernel(function: Function, region: Region) -> Kernel:
    parameters = _parameters(function, region)
    written = _written(region.body)
    launch = plan.Launch(
        kernel=region.name,
        arguments=tuple(_argument(parameter, written) for parameter in parameters),
        blocks=plan_size(region.blocks),
        threads=region.threads,
        cluster=region.cluster,
        overlaps=region.overlaps,
    )
    kernel = Kernel(parameters, region, launch)
    if not region.prepares:
        return kernel
    key = hashlib.sha256(kernel_text(kernel).encode()).hexdigest()[:16]
    return replace(kernel, launch=launch.model_copy(update={"prepares": key}))


def _parameters(function: Function, region: Region) -> tuple[Parameter, ...]:
    # A CPU kernel loops over its own blocks, so it needs their count's dimensions too.
    exprs = [*walk.expressions(region.body), *walk.subexpressions(region.blocks)]
    used = {expr.buffer for expr in exprs if isinstance(expr, Ref)}
    variables = {expr for expr in exprs if isinstance(expr, Var)}
    return (
        *(buffer for buffer in (*function.tensors, *function.workspace) if buffer in used),
        *dict.fromkeys(expr for expr in exprs if isinstance(expr, TensorMap)),
        *(each for each in (*function.sizes, function.launch_key) if each in variables),
    )


def _written(body: Block) -> set[Buffer]:
    targets: list[Expr] = [stmt.ref for stmt in walk.statements(body) if isinstance(stmt, Store)]
    for call in walk.expressions(body):
        if isinstance(call, Call):
            targets += [call.arguments[e.argument] for e in call.intrinsic.effects if e.writes]
    return {target.buffer for target in targets if isinstance(target, Ref | TensorMap)}


def _argument(parameter: Parameter, written: set[Buffer]) -> plan.Argument:
    if isinstance(parameter, Buffer):
        return plan.BufferArgument(name=parameter.name, written=parameter in written)
    if isinstance(parameter, Var):
        is_key = parameter.name == plan.KeyArgument().name
        return plan.KeyArgument() if is_key else plan.SizeArgument(name=parameter.name)
    element = parameter.buffer.type.bytes
    return plan.TensorMapArgument(
        name=parameter.buffer.name,
        written=parameter.buffer in written,
        element_bytes=element,
        extents=tuple(map(plan_size, parameter.extents)),
        stride_bytes=tuple(plan_size(stride * element) for stride in parameter.strides),
        box=parameter.box,
        swizzle_bytes=parameter.swizzle_bytes,
        im2col=parameter.im2col,
    )
