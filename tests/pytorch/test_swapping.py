import copy
import io

import pytest

import warptune
from tests.making import assert_close, bundle_of, gemv, matmul, problem, span
from warptune import InputError, Kernel

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")
nn = torch.nn

from tests.pytorch.changes import CHANGES, RAW_WRITERS  # noqa: E402
from warptune.torch import _tuned_modules  # noqa: E402


def model_and_image():
    torch.manual_seed(0)
    convolutions = (
        nn.Conv2d(3, 8, 3, padding="same"),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, 3, groups=2),
    )
    model = nn.Sequential(
        *convolutions, nn.Conv2d(8, 4, 1, stride=2, bias=False), nn.Flatten(), nn.Linear(36, 5)
    )
    return model.eval(), torch.randn(2, 3, 8, 8)


def fill(folder, workloads):
    for each in workloads:
        (folder / f"{each.key}.wtk").write_bytes(bundle_of(each).to_bytes())


def test_a_kernel_takes_and_gives_torch_tensors():
    workload = matmul(4, 5, 6, "bfloat16")
    inputs, expected = problem(workload)
    tensors = {
        name: torch.from_numpy(each.astype("float32")).bfloat16() for name, each in inputs.items()
    }
    kernel = warptune.load(bundle_of(workload).to_bytes())
    assert_close(kernel(**tensors).float(), expected, workload)
    with pytest.raises(InputError, match="b: is not contiguous"):
        kernel(a=tensors["a"], b=tensors["b"].mT.contiguous().mT)


@pytest.mark.slow
def test_an_op_works_under_torch_compile_at_several_sizes():
    weight = torch.randn(8, 16)
    op = wt.as_op(
        warptune.load(bundle_of(gemv(span(2, 4), 8, 16, "float32")).to_bytes()).bind(b=weight)
    )
    compiled = torch.compile(lambda x: op(x * 2).relu(), fullgraph=True, dynamic=True)
    for rows in (2, 3):
        x = torch.randn(rows, 16)
        torch.testing.assert_close(compiled(x), (2 * x @ weight.T).relu(), rtol=1e-4, atol=1e-4)


def test_swapping_reports_what_it_did_and_keeps_the_outputs(tmp_path):
    model, image = model_and_image()
    expected, (first, strided, last) = model(image), wt.layer_workloads(model, image)
    planar = warptune.parse_workload({**strided.to_json(), "layout": "nchw"})
    fill(tmp_path, [first, planar, last.with_sizes({"m": warptune.workloads.Range(min=1, max=2)})])
    keys, report = list(model.state_dict()), wt.swap_layers(model, tmp_path, image)
    assert (list(report.swapped), report.left) == (["0", "3", "5"], {"2": "it is grouped"})
    assert list(model.state_dict()) == keys
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.no_grad():
            torch.testing.assert_close(run(image), expected, rtol=1e-4, atol=1e-5)
    model.load_state_dict(
        {name: torch.zeros_like(each) for name, each in model.state_dict().items()}
    )
    with torch.no_grad():
        assert not model(image).any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_swapped_convolution_keeps_eagers_strides(tmp_path, layout, kernel_calls):
    model, image = (
        nn.Sequential(nn.Conv2d(3, 8, 3)),
        torch.randn(2, 3, 6, 6).to(memory_format=layout),
    )
    fill(tmp_path, wt.layer_workloads(model, image))
    with torch.no_grad():
        expected = model(image)
        wt.swap_layers(model, tmp_path, image)
        torch.testing.assert_close(model(image), expected, rtol=1e-4, atol=1e-5, check_stride=True)
    assert kernel_calls


def test_strict_raises_on_a_miss_and_swaps_nothing(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    fill(tmp_path, wt.layer_workloads(model, torch.ones(1, 4))[:1])
    with pytest.raises(wt.MissingKernelError, match="1: nothing is tuned for gemv 1x1x3x4"):
        wt.swap_layers(model, tmp_path, torch.ones(1, 4), strict=True)
    assert type(model[0]) is nn.Linear
    assert model.training


def test_a_backward_pass_is_an_error_and_not_a_wrong_gradient():
    op = wt.as_op(warptune.load(bundle_of(matmul(2, 2, 2)).to_bytes()))
    with pytest.raises(RuntimeError, match="autograd"):
        op(torch.ones(2, 2, requires_grad=True), b=torch.ones(2, 2)).sum().backward()


@pytest.fixture
def kernel_calls(monkeypatch):
    """The kernels that have been called, which still run."""
    calls, call = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda k, **given: calls.append(k) or call(k, **given))
    return calls


@pytest.fixture
def swapped(tmp_path):
    """A model of one layer, swapped at four rows, with gradients off."""
    model = nn.Sequential(nn.Linear(8, 6))
    fill(tmp_path, wt.layer_workloads(model, torch.ones(4, 8)))
    wt.swap_layers(model, tmp_path, torch.ones(4, 8))
    with torch.no_grad():
        yield model


