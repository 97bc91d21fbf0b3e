import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.importers.reading import CASES, read
from tests.making import conv, gemv, matmul, span
from warptune import InputError
from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space
from warptune_service.importers.onnx_model.axes import choose_axes
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.loading import load
from warptune_service.importers.options import ModelOptions

RESNET = next(Path(onnx.__file__).parent.glob("**/light_resnet50.onnx"))


def image_layer(side, sources, results, **fields):
    return conv(side, sources, results, "float32", layout="nchw", **fields)


def linear(m, n, k, **fields):
    return gemv(m, n, k, "float32", **{"layout": "nn", **fields})


def only(path, **options):
    (workload,) = read(path, **options).counts
    return workload


def test_resnet50_is_fused_with_no_node_dropped():
    found = read(RESNET, dtype="fp16", batch="4")
    layers = list(found.counts.elements())
    assert (len(layers), found.coverage) == (54, 1)
    assert all(each.bias and each.dtype == "float16" for each in layers)
    assert sum(each.activation == "relu" for each in layers) == 49
    assert sum(each.residual == "before_activation" for each in layers) == 16
    assert {each.batch for each in layers[:-1]} == {layers[-1].m} == {4}
    nodes = len(layers) + found.skipped.total() + found.folded.total()
    assert nodes == len(onnx.load(RESNET).graph.node)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_resnet50_workload_builds_and_verifies(arch):
    target, templates = parse_target(arch), set()
    for workload in read(RESNET, dtype="float16").counts:
        space = search_space(workload, target)
        for schedule in space.defaults:
            templates.add(schedule.template)
            assert build(workload, target, schedule).files["kernel.cubin"]
    assert "winograd_mma" in templates


