"""The examples on these pages print what the pages say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.making import ROOT


@pytest.mark.parametrize(
    "page", ["workloads", "cpu-kernels", "deployment", "cuda-kernels", "cuda-memory-bound-kernels"]
)
def test_a_page_shows_its_real_output(page, tmp_path):
    text = (ROOT / "docs" / f"{page}.md").read_text()

    def blocks(kind):
        return "".join(re.findall(rf"^```{kind}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))

    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": {**os.environ, "PATH": path}, "check": True}
    subprocess.run(["bash", "-ec", blocks("sh")], **options)
    printed = subprocess.run(
        [sys.executable, "-c", blocks("python")], stdout=subprocess.PIPE, **options
    )
    assert printed.stdout.decode() == blocks("text") != ""
