#!/usr/bin/env bash
# Fetches the wheels that an offline GPU host lacks: Python 3.12 on x86-64, with PyTorch for CUDA 13.
# offline_wheels.txt names them, each with its module. The host is taken to have what such hosts
# usually have: NumPy, SciPy, cuda-bindings, NVRTC, ml-dtypes, threadpoolctl, httpx, jinja2, typer,
# rich, psutil, and pytest with xdist and timeout. Name any of those that it lacks in EXTRA_WHEELS.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-$root/wheels}
needed=($(cut -d' ' -f1 "$root/scripts/offline_wheels.txt") ${EXTRA_WHEELS:-})
names=$(IFS='|'; echo "${needed[*]}")
mkdir -p "$folder"
rm -f "$folder"/*.whl  # two versions of one package would be unpacked over each other
"$root/run" bash -c 'uv export --quiet --frozen --no-hashes --no-annotate --project "$0"' "$root" |
    grep -E "^($names)==" | grep -v "python_full_version < '3.12'" | cut -d';' -f1 >"$folder/requirements.txt"
python3 -m pip download --quiet --no-deps --only-binary :all: --dest "$folder" \
    --python-version "${PYTHON_VERSION:-3.12}" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
    --requirement "$folder/requirements.txt"
du -sh "$folder"
