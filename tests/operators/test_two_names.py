"""`gemv` and `batch_matmul` are one operator."""

import pytest

from tests.making import gemv, matmul, span
from warptune.operators.matching import Offer, serves
from warptune.operators.product import product_workload
from warptune.operators.workload import KernelTraits


def answers(have, want):
    return serves(Offer(have, KernelTraits()), want)


def test_a_kernel_of_either_name_answers_both():
    as_gemv = gemv(4, 32, 64, "float32", bias=True)
    as_matmul = matmul(4, 32, 64, bias=True, constants=["b", "bias"])
    assert as_gemv.canonical == as_matmul
    assert answers(as_gemv, as_matmul)
    assert answers(as_matmul, as_gemv)
    assert answers(as_matmul.with_sizes({"m": span(1, 512), "batch": span(1, 2)}), as_gemv)
    assert answers(as_gemv.with_sizes({"m": span(1, 64)}), as_matmul)


def test_each_name_keeps_its_own_defaults():
    assert not answers(matmul(4, 32, 64), gemv(4, 32, 64, "float32"))  # only the gemv binds b
    assert answers(matmul(4, 32, 64), gemv(4, 32, 64, "float32", constants=[]))


@pytest.mark.parametrize(
    ("fields", "constant_weights", "op", "constants"),
    [
        ({"m": 64}, True, "gemv", ("b", "bias")),
        ({"m": span(1, 65)}, True, "batch_matmul", ("b", "bias")),
        ({"m": 4, "layout": "tn"}, True, "batch_matmul", ("b", "bias")),
        ({"m": 1, "batch": 12}, False, "gemv", ("bias",)),
        ({"m": 1, "batch": span(1, 12)}, False, "batch_matmul", ("bias",)),
        ({"m": 4, "batch": 12}, False, "batch_matmul", ("bias",)),
        (
            {"m": 1, "quant": {"format": "mlc", "group_size": 32}},
            True,
            "gemv",
            ("qweight", "scales", "bias"),
        ),
    ],
)
def test_front_ends_choose_the_name_by_one_rule(fields, constant_weights, op, constants):
    layer = {"n": 32, "k": 64, "dtype": "float32", "bias": True, **fields}
    chosen = product_workload(layer, constant_weights)
    assert (chosen.op, chosen.constants) == (op, constants)
