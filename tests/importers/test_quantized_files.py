"""Quantized files that their own libraries wrote: what is listed, and that kernels agree."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import warptune
from tests.importers.reading import CASES, read
from tests.making import bundle_of, matmul
from warptune.errors import InputError
from warptune.internal.dtypes import numpy_dtype
from warptune.quantization import formats
from warptune.quantization.quantizing import quantize
from warptune.quantization.sensitivity import output_change

rng = np.random.default_rng(0)
LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 4, "dtype": "float32"}


def error_of(workload, weights, x, expected, **more):
    kernel = warptune.load(bundle_of(workload).to_bytes())
    return output_change([kernel(a=x, **weights.inputs_for(workload), **more)], [expected]).error


def run(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def initializers(path):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


# ONNX


@pytest.mark.parametrize(
    ("bits", "is_symmetric", "level", "form"),
    [
        (4, True, 1, "gptq_v2"),
        (4, True, 4, "mlc"),
        (4, False, 4, "gptq_v2"),
        (8, True, 1, "int8"),
        (8, True, 4, "int8"),
        (8, False, 4, "int8"),
    ],
)
def test_matmul_nbits(graph, bits, is_symmetric, level, form):
    from onnxruntime.capi import _pybind_state as native  # what its quantizer calls

    dense, x = rng.standard_normal((96, 24), np.float32), rng.standard_normal((5, 96), np.float32)
    stored = {
        "b": np.zeros((24, 3, 4 * bits), np.uint8),
        "scales": np.zeros((24, 3), np.float32),
        "zeros": np.zeros((24, 2 if bits == 4 else 3), np.uint8),
    }
    b, *rest = stored.values()
    getattr(native, f"quantize_matmul_{bits}bits")(b, dense, *rest, 32, 24, 96, is_symmetric)
    if is_symmetric:
        del stored["zeros"]
    stated = f"K = 96, N = 24, bits = {bits}, block_size = 32, accuracy_level = {level}"
    body = f"y = com.microsoft.MatMulNBits<{stated}>(x, {', '.join(stored)})"
    path = graph("float[5,96] x", body, **stored)
    weights = formats.from_matmul_nbits(*stored.values(), n=24, k=96, bits=bits, block_size=32)
    is_ours = is_symmetric or bits == 4
    (workload,) = read(path, quantize=None if is_ours else "int8").counts
    assert (workload.quant.format, workload.quant.rounds_activations) == (form, level == 4)
    if not is_ours:
        with pytest.raises(InputError, match=r"zero points.*--quantize"):
            read(path)
        weights = quantize(weights.dense(32), workload.quant)
    assert error_of(workload, weights, x, run(path, x)) < (1e-5 if is_ours else 0.01)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("is_optimised", [False, True])
def test_dynamic_quantization_needs_the_option(graph, tmp_path, per_channel, is_optimised):
    from onnxruntime.quantization import quantize_dynamic

    body = "p = MatMul(x, u) q = MatMul(x, v) r = Mul(p, q) s = MatMul(r, w) y = Add(s, c)"
    dense = {name: rng.standard_normal((64, 64)) for name in "uvw"}
    path, given = tmp_path / "int8.onnx", onnx.load(graph("float[5,64] x", body, **dense, c=(64,)))
    given.graph.output[0].type.tensor_type.ClearField("shape")
    # With 7 bits, ONNX Runtime's sums cannot saturate.
    quantize_dynamic(given, path, per_channel=per_channel, reduce_range=True)
    stored, x = initializers(path), rng.standard_normal((5, 64), np.float32)
    if is_optimised:  # two MatMulIntegerToFloat, and a DynamicQuantizeMatMul
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(path, options)
        path = tmp_path / "optimised.onnx"
    with pytest.raises(InputError, match=r"one scale and a zero point.*--quantize allows"):
        read(path)
    found = read(path, quantize="int8")
    assert [(each.bias, n) for each, n in found.counts.items()] == [(False, 2), (True, 1)]
    assert [what for what, _ in found.skipped] == ["Mul"]

    def multiply(workload, name, a, **more):
        parts = (stored[f"{name}_{each}"] for each in ("quantized", "scale", "zero_point"))
        inputs = formats.from_matmul_integer(*parts).inputs_for(workload)
        return warptune.load(bundle_of(workload).to_bytes())(a=a, **inputs, **more)

    plain, biased = found.counts
    y = multiply(biased, "w", multiply(plain, "u", x) * multiply(plain, "v", x), bias=stored["c"])
    assert output_change([y], [run(path, x)]).error < 0.04


def test_the_option_quantizes_constant_weights_only(graph):
    body = "p = MatMul(x, w) y = MatMul(p, z)"
    found = read(graph("float[99,64] x, float[8,8] z", body, w=(64, 8)), quantize="int4")
    quant = {"format": "mlc", "group_size": 32, "activations": "int8"}
    assert next(iter(found.counts)) == matmul(99, 8, 64, quant=quant)
    assert list(found.counts)[1].quant is None


# Checkpoints


def listing(tmp_path, quantization, **options):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": quantization}))
    return read(tmp_path, batch="5", **options)


def down_proj(found):
    return next((each for each in found.counts if each.k == 512), None)


def compressed(**groups):
    method = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return method | {"ignore": ["lm_head"], "config_groups": groups}


def array(tensor):
    """NumPy has no fp8 of its own."""
    if "float8" not in str(tensor.dtype):
        return tensor.numpy()
    return tensor.float().numpy().astype(numpy_dtype("float8_e4m3fn"))


@pytest.mark.parametrize(
    ("preset", "described", "most_error"),
    [
        ("W8A8", "int8/-1 a=int8", 0.015),  # the library divides by 127.5, and we by 127
        ("FP8_DYNAMIC", "fp8/-1 a=fp8", 1e-5),
        ("FP8_BLOCK", "fp8/128 a=fp8", 1e-5),
        ("W8A16", "int8/", 1e-5),
        ("W4A16", "mlc/128", 1e-5),
        ("W4A16_ASYM", "gptq_v2/128", 1e-5),
    ],
)
def test_compressed_tensors(tmp_path, preset, described, most_error):
    library, torch = map(pytest.importorskip, ("compressed_tensors.quantization", "torch"))
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, x = torch.nn.Sequential(torch.nn.Linear(512, 256, bias=False)), torch.randn(1, 5, 512)
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={"g": scheme})
    )
    layer = model[0].requires_grad_(False)
    layer.weight *= torch.rand(256, 1) + torch.rand(512)
    rows, groups = layer.weight_scale.shape
    blocks = layer.weight.reshape(rows, -1, groups, 512 // groups)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    layer.weight_scale.copy_(scale)
    layer.weight_zero_point.copy_(zero)
    expected = model(x).numpy()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: array(each) for name, each in layer.state_dict().items()}
    if "weight_packed" in stored:
        weights = formats.from_pack_quantized(**stored, bits=scheme.weights.num_bits)
    else:
        weights = formats.from_bytes(**stored, block_rows=256 // rows)
    config = compressor.quantization_config.model_dump(mode="json")
    workload = down_proj(listing(tmp_path, config, quantize="int8" if preset == "W8A8" else None))
    assert workload.quant.describe().startswith(described)
    assert error_of(workload, weights, x.numpy(), expected) < most_error


def test_block_fp8(tmp_path):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config()
    workload = down_proj(listing(tmp_path, config.to_dict()))
    assert workload.quant.describe() == "fp8/128 a=fp8"
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config)
    dense = torch.randn(256, 512) * torch.rand(256, 1) * torch.arange(512)
    stored = Fp8Quantize(quantizer).convert({"a.weight": [dense]})
    codes, scales = stored["a.weight"], stored["a.weight_scale_inv"]
    read_back = Fp8Dequantize(quantizer).convert(
        {"weight": [codes], "weight_scale_inv": [scales]}, full_layer_name="a.weight"
    )
    (expected,) = read_back.values()
    weights = formats.from_bytes(array(codes), array(scales), block_rows=128)
    identity = np.eye(512, dtype=np.float32)
    workload = workload.model_copy(update={"m": 512})
    assert error_of(workload, weights, identity, expected.float().numpy().T) < 1e-5


INT8 = {"num_bits": 8, "strategy": "channel"}
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}


def w8a8(weights=INT8, **changes):
    return compressed(g={"weights": weights, "input_activations": BY_TOKEN | changes})


@pytest.mark.parametrize(
    ("quantization", "how"),
    [
        (w8a8(dynamic=False, strategy="tensor"), "a stored scale"),
        (w8a8(), "127.5"),
        (w8a8(symmetric=False), "a zero point"),
        (w8a8(type="float"), "another type than int8"),
        (w8a8({"num_bits": 4, "group_size": 128}), "other groups than its weights"),
        ({"quant_method": "fp8"}, "one scale"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "a stored scale"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, "type"),
    ],
)
def test_other_arithmetic_is_skipped_unless_allowed(tmp_path, quantization, how):
    found = listing(tmp_path, quantization)
    (reason,) = (why for what, why in found.skipped if what == "down_proj")
    assert down_proj(found) is None and how in reason and "--quantize" in reason
    assert down_proj(listing(tmp_path, quantization, quantize="int8")).quant.rounds_activations


def test_a_layer_takes_the_scheme_that_names_it_most_closely(tmp_path):
    groups = {
        "name": {"targets": ["model.layers.0.mlp.down_proj"], "weights": INT8},
        "pattern": {"targets": ["re:.*mlp"], "weights": {"num_bits": 4, "group_size": 64}},
    }
    found = listing(tmp_path, compressed(**groups))
    formats = {(each.n, each.k): each.quant and each.quant.format for each in found.counts}
    assert formats == {(256, 256): None, (512, 256): "mlc", (256, 512): "int8", (1000, 256): None}


def test_the_older_key_of_compressed_tensors_is_read():
    found = read(CASES / "older_key")
    assert sum(n for each, n in found.counts.items() if each.quant) == 14