def saved_by_a_session(path, folder, level="ORT_ENABLE_EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    return folder / "saved.onnx"


def operators_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("is_saved", [False, True])
def test_minilm_as_exported_and_as_a_session_saves_it(is_saved, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"needs the model from Hugging Face: {error}")
    if is_saved:
        path = saved_by_a_session(path, tmp_path, "ORT_ENABLE_ALL")
        assert {"FusedMatMul", "BiasGelu"} <= operators_in(path)
    with pytest.raises(InputError, match="leaves sequence_length open"):
        read(path)
    found, rows = read(path, dim=["sequence_length=1..512"]), span(1, 512)

    def layer(n, k, **fields):
        return matmul(rows, n, k, layout="nn", bias=True, constants=["b", "bias"], **fields)

    alpha = 1 / float(np.float32(math.sqrt(32)))
    alpha = float(np.float32(alpha)) if is_saved else alpha
    assert found.counts == {
        layer(384, 384): 18,
        layer(384, 384, residual="after_activation"): 6,
        layer(1536, 384, activation="gelu_erf"): 6,
        layer(384, 1536, residual="after_activation"): 6,
        matmul(rows, rows, 32, batch=12, layout="nn", alpha=alpha): 6,
        matmul(rows, 32, rows, batch=12, layout="nn"): 6,
    }
    assert found.coverage == 1


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("dynamic_length", {"dim": ["seq=37"]}, linear(37, 32, 64)),
        ("dynamic_length", {"dim": ["seq=1..8"], "batch": "2"}, linear(span(2, 16), 32, 64)),
        ("minus_one", {}, image_layer(32, 3, 8, padding=1)),
        ("minus_one", {"batch": "1..8"}, image_layer(32, 3, 8, padding=1, batch=span(1, 8))),
        ("weights_as_inputs", {"batch": "4"}, image_layer(16, 3, 8, batch=4)),
        ("same_stride_2", {}, image_layer(224, 3, 32, stride=2, padding=[0, 0, 1, 1])),
    ],
)
def test_axes_and_padding(name, options, expected):
    assert only(CASES / f"{name}.onnx", **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "dim: the model leaves seq open"),
        ({"dim": ["length=4"]}, "no axis length; its axes are batch, seq"),
        ({"dim": ["seq"]}, "is not NAME=N"),
        ({"dim": ["seq=9..2"]}, "is not a size"),
        ({"dim": ["seq=1", "seq=2"]}, "seq is given twice"),
        ({"tensor_parallel": 2}, "tensor-parallel: applies only to a config"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        read(CASES / "dynamic_length.onnx", **options)


@pytest.mark.parametrize("flat", [[1, 128], [1, -1], [-1, 128]])
def test_batch_reaches_all_of_a_static_export(graph, flat):
    body = "c = Conv(x, w) f = Reshape(c, flat) y = Gemm<transB = 1>(f, v)"
    path = graph("float[1,3,6,6] x", body, w=(8, 3, 3, 3), v=(10, 128), flat=flat)
    expected = [image_layer(6, 3, 8, batch=4), linear(4, 10, 128, layout="nt")]
    assert list(read(path, batch="4").counts) == expected


def test_batch_leaves_the_weights_among_a_static_exports_inputs(graph):
    path = graph("float[8,3,6,6] x, float[8,3,3,3] w, float[8] b", "y = Conv(x, w, b)")
    assert only(path, batch="4") == image_layer(6, 3, 8, batch=4, bias=True)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        ("f = Reshape(x, rows)", "other sizes built in: Reshape f"),
        ("f = Slice(x, zero, one, zero)", "batch: would not reach MatMul y"),
    ],
)
def test_batch_is_refused_if_it_would_reach_half_of_the_graph(graph, between, message):
    weights = {"w": (8, 8), "rows": [2, 8], "zero": [0], "one": [1]}
    path = graph("float[1,2,8] x", f"{between} y = MatMul(f, w)", **weights)
    with pytest.raises(InputError, match=message):
        read(path, batch="4")


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        ('auto_pad = "SAME_LOWER"', {"padding": [1, 1, 0, 0]}),
        ('auto_pad = "SAME_UPPER", dilations = [3, 3]', {"padding": [1, 1, 2, 2], "dilation": 3}),
        ('auto_pad = "VALID"', {}),
        ("pads = [0, 1, 2, 3]", {"padding": [0, 1, 2, 3]}),
    ],
)
def test_grouped_convolutions_with_every_padding(graph, attributes, fields):
    path = graph("float[1,4,8,8] x", f"y = Conv<group = 2, {attributes}>(x, w)", w=(6, 2, 2, 2))
    assert only(path) == image_layer(8, 4, 6, kernel=2, groups=2, **fields)


def test_a_one_dimensional_convolution_is_an_image_of_one_row(graph):
    body = "c = Conv<pads = [2, 0], strides = [2]>(x, w) y = Add(c, b)"
    layer = only(graph("float[1,4,50] x", body, w=(6, 4, 3), b=(6, 1)))
    assert layer.describe() == "conv2d 1x1x50 4->6 1x3 s1,2 p0,2,0,0 nchw float32 +bias"


def test_a_value_that_the_caller_gets_is_not_fused_away(graph):
    path = graph("float[4,8] x", "p = MatMul(x, w) y = Relu(p)", outputs="p y", w=(8, 4))
    assert only(path) == linear(4, 4, 8)


def test_gemm_scales_and_adds(graph):
    body = "p = Gemm<alpha = 0.25, beta = 2.0>(x, w, b) y = Gemm(p, v, p)"
    found = read(graph("float[4,8] x", body, w=(8, 6), v=(6, 6), b=(6,)))
    assert list(found.counts) == [
        linear(4, 6, 8, alpha=0.25, bias=True),
        linear(4, 6, 6, residual="after_activation"),
    ]


