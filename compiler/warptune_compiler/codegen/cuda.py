"""CUDA C++ for NVRTC. It includes no headers, which would cost more than the compile itself."""

from __future__ import annotations

from warptune.errors import CompileError
from warptune.internal.plan import KeyArgument, Launch
from warptune_compiler.codegen.printer import Lines, Printer
from warptune_compiler.intrinsics.spelling import asm, device
from warptune_compiler.ir import stmt as s
from warptune_compiler.ir import walk
from warptune_compiler.ir.expr import Binary, Cast
from warptune_compiler.ir.function import Kernel, Parameter, Program
from warptune_compiler.ir.memory import Buffer, TensorMap
from warptune_compiler.ir.types import F32, Type

_BASE_ALIGN = 16
_SHARED_ADDRESS = device(
    "u32 shared_address(const void* pointer)", "return (u32)__cvta_generic_to_shared(pointer);"
)
_VECTOR = """\
template <class T, int N> struct alignas(sizeof(T) * N) Vector {
  T lanes[N];
  __device__ __forceinline__ T operator[](int i) const { return lanes[i]; }
};"""
_BITCAST = "template <class To, class From>\n" + device(
    "To bitcast(From from)", "To to;", "memcpy(&to, &from, sizeof to);", "return to;"
)
_CONVERSIONS = {
    ("f16", "f32"): asm("cvt.f32.f16 %0, %1;", ['"=f"(y)'], ['"h"(x)'], volatile=False),
    ("f32", "f16"): asm("cvt.rn.f16.f32 %0, %1;", ['"=h"(y)'], ['"f"(x)'], volatile=False),
    ("bf16", "f32"): "y = __uint_as_float((u32)x << 16);",
    ("f32", "bf16"): asm("cvt.rn.bf16.f32 %0, %1;", ['"=h"(y)'], ['"f"(x)'], volatile=False),
}
# A fused epilogue must not turn a NaN into a number.
_FLOAT_EXTREME = "{op}.NaN.f32 %0, %1, %2;"


def cuda_source(program: Program) -> str:
    return _CudaPrinter().program(program)


def needs_hopper(program: Program) -> bool:
    """Whether the code must be compiled as sm_90a."""
    bodies = (kernel.region.body for kernel in program.kernels)
    return any(intrinsic.hopper_only for body in bodies for intrinsic in walk.intrinsics(body))


