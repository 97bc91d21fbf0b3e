"""C to a shared library, through the C compiler on PATH."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from warptune.errors import CompileError

_ISA_FLAGS = {
    "avx512": ["-march=x86-64-v4"],
    "avx2": ["-march=x86-64-v3"],
    "sse2": ["-march=x86-64"],
    "neon": ["-march=armv8-a"],
}
# Below these, GCC ignores `#pragma GCC unroll` on a loop as large as a micro-kernel's.
_UNROLL_FLAGS = ["--param=max-unrolled-insns=1000", "--param=max-average-unrolled-insns=1000"]
_TIME_LIMIT_S = 120


def flags(isa: str) -> list[str]:
    """What generated C needs in order to be both right and fast."""
    return ["-std=gnu11", "-O2", "-ffp-contract=fast", "-fopenmp", *_UNROLL_FLAGS, *_ISA_FLAGS[isa]]


def version() -> str:
    return _version_of(_compiler())


@cache
def _version_of(compiler: tuple[str, ...]) -> str:
    return _run(compiler, ["--version"]).splitlines()[0]


def _compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CC") or "cc"))


def compile_c(source: str, isa: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        library = Path(folder, "kernel.so")
        arguments = [*flags(isa), "-pipe", "-fPIC", "-shared", "-xc", "-", "-o", str(library)]
        run(arguments, source)
        return library.read_bytes()


def run(arguments: list[str], source: str = "", folder: Path | None = None) -> None:
    """Runs the compiler in `folder`, with `source` as its standard input."""
    _run(_compiler(), arguments, source, folder)


def _run(
    compiler: tuple[str, ...], arguments: list[str], source: str = "", folder: Path | None = None
) -> str:
    try:
        done = subprocess.run(
            [*compiler, *arguments],
            input=source,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=_TIME_LIMIT_S,
            check=False,
        )
    except FileNotFoundError as error:
        raise CompileError(f"no C compiler: install one as {compiler[0]}, or set CC") from error
    except subprocess.TimeoutExpired as error:
        raise CompileError(f"{compiler[0]} took more than {_TIME_LIMIT_S} s") from error
    if done.returncode:
        raise CompileError(f"{compiler[0]} failed: {done.stderr[:2000]}")
    return done.stdout
