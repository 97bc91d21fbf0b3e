import json

import pytest

from tests.importers.reading import CASES, read
from tests.making import ROOT, gemv, matmul, span
from warptune import InputError
from warptune_service.importers.huggingface import checkpoint, llama_family

LLAMA = json.loads((ROOT / "examples" / "llama" / "config.json").read_text())
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1001,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setattr(checkpoint, "find_spec", lambda name: None)


@pytest.fixture
def config(tmp_path):
    def save(model_type="llama", **fields):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"model_type": model_type, **SMALL, **fields}))
        return path

    return save


def layers(found):
    """As "n x k", with `b` for a bias and `q` for 4-bit weights."""
    return {
        f"{each.n}x{each.k}{'b' * each.bias}{'q' * bool(each.quant)}": count
        for each, count in found.counts.items()
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "gemma3_12b",
            "4096x3840:48 2048x3840:96 3840x4096:48 15360x3840:96 3840x15360:48 262208x3840:1",
        ),
        (
            "ernie45_21b",
            "2560x2560:56 512x2560:56 12288x2560:2 2560x12288:1 64x2560:27 1536x2560:324 "
            "2560x1536:162 3072x2560:54 2560x3072:27 103424x2560:1",
        ),
        ("phi3_mini", "9216x3072:32 3072x3072:32 16384x3072:32 3072x8192:32 32064x3072:1"),
        (
            "qwen25_vl",
            "3584x3584b:28 512x3584b:56 3584x3584:28 18944x3584:56 3584x18944:28 152064x3584:1",
        ),
        ("pythia", "6144x2048b:24 2048x2048b:24 8192x2048b:24 2048x8192b:24 50304x2048:1"),
        ("gptq_dynamic", "2048x2048:44 256x2048:44 5632x2048q:44 32000x2048:1"),
        (
            "awq_onelayer",
            "2048x2048q:44 256x2048q:44 5632x2048q:44 2048x5632:1 2048x5632q:21 32000x2048:1",
        ),
        ("gptq_one_group", "2048x2048q:44 256x2048q:44 5632x2048q:44 2048x5632q:22 32000x2048:1"),
    ],
)
def test_real_configs(transformers, name, expected):
    found = read(CASES / f"{name}.config.json")
    assert {f"{shape}:{count}" for shape, count in layers(found).items()} == set(expected.split())
    assert not any(each.quant and each.quant.act_order for each in found.counts)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("model_type", llama_family.MODEL_TYPES)
def test_families_read_without_transformers_are_what_it_builds(transformers, model_type, biased):
    from warptune_service.importers.huggingface import meta_model, modules

    fields = {"model_type": model_type, **SMALL, "num_local_experts": 4, "num_experts_per_tok": 3}
    if biased or model_type == "qwen3":
        fields |= {"attention_bias": biased, "mlp_bias": biased, "head_dim": 48}
    built = modules.read_architecture(meta_model.build_on_meta(fields))
    assert llama_family.read_architecture(fields) == built


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "phi3"}, r"model_type: .phi3. .* 'warptune\[transformers\]'"),
        (
            {"model_type": "mistral", "num_key_value_heads": None},
            "num_key_value_heads: is required",
        ),
        ({"architectures": ["LlamaModel"]}, "architectures: LlamaModel needs transformers"),
        ({"model_type": None}, "model_type: is required"),
        ({"hidden_size": "wide"}, "hidden_size: must be a whole number"),
        (
            {"quantization_config": GPTQ | {"dynamic": {"-:(": {}}}},
            "dynamic: .* regular expression",
        ),
    ],
)
def test_without_transformers_nothing_is_guessed(without_transformers, config, fields, message):
    with pytest.raises(InputError, match=message):
        read(config(**fields))


