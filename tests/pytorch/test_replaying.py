"""What surrounds a CUDA graph, on host tensors. test_gpu.py has the real capture."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("warptune.torch")

from warptune.torch import _cuda_graphs  # noqa: E402


@pytest.fixture
def replays(monkeypatch):
    """Like a graph, the stand-in reads the same inputs each time, and overwrites its results."""
    done = []

    def capture(call, device):
        with torch.inference_mode(False):
            results = call()

        def replay():
            done.append(call)
            for old, new in zip(results, call(), strict=True):
                old.copy_(new)

        return SimpleNamespace(replay=replay), results

    monkeypatch.setattr(_cuda_graphs, "capture", capture)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    return done


def scaled(x, weight):
    y = x * weight
    return [y, y[1:].T]


def test_each_call_has_its_own_inputs_and_results(replays):
    run, weight = _cuda_graphs.Replayed(scaled, {1}, torch.device("cpu")), torch.randn(3)
    inputs = [torch.randn(5, 1)[1:].expand(4, 3) for _ in range(3)]
    with torch.inference_mode():
        results = [run(each, weight) for each in inputs[:2]]
    results.append(run(inputs[2], weight))
    assert len(replays) == 2
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, scaled(x, weight), check_stride=True)
    assert not results[-1][0].zero_().any() and not results[-1][1].any()


def test_other_weights_or_sizes_are_not_replayed(replays):
    run, x = _cuda_graphs.Replayed(scaled, {1}, torch.device("cpu")), torch.randn(4, 3)
    first, second = torch.randn(3), torch.randn(3)
    for inputs in ((x, first), (x, first), (x, second), (x[:2], first)):
        torch.testing.assert_close(run(*inputs), scaled(*inputs))
    assert len(replays) == 1


def test_a_view_of_an_input_is_not_returned_from_a_graph(replays):
    run, x = _cuda_graphs.Replayed(lambda x: [x[1:]], set(), torch.device("cpu")), torch.ones(4)
    run(x)
    with pytest.warns(UserWarning, match="without a CUDA graph: it returns a view of an input"):
        assert run(x)[0].data_ptr() == x[1:].data_ptr()
