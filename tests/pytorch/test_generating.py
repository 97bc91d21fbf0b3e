"""Hugging Face models, called as their users call them."""

import inspect
import re

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
wt = pytest.importorskip("warptune.torch")

from tests.pytorch import running  # noqa: E402
from tests.pytorch.running import assert_generates_alike, optimized, runs_ours  # noqa: E402
from warptune.torch import _choosing  # noqa: E402

pytestmark = running.NO_FALLING_BACK

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "on", "the", "mat"]


@pytest.fixture(scope="module", autouse=True)
def defaults():
    torch.manual_seed(0)
    with running.default_kernels(inductor=False):
        yield


def assert_all_was_prepared(fast):
    report = wt.explain(fast)
    assert "not prepared" not in report, report
    assert all(ours != "0" for ours in re.findall(r"warptune runs (\d+)", report)), report


@pytest.fixture(scope="module")
def llama():
    model = running.tiny_llama()
    return optimized(model, {"input_ids": torch.randint(3, 64, (1, 5)), "logits_to_keep": 1}), model


@pytest.mark.parametrize(
    ("batch", "length", "padding"), [(1, 2, 0), (1, 70, 0), (3, 9, 0), (4, 7, 3)]
)
def test_generate_is_prepared_for_any_length_and_padded_batches(llama, batch, length, padding):
    fast, model = llama
    prompt, mask = torch.randint(3, 64, (batch, length)), torch.ones(batch, length, dtype=int)
    mask[0, :padding] = 0
    assert_generates_alike(fast, model, prompt, attention_mask=mask)
    assert runs_ours(lambda: fast.generate(prompt, attention_mask=mask, max_new_tokens=2))
    assert_all_was_prepared(fast)


def test_it_is_still_the_model(llama):
    fast, model = llama
    assert isinstance(fast, type(model)) and fast.config is model.config
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert not runs_ours(model, torch.ones(1, 5, dtype=int))


def test_identical_blocks_share_their_graphs_and_packed_weights(capfd):
    prompt = torch.randint(3, 64, (1, 5))
    fast = optimized(running.tiny_llama(6), lambda m: m.generate(prompt, max_new_tokens=2))
    report = wt.explain(fast)
    assert capfd.readouterr().err.count("compiling model.layers.*") == 6
    assert report.count("model.layers.*, 6 calls") == 2  # the single prompt, and its decoding step
    assert report.count("model.layers.*") == 2
    assert float(re.search(r"([\d.]+)x their parameters", report)[1]) < 1.5


def test_one_graph_holds_all_of_the_blocks(monkeypatch):
    monkeypatch.setattr("warptune.torch._preparing.expected_calls", lambda *_: [])  # to be quick
    model, prompt = running.tiny_llama(2), torch.randint(3, 64, (1, 5))
    fast = optimized(model, lambda m: m.generate(prompt, max_new_tokens=3), one_graph=True)
    assert_generates_alike(fast, model, prompt[:, :4])
    assert "LlamaForCausalLM, 5 calls: warptune runs 9 of" in wt.explain(fast)
    assert_all_was_prepared(fast)


def test_an_encoder_and_a_decoder_both_run_on_our_kernels():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    prompt = torch.randint(3, 32, (1, 6))
    fast = optimized(model, lambda m: m.generate(prompt, max_new_tokens=3))
    assert_generates_alike(fast, model, prompt[:, :4])
    assert runs_ours(lambda: fast.generate(prompt[:, :4], max_new_tokens=3))
    assert "encoder.block.*" in wt.explain(fast)
    assert_all_was_prepared(fast)


@pytest.fixture(scope="module")
def bert_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(
        folder
    )
    config = transformers.BertConfig(num_hidden_layers=2, **SMALL)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return str(folder)


def test_the_recipe_for_a_pipeline(bert_folder):
    classify = transformers.pipeline("text-classification", bert_folder, device="cpu")
    texts = ["a cat sat on the mat", "the cat", "a mat on a cat"]
    expected = [each["score"] for each in classify(texts)]
    classify.model = optimized(classify.model, classify.tokenizer("a cat sat", return_tensors="pt"))
    for batch_size in (1, 3):
        scores = [each["score"] for each in classify(texts, batch_size=batch_size)]
        assert scores == pytest.approx(expected, abs=1e-5)
    assert_all_was_prepared(classify.model)
    assert "2 x bert.encoder.layer.*.output.dense" in wt.explain(classify.model)


def test_the_recipe_for_sentence_transformers(bert_folder):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    model = sentence_transformers.SentenceTransformer(bert_folder, device="cpu")
    fast = optimized(model, lambda m: m.encode(["a cat sat", "the mat"]))
    for texts in (["a cat sat on the mat", "the cat", "a"], ["a cat on a mat"]):
        assert fast.encode(texts) == pytest.approx(model.encode(texts), abs=1e-5)
        assert runs_ours(fast.encode, texts)
    assert_all_was_prepared(fast)


def test_a_second_process_does_not_tune_what_only_a_guessed_call_needs(monkeypatch):
    class TwoPaths(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(32, 16)
            self.single, self.batched = torch.nn.Linear(16, 16), torch.nn.Linear(16, 24)

        def forward(self, input_ids):
            return (self.single if len(input_ids) == 1 else self.batched)(self.embed(input_ids))

    def fetch_only_single(chooser, layers):
        fetch(chooser, [each for each in layers if _choosing.workload_of(each, 1).n == 16])

    fetch, tuned = _choosing.Chooser.fetch, []
    monkeypatch.setattr(_choosing.Chooser, "fetch", fetch_only_single)
    monkeypatch.setattr("warptune.torch._records.tune", lambda counts, *_: tuned.extend(counts))
    example = {"input_ids": torch.ones(1, 5, dtype=int)}
    fast = wt.optimize(TwoPaths().eval(), example, 60, options=running.OURS)
    assert tuned == []
    fast(input_ids=torch.ones(3, 5, dtype=int))
    assert "it has no record" in wt.explain(fast)