def test_a_checkpoints_own_code_is_never_run(transformers, config, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert layers(read(config(**own).parent))["512x256"] == 4
    with pytest.raises(InputError, match="own code is never run"):
        read(config("homemade", **own).parent)


def test_gpt2s_transposed_layers_and_berts_encoder(transformers, config):
    found = read(config("gpt2"), batch="1")
    assert found.counts[gemv(1, 768, 256, layout="nn", bias=True)] == 2
    assert layers(read(config("bert"), fuse=True)) == {
        "768x256b": 2,
        "256x256b": 3,  # and the pooler
        "512x256b": 2,
        "256x512b": 2,
    }


def epilogues(found):
    return {each.describe().partition("x16x")[2]: count for each, count in found.counts.items()}


def test_epilogues_are_those_that_the_fuser_finds_in_the_traced_model(transformers, config):
    spared = GPTQ | {"modules_to_not_convert": ["q_proj"]}
    found = read(config("mistral", quantization_config=spared), batch="16", epilogues=True)
    assert epilogues(found) == {
        "256x256 nt float16": 2,  # q, k and v are not stored alike, so they stay apart
        "64x256 nt gptq/64 float16": 4,
        "256x256 nt gptq/64 float16 +residual": 2,
        "512x256 nt gptq/64 float16 +silu gate": 2,
        "256x512 nt gptq/64 float16 +residual": 2,
        "1001x256 nt float16": 1,
    }
    assert found.covered == found.multiply_adds
    with pytest.raises(InputError, match="epilogues: cannot go with --tensor-parallel"):
        read(config(), epilogues=True, tensor_parallel=2)


def test_nothing_is_fused_across_the_modules_that_optimize_compiles_apart(transformers, config):
    assert "1001x256 nt float16" in epilogues(read(config("gemma2"), batch="16", epilogues=True))
    sizes = {"d_kv": 32, "d_ff": 512, "num_decoder_layers": 3}
    found = epilogues(read(config("t5", **sizes), batch="16", epilogues=True))
    assert found["512x256 nt float16"] == 3  # each block's own keys and values of the encoder


@pytest.mark.parametrize(
    ("family", "layer"),
    [("bert", "512x256 nt float16 +bias +gelu_erf"), ("falcon", "1024x256 nt float16 +gelu_erf")],
)
def test_other_families_epilogues(transformers, config, family, layer):
    assert epilogues(read(config(family), batch="16", epilogues=True))[layer] == 2


def test_a_mixtures_experts_stay_as_they_are_listed(transformers, config):
    found = epilogues(read(config("mixtral"), batch="16", epilogues=True))
    assert (found["384x256 nt float16"], found["512x256 nt float16"]) == (2, 8)


@pytest.mark.usefixtures("without_transformers")
class TestOptions:
    def test_the_example_gives_its_decoding_gemvs(self):
        def layer(n, k):
            return gemv(span(1, 16), n, k, quant=("awq", 128))

        assert read(ROOT / "examples" / "llama").counts == {
            layer(4096, 4096): 64,
            layer(1024, 4096): 64,
            layer(14336, 4096): 64,
            layer(4096, 14336): 32,
            gemv(span(1, 16), 128256, 4096): 1,
        }

    def test_a_batch_past_64_covers_prompts(self, config):
        found = read(config(quantization_config=GPTQ | {"desc_act": True}), batch="1..4096")
        quant = {"format": "gptq", "group_size": 64, "act_order": True}
        assert found.counts[matmul(span(1, 4096), 512, 256, "float16", quant=quant)] == 4
        assert found.counts[matmul(span(1, 4096), 1001, 256, "float16", constants=["b"])] == 1

    def test_shards_and_joined_projections(self, config):
        shard = {"64x256": 2, "32x256": 4, "256x64": 2, "128x256": 4, "256x128": 2, "251x256": 1}
        assert layers(read(config(), tensor_parallel=4)) == shard
        joined = {"128x256": 2, "256x64": 2, "256x256": 2, "256x128": 2, "251x256": 1}
        assert layers(read(config(), tensor_parallel=4, fuse=True)) == joined
        with pytest.raises(InputError, match="tensor-parallel: 3 does not divide the attention"):
            read(config(), tensor_parallel=3)

    def test_only_layers_that_are_stored_alike_are_joined(self, config):
        quantization = GPTQ | {"modules_to_not_convert": ["q_proj", "mlp.gate"]}
        found = layers(read(config(quantization_config=quantization), fuse=True))
        assert (found["256x256"], found["128x256q"], found["1024x256q"]) == (2, 2, 2)

    @pytest.mark.parametrize(
        ("quantization", "options", "reason"),
        [
            (GPTQ | {"bits": 8}, {}, "have 8 bits"),
            (GPTQ | {"checkpoint_format": "marlin"}, {}, "stored as marlin"),
            (GPTQ | {"desc_act": True}, {"tensor_parallel": 2}, "with desc_act, a shard's rows"),
            (GPTQ | {"group_size": 128}, {"tensor_parallel": 8}, "whole groups of 128"),
            ({"quant_method": "awq", "version": "GEMV"}, {}, "stored as AWQ's gemv"),
            ({"quant_method": "awq", "format": "gemm", "version": "gemv"}, {}, "AWQ's gemv"),
            (GPTQ | {"is_marlin_format": True}, {}, "stored as marlin"),
            (GPTQ | {"pack_dtype": "int16"}, {}, "packed into int16"),
            ({"quant_method": "hqq"}, {}, "quantized by hqq"),
        ],
    )
    def test_what_cannot_run_is_skipped_with_the_reason(
        self, config, quantization, options, reason
    ):
        found = read(config(quantization_config=quantization), **options)
        assert any(what == "down_proj" and reason in why for what, why in found.skipped)
        assert 0 < found.covered < 0.8 * found.multiply_adds

    def test_a_folder_may_keep_its_quantization_beside_the_config(self, config):
        folder = config().parent
        (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
        assert layers(read(folder))["512x256q"] == 4

    @pytest.mark.parametrize(
        ("name", "reason"),
        [
            ("modelopt", "quantized by modelopt (see hf_quant_config.json)"),
            ("llm_awq", "stored as AWQ's llm-awq"),
        ],
    )
    def test_quantized_layers_are_never_listed_as_dense(self, name, reason):
        found = read(CASES / name)
        assert layers(found) == {"1000x256": 1}
        assert sum(n for (_, why), n in found.skipped.items() if reason in why) == 14

    @pytest.mark.parametrize(
        ("fields", "file"),
        [
            ({"quantization": {"bits": 4, "group_size": 64}}, "notes.json"),
            ({"quantization_config": {"quant_method": "compressed-tensors"}}, "notes.json"),
            ({"quantize": "w8a8_dynamic"}, "notes.json"),
            ({}, "quanto_qmap.json"),
        ],
    )
    def test_a_method_that_may_take_the_head_too_leaves_no_workload(self, config, fields, file):
        folder = config(**fields).parent
        (folder / file).write_text("{}")
        with pytest.raises(InputError, match=r"has no workload; .* 1 x lm_head: it is quantized"):
            read(folder)

    def test_no_share_leaves_the_attention_out(self, config):
        found = read(config())
        assert found.coverage is None
        assert found.notes()[-1].endswith("those of attention cannot be counted")

    def test_epilogues_are_not_guessed(self, config):
        with pytest.raises(InputError, match="epilogues: needs transformers"):
            read(config(), epilogues=True)

    @pytest.mark.parametrize("number", [int, float, str])
    def test_a_quantizers_numbers_may_be_written_in_any_way(self, config, number):
        settings = {"bits": number(4), "group_size": number(64), "desc_act": True}
        settings["dynamic"] = {r"+:.*down_proj": {"group_size": number(32)}}
        found = read(config(quantization_config=GPTQ | settings))
        groups = {(w.k, w.quant.group_size, w.quant.act_order) for w in found.counts if w.quant}
        assert groups == {(256, 64, True), (512, 32, True)}