def test_four_bit_layers_are_read_and_others_skipped(graph):
    def nbits(source, bits):
        attributes = f"K = 64, N = 64, bits = {bits}, block_size = 32"
        return f"com.microsoft.MatMulNBits<{attributes}>({source}, codes, scales)"

    body = f"p = {nbits('x', 2)} q = com.microsoft.Gelu(p) r = {nbits('q', 4)} y = Add(r, b)"
    weights = {"codes": np.zeros((64, 2, 16), np.uint8), "scales": (128,), "b": (64,)}
    found = read(graph("float[1,seq,64] x", body, **weights), dim=["seq=1..512"])
    quant = {"format": "gptq_v2", "group_size": 32}
    assert list(found.counts) == [matmul(span(1, 512), 64, 64, quant=quant, bias=True)]
    assert ("MatMulNBits", "its weights have 2 bits, and warptune runs 4 and 8") in found.skipped
    assert found.coverage == 0.5


def test_a_model_without_a_workload_is_a_failure(graph):
    path = graph("float[1,2,4,4,4] x", "y = Conv(x, w)", w=(2, 2, 1, 1, 1))
    with pytest.raises(InputError, match="has no workload; skipped 1 x Conv: is three-dimensional"):
        read(path)


def test_weights_in_another_file_are_not_needed(graph):
    path = graph("float[4,8] x", "y = MatMul(x, w)", w=(8, 400))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    path.with_name("weights").unlink()
    assert only(path.parent) == linear(4, 400, 8)


def test_a_floor_is_no_relu():
    found = read(CASES / "floor_then_log.onnx")
    assert found.counts == {linear(8, 16, 16): 1}
    assert {what for what, _ in found.skipped} == {"Clip", "Log"}


def test_onnx_runtimes_own_operators():
    found = read(CASES / "contrib_ops.onnx")
    first = linear(4, 32, 16, alpha=0.5, bias=True, activation="gelu_erf")
    assert (found.counts, found.coverage) == ({first: 1, linear(4, 16, 32): 1}, 1)


