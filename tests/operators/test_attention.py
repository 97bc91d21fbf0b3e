"""The attention operator: its fields, its reference, and what its checks can catch."""

import numpy as np
import pytest

from tests.making import attention, problem, span
from warptune import InputError
from warptune.operators.matching import Offer, serves
from warptune.operators.workload import KernelTraits
from warptune_compiler.buckets import buckets

CACHE = {"lengths": True, "causal": True}


def by_pytorch(workload, inputs):
    """From the documented rules, one batch item at a time."""
    torch = pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    if workload.layout == "packed":
        parts = tensors["qkv"].split([workload.heads, workload.kv_heads, workload.kv_heads], dim=2)
        tensors |= dict(zip("qkv", parts, strict=True))
    layouts = {"q": workload.layout, **dict.fromkeys("kv", workload.kv_layout or workload.layout)}
    q, k, v = (tensors[x] if layouts[x] == "bhld" else tensors[x].transpose(1, 2) for x in "qkv")
    results = []
    for item in range(workload.batch):
        length = int(tensors["lengths"][item]) if workload.lengths else k.shape[2]
        position = torch.arange(q.shape[2])[:, None] + length - q.shape[2]
        key, bias = torch.arange(length), torch.zeros(workload.heads, q.shape[2], length).double()
        if workload.mask != "none":
            mask = tensors["mask"].expand(workload.batch, -1, -1, -1)[item, ..., :length]
            bias = bias.masked_fill(~mask, -np.inf) if workload.mask == "bool" else bias + mask
        if workload.causal:
            bias = bias.masked_fill(key > position, -np.inf)
        if workload.window:
            bias = bias.masked_fill(key <= position - workload.window, -np.inf)
        own = (x.double() for x in (q[item], k[item, :, :length], v[item, :, :length]))
        results.append(
            torch.nn.functional.scaled_dot_product_attention(
                *own, bias, scale=workload.scale, enable_gqa=True
            )
        )
    result = torch.stack(results)
    return (result if workload.layout == "bhld" else result.transpose(1, 2)).numpy()


@pytest.mark.parametrize("kind", ["real", "integer"])
@pytest.mark.parametrize(
    "workload",
    [
        attention(3, 3, 7, 9, 32),
        attention(4, 2, 9, 9, 32, causal=True, scale=0.3),
        attention(4, 1, 12, 5, 8, causal=True, layout="blhd"),
        attention(6, 2, 5, 40, 16, batch=5, window=7, layout="blhd", kv_layout="bhld", **CACHE),
        attention(2, 1, 9, 20, 16, batch=3, mask="bool", lengths=True, kv_layout="blhd"),
        attention(4, 2, 9, None, 16, batch=2, layout="packed", mask="additive", mask_axes="hqk"),
        attention(2, 2, 9, 11, 16, batch=4, mask="additive", mask_axes="bk", **CACHE),
        attention(2, 1, 1100, 1100, 4, causal=True, window=300),  # in several chunks
    ],
    ids=lambda workload: workload.describe(),
)
def test_the_reference_agrees_with_pytorch(workload, kind):
    inputs, expected = problem(workload, kind=kind)
    np.testing.assert_allclose(expected, by_pytorch(workload, inputs), atol=1e-11, equal_nan=False)


def test_the_hard_cases_have_large_scores_blind_rows_and_nan():
    workload = attention(4, 2, 6, 50, 64, "float16", batch=3, mask="bool", **CACHE)
    inputs, expected = problem(workload, kind="integer")
    length = inputs["lengths"][0]
    q, k = (inputs[name][0, 0].astype(np.float64) for name in "qk")
    assert (q @ k[:length].T).max() * workload.score_scale > 200
    assert np.isnan(inputs["k"][0, :, length:]).all() and np.isnan(inputs["v"][0, :, -1]).all()
    assert not expected[1].any() and not expected[0, :, 1].any() and expected[0, :, 0].any()


@pytest.mark.parametrize("wrong", [{"window": 511}, {"window": 513}, "length"], ids=str)
def test_being_off_by_one_key_shows_in_a_long_row(wrong):
    fields = {"window": 512, **CACHE}
    workload = attention(8, 2, 1, 4096, 64, "bfloat16", **fields)
    inputs, expected = problem(workload, kind="integer")
    if wrong == "length":
        inputs["lengths"] -= 1
    else:
        workload = attention(8, 2, 1, 4096, 64, "bfloat16", **fields | wrong)
    assert np.abs(workload.reference(inputs) - expected).max() >= 1


@pytest.mark.parametrize(
    ("queries", "keys", "fields", "pairs"),
    [
        (3, 5, {}, 15),
        (4, 4, {"causal": True}, 10),
        (2, 5, {"causal": True}, 9),
        (5, 2, {"causal": True}, 3),
        (4, 5, {"causal": True, "window": 3}, 11),
    ],
)
def test_only_seen_keys_count_as_operations(queries, keys, fields, pairs):
    assert attention(2, 1, queries, keys, 32, **fields).flops == 4 * 2 * 32 * pairs


def test_spellings_of_the_defaults_are_one_workload():
    stated = attention(4, 4, 8, 8, 128, scale=float(np.float32(128**-0.5)), kv_layout="BHLD")
    plain = attention(4, None, 8, 8, 128)
    assert stated == plain and stated.key == plain.key and plain.kv_heads == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_heads": 3}, "kv_heads: must divide heads"),
        ({"kv_length": None}, "kv_length: is required"),
        ({"head_dim": 257}, "head_dim: must be at most 256"),
        ({"head_dim": span(32, 64)}, "head_dim: must be"),
        ({"window": 4}, "window: needs causal"),
        ({"mask_axes": "bk"}, "mask_axes: needs a mask"),
        ({"layout": "packed"}, "kv_length: is q_length"),
        ({"scale": 0}, "scale: must be from"),
    ],
)
def test_refusals_name_their_field(fields, message):
    sizes = {"heads": 4, "kv_heads": 2, "q_length": 8, "kv_length": 16, "head_dim": 32}
    with pytest.raises(InputError, match=message):
        attention(**sizes | fields)


def test_usual_sizes_make_one_bucket_that_serves_the_whole_range():
    wide = attention(8, 2, 1, span(1, 2**20), 64, tuned_at={"kv_length": 512, "batch": 4})
    (bucket,) = buckets(wide)
    assert bucket.timed == [{"kv_length": 512}] and {"kv_length": 1025} in bucket.checked
    assert wide.tuned_at.batch is None and wide.flops == attention(8, 2, 1, 512, 64).flops
    assert serves(Offer(wide, KernelTraits(error=1e-6)), attention(8, 2, 1, 2**20, 64))


def test_a_range_answers_its_sizes_and_decoding_has_its_own_bucket():
    ranged = attention(8, 2, span(1, 4096), span(1, 8192), 64, batch=span(1, 16), **CACHE)
    offer = Offer(ranged, KernelTraits(error=1e-6))
    assert serves(offer, attention(8, 2, 1, 100, 64, **CACHE))
    assert not serves(offer, attention(8, 2, 1, 8193, 64, **CACHE))
    assert not serves(offer, attention(8, 2, 1, 100, 64, lengths=True))
    assert buckets(ranged)[0].workload.q_length == 1
