"""Looks up and tunes workloads through the `warptune` command.

So the embedded database and WARPTUNE_SERVER work as they do there, progress is shown, and the
model's process loads neither the service nor the search.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

from warptune._kernel import Kernel
from warptune.internal.sources import open_source
from warptune.workloads import Workload


def look_up(workloads: Collection[Workload], target: str) -> dict[Workload, Kernel]:
    """The kernels of those that have a record. One record gives one `Kernel`."""
    if not workloads:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        _command("best", dict.fromkeys(workloads, 1), "--target", target, "-o", folder, quiet=True)
        with open_source(folder, None) as source:
            found = {each: source.best(each, target) for each in workloads}
    return {each: kernel for each, kernel in found.items() if kernel}


def tune(counts: Mapping[Workload, int], target: str, time_limit_s: float) -> None:
    """As one job, whose budget goes where the model's time is."""
    _command("tune", counts, "--target", target, "--time-limit", str(time_limit_s), quiet=False)


def _command(name: str, counts: Mapping[Workload, int], *options: str, quiet: bool) -> None:
    items = [{"workload": each.to_json(), "count": count} for each, count in counts.items()]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.json")
        model.write_text(json.dumps({"items": items}))
        done = subprocess.run(
            [sys.executable, "-m", "warptune_service", name, model, "--json", *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if quiet else None,
            text=True,
        )
    error = json.loads(done.stdout).get("error") if done.stdout else done.stderr or "it crashed"
    if isinstance(error, str):
        warnings.warn(f"warptune {name} failed, so PyTorch's kernels run: {error}", stacklevel=1)
