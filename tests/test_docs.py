"""Runs the manual's commands, so that it cannot drift from the product."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.making import ROOT
from tests.service.servers import free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_getting_started_works_from_top_to_bottom(tmp_path):
    text = (ROOT / "docs" / "getting-started.md").read_text().partition("## Tune")[2]
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    script = "".join(
        code if kind == "sh" else f"python - <<'PYTHON'\n{code}PYTHON\n" for kind, code in blocks
    )
    script = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + script.replace(
        "8000", str(free_port())
    )
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "WARPTUNE_HOME": str(tmp_path),
    }
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(blocks) > 4


def test_the_attention_example_prints_what_the_page_shows(tmp_path):
    text = (ROOT / "docs" / "attention.md").read_text()
    blocks = dict(reversed(re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)))
    assert blocks["json"] == (ROOT / "examples" / "decoding_attention.json").read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    tune = ["-m", "warptune_service", *blocks["sh"].split()[1:]]
    for arguments in (tune, ["-c", blocks["python"]]):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    assert done.stdout == blocks["text"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []


def test_the_builder_example_prints_its_kernels_and_result():
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "two_kernels.py"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.endswith("[1. 2. 3. 4. 0. 1. 2. 3.]\n")
    shown = re.search(
        r"```python\n(.*?)```", (ROOT / "docs" / "compiler.md").read_text(), re.DOTALL
    )[1]
    assert shown in (ROOT / "examples" / "two_kernels.py").read_text()


@pytest.mark.slow
def test_the_resnet_example_swaps_every_layer():
    pytest.importorskip("torch")
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "resnet.py", "--trials", "1"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.count("swapped") == 11
    assert "the outputs agree" in done.stdout


def test_the_operator_page_shows_the_code_that_is_tested():
    page = (ROOT / "docs" / "adding-an-operator.md").read_text()
    folder = ROOT / "tests" / "operators" / "row_softmax"
    code = "".join(each.read_text() for each in folder.glob("*.py"))
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert [each in code for each in blocks] == [True, True]
