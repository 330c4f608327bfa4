# shellcheck shell=bash disable=SC2154
# Debian's Python for Arm, with the Arm wheels of torch and Pillow, under qemu.

# torch sums floats in an order that depends on the width of the CPU's vectors.
cpus=(
  "max,sve256=on,pauth=off,sme=off" # 256-bit SVE, as on Graviton 3
  "max,sve128=on,pauth=off,sme=off" # 128-bit SVE, as on GH200 and Graviton 4
  neoverse-n1                       # NEON alone, as on Graviton 2
)

unpack_python() {
  # A private state lets apt download Arm packages without a change to the system's own.
  mkdir -p apt/lists/partial apt/archives/partial
  touch apt/status
  cat >apt/config <<END
APT::Architecture "arm64";
APT::Architectures "arm64";
APT::Sandbox::User "$(id -un)";
Dir::Cache "$environment/apt";
Dir::State "$environment/apt";
Dir::State::status "$environment/apt/status";
END
  apt-get -qq -c apt/config update
  apt-get -qq -c apt/config install --download-only --no-install-recommends \
    libgomp1 libpython3.11-dev libstdc++6 python3.11
  find apt/archives -name '*.deb' -exec dpkg-deb --extract {} system \;
}

describe_cpu() {
  # Without this file, qemu shows the host's description, and torch crashes on reading it.
  mkdir -p system/proc
  for ((number = 0; number < $(nproc --all); number++)); do
    cat <<END
processor	: $number
Features	: fp asimd
CPU implementer	: 0x41
CPU architecture: 8
CPU variant	: 0x1
CPU part	: 0xd40
CPU revision	: 1

END
  done >system/proc/cpuinfo
}

prepare() {
  unpack_python
  describe_cpu
  python3 -m pip install -q --target packages --python-version 3.11 --only-binary :all: \
    --platform=manylinux{_2_{28,27,25,18},2014}_aarch64 \
    "${newest_torch[@]}" "${test_packages[@]}" transformers deflate kornia-rs
  # The script names itself as the interpreter, so that subprocesses are emulated too.
  cat >python <<END
#!/bin/sh
export PYTHONHOME="$environment/system/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$environment/packages"
exec qemu-aarch64 -L "$environment/system" -0 "\$0" "$environment/system/usr/bin/python3.11" "\$@"
END
  chmod +x python
}

check() {
  local headers=$environment/system/usr/include
  aarch64-linux-gnu-g++ "${core_flags[@]}" -fPIC -isystem "$headers/python3.11" -idirafter "$headers" \
    hf_fastpatch/csrc/*.cpp -o hf_fastpatch/_core.abi3.so
  export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONPATH=$PWD
  QEMU_CPU=${cpus[0]} "$environment/python" -m pytest "$@"
  for cpu in "${cpus[@]:1}"; do
    QEMU_CPU=$cpu "$environment/python" -m pytest -k float "$@"
  done
}
