"""Where results go: JSON and text to standard output, and kernels to files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from warptune.api import Record
from warptune.errors import InputError
from warptune.internal.bundle import Bundle
from warptune.internal.files import replacing
from warptune.workloads import Workload
from warptune_service.cli.options import Format

_MOST_WRAPPED_ROWS = 1000  # wrapping takes about a millisecond a row

notes = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def print_json(items: Sequence[Mapping[str, Any]]) -> None:
    """One result as it is, and several as a list's page."""
    print(json.dumps(items[0] if len(items) == 1 else {"items": items}, indent=1))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Aligned columns. A terminal gets them wrapped to its width, unless the table is long."""
    cells, console = [list(map(str, row)) for row in rows], Console(markup=False, highlight=False)
    if console.is_terminal and len(cells) <= _MOST_WRAPPED_ROWS:
        table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in cells:
            table.add_row(*row)
        console.print(table)
        return
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    for line in (headings, ["-" * width for width in widths], *cells):
        print("   ".join(map(str.ljust, line, widths)).rstrip())


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:,.2f} us" if microseconds < 1000 else f"{microseconds / 1000:,.3f} ms"


def gain(latency_us: float | None, default_us: float | None) -> str:
    return f"{default_us / latency_us:.2f}x" if latency_us and default_us else "-"


def print_result(title: str, lines: Mapping[str, str | None]) -> None:
    """A title, and under it each line that has a value, with the labels aligned."""
    print(title)
    for label, text in lines.items():
        if text:
            print(f"  {label:<8}{text}")


def record_lines(record: Record) -> dict[str, str | None]:
    """A record's time, and what a reader needs in order to judge it."""
    limit = f"{share_of_limit(record)} of the device's measured {record.limited_by} limit"
    ratio = f"{gain(record.latency_us, record.default_latency_us)} as fast as the default schedule"
    return {
        "device": record.device,
        "time": _time(record),
        "gain": ratio if record.default_latency_us else None,
        "speed": limit if record.limit_share else None,
        "error": f"{record.error:.1e}, of {record.error_bound:.1e} allowed",
    }


def _time(record: Record) -> str:
    remarks = ["mean over its range"] if record.workload.dynamic else []
    if record.emulated:
        remarks.append("emulated, so not a real time")
    elif record.timed_from == "cache":
        remarks.append(f"from {'cache' if device_kind(record) == 'cpu' else 'L2'}")
    elif record.timed_from == "memory":
        remarks.append("from memory")
    if record.disturbed:
        remarks.append("disturbed, so it may be far too high")
    time = duration(record.latency_us)
    return f"{time} ({'; '.join(remarks)})" if remarks else time


def device_kind(record: Record) -> str:
    return "cpu" if record.device.startswith("cpu-") else "cuda"


def share_of_limit(record: Record | None) -> str:
    return f"{record.limit_share:.0%}" if record and record.limit_share else "-"


@dataclass(frozen=True)
class Destination:
    path: Path
    is_folder: bool
    format: Format

    @staticmethod
    def checked(name: str, several: bool, format: Format = Format.WTK) -> Destination:
        """Where `-o name` leads. Call it before any long work, so that none is done in vain."""
        path = Path(name)
        is_folder = several or name.endswith(("/", "/.")) or path.is_dir()
        folder = path if is_folder else path.parent
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        if not existing.is_dir():
            why = "it names a folder, and " if existing == path else ""
            raise InputError("output", f"{why}{existing} is a file")
        if not os.access(existing, os.W_OK):
            raise InputError("output", f"{existing} cannot be written to")
        return Destination(path, is_folder, format)

    def write(self, workload: Workload, bundle: bytes) -> list[str]:
        path = self.path / f"{workload.op}_{workload.key[:12]}.wtk" if self.is_folder else self.path
        files = {path: bundle}
        if self.format is Format.C:
            from warptune.internal.export import export_c

            base = path.with_suffix("") if path.suffix in (".c", ".h", ".wtk") else path
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", base.name)
            texts = export_c(Bundle.read(bundle), name)
            files = {base.with_name(file): text.encode() for file, text in texts.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        for each, data in files.items():
            with replacing(each) as file:
                file.write(data)
        return [str(each) for each in files]