def assert_linear(run, layer, rows=4):
    x = torch.randn(rows, 8)
    expected = nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(run(x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_weights_is_seen(swapped, kernel_calls, change):
    torch.compiler.reset()
    runs = (swapped, torch.compile(swapped, fullgraph=True, backend="aot_eager"))
    for run in runs:
        assert_linear(run, swapped[0])
    CHANGES[change](swapped[0])
    for run in runs:
        assert_linear(run, swapped[0])
    assert len(kernel_calls) == 4


@pytest.mark.parametrize("writer", RAW_WRITERS)
def test_a_write_through_an_earlier_address_is_seen(swapped, kernel_calls, writer):
    write = RAW_WRITERS[writer](swapped[0].weight)
    for value in (3, 4):
        assert_linear(swapped, swapped[0])
        write(29, value)
        assert_linear(swapped, swapped[0])
    assert len(kernel_calls) == 4


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_pytorch_runs_a_call_whose_weights_change_while_they_are_packed(
    tmp_path, monkeypatch, kernel_calls, layout
):
    layers = nn.Conv2d(3, 4, 3, stride=2, padding=(1, 2), dilation=2), nn.Linear(4, 2, bias=False)
    model, image = nn.Sequential(*layers), torch.randn(2, 3, 8, 8)
    original, (convolution, product) = copy.deepcopy(model), wt.layer_workloads(model, image)
    fill(tmp_path, [warptune.parse_workload({**convolution.to_json(), "layout": layout}), product])
    assert len(wt.swap_layers(model, tmp_path, image).swapped) == 2
    snapshot = _tuned_modules.snapshot
    monkeypatch.setattr(_tuned_modules, "snapshot", lambda x, version: snapshot(x.neg_(), version))
    with torch.no_grad():
        result = model(image)
        original.load_state_dict(model.state_dict())
        torch.testing.assert_close(result, original(image), check_stride=True)
    assert not kernel_calls


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_model_is_right_on_other_inputs(swapped):
    assert_linear(torch.jit.trace(swapped, torch.ones(4, 8)), swapped[0])


@pytest.mark.parametrize("rows", [0, 5])
def test_other_sizes_run_the_original_layer(swapped, rows):
    assert_linear(swapped, swapped[0], rows)


def test_strict_raises_at_another_size(tmp_path):
    model = nn.Sequential(nn.Linear(8, 6))
    fill(tmp_path, wt.layer_workloads(model, torch.ones(4, 8)))
    wt.swap_layers(model, tmp_path, torch.ones(4, 8), strict=True)
    with pytest.raises(InputError, match="x: must have the shape"):
        model(torch.ones(5, 8))
    assert model(torch.ones(0, 8)).shape == (0, 6)


def test_a_swapped_layer_is_still_a_linear(swapped, kernel_calls):
    assert (swapped[0].in_features, isinstance(swapped[0], nn.Linear)) == (8, True)
    torch.save(swapped, saved := io.BytesIO())
    assert_linear(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), swapped[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert swapped(torch.ones(4, 8)).dtype == torch.bfloat16
    with torch.enable_grad():
        swapped(torch.ones(4, 8)).sum().backward()
    assert (swapped[0].weight.grad == 4).all()
    assert not kernel_calls
    assert_linear(copy.deepcopy(swapped), swapped[0])
    assert len(kernel_calls) == 1


def test_a_range_answers_where_the_fixed_size_does_not(tmp_path, kernel_calls):
    model = nn.Sequential(nn.Linear(8, 6))
    fixed, ranged = (gemv(m, 6, 8, "float32", bias=True) for m in (4, span(5, 8)))
    fill(tmp_path, [fixed, ranged])
    wt.swap_layers(model, tmp_path, input=torch.ones(4, 8), strict=True)  # as a tokenizer's output
    with torch.no_grad():
        assert_linear(model, model[0], 4)
        assert_linear(model, model[0], 7)
    assert [each.workload for each in kernel_calls] == [fixed, ranged]


def test_layers_that_a_swap_would_change_or_miss_are_reported(tmp_path):
    wrapped = nn.Linear(8, 8)
    wrapped.forward = lambda x: 2 * nn.Linear.forward(wrapped, x)
    model = nn.Sequential(wrapped, nn.Conv1d(4, 4, 1))
    fill(tmp_path, [gemv(4, 8, 8, "float32", bias=True)])
    report = wt.swap_layers(model, tmp_path, torch.ones(4, 8))
    assert model[0] is wrapped
    assert "its forward is wrapped" in report.left["0"]
    assert "it is a Conv1d" in report.left["1"]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pytorchs_fused_encoder_gets_a_true_report(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    example = {
        "src": torch.ones(2, 2, 8),
        "src_key_padding_mask": torch.tensor([[0, 0], [0, 1]]) > 0,
    }
    fill(tmp_path, [gemv(4, 8, 8, "float32", bias=True)])
    assert wt.layer_workloads(encoder, **example) == []
    report = wt.swap_layers(encoder, tmp_path, **example)
    assert not report.swapped
    assert "does not call it" in report.left["layers.0.linear1"]
