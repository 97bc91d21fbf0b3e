"""Has other compilers write the reference kernels that are in scripts/reference_kernels.

    python scripts/reference_ptx.py triton    # needs triton==3.9.0
    python scripts/reference_ptx.py cute      # needs nvidia-cutlass-dsl==4.9.0
    python scripts/reference_ptx.py nvcc      # needs nvcc 13.0

None needs a GPU. The PTX goes to tests/emulator/reference_ptx, with the matmuls' entries in
launch.json.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).with_name("reference_kernels")
FOLDER = Path(__file__).parents[1] / "tests/emulator/reference_ptx"


def by_triton():
    from reference_kernels import with_triton

    entries, kernels = json.loads((FOLDER / "launch.json").read_text()), with_triton.others()
    for name, (ptx, entry) in with_triton.matmuls().items():
        kernels[name], entries[name] = ptx, entry
    lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    (FOLDER / "launch.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return kernels


def by_cute():
    from reference_kernels import with_cute

    return {"sm90_cute": with_cute.compile_ptx()}


def by_nvcc():
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernels.ptx")
        command = ["nvcc", "-ptx", "-arch=sm_90", SOURCES / "with_headers.cu", "-o", ptx]
        subprocess.run(command, check=True)
        return {"sm90_nvcc": ptx.read_text()}


def without_debugging(ptx):
    lines = (re.sub(r"\s*//.*", "", line) for line in ptx.split("\t.file")[0].splitlines())
    return "".join(f"{x}\n" for x in lines if not re.match(r"\s*($|\.loc\s)|\$L__(tmp|func)", x))


def main():
    compilers = {"triton": by_triton, "cute": by_cute, "nvcc": by_nvcc}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("compiler", choices=compilers)
    for name, ptx in compilers[parser.parse_args().compiler]().items():
        (FOLDER / f"{name}.ptx").write_text(without_debugging(ptx))


if __name__ == "__main__":
    main()
