import json
import subprocess
import sys

import pytest

from warptune import InputError, parse_workload, read_workloads

PLAIN = {
    "op": "conv2d",
    "height": 8,
    "width": 8,
    "in_channels": 4096,
    "out_channels": 4,
    "dtype": "float16",
}
GEMV = {"op": "gemv", "n": 64, "k": 64, "dtype": "float16"}
SPELLINGS = [
    *({"dtype": name} for name in ("fp16", "half", "FP16", "torch.float16")),
    {"in_channels": "4096"},
    {"in_channels": 4096.0},
    {"layout": "NHWC", "kernel": [3, 3], "stride": 1, "padding": [0, 0], "algorithm": "auto"},
    {"batch": {"min": 1, "max": 1}, "bias": False, "activation": "none", "allow_tf32": False},
    {"max_error": 2e-3, "constants": ["w"]},
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_has_one_key(spelling):
    assert parse_workload({**PLAIN, **spelling}).key == parse_workload(PLAIN).key


@pytest.mark.parametrize(
    "change", [{"dtype": "bf16"}, {"bias": True}, {"padding": [0, 1]}, {"constants": []}]
)
def test_other_workloads_have_other_keys(change):
    other = parse_workload({**PLAIN, **change})
    assert other.key != parse_workload(PLAIN).key
    assert parse_workload(other.to_json()) == other


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_may_have_any_encoding_and_line_ends(tmp_path, encoding):
    path = tmp_path / "task.json"
    path.write_bytes(json.dumps([PLAIN, GEMV], indent=1).replace("\n", "\r\n").encode(encoding))
    assert read_workloads(path) == [parse_workload(PLAIN), parse_workload(GEMV)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({**PLAIN, "hieght": 3}, "hieght: unknown field; did you mean height?"),
        ({**PLAIN, "dtype": None}, "dtype: is required"),
        ({**PLAIN, "height": 0}, "height: must be from 1"),
        ({**PLAIN, "height": True}, "height: must be a whole number"),
        ({**PLAIN, "height": 2}, "kernel: reaches further than the padded height"),
        ({**PLAIN, "batch": {"min": 4, "max": 2}}, "batch.min: 4 is more than max"),
        ({**PLAIN, "algorithm": "winograd", "stride": 2}, "stride: winograd needs stride 1"),
        ({**PLAIN, "algorithm": "winograd", "kernel": 5}, "kernel: winograd needs kernel 3"),
        ({**PLAIN, "height": 2**20, "width": 2**20}, "the limit is"),
        ({**GEMV, "m": 65}, "m: a gemv has at most 64 rows"),
        (
            {**GEMV, "quant": {"format": "gptq", "group_size": 32, "g_idx": [0]}},
            "quant.g_idx: reordered groups",
        ),
        ({**GEMV, "k": 60, "quant": {"format": "gptq", "group_size": 32}}, "k: gptq packs it by 8"),
        ({**GEMV, "op": "matmul"}, "op: "),
        ([], "workload: must be an object"),
    ],
)
def test_bad_input_names_the_field_and_the_cause(data, message):
    with pytest.raises(InputError) as caught:
        parse_workload(data)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"op": "gemv",\n}', "line 3, column 1"),
        (b'{"op":\n "\xff\xfe\xfd"}', "line 2: is not UTF-8"),
        (b'{"n": 1, "n": 2}', "n: is given twice"),
        (b"[" * 100_000, "nested too deeply"),
        (b"1" * 5000, "too many digits"),
        (b"[]", "holds no workload"),
        (b'{"op": "gemv", "dtype": "half", "n": NaN, "k": 1}', "n: must be a whole number"),
    ],
    ids=range(7),
)
def test_a_broken_file_gets_its_line_and_cause(tmp_path, content, message):
    (tmp_path / "task.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_workloads(tmp_path / "task.json")


def test_importing_warptune_loads_nothing_heavy():
    listing = subprocess.run(
        [sys.executable, "-c", "import sys, warptune; print(*sys.modules)"],
        capture_output=True,
        text=True,
        check=True,
    )
    heavy = {
        "fastapi",
        "sqlalchemy",
        "xgboost",
        "warptune_compiler",
        "torch",
        "ml_dtypes",
        "cuda",
        "httpx",
    }
    assert "warptune" in listing.stdout.split()
    assert not heavy & set(listing.stdout.split())
