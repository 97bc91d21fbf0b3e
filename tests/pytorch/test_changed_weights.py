"""An optimized model follows every write to its weights, however that is made and noticed."""

import copy
import os
from contextlib import nullcontext

import numpy as np
import pytest

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")
nn = torch.nn

from tests.pytorch import running  # noqa: E402
from tests.pytorch.changes import CHANGES, RAW_WRITERS  # noqa: E402
from tests.pytorch.running import assert_agrees, assert_ours_agrees, optimized  # noqa: E402
from tests.runtime.page_tracking import refuse_page_tracking, require_page_tracking  # noqa: E402
from warptune import InputError, WarptuneError  # noqa: E402
from warptune.torch import _binding  # noqa: E402

pytestmark = running.NO_FALLING_BACK

WIDTH = 128  # so that the weights fill 16 pages
PLACES = 0, WIDTH * WIDTH // 2, WIDTH * WIDTH - 1
EXACT_CHECKS = pytest.mark.parametrize("check", ["pages", "checksum"], indirect=True)
ALL_CHECKS = pytest.mark.parametrize("check", ["pages", "checksum", "mark"], indirect=True)


@pytest.fixture(autouse=True)
def uses_inductor(request):
    """Most tests run the rewritten graph as it is, which is quicker."""
    torch.manual_seed(0)
    with running.default_kernels(inductor=getattr(request, "param", False)):
        yield


@pytest.fixture
def check(request, monkeypatch):
    """How writes are noticed."""
    if request.param == "pages":
        require_page_tracking()
    else:
        refuse_page_tracking(monkeypatch)
    with running.no_raw_writes() if request.param == "mark" else nullcontext():
        yield request.param


@pytest.fixture
def x():
    return torch.randn(8, WIDTH)


def linear():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH)).eval()


def mapped_from(path):
    model = linear()
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


def calls_of(fast, *inputs):
    with running.python_calls() as names:
        fast(*inputs)
    return names


def assert_follows(write, fast, model, x):
    for place in PLACES:
        before = model(x)
        write(place, float(model[0].weight.view(-1)[place]) + 1)
        assert not torch.equal(model(x), before)
        assert_ours_agrees(fast, model, x)
        assert "bind" not in calls_of(fast, x)


def in_child(function):
    """Whether it returns in a fork."""
    if not (child := os.fork()):
        status = 1
        try:
            function()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@ALL_CHECKS
def test_pytorchs_writes_are_seen_by_every_user_of_the_weights(check, x):
    model = linear()
    users = [optimized(model, x), optimized(model, x[:4])]
    for name in [*CHANGES] * 2:
        before = model(x)
        CHANGES[name](model[0])
        assert not torch.equal(model(x), before), name
        for fast, rows in zip(users, (x, x[:4]), strict=True):
            assert_ours_agrees(fast, model, rows)
        assert "bind" not in calls_of(users[0], x), name


@ALL_CHECKS
def test_a_model_made_in_inference_mode_sees_a_new_checkpoint(check, x):
    with torch.inference_mode():
        model = linear()
        fast, state = optimized(model, x), copy.deepcopy(model.state_dict())
        state["0.weight"][-1] += 1
        model.load_state_dict(state)
        assert_ours_agrees(fast, model, x)


@EXACT_CHECKS
@pytest.mark.parametrize("writer", RAW_WRITERS)
def test_writes_through_an_earlier_address_are_seen(check, writer, x):
    model = linear()
    write = RAW_WRITERS[writer](model[0].weight)
    assert_follows(write, optimized(model, x), model, x)


@ALL_CHECKS
@pytest.mark.parametrize("owner", ["torch", "numpy"])
def test_writes_through_an_earlier_numpy_array_are_seen(check, owner, x):
    model = linear()
    if owner == "torch":
        array = model[0].weight.detach().numpy()
    else:
        array = np.ones((WIDTH, WIDTH), np.float32)
        model[0].weight = nn.Parameter(torch.from_numpy(array))
    assert_follows(array.reshape(-1).__setitem__, optimized(model, x), model, x)


