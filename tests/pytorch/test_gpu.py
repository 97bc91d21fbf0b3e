"""PyTorch models on a real GPU. Kernels have their default schedules, unless a test tunes."""

import pytest

import warptune
from tests.making import bundle_of, gemv
from tests.workers.harness import target_of

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")
nn = torch.nn

from tests.pytorch import running  # noqa: E402
from tests.pytorch.changes import CHANGES  # noqa: E402
from tests.pytorch.running import OURS, Block, Model, assert_agrees, optimized  # noqa: E402
from warptune.torch._watching import versions_of  # noqa: E402

pytestmark = [pytest.mark.gpu, running.NO_FALLING_BACK]

HALF, TF32 = 5e-2, 2e-2
WRAPPERS = pytest.mark.parametrize("in_cpp", [True, False], ids=["cpp", "python"])


@pytest.fixture
def defaults():
    torch.manual_seed(0)
    with running.default_kernels(target_of("cuda").arch):
        yield


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 64)).eval().cuda()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def assert_all_ours(fast, count):
    report = wt.explain(fast)
    assert f"warptune runs {count} of {count}" in report, report
    assert "not prepared" not in report, report


@WRAPPERS
def test_kernels_are_launched_on_the_current_stream_with_no_dispatcher(defaults, in_cpp):
    model, image = Block(64).cuda().half(), randn(2, 64, 16, 16, dtype=torch.half)
    fast = optimized(model, image, options={} if in_cpp else {"cpp_wrapper": False})
    running.assert_ours_agrees(fast, model, image, tolerance=HALF)
    with running.python_calls() as names:
        fast(image)
    assert names.count("run_layer") == (0 if in_cpp else 3)
    assert "_layer" not in names
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read too early
        assert_agrees(fast, model, image * 2, tolerance=HALF)
    assert_all_ours(fast, 3)


@pytest.mark.parametrize("through", ["optimize", "compile"])
def test_reduce_overhead_replays_the_whole_model_as_one_graph(defaults, through):
    model = Model(lambda m, x: m.block(x.sin()).softmax(-1), block=Block(64)).eval().cuda().half()
    images = [randn(2, 64, 16, 16, dtype=torch.half) for _ in range(3)]
    if through == "optimize":
        fast = optimized(model, images[0], mode="reduce-overhead")
        assert_all_ours(fast, 3)
    else:
        fast = torch.compile(model, backend="warptune", options={"triton.cudagraphs": True} | OURS)
    results = [fast(each) for each in images]  # a later replay must not overwrite an earlier result
    for image, result in zip(images, results, strict=True):
        torch.testing.assert_close(result, model(image), rtol=HALF, atol=1e-3)
    with running.python_calls() as names:
        fast(images[0])
    assert (names.count("replay"), names.count("run_layer")) == (1, 0)
    model.block.up.weight.data[-1] += 1
    for image in images:
        assert_agrees(fast, model, image, tolerance=HALF)


def test_a_graph_that_a_caller_captures_follows_the_weights(defaults):
    model, x, graph = mlp(), randn(4, 64), torch.cuda.CUDAGraph()
    fast = optimized(model, x)
    with torch.cuda.graph(graph):
        result = fast(x)
    model[2].weight[-1] += 1
    graph.replay()
    torch.testing.assert_close(result, model(x), rtol=1e-3, atol=1e-4)
    running.assert_ours_agrees(fast, model, x)


