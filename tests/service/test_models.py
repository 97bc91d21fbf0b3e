"""Whole models, on the command line."""

import json
from pathlib import Path

from tests.importers.reading import CASES

TINY = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 96,
}


def test_a_listing_says_what_it_covers_and_can_be_read_again(cli):
    model = CASES / "dynamic_length.onnx"
    assert "leaves seq open" in cli("extract", model, status=2).stderr
    listing = cli("extract", model, "--dim", "seq=1..512", "--json")
    assert listing["coverage"] == 1
    listing["multiply_adds"] *= 4
    assert "covers 25.0% of the model's multiply-adds" in cli("extract", listing).stdout


def test_a_checkpoint_is_tuned_as_one_job(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    options = ("--batch", 2, "--fuse", "--target", "cpu", "--trials", 8, "-o", "kernels")
    done = cli("tune", tmp_path, *options)
    assert "skipped 2 x attention" in done.stderr
    assert "those of attention cannot be counted" in done.stderr
    assert "whole model" in done.stdout
    assert "build s" in done.stdout
    assert len(list(Path("kernels").glob("*.wtk"))) == 4
