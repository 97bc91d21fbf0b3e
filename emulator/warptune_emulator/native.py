"""Compiles the emulator's native parts on first use, so that the wheel stays pure Python."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from warptune_emulator.errors import EmulatorError

CORE = Path(__file__).with_name("core")


def shared_library(source: str, flags: Sequence[str] = ()) -> Path:
    """Of C++ source that may include the core's files."""
    parts = [source, *flags, _processor(), *(p.read_text() for p in sorted(CORE.iterdir()))]
    path = _cache() / f"{hashlib.sha256(chr(0).join(parts).encode()).hexdigest()[:24]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(source, flags, path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


def try_compiler() -> str:
    """Its name, once it has built something."""
    with tempfile.TemporaryDirectory() as folder:
        _compile("#include <vector>", (), Path(folder, "trial.so"))
    return os.environ.get("CXX") or "c++"


def _processor() -> str:
    """Code is compiled for it, and a cache may be shared between machines."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def _cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warptune"
    home = os.environ.get("WARPTUNE_HOME")
    chosen = os.environ.get("WARPTUNE_EMULATOR_CACHE")
    folder = Path(chosen or (Path(home) if home else usual) / "emulator").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _compile(source: str, flags: Sequence[str], output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    options = ["-std=c++17", "-O3", "-ffp-contract=off", "-fPIC", "-shared", f"-I{CORE}", *flags]
    command = [*compiler, *options, "-march=native", "-xc++", "-", "-o", str(output)]
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise EmulatorError(f"no C++ compiler: install one as {compiler[0]}, or set CXX") from None
    if done.returncode:
        raise EmulatorError(f"{compiler[0]} could not build the emulator:\n{done.stderr[:3000]}")
