"""C for the CPU, with GNU vector types and OpenMP."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from warptune.errors import CompileError
from warptune_compiler.codegen.printer import Lines, Printer
from warptune_compiler.intrinsics.cpu import EXTENSION_OF
from warptune_compiler.intrinsics.spelling import inline
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Binary, Cast, constant
from warptune_compiler.ir.function import Kernel, Parameter, Program
from warptune_compiler.ir.intrinsic import Call
from warptune_compiler.ir.memory import Buffer
from warptune_compiler.ir.types import F16, F32, I32, U32, Type
from warptune_compiler.targets import CpuTarget

_AVX = ("avx2", "avx512")
_ENTRY = "(const i64* arguments, const struct wt_pool* wt_host)"


def c_source(program: Program, target: CpuTarget) -> str:
    return _CPrinter(target).program(program)


def python_entry() -> str:
    """The C that goes after the kernels in a bundle's library, and not into exported code."""
    return _fixed_source("python_entry.c")


@cache
def _fixed_source(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def needed_extension(program: Program) -> str | None:
    """The optional instruction that the program multiplies with, as a target names it."""
    exprs = (expr for kernel in program.kernels for expr in walk.expressions(kernel.region.body))
    called = {expr.intrinsic.name for expr in exprs if isinstance(expr, Call)}
    return next((extension for name, extension in EXTENSION_OF.items() if name in called), None)


def _resized(value: str, name: str, type: str, lanes: int, instruction: str | None) -> list[str]:
    """Declares `name`: the integers of `value` in another width. GCC 12 would split a vector."""
    if lanes == 1:
        return [f"{type} {name} = {value};"]
    if instruction is None:
        return [f"{type} {name} = __builtin_convertvector({value}, {type});"]
    return [f"{type} {name};", f'__asm__("{instruction} %1, %0" : "=v"({name}) : "v"({value}));']


def _bfloat_conversion(isa: str, widens: bool, lanes: int, words: str, result: str) -> list[str]:
    if widens:
        widened = _resized("x", "w", words, lanes, "vpmovzxwd" if isa in _AVX else None)
        return [
            *widened,
            "w <<= 16;",
            f"{result} y;",
            "__builtin_memcpy(&y, &w, sizeof y);",
            "return y;",
        ]
    return [
        f"{words} w, nan = ({words})({'-' * (lanes == 1)}(x != x));",
        "__builtin_memcpy(&w, &x, sizeof w);",
        "w = ((w + 0x7fff + (w >> 16 & 1)) & ~nan) | (nan & 0x7fc00000);",
        *_resized("w >> 16", "y", result, lanes, "vpmovdw" if isa == "avx512" else None),
        "return y;",
    ]


def _portable_half_conversion(widens: bool, lanes: int, result: str) -> list[str]:
    at = "[i]" * (lanes > 1)
    each = f"u.bits = x{at}, y{at} = u.half" if widens else f"u.half = x{at}, y{at} = u.bits"
    loop = f"for (int i = 0; i < {lanes}; ++i) {each};"
    return ["union { u16 bits; _Float16 half; } u;", f"{result} y;", loop, "return y;"]


class _CPrinter(Printer):
    def __init__(self, target: CpuTarget) -> None:
        super().__init__()
        self._target = target
        self.helper("bool", "#include <stdbool.h>")
        self.helper("wt_pool", "struct wt_pool;")

    def kernel(self, kernel: Kernel) -> Lines:
        """A function for one block, where `restrict` holds, and two entries that run them all.

        `name(arguments)` uses OpenMP's threads, and `name_on(arguments, pool)` a host's.
        """
        region = kernel.region
        block, thread = region.block.name, region.thread.name
        types = [self._parameter_type(parameter) for parameter in kernel.parameters]
        names = [parameter.name for parameter in kernel.parameters]
        declared = [
            f"{type}{' restrict' * type.endswith('*')} {name}"
            for type, name in zip(types, names, strict=True)
        ]
        signature = ", ".join([*declared, f"i64 {block}", f"i64 {thread}"])
        header = f"static __attribute__((noinline)) void {kernel.name}_block({signature})"
        yield from self.braced(header, region.body)
        yield ""
        unpack = [
            f"  {type} const {name} = ({type})arguments[{i}];"
            for i, (type, name) in enumerate(zip(types, names, strict=True))
        ]
        call = f"{kernel.name}_block({', '.join([*names, block, thread])});"
        is_serial = region.threads == 1 or constant(region.blocks) == 1
        yield from (self._serial_entry if is_serial else self._parallel_entry)(kernel, unpack, call)
        yield ""
        yield f"void {kernel.name}(const i64* arguments) {{ {kernel.name}_on(arguments, 0); }}"

    def _serial_entry(self, kernel: Kernel, unpack: list[str], call: str) -> Lines:
        region, block = kernel.region, kernel.region.block.name
        yield f"void {kernel.name}_on{_ENTRY} {{"
        yield from unpack
        yield f"  const i64 wt_blocks = {self.expr(region.blocks)}, {region.thread.name} = 0;"
        yield f"  for (i64 {block} = 0; {block} < wt_blocks; ++{block}) {call}"
        yield "}"

    def _parallel_entry(self, kernel: Kernel, unpack: list[str], call: str) -> Lines:
        self.helper("wt_run", _fixed_source("threads.c").strip())
        name, region, block = kernel.name, kernel.region, kernel.region.block.name
        span = f"i64 wt_first, i64 wt_end, i64 {region.thread.name}"
        yield f"static void {name}_blocks(const i64* arguments, {span}) {{"
        yield from unpack
        yield f"  for (i64 {block} = wt_first; {block} < wt_end; ++{block}) {call}"
        yield from ("}", "", f"void {name}_on{_ENTRY} {{")
        pairs = zip(unpack, kernel.parameters, strict=True)
        yield from (line for line, parameter in pairs if not isinstance(parameter, Buffer))
        counters = f"(wt_counter[{region.threads}]){{{{0}}}}" if region.balanced else "0"
        fields = f"{name}_blocks, arguments, {self.expr(region.blocks)}, {region.threads}"
        yield f"  wt_run((wt_launch){{{fields}, {counters}}}, wt_host);"
        yield "}"

    def type(self, type: Type) -> str:
        """Indices are as wide as addresses, so that constant offsets fold into the accesses."""
        return "i64" if type == I32 else super().type(type)

    def _stored(self, type: Type) -> str:
        """The type where its size matters: in a tensor, in a vector, or as bits."""
        return super().type(type)

    def _parameter_type(self, parameter: Parameter) -> str:
        return f"{self._stored(parameter.type)}*" if isinstance(parameter, Buffer) else "i64"

    def statement(self, stmt: s.Stmt) -> Lines:
        if isinstance(stmt, s.Allocate) and stmt.buffer.type == I32 and stmt.buffer.size.high > 1:
            buffer = stmt.buffer  # an array, which may be read as vectors
            yield f"{self.local_attributes(buffer)}int {buffer.name}[{buffer.size.high}];"
        else:
            yield from super().statement(stmt)

    def special(self, stmt: s.Stmt) -> Lines:
        raise CompileError(f"{type(stmt).__name__} has no place in a CPU kernel")

    def define_vector(self, type: Type) -> str:
        element = self._stored(type.x(1))
        return f"typedef {element} {type} __attribute__((vector_size({type.bytes})));"

    def access_type(self, type: Type) -> str:
        name = f"unaligned_{type}"
        attributes = "__attribute__((aligned(1), may_alias))"
        return self.helper(name, f"typedef {self._stored(type)} {name} {attributes};")

    def make_vector(self, type: Type, lanes: list[str]) -> str:
        vector = self.type(type)
        if len(lanes) > 1:
            return f"(({vector}){{{', '.join(lanes)}}})"
        name = f"splat_{type}"
        body = f"return ({vector}){{{', '.join(['x'] * type.lanes)}}};"
        self.helper(name, inline(f"{vector} {name}({self.type(type.x(1))} x)", body))
        return f"{name}({lanes[0]})"

    def convert(self, cast: Cast) -> str:
        value, source, result = self.expr(cast.value), cast.value.type, cast.type
        if cast.bitwise:
            name = f"{source}_as_{result}"
            to, given = self._stored(result), self._stored(source)
            body = f"{to} y;", "__builtin_memcpy(&y, &x, sizeof y);", "return y;"
            self.helper(name, inline(f"{to} {name}({given} x)", *body))
            return f"{name}({value})"
        if not {source.scalar, result.scalar} & {"f16", "bf16"}:
            return f"__builtin_convertvector({value}, {self.type(result)})"
        name = f"{source}_to_{result}"
        signature = f"{self.type(result)} {name}({self.type(source)} x)"
        self.helper(name, inline(signature, *self._half_conversion(source, result)))
        return f"{name}({value})"

    def _half_conversion(self, source: Type, result: Type) -> list[str]:
        if "f32" not in (source.scalar, result.scalar):
            raise CompileError(f"no conversion from {source} to {result}")
        widens, lanes = result.scalar == "f32", source.lanes
        if "bf16" in (source.scalar, result.scalar):
            words = self.type(U32.x(lanes))
            return _bfloat_conversion(self._target.isa, widens, lanes, words, self.type(result))
        if self._target.isa not in _AVX:
            return _portable_half_conversion(widens, lanes, self.type(result))
        # As assembly, since including immintrin.h would double the time of a build.
        text = "vcvtph2ps %1, %0" if widens else "vcvtps2ph $0, %1, %0"
        if lanes > 1:
            return [
                f"{self.type(result)} y;",
                f'__asm__("{text}" : "=v"(y) : "v"(x));',
                "return y;",
            ]
        wide, narrow = self.type(F32.x(4)), self.type(F16.x(8))
        declared = f"{narrow} v = {{x}}; {wide} y;" if widens else f"{wide} v = {{x}}; {narrow} y;"
        return [declared, f'__asm__("{text}" : "=v"(y) : "v"(v));', "return y[0];"]

    def extreme(self, expr: Binary) -> str:
        """A NaN in the first operand comes through."""
        type, name = self.type(expr.type), f"{expr.op}_{expr.type}"
        test = "b < a" if expr.op == "min" else "a < b"
        body = [f"return {test} ? b : a;"]
        if expr.type.lanes > 1 and expr.type.is_float and self._target.isa in _AVX:
            instruction = f'__asm__("v{expr.op}ps %1, %2, %0" : "=v"(y) : "v"(a), "v"(b));'
            body = [f"{type} y;", instruction, "return y;"]
        elif expr.type.lanes > 1:
            mask = self.type(I32.x(expr.type.lanes))
            blend = f"(take & ({mask})b) | (~take & ({mask})a)"
            body = [f"const {mask} take = {test};", f"return ({type})({blend});"]
        self.helper(name, inline(f"{type} {name}({type} a, {type} b)", *body))
        operands = (
            self.expr(x)
            if x.type.lanes == expr.type.lanes
            else self.make_vector(expr.type, [self.expr(x)])
            for x in expr.children
        )
        return f"{name}({', '.join(operands)})"

    def unroll_pragma(self, count: int) -> str:
        return f"#pragma GCC unroll {count}"

    def local_attributes(self, buffer: Buffer) -> str:
        return "_Alignas(64) "
