"""The IR as readable text, for dumps and messages."""

from __future__ import annotations

from collections.abc import Iterator

from warptune_compiler.ir import stmt as s
from warptune_compiler.ir.expr import Binary, Cast, Const, Expr, Lane, Select, Var, Vector
from warptune_compiler.ir.function import Function, Kernel, Parameter, Program
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Buffer, Load, Ref, TensorMap


def expr_text(expr: Expr) -> str:
    match expr:
        case Const():
            return str(expr.value)
        case Var() | TensorMap():
            return expr.name
        case Binary(op="min" | "max"):
            return f"{expr.op}({_listed(expr.children)})"
        case Binary():
            return f"{_nested(expr.left)} {expr.op} {_nested(expr.right)}"
        case Select():
            return f"select({_listed(expr.children)})"
        case Cast():
            return f"{'as_' if expr.bitwise else ''}{expr.type}({expr_text(expr.value)})"
        case Vector():
            return f"{expr.type}({_listed(expr.lanes)})"
        case Lane():
            return f"{_nested(expr.vector)}[{expr_text(expr.index)}]"
        case Ref():
            return f"&{_place(expr, expr)}"
        case Load():
            return _place(expr.ref, expr)
        case Call():
            return f"{expr.intrinsic.name}({_listed(expr.arguments)})"
    raise TypeError(f"cannot print {expr!r}")


def _nested(expr: Expr) -> str:
    infix = isinstance(expr, Binary) and expr.op not in ("min", "max")
    return f"({expr_text(expr)})" if infix else expr_text(expr)


def _listed(exprs: tuple[Expr, ...]) -> str:
    return ", ".join(map(expr_text, exprs))


def _place(ref: Ref, value: Expr) -> str:
    suffix = "" if value.type == ref.type else f".{value.type}"
    return f"{ref.buffer.name}[{expr_text(ref.index)}]{suffix}"


def _declared(item: Parameter) -> str:
    if isinstance(item, Buffer):
        slots = f" x {item.ring.stages} slots of {item.ring.name}" if item.ring else ""
        return f"{item.name}: {item.type}[{expr_text(item.size)}]{slots}"
    if isinstance(item, TensorMap):
        return f"{item.name}: map of {item.buffer.name}, box {list(item.box)}"
    return f"{item.name}: {item.type}"


def _simple(stmt: s.Stmt) -> str:
    match stmt:
        case s.Let():
            return f"{stmt.var.name} = {expr_text(stmt.value)}"
        case s.Store():
            return f"{_place(stmt.ref, stmt.value)} = {expr_text(stmt.value)}"
        case s.Do():
            return expr_text(stmt.call)
        case s.Allocate():
            return f"{stmt.buffer.scope.value} {_declared(stmt.buffer)}"
        case s.DynamicShared():
            return f"dynamic {_declared(stmt.arena)}, aligned to {stmt.arena.align}"
        case s.View():
            return f"shared {_declared(stmt.buffer)} at {stmt.arena.name} + {stmt.offset}"
        case s.Barrier(cluster=True):
            return "cluster barrier"
        case s.Barrier():
            return f"barrier {stmt.name} of {stmt.threads}" if stmt.threads else "barrier"
        case s.RingStep():
            operand = f"pending={stmt.pending}" if stmt.pending else ""
            if stmt.value is not None:
                operand = f"consumer {stmt.consumer}, {expr_text(stmt.value)}"
            return f"{stmt.ring.name}.{stmt.step.value}({operand})"
    raise TypeError(f"cannot print {stmt!r}")


def _headed(header: str, body: s.Block) -> Iterator[str]:
    yield f"{header}:"
    yield from (f"    {line}" for stmt in body for line in _lines(stmt))


def _lines(stmt: s.Stmt) -> Iterator[str]:
    match stmt:
        case s.For():
            bounds = _listed((stmt.start, stmt.stop, stmt.step))
            unroll = f" unroll {stmt.unroll}" if stmt.unroll else ""
            yield from _headed(f"for {stmt.var.name} in range({bounds}){unroll}", stmt.body)
        case s.If():
            yield from _headed(f"if {expr_text(stmt.condition)}", stmt.then)
            if stmt.otherwise:
                yield from _headed("else", stmt.otherwise)
        case s.Roles():
            for role in stmt.roles:
                threads = f"threads {role.first_thread}..{role.first_thread + role.threads - 1}"
                yield from _headed(f"role {role.name}, {threads}", role.body)
        case s.Region():
            yield from _headed(f"launch {stmt.name}, {_shape(stmt)}", stmt.body)
        case _:
            yield _simple(stmt)


def _shape(region: s.Region) -> str:
    return f"{expr_text(region.blocks)} blocks of {region.threads} threads"


def kernel_text(kernel: Kernel) -> str:
    parameters = ", ".join(map(_declared, kernel.parameters))
    launch = f"{_shape(kernel.region)}, {kernel.launch.shared_bytes} shared bytes"
    return "\n".join(_headed(f"kernel {kernel.name}({parameters}), {launch}", kernel.region.body))


def text(unit: Function | Program) -> str:
    if isinstance(unit, Program):
        return "\n\n".join(map(kernel_text, unit.kernels))
    parameters = ", ".join([*map(_declared, unit.tensors), *map(_declared, unit.sizes)])
    workspace = tuple(s.Allocate(buffer) for buffer in unit.workspace)
    return "\n".join(_headed(f"function {unit.name}({parameters})", workspace + unit.body))
