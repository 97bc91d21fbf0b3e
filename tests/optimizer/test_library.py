"""The library of operators: its interface to ONNX Runtime, its threads and its memory."""

import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

from tests.needs import require
from tests.optimizer.optimizing import CPU, assert_agree, drawn, optimize, session, signed
from warptune.internal.bundle import Bundle
from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_service.importers.onnx_model.axes import choose_axes
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.loading import load
from warptune_service.importers.options import ModelOptions
from warptune_service.optimizer import library
from warptune_service.optimizer.layers import Layers
from warptune_service.optimizer.library.binding import for_host_threads
from warptune_service.optimizer.replacement import Names

ROOT = Path(__file__).parents[2]
HEADERS = ROOT / ".tools/onnxruntime/include/onnxruntime/core/session"
CHECK = """
#include <stddef.h>
#include "onnxruntime_c_api.h"
#include "ort_entries.h"
#define CHECK(table, position, name, result, parameters)                                  \\
  _Static_assert(offsetof(table, name) == position * sizeof(void*), #name " has moved");  \\
  _Static_assert(__builtin_types_compatible_p(__typeof__(((table*)0)->name),              \\
                                              result (*) parameters), #name " has changed");
#define BASE(...) CHECK(OrtApiBase, __VA_ARGS__)
#define API(...) CHECK(OrtApi, __VA_ARGS__)
#define OPERATOR(...) CHECK(OrtCustomOp, __VA_ARGS__)
WT_ORT_BASE(BASE) WT_ORT_API(API) WT_ORT_OPERATOR(OPERATOR)
_Static_assert(offsetof(OrtCustomOp, GetMayInplace) == WT_ORT_OPERATOR_WORDS * sizeof(void*), "");
_Static_assert(WT_ORT_VERSION <= ORT_API_VERSION && WT_ORT_FAIL == ORT_FAIL, "");
_Static_assert(WT_ORT_FLOAT == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, "");
_Static_assert(WT_ORT_INT32 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, "");
_Static_assert(WT_ORT_REQUIRED == INPUT_OUTPUT_REQUIRED, "");
_Static_assert(WT_ORT_OPTIONAL == INPUT_OUTPUT_OPTIONAL, "");
_Static_assert(WT_ORT_DEFAULT_MEMORY == OrtMemTypeDefault, "");
"""
OPENS_IT = """
#include <stdio.h>
#include "onnxruntime_c_api.h"
int main(int count, char** paths) {
  const OrtApi* ort = OrtGetApiBase()->GetApi(17);
  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtStatus* failure = ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "test", &env);
  if (!failure) failure = ort->CreateSessionOptions(&options);
  if (!failure) failure = ort->RegisterCustomOpsLibrary_V2(options, paths[1]);
  if (!failure) failure = ort->CreateSession(env, paths[2], options, &session);
  puts(failure ? ort->GetErrorMessage(failure) : "opened");
}
"""


@pytest.fixture
def headers():
    require(HEADERS.is_dir(), f"conda-forge's onnxruntime-cpp in {HEADERS.parents[3]}")
    return f"-I{HEADERS}"


@pytest.fixture
def small(graph):
    path = graph("float[rows,256] x", "y = MatMul(x, w)", w=signed(256, 256))
    return path, optimize(path, "rows=64")[0]


def test_the_declared_entries_are_those_of_the_real_header(headers):
    own = f"-I{Path(library.__file__).parent}"
    subprocess.run(
        ["cc", "-fsyntax-only", headers, own, "-xc", "-"], input=CHECK, text=True, check=True
    )


def test_it_needs_only_the_c_library_and_exports_one_function(small):
    listing = subprocess.check_output(
        ["readelf", "-dW", "--dyn-syms", small[1] / library.LIBRARY_FILE], text=True
    )
    needed = re.findall(r"NEEDED.*\[(\w+)", listing)
    assert "libc" in needed and set(needed) <= {"libc", "libm", "libpthread", "ld"}
    assert re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", listing) == ["RegisterCustomOps"]


