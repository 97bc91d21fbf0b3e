"""Rounding dense weights, packing them for a kernel, and choosing the layers to leave alone."""

import math

import numpy as np
import pytest

from tests.making import matmul
from warptune.errors import InputError
from warptune.quantization.quantizing import checked_precision, quant_for, quantize
from warptune.quantization.sensitivity import Change, choose_layers, output_change
from warptune.quantization.weights import QuantizedWeights


def weights_read_by(workload, inputs):
    """As [n, k], through the operator's reference."""
    identity = np.eye(workload.k, dtype=np.float32)[None]
    return workload.reference({"a": identity, **inputs})[0].T


@pytest.mark.parametrize("k", [1, 32, 75, 576])
@pytest.mark.parametrize(("precision", "most_error"), [("int8", 0.008), ("int4", 0.085)])
def test_a_kernel_reads_nearly_the_dense_weights(precision, most_error, k):
    dense = np.random.default_rng(k).standard_normal((21, k), np.float32)
    dense[3], dense[4] = 0, dense[4] * 1e-30
    workload = matmul(k, 21, k, quant=quant_for(precision, k).model_dump())
    weights = quantize(dense, workload.quant)
    read = weights_read_by(workload, weights.inputs_for(workload))
    np.testing.assert_allclose(read, weights.dense(workload.group_size), rtol=1e-6)
    assert output_change([read], [dense]).error < most_error
    assert output_change([read[4]], [dense[4]]).error < 2 * most_error
    assert not read[3].any()


def test_what_cannot_be_quantized_or_packed_is_refused():
    with pytest.raises(InputError, match="int8 or int4"):
        checked_precision("int3")
    with pytest.raises(InputError, match="infinite or NaN"):
        quantize(np.float32([[1, np.inf]]), quant_for("int8", 2))
    codes, scales = np.full((8, 64), 20, np.int8), np.ones((8, 1))
    for zero, form, group_size, cause in [
        (0, "int8", 32, "n, k and groups"),
        (3, "int8", -1, "zero points"),
        (7, "mlc", -1, "4 bits"),
        (0, "fp8", -1, "does not fit codes of int8"),
    ]:
        workload = matmul(1, 8, 64, quant={"format": form, "group_size": group_size})
        with pytest.raises(InputError, match=cause):
            QuantizedWeights.of(codes, scales, zero).inputs_for(workload)


def test_the_change_is_that_of_the_worst_output_without_its_masks():
    expected = [np.float32([3, 4, -np.inf, -1e38]), np.float32([1e3])]
    change = output_change([np.float32([4, 3, -np.inf, -1e38]), np.float32([1001])], expected)
    assert change == pytest.approx((math.sqrt(2) / 5, 24 / 25))
    assert output_change([np.float32([np.nan])], [np.float32([1])]).cosine == 0


def choice_among(errors, sizes=None):
    runs = []

    def measure(layers):
        runs.append(layers)
        return Change(math.hypot(*(errors[each] for each in layers)), 1)

    return choose_layers(dict(enumerate(sizes or [1] * len(errors))), measure), len(runs)


def test_the_worst_layers_are_found_in_fewer_runs_than_there_are_layers():
    errors = [0.003] * 200
    errors[17], errors[150] = 0.1, 0.4
    choice, runs = choice_among(errors)
    assert list(choice.left_alone) == [150, 17]
    assert choice.with_rest.error == pytest.approx(0.003 * math.sqrt(198))
    assert runs < 100


@pytest.mark.parametrize(
    ("errors", "sizes"),
    [
        ([0.1] * 4, None),
        ([0.5], None),
        ([0.015, 0.001], None),
        ([0.3, 0.1], [9, 1]),
        ([0.2, *[0.1] * 5], None),
    ],
    ids=["alike", "alone", "harmless", "in proportion", "too large"],
)
def test_no_layer_is_left_alone_without_cause(errors, sizes):
    assert not choice_among(errors, sizes)[0].left_alone
