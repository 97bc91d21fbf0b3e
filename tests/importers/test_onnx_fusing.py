"""What is fused in an ONNX graph, and that the fused layer computes what ONNX Runtime does."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from warptune.fusion.graph import Node
from warptune.fusion.layers import scale_and_shift
from warptune_service.importers.onnx_model.axes import choose_axes
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.layers import find_layers
from warptune_service.importers.onnx_model.loading import load
from warptune_service.importers.options import ModelOptions

NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0, "root2": math.sqrt(2)}
NUMBERS |= {"cubic": 0.044715, "scale": math.sqrt(2 / math.pi), "quick": 1.702, "tiny": 1e-6}
NUMBERS |= {"near_six": 6.001, "near_cubic": 0.0447, "huge": 12582912.0}
WEIGHTS = {"w": (8, 4), "u": (8, 4), "b": (4,), "c": (4,), "column": (4, 1), "rows": [2, 2, 4]}
TANH_GELU = """e = Pow(p, three) d = Mul(e, cubic) f = Add(p, d) g = Mul(f, scale) t = Tanh(g)
    v = Add(t, one) h = Mul(p, half) y = Mul(h, v)"""
ERF_GELU = "d = Div(p, root2) e = Erf(d) f = Add(e, one) g = Mul(p, f) y = Mul(g, half)"
GATE = "s = Sigmoid(p) g = Mul(p, s) q = MatMul(x, u) h = Mul(q, half) y = Mul(h, g)"


def layers_in(path):
    model = load(path)
    return find_layers(Graph(model, choose_axes(model, ModelOptions()))).workloads


def values_in(path):
    """Every value of the model, on random inputs."""
    model, rng = onnx.load(path), np.random.default_rng(1)
    values = {"x": rng.normal(0, 3, (4, 8)), "r": rng.normal(0, 3, (4, 4))}
    values = {name: each.astype(np.float32) for name, each in values.items()}
    names = [node.output[0] for node in model.graph.node]
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(names, values)
    values |= {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return values | dict(zip(names, results, strict=True))


def computed(layer, workload, values):
    """The workload's reference, on the weights and the bias that the layer's steps give."""

    def value(operand):
        return values[operand.source].reshape(-1) if isinstance(operand, Node) else operand

    weights, biases = [], []
    for branch in layer.branches:
        scale, shift = scale_and_shift((op, [*map(value, each)]) for op, each in branch.steps)
        weights.append(values[branch.product.source.input[1]] * scale / layer.alpha)
        biases.append(np.zeros(4) + shift)
    tensors = {"a": values["x"][None], "b": np.hstack(weights)[None], "bias": np.hstack(biases)}
    return workload.reference(tensors | {"residual": values["r"][None]})


@pytest.mark.parametrize(
    ("after", "epilogue"),
    [
        ("y = Relu(p)", "+relu"),
        ("y = Max(zero, p)", "+relu"),
        ("y = Clip(p, tiny)", ""),
        ("q = Relu(p) y = Add(q, tiny)", "+relu"),
        ("y = Clip(p, zero, six)", "+relu6"),
        ("q = Relu(p) y = Min(q, six)", "+relu6"),
        ("y = Clip(p, zero, near_six)", ""),
        ("y = LeakyRelu<alpha = 0.000001>(p)", ""),
        ("s = Sigmoid(p) y = Mul(s, p)", "+silu"),
        ("n = Neg(p) e = Exp(n) s = Add(one, e) y = Div(p, s)", "+silu"),
        ("q = Mul(p, quick) s = Sigmoid(q) y = Mul(s, p)", ""),
        ("y = com.microsoft.QuickGelu(p)", ""),
        ("y = com.microsoft.QuickGelu<alpha = 1.0>(p)", "+silu"),
        ("y = HardSwish(p)", "+hardswish"),
        ("s = HardSigmoid<alpha = 0.16666667>(p) y = Mul(p, s)", "+hardswish"),
        ("s = HardSigmoid(p) y = Mul(p, s)", ""),
        ("y = Gelu(p)", "+gelu_erf"),
        ('y = Gelu<approximate = "tanh">(p)', "+gelu"),
        ("y = com.microsoft.FastGelu(p, b)", "+bias +gelu"),
        (ERF_GELU, "+gelu_erf"),
        (TANH_GELU, "+gelu"),
        (TANH_GELU.replace("cubic", "near_cubic"), ""),
        ("q = Mul(p, half) y = Add(b, q)", "+alpha=0.5 +bias"),
        ("q = Sub(p, b) d = Div(q, c) y = Div(d, half)", "+alpha=2 +bias"),
        ("y = Sub(b, p)", ""),
        ("y = Div(c, p)", ""),
        ("y = Mul(p, tiny)", ""),
        ("q = Add(p, huge) y = Sub(q, huge)", ""),
        ("y = Add(p, column)", ""),
        ("y = BatchNormalization(p, b, c, b, c)", "+bias"),
        ("q = Reshape(p, rows) s = Add(q, b) y = Relu(s)", "+bias +relu"),
        ("q = Add(p, r) y = Relu(q)", "+residual +relu"),
        ("q = Relu(p) y = Add(r, q)", "+relu +residual"),
        ("q = Relu(p) y = Add(q, b)", "+relu"),
        ("q = Relu(p) y = Concat<axis = 0>(q, p)", ""),
        (GATE, "+silu gate"),
    ],
)
def test_what_follows_a_product_is_fused_only_if_a_kernel_computes_it(graph, after, epilogue):
    path = graph("float[4,8] x, float[4,4] r", f"p = MatMul(x, w) {after}", **WEIGHTS, **NUMBERS)
    ((layer, workload),) = layers_in(path).items()
    assert workload.describe() == f"gemv 1x4x4x8 nn float32 {epilogue}".strip()
    values = values_in(path)
    expected = values[layer.first.result.source.output[0]].reshape(1, 4, 4)
    np.testing.assert_allclose(computed(layer, workload, values), expected, rtol=1e-5, atol=1e-5)


def test_constants_may_be_rounded_to_the_models_type(graph):
    numbers = {
        name: np.float16(NUMBERS[name]) for name in ("three", "cubic", "scale", "one", "half")
    }
    weights = np.ones((8, 4), np.float16)
    path = graph("float16[4,8] x", f"p = MatMul(x, w) {TANH_GELU}", w=weights, **numbers)
    assert [each.activation for each in layers_in(path)] == ["gelu"]
    widened = {name: np.float32(each) for name, each in numbers.items()}
    path = graph("float[4,8] x", f"p = MatMul(x, w) {TANH_GELU}", w=(8, 4), **widened)
    assert [each.activation for each in layers_in(path)] == ["none"]


def test_an_operator_of_another_domain_only_shares_its_name(graph):
    path = graph("float[4,8] x", "p = MatMul(x, w) y = own.Relu(p)", w=(8, 4))
    assert [each.activation for each in layers_in(path)] == ["none"]


def test_a_skip_norms_additions_are_a_bias_and_a_residual(graph):
    body = "p = MatMul(x, w) y = com.microsoft.SkipLayerNormalization(p, r, c, c, b)"
    (workload,) = layers_in(graph("float[4,8] x, float[4,4] r", body, **WEIGHTS)).values()
    assert workload.describe() == "gemv 1x4x4x8 nn float32 +bias +residual"
