"""Small kernels with one fault each. A report names the instruction and the threads."""

import re

import numpy as np
import pytest

from tests.emulator import raw
from tests.workers.harness import in_emulator
from warptune.internal.cuda import nvrtc

HEAD = (
    'extern __shared__ volatile int s[];\nextern "C" __global__ void k(int* g) {\n'
    "const int t = threadIdx.x;\n"
)
SPIN = "{ .reg .pred p; w: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra w; }"
AT = '"r"((int)__cvta_generic_to_shared((int*)s))'
WHERE = r"thread \d+ of block \d+ at line \d+ `"


def run(body, blocks=1, dtype=np.int32):
    import warptune_emulator

    ptx = nvrtc.compile_cuda(f"{HEAD}{body}\n}}", "sm_90").ptx.decode()
    data = raw.upload(np.arange(64).astype(dtype))
    warptune_emulator.installed().counts.clear()
    raw.launch(raw.function_of(ptx, "k"), (blocks,), 64, 8192, data)
    return raw.download(data, dtype), dict(warptune_emulator.installed().counts.totals)


@pytest.mark.parametrize(
    ("body", "blocks", "report"),
    [
        ("g[t + 1] = 0;", 1, "ILLEGAL_ADDRESS.*global access out of bounds.*thread 63.*st.global"),
        ("s[t + 2000] = 0;", 1, f"ILLEGAL_ADDRESS.*shared access out of bounds.*{WHERE}st"),
        ("*(int2*)(g + 1) = make_int2(t, t + 1);", 1, f"MISALIGNED_ADDRESS.*{WHERE}st.global"),
        (
            "s[t] = t; g[t] = s[t ? t - 1 : 0];",
            1,
            f"race on shared memory.*written by {WHERE}st.*by {WHERE}ld",
        ),
        (
            "s[t] = t; __syncthreads(); g[t] = s[63 - t]; s[t] = 0;",
            1,
            f"race on shared memory.*{WHERE}.*{WHERE}",
        ),
        ("s[0] = t;", 1, f"race on shared memory.*written by {WHERE}st"),
        ("g[t] = s[t];", 1, f"uninitialised shared memory.*{WHERE}ld"),
        ("g[t] = blockIdx.x;", 2, "race between blocks.*thread 0 of block 0.*thread 0 of block 1"),
        (
            "if (blockIdx.x) g[0] = 1; else s[t] = g[0];",
            2,
            "race between blocks.*read by thread 0 of block 0",
        ),
        (
            "if (t < 32) __syncthreads(); g[t] = 0;",
            1,
            f"divergent barrier: {WHERE}bar.*waits for thread 32",
        ),
        (
            (
                f'if (!t) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: {AT}); '
                f'__syncthreads(); asm volatile("{SPIN}" :: {AT});'
            ),
            1,
            f"deadlock.*{WHERE}.*mbarrier.try_wait",
        ),
        ("atomicMax(g, t);", 1, r"INVALID_PTX.*line \d+, `atom.*not emulated"),
    ],
)
def test_a_fault_is_reported(body, blocks, report):
    assert re.search(report, in_emulator("sm_90", raw.fault_of, run, body, blocks))


def test_synchronised_threads_may_exchange_values():
    body = (
        "s[t] = g[t]; __syncthreads(); int x = s[63 - t]; __syncthreads(); s[t] = x; "
        "__syncwarp(); g[t] = s[t ^ 1];"
    )
    assert list(in_emulator("sm_90", run, body)[0]) == [63 - (t ^ 1) for t in range(64)]


@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (2, 2), (32, 62), (0, 0)])
def test_bank_conflicts_and_sectors_are_counted(stride, conflicts):
    _, counts = in_emulator("sm_90", run, f"s[t * {stride}] = g[t] / 100;")
    assert (counts.get("bank_conflicts", 0), counts["sectors"]) == (conflicts, 8)


