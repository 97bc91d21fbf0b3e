"""Static figures of CUDA kernels, which need no GPU.

With --suite, those of each workload's default schedule. Without it, the instructions in our Hopper
main loop, beside those of other compilers' PTX files.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from warptune import parse_workload, read_workloads
from warptune.internal.plan import evaluate
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import CudaTarget, parse_target
from warptune_compiler.templates.registry import search_space
from warptune_service.cli.output import print_table

INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(\w+)")
# A main loop has the first of these that its kernels have.
MULTIPLIES = ("HGMMA", "IGMMA", "QGMMA", "HMMA", "IMMA", "QMMA", "FFMA", "HFMA2", "FMUL")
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


def opcodes(lines):
    return Counter(match[1] for match in map(INSTRUCTION.match, lines) if match)


def main_loop(sass, marker):
    """The opcodes of the shortest loop that has `marker` in it; with no such loop, all of them."""
    lines, loops = sass.splitlines(), []
    labels = {
        line[:-1]: i for i, line in enumerate(lines) if line.startswith(".L") and line.endswith(":")
    }
    for end, line in enumerate(lines):
        if (jump := re.search(r"BRA.*`\((\S+)\)", line)) and labels.get(jump[1], end) < end:
            loops.append(opcodes(lines[labels[jump[1]] : end + 1]))
    # A wait that failed jumps back from after the kernel's end, and that is no loop.
    found = (loop for loop in loops if marker in loop and "EXIT" not in loop)
    return min(found, key=Counter.total, default=opcodes(lines))


def kernels_in(sass):
    """Each kernel's text, by name."""
    _, *parts = re.split(r"^\.text\.(\w+):$", sass, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def figures(workload, target, schedule=None):
    """Of one call at the largest sizes, with its constants bound."""
    workload = workload.with_sizes({name: span.max for name, span in workload.dynamic.items()})
    space = search_space(workload, target)
    schedule = space.complete(schedule or space.default)
    bundle = build(workload, target, schedule)
    launches = [each for each in bundle.manifest.plans[0].launches if not each.prepares]
    texts = kernels_in(disassemble(bundle.files["kernel.cubin"]))
    marker, main = next(
        (marker, each) for marker in MULTIPLIES for each in launches if marker in texts[each.kernel]
    )
    usage = {each["kernel"]: each for each in bundle.manifest.provenance["kernels"]}
    features = space.family(schedule.template).features(schedule.knobs)
    return {
        "workload": workload.describe(),
        "template": schedule.template,
        "launches": len(launches),
        "blocks": evaluate(main.blocks, {}),
        "loop_instructions": main_loop(texts[main.kernel], marker).total(),
        "bytes_in_flight": round(features["bytes_in_flight"]),  # for each multiprocessor
        "registers": usage[main.kernel]["registers"],
        "spill_bytes": sum(each["spill_bytes"] for each in usage.values()),
        "knobs": dict(schedule.knobs),
    }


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


def compare_loops(paths):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ptx", nargs="*", type=Path)
    parser.add_argument("--suite", type=Path)
    parser.add_argument("--target", default="sm_90", help="for --suite")
    parser.add_argument("--json", action="store_true", help="a list, with an object for each row")
    options = parser.parse_args()
    if options.suite is None:
        if options.json:
            parser.error("--json needs --suite")
        compare_loops(options.ptx)
        return
    target = parse_target(options.target)
    if not isinstance(target, CudaTarget):
        parser.error("--target must be a GPU, such as sm_90")
    rows = [figures(workload, target) for workload in read_workloads(options.suite)]
    if options.json:
        print(json.dumps(rows))
        return
    headings = [name for name in rows[0] if name != "knobs"]
    print_table(headings, [[row[name] for name in headings] for row in rows])


if __name__ == "__main__":
    main()
