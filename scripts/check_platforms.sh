#!/usr/bin/env bash
# Runs the tests marked `platforms` on platforms that .ci/run does not cover. Run it before a release.
#
#   scripts/check_platforms.sh [PLATFORM...] [-- PYTEST_ARGUMENTS...]
#
# The platforms are arm, windows, oldest and free-threaded (the default is these four), and any
# version of Python, such as 3.13. It needs x86-64 Debian 12, micromamba and these packages:
#
#   apt-get install g++ g++-aarch64-linux-gnu g++-mingw-w64-x86-64-posix qemu-user wine64 wine
#
# Each platform gets an environment of up to 6 GB in $PLATFORMS_DIR, which later runs reuse.
# shellcheck disable=SC2034
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
environments=${PLATFORMS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/hf-fastpatch-platforms}
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

# The files in scripts/platforms use these. Each file defines `prepare`, which fills the folder
# $environment, and `check`, which builds the core in the current folder and passes its arguments
# to pytest.
newest_torch=(torch==2.14.1 torchvision==0.29.1)
test_packages=(hypothesis pytest)
core_flags=(-std=c++17 -O3 -ffp-contract=off -Wall -Wextra -Werror -shared -DPy_LIMITED_API=0x030B0000)

check_platform() (
  platform=$1 environment=$environments/$1
  shift
  recipe=$root/scripts/platforms/$platform.sh
  [ -e "$recipe" ] || recipe=$root/scripts/platforms/native.sh
  # shellcheck source=/dev/null
  source "$recipe"
  if [ ! -e "$environment/prepared" ]; then
    rm -rf "$environment"
    mkdir -p "$environment"
    cd "$environment"
    prepare
    touch prepared
  fi
  # A copy keeps another platform's core out of the checkout.
  copy=$(mktemp -d)
  trap 'rm -rf "$copy"' EXIT
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -c -C "$root" --null --ignore-failed-read -T - | tar -x -C "$copy"
  cd "$copy"
  # Under emulation, it would take minutes to collect the other files.
  mapfile -t files < <(grep -rlF --include 'test_*.py' mark.platforms tests | sort)
  check -q -m platforms -p no:cacheprovider --disable-warnings "${files[@]}" "$@"
)

platforms=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  platforms+=("$1")
  shift
done
[ $# = 0 ] || shift
[ ${#platforms[@]} -gt 0 ] || platforms=(arm windows oldest free-threaded)
for name in "${platforms[@]}"; do
  [[ $name =~ ^(arm|windows|oldest|free-threaded|3\.[0-9]+)$ ]] || {
    echo "Unknown platform: $name. Choose arm, windows, oldest, free-threaded or a version such as 3.13." >&2
    exit 2
  }
done
for name in "${platforms[@]}"; do
  printf '\n== [%d s] %s\n' $SECONDS "$name"
  check_platform "$name" "$@"
done
printf '\n== [%d s] Passed: %s\n' $SECONDS "${platforms[*]}"
