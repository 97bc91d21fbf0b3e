"""`optimize` with CUDA kernels, as far as the emulator goes: PyTorch's tensors stay on the host."""

from contextlib import closing

import numpy as np
import pytest

from tests.making import matmul, span
from tests.service.filing import file_record
from tests.workers.harness import in_emulator
from warptune_service.store.database import Database

torch = pytest.importorskip("torch")
nn = torch.nn

from torch._inductor.select_algorithm import extern_kernels  # noqa: E402

import warptune.torch  # noqa: E402
from tests.pytorch.running import OURS, Block, assert_ours_agrees  # noqa: E402
from warptune.internal import native_call  # noqa: E402
from warptune.torch import _lowering, _records  # noqa: E402

EMULATOR = "emulator:sm_90"
OPTIONS = OURS | {"cpp_wrapper": False}


def run_on_copies(table, index, tensors, sizes):
    """`run_layer`, with the tensors copied to the emulator's memory and the result back."""
    from tests.emulator import raw

    call, copies = int(table[2 + index]), [raw.upload(x.contiguous().numpy()) for x in tensors]
    given = [*(each.pointer for each in copies), *sizes]
    workspace = raw.upload(np.zeros(native_call.workspace_bytes(call, given) + 1, np.uint8))
    native_call.run(call, given, workspace.pointer)
    out = tensors[-1].numpy()
    out[...] = raw.download(copies[-1], out.dtype)


def with_the_emulator_as_the_device(function, *arguments):
    command, look_up = _records._command, _records.look_up

    def retargeted(verb, counts, name, _flag, _target, *options, quiet):
        command(verb, counts, name, "--target", EMULATOR, *options, quiet=quiet)

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(_records, "_command", retargeted)
        patch.setattr(_records, "look_up", lambda workloads, _: look_up(workloads, "cuda"))
        patch.setattr(_lowering, "run_layer", run_on_copies)
        patch.setattr(extern_kernels, "warptune_layer", run_on_copies)
        patch.setattr("warptune.torch._timing._PATIENCE_S", 0)
        function(*arguments)


def tune_and_run():
    model, image = Block(8).eval().half(), torch.randn(1, 8, 4, 4).half()
    fast = warptune.torch.optimize(model, image, time_limit_s=1, options=OPTIONS)
    report = warptune.torch.explain(fast)
    assert "warptune runs 3 of 3" in report, report
    for change in (0, 0.1):
        model.up.weight.add_(change)
        assert_ours_agrees(fast, model, image, tolerance=5e-2)


def run_a_range():
    layer = matmul(span(1, 6), 24, 16, bias=True, constants=["b", "bias"], pack_once=True)
    with closing(Database()) as database:
        file_record(database, layer, target=EMULATOR)
    model = nn.Linear(16, 24)
    fast = torch.compile(lambda x: model(x), backend="warptune", dynamic=True, options=OPTIONS)
    for rows in (2, 5, 13):
        assert_ours_agrees(fast, model, torch.randn(rows, 16))


@pytest.mark.parametrize("function", [tune_and_run, run_a_range])
def test_a_model_runs_with_cuda_kernels(function):
    in_emulator("sm_90", with_the_emulator_as_the_device, function)
