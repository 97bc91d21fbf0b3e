"""`optimize`, `explain` and the backend, through the tuner, the database and Inductor."""

import re
from collections import Counter
from contextlib import closing

import pytest

from tests.making import conv, matmul, span
from tests.service.filing import file_record
from warptune import InputError, WarptuneError
from warptune_service.store.database import Database

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")
nn = torch.nn

from tests.pytorch import running  # noqa: E402
from tests.pytorch.running import OURS, assert_agrees, assert_ours_agrees, runs_ours  # noqa: E402
from warptune.torch._survey import Request, within_memory  # noqa: E402
from warptune.torch._watching import versions_of  # noqa: E402

pytestmark = running.NO_FALLING_BACK


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("WARPTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setattr("warptune.torch._timing._PATIENCE_S", 0)
        yield


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).eval()


def set_times(monkeypatch, times, stalls=(None,)):
    """PyTorch's and ours. Real ones would make what is chosen depend on the machine's load."""
    stalls = list(stalls)
    monkeypatch.setattr("warptune.torch._timing.times_us", lambda calls, *_: times[: len(calls)])
    monkeypatch.setattr(
        "warptune.torch._timing.watch_for_stalls",
        lambda: lambda: stalls.pop(0) if len(stalls) > 1 else stalls[0],
    )


@pytest.fixture(scope="module")
def tuned():
    """Leaves records of `mlp` at four rows."""
    return wt.optimize(mlp(), torch.ones(4, 16), time_limit_s=1, options=OURS)


def test_a_model_runs_on_what_was_tuned_as_a_job_of_its_name(tuned):
    assert runs_ours(tuned, torch.ones(4, 16))
    with closing(Database()) as database, database.reading() as connection:
        assert ("Sequential",) in connection.exec_driver_sql("select name from jobs").all()


def test_stored_records_are_used_with_no_python_between_kernels(tuned, capfd, monkeypatch):
    set_times(monkeypatch, [2, 1])
    monkeypatch.setenv("WARPTUNE_FORMAT", "c")  # an option of the command, and none of ours
    model, x = mlp(), torch.randn(4, 16)
    fast = wt.optimize(model, (x,))
    progress = capfd.readouterr().err
    assert "warptune: Sequential: compiling" in progress
    assert "tuning" not in progress
    assert_ours_agrees(fast, model, x)
    assert not runs_ours(model, x)
    with running.python_calls() as names:
        fast(x)
    assert not {"run_layer", "multiply", "bind"} & set(names)
    report = wt.explain(fast)
    assert "warptune  0: gemv 1x4x32x16 nt float32 +bias +relu; ours is faster" in report
    assert re.search(r"Packed weights: 0.0 MB \([12]\.\d\dx their parameters\)", report)
    assert "The example: 0.002 ms before, 0.001 ms after" in report


def test_the_backend_serves_each_instance_and_sees_changed_weights(tuned):
    models, x = [mlp(), mlp()], torch.randn(4, 16)
    compiled = [torch.compile(each, backend="warptune", options=OURS) for each in models]
    for change in (0, 1):
        for fast, model in zip(compiled, models, strict=True):
            model[0].weight.data[-1] += change
            assert_ours_agrees(fast, model, x)


def test_inductor_gets_the_options(tuned):
    model, x = mlp(), torch.randn(4, 16)
    fast = torch.compile(model, backend="warptune", options=OURS | {"cpp_wrapper": False})
    assert_ours_agrees(fast, model, x)
    with running.python_calls() as names:
        fast(x)
    assert names.count("run_layer") == 2
    assert "_layer" not in names  # the operator, whose dispatch would cost more than a kernel


def test_a_layer_where_pytorch_is_faster_stays_pytorchs(tuned, monkeypatch):
    set_times(monkeypatch, [1, 2])
    with pytest.warns(UserWarning, match="Using the original model: it took 0.001 ms"):
        fast = wt.optimize(mlp(), torch.ones(4, 16))
    assert "Using the original model" in wt.explain(fast)
    assert not runs_ours(fast, torch.ones(4, 16))


def test_a_stall_does_not_drop_a_tuned_kernel(tuned, monkeypatch):
    set_times(monkeypatch, [1, 2], stalls=["its threads waited"])
    fast = wt.optimize(mlp(), torch.ones(4, 16))
    assert wt.explain(fast).count("the timing was disturbed: its threads waited") == 2
    assert runs_ours(fast, torch.ones(4, 16))


