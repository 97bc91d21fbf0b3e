"""Products and convolutions in a rewritten graph, at the tuned sizes and at others."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from tests.optimizer.optimizing import assert_agree, drawn, operators, optimize, session, signed

CASES = Path(__file__).parents[1] / "importers" / "cases"
MLP = """a = MatMul(x, w) s = Sigmoid(a) g = Mul(a, s) b = MatMul(x, u) h = Mul(g, b)
    d = MatMul(h, v) e = Add(d, bias) f = Add(e, x) y = LayerNormalization(f, gain, bias)"""
MLP_WEIGHTS = {"w": signed(32, 48), "u": -signed(32, 48), "v": signed(48, 32)}
MLP_WEIGHTS |= {"bias": (32,), "gain": (32,)}


def test_a_gated_block_is_two_products_at_any_number_of_rows(graph):
    path = graph("float[batch,rows,32] x", MLP, **MLP_WEIGHTS)
    folder, _ = optimize(path, "rows=4..8")
    found = operators(folder / "model.onnx")
    del found["Identity"]
    assert found == {"ours.Product": 2, "ours.Normalization": 1}
    shapes = [(1, 4), (1, 7), (1, 1), (3, 11), (2, 0), (5, 300)]
    assert_agree(path, folder, *(drawn(x=(*each, 32)) for each in shapes))


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.03), ("int4", 0.3)])
def test_quantizing_rounds_the_products_and_reports_the_loss(graph, precision, tolerance):
    path = graph("float[batch,rows,32] x", MLP, **MLP_WEIGHTS)
    folder, report = optimize(path, "rows=8", quantize=precision)
    assert [name for name, _, x in report.layers if "a=int8" in name and not x.why_not][1]
    assert 1e-4 < report.comparisons[0].difference < tolerance
    assert_agree(path, folder, drawn(x=(3, 7, 32)), tolerance=tolerance)


def test_a_dynamically_quantized_model_is_replaced_on_request(graph):
    path = graph("float[8,32] x", "p = MatMul(x, w) y = Add(p, b)", w=signed(32, 48), b=(48,))
    quantize_dynamic(path, path, weight_type=QuantType.QUInt8)
    folder, _ = optimize(path, quantize="int8")
    assert operators(folder / "model.onnx").keys() == {"ours.Product", "Identity"}
    assert_agree(path, folder, drawn(x=(8, 32)), tolerance=0.03)


def test_four_bit_weights_keep_their_zero_points(graph):
    rng = np.random.default_rng(0)
    codes, zeros = (rng.integers(256, size=x, dtype=np.uint8) for x in ((16, 3, 16), (16, 2)))
    body = "p = com.microsoft.MatMulNBits<K = 96, N = 16, bits = 4, block_size = 32>(x, q, s, z)"
    path = graph("float[3,96] x", f"{body} y = Mul(p, c)", q=codes, z=zeros, s=(16, 3), c=(16,))
    folder, _ = optimize(path)
    assert operators(folder / "model.onnx").keys() == {"ours.Product", "Identity"}
    assert_agree(path, folder, drawn(x=(3, 96)))


def test_gemms_keep_their_factors_reshapes_and_computed_weights(graph):
    body = """flat = Reshape(x, rows) t = Transpose(w)
        p = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(flat, t, c)
        shape = Shape(x) q = Reshape(p, shape) y = Add(q, x)
        one = MatMul(flat, u) z = Mul(one, c) other = MatMul(x, w)"""
    weights = {"w": signed(16, 16), "u": -signed(16, 16), "c": (16,), "rows": [-1, 16]}
    path = graph("float[batch,length,16] x", body, outputs="y z other", **weights)
    folder, _ = optimize(path, "length=4")
    assert not operators(folder / "model.onnx").keys() & {"Gemm", "MatMul", "Add", "Mul"}
    assert_agree(path, folder, drawn(x=(1, 4, 16)), drawn(x=(3, 5, 16)))


def test_joined_products_that_wait_for_each_others_shape_are_left(graph):
    body = """p = MatMul(x, w) z = MatMul(x, u) shape = Shape(z) y = Reshape(p, shape)
        last = MatMul(y, w)"""
    path = graph("float[4,16] x", body, outputs="last z", w=signed(16, 16), u=(16, 16))
    folder, report = optimize(path)
    assert report.notes[0].startswith("left 2 x MatMul to ONNX Runtime: the shape of one")
    assert_agree(path, folder, drawn(x=(4, 16)))


def test_what_holds_only_at_the_given_sizes_is_not_fused(graph):
    """At a batch of 1 the sum looks like a residual, and the factor like a constant."""
    body = """p = MatMul(one, w) y = Add(p, x) q = MatMul(x, w)
        n = Shape<end = 1>(x) factor = Cast<to = 1>(n) z = Mul(q, factor)"""
    path = graph("float[batch,16] x, float[1,16] one", body, outputs="y z", w=signed(16, 16))
    folder, _ = optimize(path)
    assert operators(folder / "model.onnx")["ours.Product"] == 2
    assert_agree(path, folder, drawn(x=(3, 16), one=(1, 16)))


def test_axes_that_change_only_together_are_not_taken_for_constants(graph):
    body = """both = Concat<axis = 1>(a, b) p = MatMul(both, w)
        n = Shape<end = 1>(a) factor = Cast<to = 1>(n) y = Div(p, factor)"""
    path = graph("float[rows,8] a, float[same,8] b", body, w=signed(16, 16))
    folder, _ = optimize(path, "rows=4", "same=4")
    assert operators(folder / "model.onnx")["ours.Product"] == 1
    assert_agree(path, folder, drawn(a=(7, 8), b=(7, 8)))


def test_images_stay_channels_last_and_may_have_any_size(graph, tmp_path):
    body = """a = Conv<strides = [2, 2], pads = [1, 1, 0, 1]>(x, w, b)
        n = BatchNormalization(a, b, c, b, c) r = Relu(n)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)
        d = Conv<pads = [1, 1, 1, 1]>(p, u) s = Add(d, p) t = Relu(s) l = LeakyRelu(t)
        map = Conv<group = 16, pads = [2, 2, 2, 2], dilations = [2, 2]>(l, v)
        y = GlobalAveragePool(map)"""
    weights = {"w": signed(16, 3, 3, 3), "u": signed(16, 16, 3, 3), "v": signed(16, 1, 3, 3)}
    path = graph("float[batch,3,h,w_] x", body, outputs="y map", b=(16,), c=(16,), **weights)
    folder, _ = optimize(path, "h=32", "w_=28")
    session(folder, optimized_model_filepath=str(tmp_path / "opened.onnx"))
    found = operators(tmp_path / "opened.onnx")
    assert (found["ours.Convolution"], found["ours.MaxPool"]) == (3, 1)
    assert found["Transpose"] <= 3  # of the input and the two outputs
    shapes = [(1, 3, 32, 28), (3, 3, 32, 28), (2, 3, 75, 41), (1, 3, 9, 5)]
    assert_agree(path, folder, *(drawn(x=each) for each in shapes))


def test_a_signal_takes_its_length_from_the_example(graph, tmp_path):
    body = "a = Conv<strides = [3], pads = [2, 2]>(x, w) y = Relu(a)"
    path = graph("float[1,4,samples] x", body, w=signed(8, 4, 5))
    np.savez(tmp_path / "in.npz", x=np.random.default_rng(0).normal(size=(1, 4, 50)))
    folder, report = optimize(path, example=tmp_path / "in.npz")
    assert [each.example for each in report.comparisons] == ["in.npz"]
    assert operators(folder / "model.onnx")["ours.Convolution"] == 1
    assert_agree(path, folder, drawn(x=(1, 4, 50)), drawn(x=(1, 4, 333)))


def test_both_branches_of_an_if_are_rewritten(graph):
    body = """y = If(flag) <
        then_branch = a () => (float[] r) { p = MatMul(x, w) r = Relu(p) },
        else_branch = b () => (float[] r) { p = MatMul(x, u) r = Add(p, x) }>"""
    path = graph("float[4,16] x, bool flag", body, w=signed(16, 16), u=-signed(16, 16))
    folder, _ = optimize(path)
    assert operators(folder / "model.onnx")["ours.Product"] == 2
    assert_agree(path, folder, *({**drawn(x=(4, 16)), "flag": np.array(x)} for x in (True, False)))


def test_a_model_that_a_session_saved_has_its_products_replaced(tmp_path):
    folder, report = optimize(Path(shutil.copy(CASES / "contrib_ops.onnx", tmp_path)))
    assert operators(folder / "model.onnx")["ours.Product"] == 2
    assert report.comparisons[0].difference < 1e-5


def test_external_data_is_read_and_the_folder_can_be_moved(graph, tmp_path, monkeypatch):
    body = "e = Gather(table, ids) y = MatMul(e, w)"
    path = graph("int64[4] ids", body, table=signed(100, 32), w=signed(32, 32))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx.data")
    monkeypatch.chdir(tmp_path)
    moved = optimize(path)[0].rename(tmp_path / "else where")
    inputs = {"ids": np.array([0, 99, 5, 5])}
    expected = session(path).run(None, inputs)
    (tmp_path / "model.onnx.data").unlink()
    assert (moved / "model.onnx.data").stat().st_size == 100 * 32 * 4  # the table, and not `w`
    np.testing.assert_allclose(session(moved).run(None, inputs), expected, atol=1e-5)
