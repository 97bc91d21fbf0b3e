"""The environment of a process that has the row softmax installed. The tests' own has not."""

import os
from pathlib import Path


def with_softmax():
    paths = [str(Path(__file__).parent / "row_softmax"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
