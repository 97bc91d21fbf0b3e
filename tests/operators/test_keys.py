"""Keys are stored, so they may not change. A change here needs a migration that re-keys records."""

import pytest

from tests.making import conv, gemv, matmul, span
from warptune.workloads import BatchMatmul
from warptune_service.store.keys import lookup_key


@pytest.mark.parametrize(
    ("workload", "key", "filed_under"),
    [
        (
            matmul(64, 32, 16),
            "ef49a2230a602367d1b0894c6f82e9cf",
            "944a73bb671ac60431e9ffc1d344d67a",
        ),
        (
            gemv(span(1, 16), 64, 128, quant=("awq", 32), bias=True),
            "bd1381e5d6e7fdb47e4b2e57183e8268",
            "9e03cbdaf718b21246a7bbd4f49d592c",
        ),
        (
            conv(8, 4, 4, padding=1, activation="relu", max_error=1e-3),
            "f693ca499ab66f0472928dcbbf7116f2",
            "62a0a442cbf691472dcfc2fef0096252",
        ),
        (
            matmul(8, 8, 8, constants=["b"], gated=True, alpha=0.5),
            "768e638f20f4f466b66f264ac34594f1",
            "e0e57df9e95c384d98866787779087be",
        ),
    ],
)
def test_keys_stay_as_they_are(workload, key, filed_under):
    assert (workload.key, lookup_key(workload)) == (key, filed_under)


def test_a_new_field_changes_a_key_only_when_it_is_set():
    class Later(BatchMatmul):
        beta: float = 0.0

    today = matmul(8, 8, 8)
    unset, used = Later(**today.to_json()), Later(**today.to_json(), beta=2.0)
    assert (unset.key, lookup_key(unset)) == (today.key, lookup_key(today))
    assert used.key != today.key
    assert lookup_key(used) != lookup_key(today)
