"""Random models run on our kernels, and each element of each result is held against eager's."""

import pytest

from tests.making import SAMPLES

torch = pytest.importorskip("torch")

from tests.pytorch.random_models import RandomModel  # noqa: E402
from tests.pytorch.running import NO_FALLING_BACK, OURS, default_kernels, optimized, runs_ours  # noqa: E402

pytestmark = NO_FALLING_BACK


def check(seed, prepare):
    """An element may differ by a few times what rounding errors can make of it, and by no more.

    So where eager gives a clamp's bound, a bound that is off by 1e-6 is a failure.
    """
    torch.compiler.reset()
    model = RandomModel(seed).eval()
    fast, x = prepare(model), torch.randn_like(model.example) * 4
    disturbed = zip(*(model.with_rounding_errors(x.clone()) for _ in range(8)), strict=True)
    for result, expected, others in zip(fast(x.clone()), model(x.clone()), disturbed, strict=True):
        spread = (torch.stack(others) - expected).abs()
        allowed = 4 * torch.where(torch.stack(others) == expected, 0, spread).amax(0)
        is_right = (result == expected) | ((result - expected).abs() <= allowed)
        assert is_right.all(), f"{model.text}\n{result[~is_right]} for {expected[~is_right]}"
    assert runs_ours(fast, x.clone()), model.text


@pytest.mark.parametrize("seed", range(30 * SAMPLES))
def test_the_rewritten_graph_gives_eagers_results(seed):
    with default_kernels(inductor=False):
        check(seed, lambda model: torch.compile(model, backend="warptune", options=OURS))


@pytest.mark.parametrize("seed", [-1, -2])
def test_so_does_optimize_with_inductors_code(seed):
    with default_kernels():
        check(seed, lambda model: optimized(model, model.example.clone()))
