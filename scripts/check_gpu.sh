#!/usr/bin/env bash
# The GPU parity tests and every benchmark that needs a large machine, in one go and offline.
# It needs a C++ compiler, pytest and hypothesis. The package need not be installed.
# `scripts/check_gpu.sh cpu` rehearses the same steps without a GPU.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
device=${1:-cuda}
export PYTHONPATH=$PWD

python3 -c "import torch; torch.empty(1, device='$device')" || exit
python3 setup.py --quiet build_ext --inplace || exit

status=0
python3 -m pytest -q tests/engines/test_gpu.py || status=1
python3 scripts/benchmark_gpu.py --device "$device" || status=1
for threads in 1 4 16; do
  printf '\nThe native engine on %s thread(s)\n' $threads
  python3 scripts/benchmark.py images clip --threads $threads --turns 3 || status=1
done
exit $status