def test_integer_arithmetic_matches_numpy():
    body = (
        "int x = g[t] * 77777 - 2000000; "
        "g[t] = x / 7 + x % (t + 1) + (x >> 3) + abs(x) + "
        "(int)((long long)x * x >> 33) + __byte_perm(x, t, 0x4031);"
    )
    t = np.arange(64)
    x = t * 77777 - 2000000
    permuted = (x >> 8 & 255) | (x >> 24 & 255) << 8 | (x & 255) << 16 | t << 24
    expected = (
        np.trunc(x / 7).astype(int)
        + np.fmod(x, t + 1)
        + (x >> 3)
        + abs(x)
        + (x * x >> 33)
        + permuted
    )
    np.testing.assert_array_equal(in_emulator("sm_90", run, body)[0], expected.astype(np.int32))


def test_rounding_to_float16_matches_numpy_from_subnormals_to_overflow():
    body = (
        "unsigned short h; float x = __int_as_float(0x32001000 + t * 0x5a3000); "
        'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); g[t] = h;'
    )
    with np.errstate(over="ignore"):
        expected = (
            (0x32001000 + np.arange(64) * 0x5A3000)
            .astype(np.int32)
            .view(np.float32)
            .astype(np.float16)
        )
    assert expected[0] == 0 and np.isinf(expected[-1])
    np.testing.assert_array_equal(in_emulator("sm_90", run, body)[0], expected.view(np.uint16))


def last_blocks_of_two_launches():
    body = "if (!t && atomicAdd(g, 1) % 4 == 3) g[1] = blockIdx.x;"
    function = raw.function_of(nvrtc.compile_cuda(f"{HEAD}{body}\n}}", "sm_90").ptx.decode(), "k")
    data, found = raw.upload(np.zeros(2, np.int32)), []
    for _ in range(2):
        raw.launch(function, (4,), 32, 0, data)
        found.append(raw.download(data, np.int32)[1])
    return found


def test_blocks_with_atomics_arrive_in_another_order_the_second_time():
    assert in_emulator("sm_90", last_blocks_of_two_launches) == [3, 0]


def test_dot_products_of_bytes_and_halves():
    operands = "const int x = 0x0203fe05 + g[0], y = 0x01ff0407 + g[0];"
    sums = "t == 1 ? __dp4a(x, y, 9) : t == 2 ? __dp2a_lo(x, y, 9) : __dp2a_hi(1u * x, 1u * y, 9u)"
    result, _ = in_emulator("sm_90", run, f"{operands} if (t) g[t] = {sums};")
    assert list(result[1:4]) == [35 - 8 - 3 + 2 + 9, -507 * 7 + 515 * 4 + 9, 65029 * 255 + 515 + 9]


WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'


def overlapping(*bodies):
    """Each body is a launch, which may start before the one ahead of it has ended."""
    sources = (nvrtc.compile_cuda(f"{HEAD}{body}\n}}", "sm_90").ptx.decode() for body in bodies)
    functions, data = [raw.function_of(x, "k") for x in sources], raw.upload(np.zeros(64, np.int32))
    for function in functions:
        raw.launch(function, (1,), 64, 256, data, overlaps=True)
    raw.download(data, np.int32)


@pytest.mark.parametrize(
    ("bodies", "report"),
    [
        ([f"s[t] = g[t]; {WAIT}"], "race with the previous launch: no griddepcontrol.wait"),
        ([f"g[t] = 0; {WAIT}"], "race with the previous launch.*st.global"),
        ([f"{WAIT} s[t] = __ldg(g + t);"], "a non-coherent load may be moved"),
        ([f"{WAIT} g[t] = 1;", f"{WAIT} s[t] = g[t];"], "^$"),
    ],
)
def test_an_overlapping_launch_touches_nothing_before_its_wait(bodies, report):
    assert re.search(report, in_emulator("sm_90", raw.fault_of, overlapping, *bodies))
