import pytest

import warptune
from tests.making import assert_close, bundle_of, gemv, matmul, problem, span
from warptune import InputError

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warptune.torch")
nn = torch.nn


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
    assert not model(image).any()
    with pytest.raises(InputError, match="x: must have the shape"):
        model(torch.randn(2, 3, 9, 9))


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
