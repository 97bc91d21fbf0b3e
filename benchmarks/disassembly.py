"""Counts the instructions in our Hopper main loop, beside those of other compilers' PTX files."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from warptune import parse_workload
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target

INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(\w+)")
# The tile of Triton's sm90_tma.ptx, in tests/emulator/reference_ptx.
KNOBS = {
    "tile_m": 128,
    "tile_n": 128,
    "tile_k": 64,
    "consumers": 1,
    "stages": 3,
    "producer": "warp",
}


def disassemble(cubin):
    tool = next(
        (path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm")),
        "nvdisasm",
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [tool, "-c", file.name], capture_output=True, text=True, check=True
        ).stdout


def main_loop(sass, marker):
    """The opcodes of the shortest loop that has `marker` in it."""
    lines, loops = sass.splitlines(), []
    labels = {
        line[:-1]: i for i, line in enumerate(lines) if line.startswith(".L") and line.endswith(":")
    }
    for end, line in enumerate(lines):
        if (jump := re.search(r"@.*BRA.*`\((\S+)\)", line)) and labels.get(jump[1], end) < end:
            body = (INSTRUCTION.match(each) for each in lines[labels[jump[1]] : end + 1])
            loops.append(Counter(match[1] for match in body if match))
    return min((loop for loop in loops if marker in loop and "EXIT" not in loop), key=Counter.total)


def assemble(ptx):
    """With the toolkit's ptxas, which may be older than the text says that it needs."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(re.sub(r"\.version \S+", ".version 9.0", ptx))
        subprocess.run(["ptxas", "-arch=sm_90a", source, "-o", cubin], check=True)
        return cubin.read_bytes()


def show(name, loop):
    print(
        f"{name}: {loop.total()} instructions\n ", *(f"{op} {n}," for op, n in loop.most_common())
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ptx", nargs="*", type=Path)
    paths = parser.parse_args().ptx
    workload = parse_workload(
        {"op": "batch_matmul", "m": 4096, "n": 4096, "k": 4096, "dtype": "float16", "layout": "nn"}
    )
    ours = disassemble(
        build(workload, parse_target("sm_90"), Schedule("matmul_wgmma", KNOBS)).files[
            "kernel.cubin"
        ]
    )
    show("our consumers", main_loop(ours, "HGMMA"))
    show("our producer, one thread", main_loop(ours, "UTMALDG"))
    for path in paths:
        show(path.name, main_loop(disassemble(assemble(path.read_text())), "HGMMA"))


if __name__ == "__main__":
    main()
