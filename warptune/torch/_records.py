"""Looks up and tunes workloads through the `warptune` command.

So the embedded database and WARPTUNE_SERVER work as they do there, progress is shown, and the
model's process loads neither the service nor the search.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from warptune._kernel import Kernel
from warptune.internal.sources import open_source
from warptune.workloads import Workload

# What says where records are kept, and which device this is. Any other variable of ours would be
# taken for an option of the command, such as WARPTUNE_OUTPUT or WARPTUNE_FALLBACK.
_PASSED_ON = {
    f"WARPTUNE_{name}"
    for name in ("HOME", "DB", "SERVER", "TOKEN", "LEASE_S", "LOCK_DIR", "CPU_ISA")
}


def look_up(workloads: Collection[Workload], target: str) -> dict[Workload, Kernel]:
    """The kernels of those that have a record. One record gives one `Kernel`."""
    if not workloads:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        options = "--target", target, "-o", folder
        _command("best", dict.fromkeys(workloads, 1), "layers", *options, quiet=True)
        with open_source(folder, None) as source:
            found = {each: source.best(each, target) for each in workloads}
    return {each: kernel for each, kernel in found.items() if kernel}


def tune(counts: Mapping[Workload, int], target: str, time_limit_s: float, name: str) -> None:
    """As one job of that name, whose budget goes where the model's time is."""
    options = "--target", target, "--time-limit", str(time_limit_s)
    _command("tune", counts, name, *options, quiet=False)


def _command(
    command: str, counts: Mapping[Workload, int], name: str, *options: str, quiet: bool
) -> None:
    items = [{"workload": each.to_json(), "count": count} for each, count in counts.items()]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, re.sub(r"\W", "_", name)[:60])  # a job is named after its file
        model.write_text(json.dumps({"items": items}))
        done = subprocess.run(
            [sys.executable, "-m", "warptune_service", command, model, "--json", *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if quiet else None,
            text=True,
            env=_environment(),
        )
    error = json.loads(done.stdout).get("error") if done.stdout else done.stderr or "it crashed"
    if isinstance(error, str):
        warnings.warn(f"warptune {command} failed, so PyTorch's kernels run: {error}", stacklevel=1)


def _environment() -> dict[str, str]:
    """Kernels are tuned for as many threads as PyTorch uses."""
    kept = (name for name in os.environ if name in _PASSED_ON or not name.startswith("WARPTUNE_"))
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return {name: os.environ[name] for name in kept} | threads
