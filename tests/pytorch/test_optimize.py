"""`optimize`, `explain` and the backend, through the tuner and Inductor."""

import copy
import inspect
import re
import sys
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from tests.making import conv, matmul, span
from tests.service.filing import file_record
from warptune import InputError, WarptuneError
from warptune_service.store.database import Database

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")
nn = torch.nn


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("WARPTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def ours_wins(monkeypatch):
    """Real times would make what is swapped depend on the machine's load."""
    monkeypatch.setattr("warptune.torch._timing.times_us", lambda calls, *_: [2, 1][: len(calls)])


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).eval()


@pytest.fixture(scope="module")
def tuned():
    """Leaves records of `mlp` at four rows."""
    wt.optimize(mlp(), torch.ones(4, 16), time_limit_s=1)


@contextmanager
def python_calls():
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)


def assert_agrees(fast, model, *inputs):
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)


def runs_ours(fast, *inputs):
    """Whether it gets by without any of PyTorch's products."""
    with torch.profiler.profile() as profile:
        fast(*inputs)
    return not any(each.name.endswith("mm") for each in profile.events())


def test_stored_records_are_used_with_no_python_between_kernels(tuned, capfd):
    model, x = mlp(), torch.randn(4, 16)
    fast = wt.optimize(model, (x,))
    assert "tuning" not in capfd.readouterr().err
    assert_agrees(fast, model, x)
    assert runs_ours(fast, x)
    assert not runs_ours(model, x)
    with python_calls() as names:
        fast(x)
    assert not {"run_layer", "_multiply", "bind"} & set(names)
    report = wt.explain(fast)
    assert "warptune  0: gemv 1x4x32x16 nt float32 +bias +relu; ours is faster" in report
    assert re.search(r"packed weights: 0.0 MB \([12]\.\d\dx their parameters\)", report)
    assert "whole model: 0.002 ms before, 0.001 ms after" in report


def test_the_backend_serves_each_instance_and_sees_changed_weights(tuned):
    models, x = [mlp(), mlp()], torch.randn(4, 16)
    compiled = [torch.compile(each, backend="warptune") for each in models]
    for change in (lambda w: w, lambda w: w[-1].add_(0.1), lambda w: w.data.add_(0.1)):
        for fast, model in zip(compiled, models, strict=True):
            change(model[0].weight)
            assert_agrees(fast, model, x)
            assert runs_ours(fast, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_all_else_is_pytorchs(tuned):
    model, x = mlp(), torch.randn(4, 16)
    fast = wt.optimize(model, {"input": x}, time_limit_s=0)
    assert_agrees(fast, model, torch.randn(5, 16))
    assert "it has no record" in wt.explain(fast)
    assert_agrees(torch.jit.trace(fast, x), model, torch.randn(4, 16))
    assert_agrees(copy.deepcopy(fast), model, x)
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(m(x).sum(), model[0].weight) for m in (fast, model))
    assert torch.equal(ours[0], theirs[0])
    assert fast.train().training and model.training
    assert not runs_ours(fast, x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast.eval()(torch.ones(4, 3))
    assert runs_ours(fast, x)


def test_a_layer_where_pytorch_is_faster_stays_pytorchs(tuned, monkeypatch):
    monkeypatch.setattr("warptune.torch._timing.times_us", lambda calls, *_: [1, 2][: len(calls)])
    fast = wt.optimize(mlp(), torch.ones(4, 16))
    assert wt.explain(fast).count("PyTorch's kernel is faster") == 2
    assert "the model runs as it was" in wt.explain(fast)
    assert not runs_ours(fast, torch.ones(4, 16))


def test_dropped_originals_are_freed_and_never_silently_used(tuned):
    model, x = mlp(), torch.randn(4, 16)
    expected, fast = model(x), wt.optimize(model, x, drop_originals=True)
    assert {each.untyped_storage().nbytes() for each in model.parameters()} == {4}
    torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(WarptuneError, match="the original weights were dropped"):
        fast.train()(x)


def test_one_record_and_one_packed_copy_serve_a_range_of_sizes():
    from warptune.torch._binding import by_handle

    layer = matmul(span(1, 8), 24, 16, bias=True, constants=["b", "bias"], pack_once=True)
    with closing(Database()) as database:
        file_record(database, layer)
    model, before = nn.Linear(16, 24), set(by_handle)
    fast = torch.compile(lambda x: model(x.flatten(0, 1)), backend="warptune", dynamic=True)
    for rows, is_tuned in ((2, True), (5, False), (3, True)):
        x = torch.randn(2, rows, 16)
        assert_agrees(fast, lambda x: model(x.flatten(0, 1)), x)
        assert runs_ours(fast, x) == is_tuned
    assert len(set(by_handle) - before) == 1


def test_a_head_that_sees_one_token_is_tuned_for_few_rows(monkeypatch):
    from warptune.torch._optimize import _tune_missing

    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, -1])

    model, jobs = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 10), Head(10, 9)), []
    monkeypatch.setattr("warptune.torch._records.tune", lambda counts, *_: jobs.append(counts))
    _tune_missing(model.eval(), lambda m: m(torch.ones(1, 20, dtype=int)), 20, 1)
    assert [{each.n: each.m.max for each in job} for job in jobs] == [{10: 512, 9: 4}]