def test_a_caller_captures_our_kernels_if_no_raw_writes_are_assumed(defaults):
    model, x, graph = mlp(), randn(4, 64), torch.cuda.CUDAGraph()
    with running.no_raw_writes():
        fast = optimized(model, x)
        with torch.cuda.graph(graph), running.python_calls() as names:
            result = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, model(x), rtol=1e-3, atol=1e-4)
    assert "_run_original" not in names
    assert_all_ours(fast, 2)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_write_by_a_replayed_graph_is_seen(defaults, mode):
    model, x, step = mlp(), randn(4, 64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(step):
        model[2].weight[-1].add_(1)
    fast = optimized(model, x, mode=mode)
    for _ in range(3):
        before = fast(x)
        step.replay()
        assert not torch.equal(model(x), before)
        running.assert_ours_agrees(fast, model, x)


def test_a_gpus_write_to_pinned_weights_is_seen():
    weight = torch.zeros(256, 256).pin_memory()
    before = versions_of([weight])
    weight[100].copy_(randn(256), non_blocking=True)
    torch.cuda.synchronize()
    assert versions_of([weight]) != before


def test_tf32_follows_pytorchs_switches(defaults, monkeypatch):
    parts = {"conv": nn.Conv2d(64, 64, 3, padding=1), "linear": nn.Linear(64, 64)}
    model = Model(lambda m, x: m.linear(m.conv(x).flatten(2).mT), **parts).cuda()
    image = randn(4, 64, 16, 16)

    def rounded(fast):
        lines = wt.explain(fast).splitlines()
        return {line.split()[1].rstrip(":") for line in lines if "tf32" in line}

    fast = optimized(model, image)
    assert rounded(fast) == {"conv"}, wt.explain(fast)
    running.assert_ours_agrees(fast, model, image, tolerance=TF32)
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    assert_agrees(fast, model, image)
    exact = optimized(model, image)
    assert rounded(exact) == set(), wt.explain(exact)
    running.assert_ours_agrees(exact, model, image, tolerance=2e-4)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert rounded(optimized(model, image)) == {"linear"}


@WRAPPERS
def test_misaligned_tensors_work_in_a_model(defaults, in_cpp):
    model = Model(lambda m, x: m.mlp(x[1:]), mlp=mlp(10))
    x, options = randn(5, 10), {} if in_cpp else {"cpp_wrapper": False}
    fast = optimized(model, x, options=options)
    for each in (x, randn(6, 10)[1:]):
        running.assert_ours_agrees(fast, model, each)


def test_single_layers_take_misaligned_tensors_and_see_changed_weights(tmp_path):
    model, x = nn.Sequential(nn.Linear(10, 8)).cuda(), randn(5, 10)[1:]
    (workload,) = wt.layer_workloads(model, x)
    (tmp_path / "layer.wtk").write_bytes(bundle_of(workload, target_of("cuda").arch).to_bytes())
    assert list(wt.swap_layers(model, tmp_path, x).swapped) == ["0"]
    layer = model[0]
    with torch.no_grad():
        for change in (0, 1):
            layer.weight.data[-1] += change
            running.assert_ours_agrees(model, lambda x: x @ layer.weight.T + layer.bias, x)
        op = wt.as_op(warptune.load(tmp_path / "layer.wtk").bind(b=layer.weight, bias=layer.bias))
        assert_agrees(op, model, x)


def test_bind_takes_a_snapshot_of_a_device_tensor():
    bundle = bundle_of(gemv(4, 64, 64, "float32"), target_of("cuda").arch)
    x, weight = randn(4, 64), randn(64, 64)
    kernel, expected = warptune.load(bundle.to_bytes()).bind(b=weight), x @ weight.T
    weight.zero_()
    torch.testing.assert_close(kernel(a=x), expected, rtol=1e-4, atol=1e-4)


def test_every_write_to_the_weights_is_seen(defaults):
    model, x = mlp(), randn(4, 64)
    fast = optimized(model, x)
    for name in CHANGES.keys() - {"numpy"}:
        before = model(x)
        CHANGES[name](model[2])
        assert not torch.equal(model(x), before), name
        running.assert_ours_agrees(fast, model, x)
        with running.python_calls() as names:
            fast(x)
        assert "bind" not in names, name


def test_statistics_moved_by_a_training_call_are_seen(defaults):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)).cuda()
    image = randn(2, 8, 8, 8)
    fast = optimized(model, image)
    fast.train()(image * 9 + 4)
    running.assert_ours_agrees(fast.eval(), model, image, tolerance=TF32)


def test_rows_beyond_the_range_run_in_parts(defaults):
    model = mlp(10)
    fast = optimized(model, randn(4, 10), more_examples=[randn(6, 10)])
    running.assert_ours_agrees(fast, model, randn(37, 10))


def test_a_language_model_generates(defaults):
    model = running.tiny_llama().cuda()
    prompt = torch.randint(3, 64, (1, 9), device="cuda")
    fast = optimized(model, lambda m: m.generate(prompt, max_new_tokens=3))
    running.assert_generates_alike(fast, model, prompt[:, :7])
    assert "not prepared" not in wt.explain(fast), wt.explain(fast)


@pytest.mark.filterwarnings("ignore:Using the original model. it took")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_tuned_model_times_what_will_run(mode):
    layers = nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)
    model, x = nn.Sequential(*layers).eval().cuda().bfloat16(), randn(8, 1024, dtype=torch.bfloat16)
    fast = wt.optimize(model, x, time_limit_s=10, mode=mode)
    report = wt.explain(fast)
    print(report)
    with torch.no_grad():
        assert_agrees(fast, model, x, tolerance=0.2)
    assert "no record" not in report
    assert "PyTorch runs all of it" not in report
    assert "The example: " in report
