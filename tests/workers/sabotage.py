"""A C compiler that really breaks the kernels it is given, in the way that a file says."""

import sys

SCRIPT = """#!{python}
import os, re, signal, subprocess, sys
from pathlib import Path

ENTRY = r"(void multiply\\(const i64\\* arguments\\) \\{{)"
FAULTS = {{
    "syntax": (ENTRY, r"\\1 not C;"),
    "wrong": (r"k < (\\d+); \\+\\+k", r"k < \\1 - 1; ++k"),
    "crash": (ENTRY, r"\\1 *(volatile int*)8 = 0;"),
    "hang": (ENTRY, r"\\1 for (volatile int i = 0;;) i = 0;"),
    "stray": (ENTRY, r"\\1 ((float*)arguments[2])[-1] = 0;"),
    "idle": (ENTRY.replace("multiply", r"\\w+"), r"\\1 return;"),
    "unsteady": (
        ENTRY,
        r"static void steady(const i64*); \\1 steady(arguments); static int calls;"
        r" *(int*)arguments[2] ^= ++calls == 3; }} static void steady(const i64* arguments) {{",
    ),
}}
fault, source = Path({setting!r}).read_text(), sys.stdin.read()
if fault.startswith("kill") and re.search(r"k < 37;", source):
    pid = os.getpid()
    while b"worker" not in Path(f"/proc/{{pid}}/cmdline").read_bytes().split(b"\\0"):
        pid = int(Path(f"/proc/{{pid}}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(pid, signal.SIGKILL)
if fault in FAULTS:
    source = re.sub(*FAULTS[fault], source)
sys.exit(subprocess.run(["cc", *sys.argv[1:]], input=source, text=True).returncode)
"""


class Saboteur:
    def __init__(self, folder):
        self._setting, self.compiler = folder / "fault", folder / "saboteur"
        self.compiler.write_text(
            SCRIPT.format(python=f"{sys.executable} -S", setting=str(self._setting))
        )
        self.compiler.chmod(0o755)
        self.set("")

    def set(self, fault):
        """`kill` ends the worker that builds a kernel whose k is 37."""
        self._setting.write_text(fault)