class _CudaPrinter(Printer):
    def __init__(self) -> None:
        super().__init__()
        self.helper("shared_address", _SHARED_ADDRESS)

    def kernel(self, kernel: Kernel) -> Lines:
        self._region = region = kernel.region
        parameters = (self._parameter(each, kernel.launch) for each in kernel.parameters)
        cluster = f" __cluster_dims__({region.cluster}, 1, 1)" if region.cluster > 1 else ""
        bounds = f"__launch_bounds__({region.threads}, {region.resident_blocks})"
        yield f'extern "C" __global__ void {bounds}{cluster}'
        yield f"{kernel.name}({', '.join(parameters)}) {{"
        yield f"  const int {region.block.name} = blockIdx.x, {region.thread.name} = threadIdx.x;"
        yield f"  __builtin_assume({region.thread.name} < {region.threads});"
        yield from self.block(region.body)
        yield "}"

    def _parameter(self, parameter: Parameter, launch: Launch) -> str:
        if isinstance(parameter, TensorMap):
            self.helper("TensorMap", "struct alignas(64) TensorMap { u64 opaque[16]; };")
            return f"const __grid_constant__ TensorMap {parameter.name}"
        if not isinstance(parameter, Buffer):
            return f"{self.type(parameter.type)} {parameter.name}"
        pointer, written = f"{self.type(parameter.type)}*", parameter.name in launch.written
        # Accesses through a restricted pointer may be moved over a wait for a launch or a block.
        exchanged = written and KeyArgument() in launch.arguments
        if not launch.overlaps and not exchanged:
            pointer += " __restrict__"
        return f"{pointer} {parameter.name}" if written else f"const {pointer} {parameter.name}"

    def special(self, stmt: s.Stmt) -> Lines:
        match stmt:
            case s.Allocate(buffer=buffer):
                declared = f"{self.type(buffer.type)} {buffer.name}"
                count = buffer.bytes // buffer.type.bytes
                yield f"__shared__ __align__({buffer.align}) {declared}[{count}];"
            case s.DynamicShared(arena=arena):
                yield f"extern __shared__ __align__({_BASE_ALIGN}) u8 dynamic_bytes[];"
                base = "dynamic_bytes"
                if arena.align > _BASE_ALIGN:
                    base += f" + (-shared_address(dynamic_bytes) & {arena.align - 1})"
                yield f"u8* const {arena.name} = {base};"
            case s.View(buffer=buffer):
                pointer = f"{self.type(buffer.type)}*"
                address = f"{stmt.arena.name} + {stmt.offset}"
                yield f"{pointer} const {buffer.name} = ({pointer})({address});"
            case s.Barrier(cluster=True):
                yield asm("barrier.cluster.arrive; barrier.cluster.wait;", memory=True)
            case s.Barrier(threads=None):
                yield "__syncthreads();"
            case s.Barrier():
                yield asm(f"bar.sync {stmt.name}, {stmt.threads};", memory=True)
            case s.Roles():
                yield from self._roles(stmt)
            case _:
                raise CompileError(f"{type(stmt).__name__} has no place in a CUDA kernel")

    def _roles(self, stmt: s.Roles) -> Lines:
        """One if-else chain, or ptxas ignores the register reallocation."""
        region = self._region
        # From lane 0, so that the compiler knows the branch to be the same across the warp.
        warp = f"__shfl_sync(0xffffffffu, {region.thread.name} >> 5, 0)"
        yield "{"
        yield f"  const int role_warp = {warp};"
        for i, role in enumerate(stmt.roles):
            first, end = role.first_thread // 32, (role.first_thread + role.threads) // 32
            test = f"if ({first} <= role_warp && role_warp < {end}) "
            if i > 0:
                covered = sum(each.threads for each in stmt.roles) == region.threads
                test = "} else " if covered and role is stmt.roles[-1] else f"}} else {test}"
            yield f"  {test}{{  // {role.name}"
            if role.registers is not None:
                more = role.registers * region.threads * region.resident_blocks > 65536
                change = f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {role.registers};"
                yield f"    {asm(change)}"
            yield from (f"  {line}" for line in self.block(role.body))
            yield "    __syncwarp();"
        yield "  }"
        yield "}"

    def define_vector(self, type: Type) -> str:
        self.helper("Vector", _VECTOR)
        return f"typedef Vector<{self.type(type.x(1))}, {type.lanes}> {type};"

    def make_vector(self, type: Type, lanes: list[str]) -> str:
        filled = lanes * (type.lanes // len(lanes))
        return f"{self.type(type)}{{{{{', '.join(filled)}}}}}"

    def convert(self, cast: Cast) -> str:
        value, source, result = self.expr(cast.value), cast.value.type, cast.type
        if cast.bitwise:
            return f"{self.helper('bitcast', _BITCAST)}<{self.type(result)}>({value})"
        if (str(source), str(result)) not in _CONVERSIONS:
            raise CompileError(f"CUDA has no conversion from {source} to {result}")
        name = f"{source}_to_{result}"
        body = f"{result} y;", _CONVERSIONS[str(source), str(result)], "return y;"
        return f"{self.helper(name, device(f'{result} {name}({source} x)', *body))}({value})"

    def extreme(self, expr: Binary) -> str:
        operands = ", ".join(map(self.expr, expr.children))
        if expr.type != F32:
            return (
                f"{expr.op}({operands})" if expr.left.type == expr.right.type else self._wide(expr)
            )
        name = f"{expr.op}_f32"
        text = _FLOAT_EXTREME.format(op=expr.op)
        body = "f32 y;", asm(text, ['"=f"(y)'], ['"f"(a)', '"f"(b)'], volatile=False), "return y;"
        return f"{self.helper(name, device(f'f32 {name}(f32 a, f32 b)', *body))}({operands})"

    def _wide(self, expr: Binary) -> str:
        return f"{expr.op}({', '.join(f'i64({self.expr(x)})' for x in expr.children)})"

    def unroll_pragma(self, count: int) -> str:
        return f"#pragma unroll {count}"

    def local_attributes(self, buffer: Buffer) -> str:
        return f"__align__({buffer.align}) "
