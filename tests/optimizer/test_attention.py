"""Attention as exporters write it, and GroupQueryAttention with its cache."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.optimizer.optimizing import assert_agree, drawn, operators, optimize, session, signed

PROJECTED = """v = MatMul(x, wv) k = MatMul(x, wk) q = MatMul(x, wq)
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qh = Transpose<perm = [0, 2, 1, 3]>(q4) kh = Transpose<perm = [0, 2, 3, 1]>(k4)
    vh = Transpose<perm = [0, 2, 1, 3]>(v4)
    s = MatMul(qh, kh) t = Div(s, three) m = Add(mask, t) p = Softmax(m) o = MatMul(p, vh)
    y = Transpose<perm = [0, 2, 1, 3]>(o)"""
# PyTorch's exporter transposes k as three axes, and scales both operands.
BY_HEAD = """kt = Reshape(k, three_axes) ku = Transpose<perm = [0, 2, 1]>(kt)
    kv = Reshape(ku, four_axes)
    qs = Mul(q, half) ks = Mul(kv, half) s = MatMul(qs, ks) m = Add(s, mask) p = Softmax(m)
    nan = IsNaN(p) safe = Where(nan, zero, p) y = MatMul(safe, v)"""


def test_joined_projections_feed_attention_without_a_copy(graph):
    weights = {"wq": signed(32, 32), "wk": signed(32, 32).T, "wv": -signed(32, 32)}
    inputs = "float[batch,n,32] x, float[batch,1,1,n] mask"
    path = graph(inputs, PROJECTED, heads=[0, 0, 2, 16], three=3.0, **weights)
    folder, _ = optimize(path, "n=2..8", batch="2")
    assert operators(folder / "model.onnx").keys() == {"ours.Product", "ours.Attention", "Identity"}
    sizes = [(2, 8), (2, 3), (5, 8), (1, 1), (3, 41)]
    assert_agree(path, folder, *(drawn(x=(b, n, 32), mask=(b, 1, 1, n)) for b, n in sizes))


def test_a_query_that_sees_no_key_gives_zeros(graph):
    inputs = "float[batch,2,n,8] q, float[batch,2,6,8] k, float[batch,2,6,8] v, float[n,6] mask"
    constants = {"three_axes": [-1, 6, 8], "four_axes": [-1, 2, 8, 6], "half": 0.5, "zero": 0.0}
    path = graph(inputs, BY_HEAD, **constants)
    folder, _ = optimize(path, "n=4")
    assert operators(folder / "model.onnx").keys() == {"ours.Attention", "Identity"}
    examples = [drawn(q=(2, 2, n, 8), k=(2, 2, 6, 8), v=(2, 2, 6, 8), mask=(n, 6)) for n in (4, 9)]
    for each in examples:
        each["mask"][1] = each["mask"][2, :3] = -np.inf
    assert_agree(path, folder, *examples)


def test_the_standard_operator_is_replaced_with_its_boolean_mask(graph):
    inputs = "float[batch,2,n,8] q, float[batch,2,n,8] k, bool[batch,1,n,n] mask"
    path = graph(inputs, "y = Attention<scale = 0.2>(q, k, k, mask)", opset=23)
    folder, _ = optimize(path, "n=5")
    assert operators(folder / "model.onnx")["ours.Attention"] == 1
    example = drawn(q=(2, 2, 5, 8), k=(2, 2, 5, 8), mask=(2, 1, 5, 5))
    assert_agree(path, folder, example | {"mask": (example["mask"] > 0) | np.eye(5, dtype=bool)})


@pytest.mark.parametrize(("corner", "mask"), [(0, ""), (-5, " +additive mask qk")])
def test_a_constant_mask_is_left_out_only_if_it_is_all_zeros(graph, corner, mask):
    body = """k = Transpose<perm = [0, 1, 3, 2]>(q) s = MatMul(q, k) m = Add(s, mask)
        p = Softmax(m) y = MatMul(p, q)"""
    path = graph("float[1,2,4,8] q", body, mask=np.diag([corner, 0.0, 0.0, 0.0]))
    ((name, _, choice),) = optimize(path)[1].layers
    assert name.endswith(f"+scale=1{mask}") and choice.why_not is None


def test_a_softmax_over_the_queries_is_no_attention(graph):
    body = "s = MatMul(q, k) p = Softmax<axis = 2>(s) o = MatMul(p, q) y = MatMul(o, w)"
    path = graph("float[1,2,8,8] q, float[1,2,8,8] k", body, w=signed(8, 8))
    assert operators(optimize(path)[0] / "model.onnx")["Softmax"] == 1


@pytest.mark.parametrize(
    "attend",
    [
        "a = com.microsoft.Attention<num_heads = 2>(x, w, b, mask)",
        "a = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.3>(x, x, x, b, mask)",
    ],
)
def test_contrib_attention_and_its_skip_norm_are_replaced(graph, attend):
    body = f"{attend} o = MatMul(a, u) y = com.microsoft.SkipLayerNormalization(o, x, c, c, c)"
    weights = {"w": signed(32, 96), "u": signed(32, 32), "b": (96,), "c": (32,)}
    path = graph("float[batch,n,32] x, int32[batch,n] mask", body, **weights)
    folder, _ = optimize(path, "n=8")
    found = operators(folder / "model.onnx")
    assert found["ours.Attention"] == found["ours.Normalization"] == 1 and not found["MatMul"]
    masks = (np.arange(n) < np.array([[n], [3]]) for n in (8, 13))
    examples = ({**drawn(x=(*x.shape, 32)), "mask": x.astype(np.int32)} for x in masks)
    assert_agree(path, folder, *examples)


def group_query(graph, attributes, operands, angles):
    inputs = """float[batch,n,192] x, float[batch,3,past,16] k0, float[batch,3,past,16] v0,
        int32[batch] last, int32 total"""
    body = f"""q, k, v = Split<axis = -1>(x, widths)
        y, k1, v1 = com.microsoft.GroupQueryAttention<num_heads = 6, kv_num_heads = 3, {attributes}>
        ({operands}, k0, v0, last, total, cos, sin)"""
    turns = np.outer(np.arange(64), np.linspace(0.1, 1, angles))
    tables = {"cos": np.cos(turns), "sin": np.sin(turns), "widths": [96, 48, 48]}
    return graph(inputs, body, outputs="y k1 v1", **tables)


def step(queries, *past_lengths):
    batch, past = len(past_lengths), max(past_lengths)
    inputs = drawn(x=(batch, queries, 192), k0=(batch, 3, past, 16), v0=(batch, 3, past, 16))
    last = np.array(past_lengths, np.int32) + queries - 1
    return inputs | {"last": last, "total": np.array(past + queries, np.int32)}


@pytest.mark.parametrize(
    ("attributes", "operands", "angles"),
    [
        ("do_rotary = 1", "x, , ", 8),
        ("do_rotary = 1, rotary_interleaved = 1, local_window_size = 5, scale = 0.4", "q, k, v", 8),
    ],
)
def test_group_query_attention_keeps_its_cache(graph, tmp_path, attributes, operands, angles):
    path = group_query(graph, attributes, operands, angles)
    np.savez(tmp_path / "in.npz", **step(8, 1))
    folder, _ = optimize(path, example=tmp_path / "in.npz")
    assert operators(folder / "model.onnx")["ours.GroupQueryAttention"] == 1
    assert_agree(path, folder, step(21, 0), step(5, 0, 0), step(1, 30, 4, 17), step(19, 9))
    with pytest.raises(Exception, match="does not fit its cache"):
        session(folder).run(None, step(1, 4) | {"last": np.array([40], np.int32)})
    with pytest.raises(Exception, match="longer than its rotary embedding"):
        session(folder).run(None, step(1, 64))


def generated(genai, folder, prompts):
    """The tokens, and the last logits, of a greedy search."""
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=30, min_length=30, batch_size=len(prompts))
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.array(prompts, np.int32))
    while not generator.is_done():
        logits = generator.get_logits()
        generator.generate_next_token()
    return [generator.get_sequence(i).tolist() for i in range(len(prompts))], logits


def test_genai_loads_the_folder_and_generates_the_same_tokens(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    genai = pytest.importorskip("onnxruntime_genai")
    from onnxruntime_genai.models import builder
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2, pad_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(checkpoint := tmp_path / "checkpoint")
    words = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(checkpoint)
    arguments = ["-i", checkpoint, "-o", tmp_path / "genai", "-c", tmp_path / "cache"]
    arguments += [
        "-p",
        "int4",
        "-e",
        "cpu",
        "--extra_options",
        "hf_token=false",
        "accuracy_level=1",
    ]
    subprocess.run([sys.executable, "-m", builder.__name__, *arguments], check=True)

    folder, _ = optimize(tmp_path / "genai", "sequence_length=1..4")
    found = operators(folder / "model.onnx")
    assert found["ours.GroupQueryAttention"] == 2 and not found["MatMulNBits"]
    moved = folder.rename(tmp_path / "moved")
    assert (moved / "tokenizer.json").exists()
    decoder = json.loads((moved / "genai_config.json").read_text())["model"]["decoder"]
    assert decoder["session_options"]["custom_ops_library"] == "libwarptune_ops.so"
    for prompts in ([list(range(3, 14))], [[5, 6, 7, 8, 9], [9, 8, 7, 0, 0]]):
        (expected, logits), (got, ours) = (
            generated(genai, x, prompts) for x in (tmp_path / "genai", moved)
        )
        assert got == expected
        np.testing.assert_allclose(ours, logits, atol=1e-3)
