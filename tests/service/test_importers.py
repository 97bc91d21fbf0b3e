import json
from pathlib import Path

import onnx
import pytest
from onnx import helper

from tests.making import ROOT, THOROUGH, gemv, matmul, span
from warptune import InputError
from warptune_compiler.build import build, functions
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space
from warptune_service.importers.reading import extract

RESNET = next(Path(onnx.__file__).parent.glob("**/light_resnet50.onnx"))
LLAMA = json.loads((ROOT / "examples" / "llama" / "config.json").read_text())


def test_resnet50_is_extracted_with_nothing_dropped(cli):
    found = cli("extract", RESNET, "--dtype", "fp16", "--json")
    counts = [each["count"] for each in found["items"] if each["workload"]["op"] == "conv2d"]
    assert (sum(counts), len(counts)) == (53, 23)
    assert {each["workload"]["dtype"] for each in found["items"]} == {"float16"}
    assert sum(each["count"] for each in found["items"] + found["skipped"]) == len(
        onnx.load(RESNET).graph.node
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_resnet50_workload_builds_and_verifies(arch):
    target, templates = parse_target(arch), set()
    for i, workload in enumerate(extract(RESNET, "float16").counts):
        space = search_space(workload, target)
        for schedule in (
            space.defaults if THOROUGH else dict.fromkeys([space.default, space.defaults[-1]])
        ):
            templates.add(schedule.template)
            if THOROUGH or i % 8 == 2:
                assert build(workload, target, schedule).files["kernel.cubin"]
            else:
                assert all(
                    lower(each, target).kernels for _, each in functions(workload, target, schedule)
                )
    assert "winograd_mma" in templates


def graph_file(folder, nodes, **shapes):
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in shapes.items()
    ]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", inputs, [])), folder / "model.onnx")
    return folder / "model.onnx"


def test_what_has_no_workload_is_listed_with_its_reason(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["q", "k"], ["scores"]),
        helper.make_node("Conv", ["x", "w"], ["y"], group=2),
        helper.make_node("Conv", ["x", "w2"], ["z"], auto_pad="SAME_UPPER"),
    ]
    path = graph_file(
        tmp_path,
        nodes,
        q=["batch", 4, 8, 16],
        k=["batch", 4, 16, 8],
        x=[1, 4, 8, 8],
        w=[4, 2, 3, 3],
        w2=[4, 4, 2, 2],
    )
    found = extract(path)
    assert list(found.counts) == [matmul(8, 8, 16, batch=4, layout="nn")]
    assert [reason for _, reason in found.skipped] == [
        "is grouped or depthwise",
        "pads its two sides differently",
    ]


def config_file(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**LLAMA, **changes}))
    return folder / "config.json"


def test_a_llama_config_gives_its_decoding_gemvs(tmp_path):
    def layer(n, k):
        return gemv(span(1, 16), n, k, quant=("awq", 128))

    found = extract(config_file(tmp_path))
    expected = {
        layer(4096, 4096): 64,
        layer(1024, 4096): 64,
        layer(14336, 4096): 64,
        layer(4096, 14336): 32,
    }
    assert found.counts == {**expected, gemv(span(1, 16), 128256, 4096): 1}
    mixture = extract(
        config_file(tmp_path, num_local_experts=8, num_experts_per_tok=2, quantization_config=None),
        "bf16",
        "4",
    )
    assert (
        mixture.counts[gemv(4, 8, 4096, "bfloat16")],
        mixture.counts[gemv(4, 14336, 4096, "bfloat16")],
    ) == (32, 128)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"quantization_config": {"quant_method": "gptq", "desc_act": True}},
            "desc_act: reordered groups",
        ),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "bits: only 4"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quant_method: fp8"),
        ({"intermediate_size": None}, "intermediate_size: is required"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        extract(config_file(tmp_path, **changes))


def test_a_model_is_tuned_as_one_job(cli, tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": 64,
    }
    done = cli(
        "tune",
        config_file(tmp_path, **sizes),
        "--batch",
        "2",
        "--target",
        "cpu",
        "--trials",
        8,
        "-o",
        "kernels",
    )
    assert "skipped 32 x attention" in done.stderr
    assert "whole model" in done.stdout
    assert "build s" in done.stdout
    assert len(list(Path("kernels").glob("*.wtk"))) == 4
