import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.importers.reading import CASES, read
from tests.making import conv, gemv, matmul, span
from warptune import InputError
from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

RESNET = next(Path(onnx.__file__).parent.glob("**/light_resnet50.onnx"))


def image_layer(side, sources, results, **fields):
    return conv(side, sources, results, "float32", layout="nchw", **fields)


def linear(m, n, k, **fields):
    return gemv(m, n, k, "float32", **{"layout": "nn", **fields})


@pytest.fixture
def graph(tmp_path):
    """Saves a model, in ONNX's text form. A weight is given as its shape, or as an array."""

    def save(inputs, body, outputs="y", **weights):
        results = ", ".join(f"float[] {name}" for name in outputs.split())
        header = '<ir_version: 9, opset_import: ["" : 20, "com.microsoft" : 1]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({results}) {{ {body} }}")
        for name, value in weights.items():
            array = np.ones(value, np.float32) if isinstance(value, tuple) else np.asarray(value)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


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


def test_minilm_works_as_it_is():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"needs the model from Hugging Face: {error}")
    with pytest.raises(InputError, match="leaves sequence_length open"):
        read(path)
    found, rows = read(path, dim=["sequence_length=1..512"]), span(1, 512)

    def layer(n, k, **fields):
        return matmul(rows, n, k, layout="nn", bias=True, constants=["b", "bias"], **fields)

    alpha = 1 / float(np.float32(math.sqrt(32)))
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
        ({"fuse": True}, "fuse: applies only to a config"),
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


NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0, "root2": math.sqrt(2)}
NUMBERS |= {"cubic": 0.044715, "scale": math.sqrt(2 / math.pi), "quick": 1.702}
TANH_GELU = """c = Pow(p, three) d = Mul(c, cubic) e = Add(p, d) f = Mul(e, scale) t = Tanh(f)
    u = Add(t, one) h = Mul(p, half) y = Mul(h, u)"""


@pytest.mark.parametrize(
    ("after", "fields"),
    [
        ("y = Relu(p)", {"activation": "relu"}),
        ("y = Clip(p, zero, six)", {"activation": "relu6"}),
        ("y = Clip(p, zero, three)", {}),
        ("s = Sigmoid(p) y = Mul(s, p)", {"activation": "silu"}),
        ("q = Mul(p, quick) s = Sigmoid(q) y = Mul(s, p)", {}),
        ("y = HardSwish(p)", {"activation": "hardswish"}),
        ("s = HardSigmoid<alpha = 0.16666667>(p) y = Mul(p, s)", {"activation": "hardswish"}),
        ("y = Gelu(p)", {"activation": "gelu_erf"}),
        ('y = Gelu<approximate = "tanh">(p)', {"activation": "gelu"}),
        ("y = com.microsoft.FastGelu(p)", {"activation": "gelu"}),
        (TANH_GELU, {"activation": "gelu"}),
        ("q = Mul(p, half) y = Add(b, q)", {"alpha": 0.5, "bias": True}),
        ("y = Add(p, column)", {}),
        ("y = BatchNormalization(p, b, b, b, b)", {"bias": True}),
        ("q = Add(p, r) y = Relu(q)", {"activation": "relu", "residual": "before_activation"}),
        ("q = Relu(p) y = Add(r, q)", {"activation": "relu", "residual": "after_activation"}),
        ("q = Relu(p) y = Add(q, b)", {"activation": "relu"}),
        ("q = Relu(p) y = Concat<axis = 0>(q, p)", {}),
    ],
)
def test_what_follows_a_product_is_folded_only_if_a_kernel_computes_it(graph, after, fields):
    weights = {"w": (8, 4), "b": (4,), "column": (4, 1), **NUMBERS}
    path = graph("float[4,8] x, float[4,4] r", f"p = MatMul(x, w) {after}", **weights)
    assert only(path) == linear(4, 4, 8, **fields)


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

    body = f"p = {nbits('x', 8)} q = com.microsoft.Gelu(p) r = {nbits('q', 4)} y = Add(r, b)"
    weights = {"codes": np.zeros((64, 2, 16), np.uint8), "scales": (128,), "b": (64,)}
    found = read(graph("float[1,seq,64] x", body, **weights), dim=["seq=1..512"])
    quant = {"format": "gptq_v2", "group_size": 32}
    assert list(found.counts) == [matmul(span(1, 512), 64, 64, quant=quant, bias=True)]
    assert ("MatMulNBits", "its weights have 8 bits, and warptune runs 4") in found.skipped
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