def test_a_disturbed_timing_is_taken_again(monkeypatch):
    from warptune.torch._timing import Timer

    set_times(monkeypatch, [1], stalls=["a stall", None])
    monkeypatch.setattr("warptune.torch._timing._PATIENCE_S", 60)
    assert Timer().time([list], torch.device("cpu")).disturbance is None


def test_dropped_originals_are_freed_and_never_silently_used(tuned):
    model, x = mlp(), torch.randn(4, 16)
    expected, fast = model(x), wt.optimize(model, x, drop_originals=True)
    assert {each.untyped_storage().nbytes() for each in model.parameters()} == {4}
    torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-5)
    for call in (lambda: fast(x[:3]), lambda: fast.train()(x)):
        with pytest.raises(WarptuneError, match="the original weights, which were dropped"):
            call()


def test_one_record_and_one_packed_copy_serve_a_range_of_sizes_and_beyond():
    layer = matmul(span(1, 8), 24, 16, bias=True, constants=["b", "bias"], pack_once=True)
    with closing(Database()) as database:
        file_record(database, layer)
    model = nn.Linear(16, 24).eval()
    examples = [torch.randn(rows, 16) for rows in (3, 1)]
    fast = wt.optimize(model, examples[0], more_examples=examples[1:], options=OURS)
    for rows in (1, 2, 8, 9, 61):
        assert_ours_agrees(fast, model, torch.randn(rows, 16))
    assert len(versions_of([model.weight])[0].packed) == 1
    assert_agrees(fast, model, many := torch.randn(65, 16))
    assert not runs_ours(fast, many)  # so many small parts would be slower than PyTorch


def test_a_head_that_sees_one_token_is_tuned_for_few_rows(monkeypatch):
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, -1])

    model, jobs = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 10), Head(10, 9)), []
    monkeypatch.setattr("warptune.torch._records.tune", lambda counts, *_: jobs.append(counts))
    monkeypatch.setattr(
        "warptune.torch._backend.compile_with_inductor", lambda graph, *_, **__: graph.forward
    )
    wt.optimize(model.eval(), torch.ones(1, 20, dtype=int), options=OURS)
    assert [{each.n: each.m.max for each in job} for job in jobs] == [{10: 512, 9: 4}]


def compactly(workload):
    return Request(workload, workload.model_copy(update={"pack_once": True}))


def test_only_layers_that_fit_in_the_spare_memory_may_use_winograd():
    small, large = (conv(side, c, c, "float32", padding=1) for side, c in ((56, 64), (7, 512)))
    product = matmul(49, 2048, 2048, constants=["b"])
    counts = Counter({compactly(each): 3 for each in (large, product, small)})
    assert within_memory(counts, "cpu") == {small: 3, product: 3, compactly(large).compact: 3}


@pytest.mark.parametrize(("device_kind", "is_held"), [("cpu", True), ("cuda", False)])
def test_a_strided_layer_is_held_to_pack_once_only_where_it_could_grow(device_kind, is_held):
    layer = conv(14, 64, 64, "float32", stride=2, padding=1)
    (kept,) = within_memory(Counter([compactly(layer)]), device_kind)
    assert kept.pack_once is is_held


def test_without_a_compiler_it_says_so_in_one_line(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model, x = mlp(), torch.randn(4, 16)
    with pytest.warns(UserWarning, match="no compiler"):
        fast = wt.optimize(model, x)
    assert torch.equal(fast(x), model(x))
    line = "Using the original model: there is no compiler named no-such-compiler."
    assert wt.explain(fast) == line


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": torch.relu}, r"model: must be a torch\.nn\.Module"),
        ({"time_limit_s": -1}, "time_limit_s: must be a number"),
        ({"more_examples": torch.ones(4, 16)}, "more_examples: must be a list"),
        ({"mode": "fast"}, "mode: must be one of default, "),
        ({"options": {"fast": True}}, "options: fast is not an option"),
    ],
)
def test_bad_arguments_are_refused_by_name(keywords, message):
    with pytest.raises(InputError, match=message):
        wt.optimize(**{"model": mlp(), "example": torch.ones(4, 16)} | keywords)


def test_only_an_optimized_model_is_explained_or_prepared():
    for call in (wt.explain, lambda model: wt.prepare(model, torch.ones(4, 16))):
        with pytest.raises(InputError, match="model: must be one that"):
            call(mlp())
