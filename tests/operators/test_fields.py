"""The fused layers' fields: their tensors, their canonical forms, and what is refused."""

import pytest
from pydantic import BaseModel

from tests.making import conv, gemv, matmul, span
from warptune import InputError, Workload, parse_workload
from warptune.workloads import BatchMatmul

GPTQ = {"format": "gptq", "group_size": 32, "act_order": True}


def shapes(workload):
    return {spec.name: spec.shape for spec in (*workload.inputs, workload.output)}


def test_a_gated_layer_has_twice_the_columns():
    layer = matmul(3, span(1, 8), 7, gated=True, bias=True, residual="after_activation")
    assert shapes(layer) == {
        "a": (1, 3, 7),
        "b": (1, "2*n", 7),
        "bias": ("2*n",),
        "residual": (1, 3, "n"),
        "out": (1, 3, "n"),
    }
    assert layer.flops == 2 * 3 * 16 * 7


def test_the_residual_has_the_results_type_and_the_error_bound_follows_the_inputs():
    layer = matmul(3, 5, 7, "float16", out_dtype="fp32", bias=True, residual="after_activation")
    assert [spec.dtype for spec in layer.inputs] == ["float16"] * 3 + ["float32"]
    assert (layer.output.dtype, layer.error_bound) == ("float32", 2e-3)


def test_act_order_adds_a_constant():
    layer = matmul(span(1, 4096), 16, 64, quant=GPTQ)
    assert layer.constants == ("qweight", "scales", "qzeros", "g_idx")
    assert shapes(layer)["g_idx"] == (64,)


@pytest.mark.parametrize(("layout", "w"), [("nhwc", (3, 3, 2, 12)), ("nchw", (12, 2, 3, 3))])
def test_groups_and_four_sided_padding(layout, w):
    layer = conv(8, 8, 12, groups=4, padding=[0, 1, 2, 4], layout=layout)
    assert (shapes(layer)["w"], layer.out_height, layer.out_width) == (w, 8, 11)
    assert layer.describe() == f"conv2d 1x8x8 8->12 3x3 p0,1,2,4 g4 {layout} float16"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (conv(8, 4, 4, padding=[1, 2, 1, 2]), conv(8, 4, 4, padding=[1, 2])),
        (conv(8, 4, 4, groups=1, alpha="1", out_dtype="half", residual="none"), conv(8, 4, 4)),
        (gemv(1, 8, 8, residual="before_activation"), gemv(1, 8, 8, residual="after_activation")),
        (matmul(1, 8, 8, gated=False, quant=None), matmul(1, 8, 8)),
    ],
)
def test_spellings_of_one_workload_are_equal(first, second):
    assert (first, first.key, first.to_json()) == (second, second.key, second.to_json())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: matmul(1, 8, 8, alpha=0), "alpha: must be from"),
        (lambda: matmul(1, 8, 8, alpha="nan"), "alpha: must be from"),
        (lambda: matmul(1, 8, 8, alpha=True), "alpha: must be a number"),
        (lambda: matmul(1, 8, 8, out_dtype="float16"), "out_dtype: must be float32"),
        (lambda: matmul(1, 8, 8, residual=True), "residual: true is not one of"),
        (
            lambda: gemv(1, 8, 8, gated=True, activation="silu", residual="before_activation"),
            "residual: comes after a gate",
        ),
        (lambda: matmul(1, 8, 64, quant=GPTQ | {"format": "awq"}), "quant.act_order: needs gptq"),
        (lambda: matmul(1, 8, 64, quant=GPTQ, batch=2), "batch: must be 1 with quant"),
        (lambda: matmul(1, 8, 64, quant=GPTQ, layout="tn"), "layout: must be nt or nn"),
        (lambda: conv(8, 4, 4, gated=True), "gated: unknown field"),
        (lambda: conv(8, 4, 6, groups=4), "groups: must divide out_channels"),
        (lambda: conv(8, 4, 4, groups=2, algorithm="winograd"), "groups: winograd needs one"),
        (lambda: conv(8, 4, 4, padding=[1, 1, 1]), r"padding: .* \[top, left, bottom, right\]"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_users_pydantic_model_may_have_a_workload_field():
    class Layer(BaseModel):
        workload: Workload

    layer = Layer(workload={"op": "gemv", "n": 8, "k": 8, "dtype": "half"})
    assert layer.workload == gemv(1, 8, 8)
    assert Layer.model_validate_json(layer.model_dump_json()) == layer


@pytest.mark.parametrize("name", ["batch", "m"])
def test_a_null_size_is_refused(name):
    with pytest.raises(InputError, match=f"{name}: must be a whole number, not null"):
        parse_workload({**matmul(8, 8, 8).to_json(), name: None})


@pytest.mark.parametrize("name", ["batch", "height", "kernel", "stride", "padding", "groups"])
def test_a_null_size_of_a_convolution_is_refused(name):
    with pytest.raises(InputError, match=f"{name}: must be a whole number, not null"):
        conv(8, 4, 4, **{name: None})


def test_a_null_option_is_its_default_at_any_depth():
    quant = {"format": "gptq", "group_size": 32}
    nulls = dict.fromkeys(["bias", "activation", "alpha", "layout", "constants", "max_error"])
    sizes = {"m": 8, "n": 8, "k": 64, "dtype": "float32"}
    given = {**sizes, **nulls, "quant": {**quant, "act_order": None}}
    expected = matmul(8, 8, 64, quant=quant)
    assert parse_workload({"op": "batch_matmul", **given}) == BatchMatmul(**given) == expected


def test_a_product_names_its_types_apart():
    assert matmul(8, 8, 8, "bf16", out_dtype="fp32").types == ("bfloat16",) * 2 + ("float32",) * 2
    assert gemv(1, 8, 64, quant=("awq", 32)).types == ("float16", "int32", "float32", "float16")


def test_8_bit_weights_have_float32_scales_and_integer_sums():
    quant = {"format": "int8", "group_size": 32, "activations": "int8"}
    workload = matmul(3, 5, 70, "float16", quant=quant, gated=True)
    weights = (("qweight", "int8", (10, 70)), ("scales", "float32", (10, 3)))
    assert (workload.inputs[1:], workload.constants) == (weights, ("qweight", "scales"))
    assert workload.types == ("int8", "int8", "int32", "float16")


@pytest.mark.parametrize(
    ("quant", "layout", "message"),
    [
        ({"format": "int8", "activations": "fp8"}, "nt", "quant.activations: must be none or int8"),
        ({"format": "awq", "activations": "fp8"}, "nt", "quant.activations: must be none or int8"),
        ({"format": "fp8", "activations": "int8"}, "nt", "quant.activations: must be none or fp8"),
        ({"format": "int8", "act_order": True}, "nt", "quant.act_order: needs gptq"),
        ({"format": "fp8"}, "nn", "layout: must be nt with fp8"),
    ],
)
def test_8_bit_fields_that_do_not_fit_are_refused(quant, layout, message):
    with pytest.raises(InputError, match=message):
        matmul(8, 8, 64, quant={"group_size": 32, **quant}, layout=layout)
