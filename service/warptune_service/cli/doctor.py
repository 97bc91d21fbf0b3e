"""`warptune doctor`: tries each thing that warptune needs of a machine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

import typer

from warptune.errors import WarptuneError
from warptune_service.cli import options as o
from warptune_service.cli.output import print_json


def doctor(db: o.Db = None, json: o.Json = False) -> None:
    """Check the compilers, NVRTC, the driver, the devices and the database."""
    checks: dict[str, Callable[[], str]] = {
        "C compiler": _c_compiler,
        "C++ compiler": _cxx_compiler,
        "NVRTC": _nvrtc,
        "driver": _driver,
        "devices": _devices,
        "database": lambda: _database(db),
    }
    results = [{"name": name, **_attempt(check)} for name, check in checks.items()]
    healthy = all(each["ok"] for each in results)
    if json:
        print_json([{"ok": healthy, "checks": results}])
    for each in () if json else results:
        print(f"{'ok' if each['ok'] else 'FAILED':7}{each['name']}: {each['detail']}")
    raise typer.Exit(0 if healthy else 1)


def _attempt(check: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"ok": True, "detail": check()}
    except (WarptuneError, OSError, RuntimeError, ImportError) as error:
        return {"ok": False, "detail": str(error)}


def _c_compiler() -> str:
    from warptune.internal.host import host_cpu
    from warptune_compiler.toolchain import cc

    cc.compile_c("void f(int* x) {\n#pragma omp parallel\n*x = 1;\n}", host_cpu().isa)
    return f"{cc.version()}, with OpenMP"


def _cxx_compiler() -> str:
    from warptune_emulator.native import try_compiler

    return f"{try_compiler()}, for the emulator"


def _nvrtc() -> str:
    from warptune.internal.cuda import nvrtc

    nvrtc.compile_cuda('extern "C" __global__ void f(int* x) { *x = 1; }', "sm_80")
    return nvrtc.version()


def _driver() -> str:
    from warptune_workers.devices import gpus

    found, why_none = gpus()
    return found[0].driver if found else f"no GPU to tune on ({why_none})"


def _devices() -> str:
    from warptune_workers.devices import EMULATORS, local_devices

    return ", ".join([*(each.key for each in local_devices()), *EMULATORS])


def _database(location: str | None) -> str:
    from warptune_service.store import counts
    from warptune_service.store.database import Database

    with closing(Database(location)) as database:
        database.require_intact()
        database.try_writing()
        with database.reading() as connection:
            return f"{database}, with {counts.current_records(connection)} records"