def test_only_layers_that_fit_in_the_spare_memory_may_use_winograd():
    from warptune.torch._needs import Need, within_memory

    small, large = (conv(side, c, c, "float32", padding=1) for side, c in ((56, 64), (7, 512)))
    product = matmul(49, 2048, 2048, constants=["b"])
    compact = {
        each: each.model_copy(update={"pack_once": True}) for each in (large, product, small)
    }
    counts = Counter({Need(each, each, compact[each]): 3 for each in compact})
    held = {need.tuned: count for need, count in within_memory(counts, "cpu").items()}
    assert held == {
        small: 3,
        product: 3,
        conv(7, 512, 512, "float32", padding=1, pack_once=True): 3,
    }


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(InputError, match=r"model: must be a torch\.nn\.Module"):
        wt.optimize(torch.relu, torch.ones(1))
    with pytest.raises(InputError, match="time_limit_s: must be a number"):
        wt.optimize(mlp(), torch.ones(4, 16), -1)
    with pytest.raises(InputError, match="model: must be one that"):
        wt.explain(mlp())


@pytest.mark.slow
def test_a_language_model_generates_with_one_packed_copy_of_each_layer():
    transformers = pytest.importorskip("transformers")
    from warptune.torch._binding import by_handle

    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=48)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(48, (1, 5))
    layer = matmul(span(1, 8), 48, 16, bias=True, constants=["b", "bias"], pack_once=True)
    with closing(Database()) as database:
        file_record(database, layer)
    before, fast = set(by_handle), wt.optimize(model, {"input_ids": prompt}, time_limit_s=0)
    assert fast.config is model.config
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    ours, theirs = (m.generate(prompt, output_logits=True, **options) for m in (fast, model))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-5)
    report = wt.explain(fast)
    for rows in (5, 1):
        assert f"warptune  transformer.h.0.attn.c_attn: gemv 1x{rows}x48x16" in report
    assert len(set(by_handle) - before) == 1


@pytest.mark.gpu
def test_on_a_gpu_it_replays_in_a_cuda_graph():
    model, x = mlp().cuda(), torch.randn(4, 16, device="cuda")
    fast, graph = wt.optimize(model, x, time_limit_s=5), torch.cuda.CUDAGraph()
    assert "warptune runs 2 of 2" in wt.explain(fast)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, model(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("device_kind", "is_held"), [("cpu", True), ("cuda", False)])
def test_a_strided_layer_is_held_to_pack_once_only_where_it_could_grow(device_kind, is_held):
    from warptune.torch._needs import Need, within_memory

    layer = conv(14, 64, 64, "float32", stride=2, padding=1)
    need = Need(layer, layer, layer.model_copy(update={"pack_once": True}))
    (kept,) = within_memory(Counter([need]), device_kind)
    assert kept.tuned.pack_once is is_held
