"""`optimize` with CUDA kernels, as far as the emulator goes: PyTorch's tensors stay on the host."""

from contextlib import closing

import pytest

from tests.making import matmul, span
from tests.service.filing import file_record
from tests.workers.harness import in_emulator
from warptune_service.store.database import Database

torch = pytest.importorskip("torch")
nn = torch.nn

import warptune.torch  # noqa: E402
from warptune.torch import _records, _timing  # noqa: E402
from warptune.torch._binding import by_handle  # noqa: E402

EMULATOR = "emulator:sm_90"


class Block(nn.Module):
    """A convolution with all that folds into it, joined products, and a gated one."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.norm.running_var.uniform_(0.5, 2)
        self.q, self.k, self.gate, self.up = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, image):
        rows = (self.norm(self.conv(image)) + image).relu().flatten(2).mT.flatten(0, 1)
        rows = self.q(rows) - self.k(rows)
        return nn.functional.silu(self.gate(rows)) * self.up(rows)


def with_the_emulator_as_the_device(function, *arguments):
    command, look_up = _records._command, _records.look_up

    def retargeted(name, counts, _flag, _target, *options, quiet):
        command(name, counts, "--target", EMULATOR, *options, quiet=quiet)

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(_records, "_command", retargeted)
        patch.setattr(_records, "look_up", lambda workloads, _: look_up(workloads, "cuda"))
        patch.setattr(_timing, "times_us", lambda calls, *_: [2, 1][: len(calls)])
        function(*arguments)


def tune_and_run(dtype, tolerance):
    model, image = Block().eval().to(dtype), torch.randn(1, 8, 4, 4, dtype=dtype)
    fast = warptune.torch.optimize(model, image, time_limit_s=1)
    report = warptune.torch.explain(fast)
    assert "warptune runs 3 of 3" in report, report
    for change in (0, 0.1):
        model.up.weight.add_(change)
        torch.testing.assert_close(fast(image), model(image), rtol=tolerance, atol=tolerance)


def run_a_range():
    layer = matmul(span(1, 6), 24, 16, bias=True, constants=["b", "bias"], pack_once=True)
    with closing(Database()) as database:
        file_record(database, layer, target=EMULATOR)
    model, before = nn.Linear(16, 24), set(by_handle)
    fast = torch.compile(model, backend="warptune", dynamic=True)
    for x in (torch.randn(rows, 16) for rows in (1, 2, 5, 7)):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    assert len(set(by_handle) - before) == 1


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float16, 5e-3), pytest.param(torch.float32, 1e-4, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_model_is_tuned_fused_and_run_with_cuda_kernels(dtype, tolerance):
    in_emulator("sm_90", with_the_emulator_as_the_device, tune_and_run, dtype, tolerance)


@pytest.mark.slow
def test_one_cuda_record_serves_a_range_of_sizes():
    in_emulator("sm_90", with_the_emulator_as_the_device, run_a_range)