def test_a_c_program_opens_it_and_an_older_cpu_is_told_why_not(small, headers, tmp_path):
    if platform.machine() != "x86_64" or CPU.isa == "sse2":
        pytest.skip("needs an x86 CPU with AVX2")
    qemu = require(shutil.which("qemu-x86_64"), "qemu-user")
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    linking = ["-xnone", runtime, f"-Wl,-rpath,{tmp_path}", "-o", tmp_path / "opens"]
    subprocess.run(["cc", headers, "-xc", "-", *linking], input=OPENS_IT, text=True, check=True)
    command = [tmp_path / "opens", small[1] / library.LIBRARY_FILE, small[1] / "model.onnx"]
    assert subprocess.check_output(command, text=True) == "opened\n"
    on_older = subprocess.check_output([qemu, "-cpu", "Nehalem", *command], text=True)
    assert re.search("kernels need avx\\w+, which this CPU lacks", on_older)


@pytest.mark.parametrize(
    ("compiler", "isa", "lacked"),
    [("clang", "avx512", "avx512bw"), ("aarch64-linux-gnu-gcc", "neon", "the int8 dot product")],
)
def test_other_compilers_and_cpus_build_it(graph, tmp_path, monkeypatch, compiler, isa, lacked):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86 CPU")
    monkeypatch.setenv("CC", require(shutil.which(compiler), compiler))
    path = graph("float[4,64] x", "y = MatMul(x, w)", w=(64, 16))
    graph = Graph(model := load(path), choose_axes(model, ModelOptions()))
    (call,) = (x.call for x in Layers(graph, Names.of(model), [], "int8").replacements)
    bundle = build(call.workload, parse_target({"kind": "cpu", "isa": isa, "int8_dot": True}))
    library.LibraryBuilder({call.workload: bundle}, tmp_path).build([call], tmp_path / "ops.so")
    assert f"kernels need {lacked}, which".encode() in (tmp_path / "ops.so").read_bytes()


@pytest.mark.parametrize("threads", [1, 3])
def test_concurrent_runs_use_only_the_sessions_threads(small, threads):
    examples = [drawn(x=(rows, 256)) for rows in range(1, 200, 7)]
    expected = [x.run(None, each)[0] for x in [session(small[0])] for each in examples]
    ours = session(small[1], intra_op_num_threads=threads)
    before = {each.id for each in psutil.Process().threads()}
    ours.run(None, examples[-1])
    assert {each.id for each in psutil.Process().threads()} <= before
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda inputs: ours.run(None, inputs)[0], examples * 4)
        for got, wanted in zip(results, expected * 4, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_sessions_share_one_packed_copy_and_the_originals_are_dropped(graph):
    size = 2048 * 2048 * 4
    path = graph("float[4,2048] x", "y = MatMul(x, w)", w=signed(2048, 2048))
    folder, process, inputs = optimize(path)[0], psutil.Process(), drawn(x=(4, 2048))
    first = session(folder)
    expected, before = first.run(None, inputs), process.memory_info().rss
    second = session(folder)
    assert process.memory_info().rss - before < size / 2
    del first
    np.testing.assert_array_equal(second.run(None, inputs), expected)
    (mapped,) = (x for x in process.memory_maps() if x.path == str(folder / library.LIBRARY_FILE))
    assert mapped.rss < size / 4 < size < mapped.size
    del second
    np.testing.assert_array_equal(session(folder).run(None, inputs), expected)


def test_layers_with_equal_weights_share_them(graph):
    body = "a = MatMul(x, w) b = MatMul(a, u) y = MatMul(b, w)"
    path = graph("float[4,512] x", body, w=signed(512, 512), u=signed(512, 512).T)
    folder, _ = optimize(path)
    assert (folder / library.LIBRARY_FILE).stat().st_size // (512 * 512 * 4) == 2
    assert_agree(path, folder, drawn(x=(4, 512)))


def test_a_record_of_an_earlier_release_is_built_for_the_sessions_threads():
    stored = Bundle.read(ROOT / "tests/fixtures/cpu_fixed_threads.wtk")
    rebuilt = for_host_threads(stored)
    assert rebuilt.manifest.workload == stored.manifest.workload
    assert [x["template"] for x in rebuilt.manifest.schedules] == [
        x["template"] for x in stored.manifest.schedules
    ]
    assert b"wt_pool" in rebuilt.files["kernel.c"] and for_host_threads(rebuilt) is rebuilt


def test_a_graph_refuses_another_models_library(small, graph, tmp_path):
    kept = small[1].rename(tmp_path / "kept")
    other, _ = optimize(graph("float[rows,256] x", "y = MatMul(x, w)", w=(256, 256)), "rows=64")
    shutil.copy(kept / "model.onnx", other)
    with pytest.raises(Exception, match=r"warptune\.\w+:Product.* is not a registered"):
        session(other)
