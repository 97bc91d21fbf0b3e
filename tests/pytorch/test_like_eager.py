"""An optimized model gives what the original gives, whatever is done to the two."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")
nn = torch.nn

from tests.pytorch import running  # noqa: E402
from tests.pytorch.running import (  # noqa: E402
    OURS,
    Model,
    assert_agrees,
    assert_ours_agrees,
    optimized,
    runs_ours,
)
from warptune.torch import _backend, _binding  # noqa: E402
from warptune.torch._watching import versions_of  # noqa: E402

pytestmark = running.NO_FALLING_BACK


@pytest.fixture(autouse=True)
def defaults(request):
    torch.manual_seed(0)
    with running.default_kernels(inductor="with_inductor" in request.fixturenames):
        yield


@pytest.fixture
def with_inductor():
    """The other tests run the rewritten graph as it is, which is quicker."""


@pytest.fixture
def x():
    return torch.randn(8, 16)


def linear():
    return nn.Sequential(nn.Linear(16, 16)).eval()


def test_statistics_moved_by_a_training_call_are_seen(x):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    fast = optimized(model, x)
    assert fast.train().training and model.training
    assert not runs_ours(fast, x * 9 + 4)
    assert_ours_agrees(fast.eval(), model, x)


def test_attributes_are_shared_whenever_they_are_set(x):
    def formula(m, x):
        m.last = m.linear(x) / m.temperature
        return m.last

    model = Model(formula, linear=nn.Linear(16, 16), temperature=2.0)
    fast = optimized(model, x)
    assert runs_ours(fast, x)
    fast.temperature = 4
    assert fast(x) is fast.last
    torch.testing.assert_close(fast.last, model.linear(x) / 4)
    wt.prepare(fast, x, time_limit_s=0)
    assert_ours_agrees(fast, lambda x: model.linear(x) / 4, x)
    assert fast(x) is fast.last


@pytest.mark.parametrize("path", ["", "0"], ids=["root", "submodule"])
def test_a_hook_that_is_added_later_runs(path, x):
    model = linear()
    fast, before = optimized(model, x), model(x)
    with fast.get_submodule(path).register_forward_hook(lambda _, __, result: result + 1):
        assert_agrees(fast, lambda x: before + 1, x)
        wt.prepare(fast, x, time_limit_s=0)
        assert_ours_agrees(fast, lambda x: before + 1, x)
    assert_ours_agrees(fast, lambda x: before, x)


def test_a_hook_on_all_modules_runs(x):
    model = linear()
    fast, before = optimized(model, x), model(x)
    with nn.modules.module.register_module_forward_hook(lambda _, __, result: result + 1):
        assert_agrees(fast, lambda x: before + 2, x)
    assert_ours_agrees(fast, lambda x: before, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_on_the_root(norm, x):
    model = norm(nn.Linear(16, 16))
    fast = optimized(model, x)
    for change in (0, 1):
        list(model.parameters())[-1].data[-1] += change
        assert_ours_agrees(fast, model, x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_results_have_eagers_strides(with_inductor, layout):
    def formula(m, image):
        y = m.conv(image)
        return *y.chunk(2, 1), y.mT, m.q(image), m.k(image)[1]

    parts = {"conv": nn.Conv2d(4, 8, 3), "q": nn.Linear(6, 4), "k": nn.Linear(6, 4)}
    model, image = Model(formula, **parts), torch.randn(2, 4, 6, 6).to(memory_format=layout)
    fast = optimized(model, image)
    assert_ours_agrees(fast, model, image)
    assert [each.stride() for each in fast(image)] == [each.stride() for each in model(image)]
    first, _, whole, *_ = fast(image)
    assert not first.zero_().any() and not whole[:, :4].any()  # they are still views of one tensor


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_and_copies_get_the_original_model(x):
    model = linear()
    fast, other = optimized(model, x), torch.randn(8, 16)
    torch.save(fast, saved := io.BytesIO())
    others = [
        torch.export.export(fast, (x,)).module(),
        torch.compile(fast, backend="eager"),
        torch.jit.trace(fast, x),
        torch.vmap(fast),
        copy.deepcopy(fast),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ]
    for each in others:
        assert_agrees(each, model, other)
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(m(x).sum(), model[0].weight) for m in (fast, model))
    assert torch.equal(ours[0], theirs[0])
    assert_ours_agrees(fast, model, other)
    assert_agrees(torch.export.export(fast, (x,), strict=True).module(), model, other)


def test_it_serves_inference_mode_and_other_threads(x):
    model = linear()
    fast = optimized(model, x)

    def serve():
        with torch.inference_mode():
            for each in (x, x + 1):
                assert_ours_agrees(fast, model, each)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(serve).result()
    assert "not prepared" not in wt.explain(fast)


def test_a_call_that_was_not_prepared_compiles_nothing_and_is_counted(x):
    model = linear()
    fast = optimized(model, x)
    with running.python_calls() as names:
        assert torch.equal(fast(x[:3]), model(x[:3]))
    assert "_compile" not in names
    assert "ran in eager mode: 1 of Sequential" in wt.explain(fast)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.ones(8, 3))
    wt.prepare(fast, x[:3], time_limit_s=0)
    for each in (x, x[:3]):
        assert_ours_agrees(fast, model, each)


def test_audio_of_another_length_runs_on_our_kernels(with_inductor):
    layers = nn.Conv1d(2, 8, 4, stride=2), nn.GELU(), nn.Conv1d(8, 8, 3, padding=2, dilation=2)
    model = nn.Sequential(*layers)
    fast = optimized(model, torch.randn(1, 2, 20))
    for length in (20, 9, 101):
        assert_ours_agrees(fast, model, torch.randn(1, 2, length))


@pytest.mark.parametrize(
    ("other", "sides_vary"), [((3, 4, 6, 7), False), ((3, 4, 4, 5), True)], ids=str
)
def test_an_images_sides_vary_if_the_examples_differ_in_them(other, sides_vary):
    def formula(m, image):
        return m.strided((m.norm(m.conv(image)) + image).relu())

    parts = {"conv": nn.Conv2d(4, 4, 3, padding=1), "strided": nn.Conv2d(4, 6, (1, 2), (2, 1))}
    model = Model(formula, norm=nn.BatchNorm2d(4), **parts)
    fast = optimized(model, torch.randn(2, 4, 6, 7), more_examples=[torch.randn(other)])
    assert_ours_agrees(fast, model, torch.randn(4, *other[1:]))
    assert runs_ours(fast, torch.randn(2, 4, 5, 5)) == sides_vary
    assert ("conv2d" in wt.explain(fast)) != sides_vary


def test_frozen_weights_multiply_a_strided_batch_on_our_kernel():
    model, rows = linear().requires_grad_(False), torch.randn(2, 5, 16)[:, -2:]
    fast = optimized(model, rows)
    assert_agrees(fast, model, rows)
    assert "warptune runs 1 of 1" in wt.explain(fast)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_model_that_is_let_go_is_freed_with_its_packed_weights(x, quantize):
    model = linear()
    fast = optimized(model, x, quantize=quantize)
    (packed,) = versions_of([model[0].weight])[0].packed.values()
    references = list(map(weakref.ref, (model, model[0].weight, packed)))
    del model, fast, packed
    for _ in range(2):
        gc.collect()
    assert [each() for each in references] == [None] * 3


def test_a_model_with_a_graph_break_runs_on_our_kernels(x):
    def formula(m, x):
        y = m.first(x)
        return m.second(y) if y.abs().sum() > 0 else y

    model = Model(formula, first=nn.Linear(16, 16), second=nn.Linear(16, 16))
    first, second = optimized(model, x), optimized(model, x)
    unused = wt.explain(second)
    assert_ours_agrees(first, model, x)
    assert wt.explain(second) == unused  # each has its own graphs


def test_a_wrong_result_on_the_example_brings_back_the_original(x, monkeypatch):
    stored = _binding.LayerKernel._stored

    def one_wrong(self, constants, device):
        weight, bias = stored(self, constants, device)
        return [weight, bias + (torch.arange(16) == 3)]

    monkeypatch.setattr(_binding.LayerKernel, "_stored", one_wrong)
    model = linear()
    with pytest.warns(UserWarning, match="on an example, 8 of a result's 128 elements differed"):
        fast = optimized(model, x)
    assert torch.equal(fast(x), model(x))
    assert "Using the original model: on an example" in wt.explain(fast)


def test_a_model_that_differs_from_itself_is_not_taken_for_wrong(x):
    model = Model(lambda m, x: m.linear(x) + torch.randn(8, 16), linear=nn.Linear(16, 16))
    assert runs_ours(optimized(model, x), x)


@pytest.mark.parametrize(
    ("module", "name"),
    [(_backend, "find_layers"), (_backend, "compile_with_inductor"), (_binding, "compute")],
)
def test_after_any_failure_of_ours_pytorch_runs(module, name, x, monkeypatch):
    monkeypatch.setattr(module, name, lambda *_, **__: [][0])
    model = linear()
    with pytest.warns(UserWarning, match="runs on PyTorch's kernels, after IndexError"):
        fast = optimized(model, x)
    assert_agrees(fast, model, x)
    assert "PyTorch runs all of it, after IndexError" in wt.explain(fast)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="after IndexError"):
        assert_agrees(torch.compile(lambda x: model(x), backend="warptune", options=OURS), model, x)
