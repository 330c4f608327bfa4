#!/usr/bin/env bash
# Runs a command in a copy of the checkout whose core has ASan and UBSan built in.
#   scripts/sanitized.sh python -m pytest tests/parity/test_images.py
set -euo pipefail

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/.."
cp -r hf_fastpatch scripts tests pyproject.toml "$copy"
cd "$copy"

headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
g++ -std=c++17 -O1 -g -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all \
  -D_GLIBCXX_ASSERTIONS -shared -fPIC -I"$headers" hf_fastpatch/csrc/*.cpp -o hf_fastpatch/_core.abi3.so

# ASan has to find the C++ runtime at start-up to follow exceptions. Python never frees everything.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$copy
python -c 'import sys, hf_fastpatch._core as c; assert c.__file__.startswith(sys.argv[1])' "$copy"
"$@"