@ALL_CHECKS
@pytest.mark.parametrize("shared", ["storage", "memory"])
def test_overlapping_weights_each_see_a_write(check, shared, x):
    flat, models = torch.randn(WIDTH + 8, WIDTH), [linear(), linear()]
    for model, rows in zip(models, (flat[:WIDTH], flat[8:]), strict=True):
        model[0].weight = nn.Parameter(torch.from_dlpack(rows) if shared == "memory" else rows)
    users = [optimized(each, x) for each in models]
    for _ in range(2):
        flat[WIDTH // 2] += 1
        for fast, model in zip(users, models, strict=True):
            assert_ours_agrees(fast, model, x)


@ALL_CHECKS
def test_a_write_by_another_process_is_seen(check, x):
    model = linear()
    fast = optimized(model, x)
    write = RAW_WRITERS["address"](model.share_memory()[0].weight)
    assert_follows(lambda *given: in_child(lambda: write(*given)), fast, model, x)
    assert "backing_of" not in calls_of(fast, x)  # which is too slow for each call


@EXACT_CHECKS
def test_a_fork_shares_the_packed_weights_until_it_writes_its_own(check, x):
    model = linear()
    fast, write = optimized(model, x), RAW_WRITERS["address"](model[0].weight)

    def serve():
        torch.set_num_threads(1)  # PyTorch's threads do not survive a fork
        assert "bind" not in calls_of(fast, x)
        assert_follows(write, fast, model, x)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        wt.prepare(fast, x, time_limit_s=0)
        assert in_child(serve)
        assert_follows(write, fast, model, x)
    finally:
        torch.set_num_threads(threads)


@EXACT_CHECKS
def test_weights_mapped_from_a_checkpoint_keep_their_address(check, tmp_path, x):
    model = mapped_from(tmp_path / "weights.pt")
    write = RAW_WRITERS["address"](model[0].weight)
    assert_follows(write, optimized(model, x), model, x)


@ALL_CHECKS
def test_a_mapped_checkpoint_may_be_overwritten(check, tmp_path, x):
    model = mapped_from(path := tmp_path / "weights.pt")
    fast, contents = optimized(model, x), bytearray(path.read_bytes())
    middle = len(contents) // 2
    contents[middle : middle + 1024] = bytes(1024)
    path.write_bytes(contents)
    assert_ours_agrees(fast, model, x)


@ALL_CHECKS
@pytest.mark.parametrize("is_mapped", [False, True])
def test_explain_says_when_each_call_reads_the_weights(check, is_mapped, tmp_path, x):
    fast = optimized(mapped_from(tmp_path / "weights.pt") if is_mapped else linear(), x)
    assert ("checksums" in calls_of(fast, x)) == (check == "checksum")
    assert ("Each call reads 0.1 MB of weights" in wt.explain(fast)) == (check == "checksum")


def test_the_assumption_may_be_made_and_withdrawn_at_any_time(monkeypatch, x):
    refuse_page_tracking(monkeypatch)
    model = linear()
    fast, write = optimized(model, x), RAW_WRITERS["address"](model[0].weight)
    with running.no_raw_writes():
        assert "bind" not in calls_of(fast, x)
        assert "checksums" not in calls_of(fast, x)
    assert_follows(write, fast, model, x)
    with pytest.raises(InputError, match="enabled: must be True or False, not Sequential"):
        wt.assume_no_raw_writes(model)


@ALL_CHECKS
@pytest.mark.parametrize("uses_inductor", [True], indirect=True)
def test_weights_that_inductor_reads_too_are_packed_once(check):
    embedding, head = nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
    head.weight = embedding.weight
    model = nn.Sequential(embedding, nn.Linear(WIDTH, WIDTH), head)
    fast = optimized(model, tokens := torch.arange(8))
    assert_ours_agrees(fast, model, tokens, tolerance=1e-3)
    fast(tokens)
    assert ("checksums" in calls_of(fast, tokens)) == (check == "checksum")
    assert "bind" not in calls_of(fast, tokens)


@EXACT_CHECKS
def test_a_write_that_is_made_during_packing_and_then_undone_leaves_no_trace(check, monkeypatch, x):
    model = linear()
    fast, snapshot = optimized(model, x), _binding.snapshot
    model[0].weight += 1
    kept = copy.deepcopy(model.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(_binding, "snapshot", lambda x, version: snapshot(x.neg_(), version))
        assert_agrees(fast, model, x)
    model.load_state_dict(kept)
    assert_ours_agrees(fast, model, x)


@EXACT_CHECKS  # PyTorch 2.13 cannot resize a storage that is marked copy-on-write
def test_weights_whose_memory_is_freed_and_allocated_again_are_followed(check, x):
    model = linear()
    fast, storage = optimized(model, x), model[0].weight.untyped_storage()
    for _ in range(2):
        size = storage.nbytes()
        storage.resize_(0).resize_(size)
        model[0].weight.normal_(std=0.1)
        assert_ours_agrees(fast, model, x)


@ALL_CHECKS
def test_dropped_weights_may_be_read_and_a_write_to_them_is_refused(check, x):
    model = linear()
    expected, fast = model(x), optimized(model, x, drop_originals=True)
    assert "checksums" not in calls_of(fast, x)
    assert model[0].weight.data_ptr() and model[0].weight.isnan().all()
    torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-5)
    model[0].weight.zero_()
    with pytest.raises(WarptuneError, match="the original weights, which were dropped"):
        fast(x)
