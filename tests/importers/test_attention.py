"""Attention in ONNX graphs and in checkpoints."""

import json

import numpy as np
import pytest

from tests.importers.reading import CASES, read
from tests.importers.test_configs import SMALL
from tests.making import attention, span
from warptune import InputError
from warptune_service.importers.huggingface import checkpoint

CACHE = {"layout": "blhd", "kv_layout": "bhld", "lengths": True, "causal": True}
INPUTS = (
    "float[2,len,32] x, float[2,len,16] half, float[2,9,32] memory, float[2,2,100,8] past, "
    "int32[2,9] seen, float[1,4,len,9] bias, int32[2] last, int32 total"
)
LENGTH = span(1, 20)


def listed(found):
    return {each: count for each, count in found.counts.items() if each.op == "attention"}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (
            "Attention<num_heads = 4, unidirectional = 1>(x, qkv, qkv_bias, last)",
            attention(4, 4, LENGTH, None, 8, layout="packed", causal=True, lengths=True, batch=2),
        ),
        (
            "MultiHeadAttention<num_heads = 4>(x, memory, memory, , seen)",
            attention(4, 4, LENGTH, 9, 8, layout="blhd", mask="bool", mask_axes="bk", batch=2),
        ),
        (
            "MultiHeadAttention<num_heads = 4, scale = 0.5>(x, memory, memory, , , bias)",
            attention(
                4,
                4,
                LENGTH,
                9,
                8,
                layout="blhd",
                mask="additive",
                mask_axes="hqk",
                batch=2,
                scale=0.5,
            ),
        ),
        (
            "GroupQueryAttention<num_heads = 4, kv_num_heads = 2, local_window_size = 50>"
            "(x, half, half, past, past, last, total)",
            attention(4, 2, LENGTH, span(101, 120), 8, window=50, batch=2, **CACHE),
        ),
    ],
    ids=["projecting", "padding", "a bias", "a cache"],
)
def test_onnx_runtimes_operators(graph, node, expected):
    path = graph(INPUTS, f"y = com.microsoft.{node}", qkv=(32, 96), qkv_bias=(96,))
    found = read(path, dim=["len=1..20"])
    assert listed(found) == {expected: 1}
    assert not found.skipped and found.coverage == 1


def test_the_standard_operator(graph):
    inputs = "float[1,4,6,8] q, float[1,2,6,8] k, bool[6,6] mask"
    path = graph(inputs, "y = Attention<is_causal = 1>(q, k, k, mask)", opset=23)
    assert read(path).counts == {
        attention(4, 2, 6, 6, 8, causal=True, mask="bool", mask_axes="qk"): 1
    }


def test_a_capped_softmax_is_skipped(graph):
    node = "GroupQueryAttention<num_heads = 4, kv_num_heads = 2, softcap = 30.0>"
    body = f"z = com.microsoft.{node}(x, half, half, past, past, last, total) y = MatMul(z, w)"
    found = read(graph(INPUTS, body, w=np.ones((32, 4))), dim=["len=3"])
    assert ("GroupQueryAttention", "its softmax is capped or smoothed") in found.skipped
    assert not listed(found) and found.coverage is None


@pytest.fixture(params=["with transformers", "without"])
def config(request, tmp_path, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(checkpoint, "find_spec", lambda name: None)
    else:
        pytest.importorskip("transformers")

    def save(**fields):
        (tmp_path / "config.json").write_text(json.dumps({**SMALL, **fields}))
        return tmp_path

    return save


def test_a_few_rows_decode_and_more_are_a_prompt(config):
    path = config(model_type="mistral", sliding_window=100)
    decoding = read(path, dim=["context=512"])
    fields = {"dtype": "float16", "window": 100, **CACHE}
    assert listed(decoding) == {attention(8, 2, 1, 512, 32, batch=span(1, 16), **fields): 2}
    assert decoding.coverage == 1
    prompt = read(path, dim=["context=512"], batch="1..300", tensor_parallel=4)
    assert listed(prompt) == {attention(2, 1, span(1, 300), 512, 32, **fields): 2}
    with pytest.raises(InputError, match="dim: a config has only context"):
        read(path, dim=["length=512"])


def test_only_some_layers_may_have_a_window(config):
    path = config(
        model_type="qwen2", use_sliding_window=True, sliding_window=64, max_window_layers=1
    )
    assert [each.window for each in listed(read(path, dim=["context=512"]))] == [None, 64]


def test_gemma_3_has_two_kinds_of_layers():
    pytest.importorskip("transformers")
    found = listed(read(CASES / "gemma3_12b.config.json", dim=["context=8192"]))
    assert {(each.window, each.head_dim, count) for each, count in found.items()} == {
        (4096, 256, 40),
        (None, 256, 8),
    }