def test_a_sessions_fused_operators_give_the_workloads_of_the_original(graph, tmp_path):
    body = """c = Conv<pads = [1, 1, 1, 1]>(x, w, b) d = Clip(c, zero, six)
        e = Conv(d, one_tap, b) f = Relu(e) flat = Flatten(f)
        g = Gemm<transB = 1>(flat, v, b) h = Relu(g)
        i = MatMul(h, u) s = Sigmoid(i) j = Mul(i, s)
        t = Transpose(j) k = MatMul(t, h) y = Mul(k, half)"""
    weights = {"w": (4, 3, 3, 3), "one_tap": (4, 4, 1, 1), "b": (4,), "v": (4, 100), "u": (4, 6)}
    path = graph("float[2,3,5,5] x", body, **weights, zero=0.0, six=6.0, half=0.5)
    saved = saved_by_a_session(path, tmp_path)
    assert {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"} <= operators_in(saved)
    *layers, transposed = read(saved).counts
    assert layers == list(read(path).counts)[:-1]
    assert [each.activation for each in layers] == ["relu6", "relu", "relu", "silu"]
    assert transposed == matmul(6, 4, 2, layout="tn", alpha=0.5)


def test_convolutions_that_were_reordered_for_one_cpu_are_refused(graph, tmp_path):
    path = graph("float[1,16,8,8] x", "y = Conv(x, w)", w=(16, 16, 3, 3))
    saved = saved_by_a_session(path, tmp_path, "ORT_ENABLE_ALL")
    if "ReorderOutput" not in operators_in(saved):
        pytest.skip("ONNX Runtime has no blocked layout for this CPU")
    with pytest.raises(InputError, match="reordered its weights for one CPU"):
        read(saved)


@pytest.mark.parametrize(
    "node",
    [
        "Attention<num_heads = 2>(x, qkv, qkv_bias)",
        "Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 32]>(x, qkv, qkv_bias)",
        "MultiHeadAttention<num_heads = 2>(x, memory, values)",
        "GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(x, half, half, , , last, length)",
        "GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(wide, , , , , last, length)",
        "SkipLayerNormalization(x, x, gain)",
        "EmbedLayerNormalization(ids, , words, words, , gain, gain)",
        "FusedMatMul<transA = 1>(x, x)",
        "FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    ],
)
def test_the_shapes_of_onnx_runtimes_operators_are_those_that_it_gives(graph, node):
    images = {"half": (1, 3, 8), "wide": (1, 3, 32), "memory": (1, 5, 16), "values": (1, 5, 4)}
    weights = {"qkv": (16, 48), "qkv_bias": (48,), "gain": (16,), "words": (9, 16), **images}
    indices = {"last": np.int32([2]), "length": np.int32(3), "ids": np.int32([[1, 2]])}
    results = "y, keys, kept" if node.startswith("Group") else "y, mask" * node.startswith("Embed")
    body = f"{results or 'y'} = com.microsoft.{node}"
    model = load(graph("float[1,3,16] x", body, **weights, **indices))
    session = onnxruntime.InferenceSession(model.proto.SerializeToString())
    (y,) = session.run(["y"], {"x": np.ones((1, 3, 16), np.float32)})
    shape = Graph(model, choose_axes(model, ModelOptions())).shape("y")
    assert tuple(each.size for each in shape) == y.shape


def test_both_branches_of_an_if_are_read():
    found = read(CASES / "inside_if.onnx")
    assert (found.counts, found.coverage) == ({linear(4, 16, 16): 2}, 1)


BRANCHES = """q = If(flag) <
    then_branch = first () => (float[] a) { p = MatMul(x, w) a = Relu(p) },
    else_branch = second () => (float[] a) { r = MatMul(x, wide) p = MatMul(r, back) a = Neg(p) }>
    y = MatMul(q, back)"""


def test_branches_may_share_names_and_are_never_joined(graph):
    body = BRANCHES.replace("a = Relu(p)", "a = Neg(p)").replace("(q, back)", "(q, w)")
    path = graph("float[4,8] x, bool flag", body, w=(8, 8), wide=(8, 20), back=(20, 8))
    expected = {linear(4, 8, 8): 2, linear(4, 20, 8): 1, linear(4, 8, 20): 1}
    assert read(path, fuse=True).counts == expected


def test_a_branch_that_is_never_taken_is_left_out(graph):
    path = graph("float[4,8] x", BRANCHES, w=(8, 20), wide=(8, 20), back=(20, 8), flag=True)
    assert read(path).counts == {linear(4, 20, 8, activation="relu"): 1, linear(4, 8, 20): 1}


@pytest.mark.parametrize(
    ("rest", "uncounted"),
    [
        ("i = NonZero(p) j = Cast<to = 1>(i) t = Transpose(j) y = MatMul(j, t)", "MatMul"),
        ('y = Einsum<equation = "ij,jk->ik">(p, w)', "Einsum"),
        ("y = own.Linear(p, w)", "Linear"),
        (
            "y = Loop(three, , p) <body = step (int64 i, bool c, float[4,8] s)"
            " => (bool d, float[4,8] t) { d = Identity(c) t = MatMul(s, w) }>",
            "Loop",
        ),
    ],
)
def test_no_share_leaves_products_out(graph, rest, uncounted):
    found = read(graph("float[4,8] x", f"p = MatMul(x, w) {rest}", w=(8, 8), three=3))
    assert (found.counts, found.to_json()["coverage"]) == ({linear(4, 8, 8): 1}, None)
    assert found.notes()[-1].endswith(f"those of {uncounted} cannot be counted")
    assert "%" not in "".join(found.notes())


@pytest.mark.parametrize("body", ["y = MatMul(x)", "p = MatMul(x, w) y = BatchNormalization(p)"])
def test_a_malformed_node_is_a_clear_error(graph, body):
    with pytest.raises(InputError, match="is malformed"):
        read(graph("float[4,8] x", body, w=(8, 8)))
