# shellcheck shell=bash disable=SC2154
# Another Python on this machine, into which the package is installed as a user would install it.

case $platform in
  # These are the pins of Qwen's fine-tuning recipe that concern our dependencies.
  oldest) python=python=3.10 pins=(torch==2.6.0 torchvision==0.21.0 transformers==4.57.1 triton==3.2.0) ;;
  free-threaded) python=python-freethreading=3.14 pins=("${newest_torch[@]}") ;;
  *) python=python=$platform pins=("${newest_torch[@]}") ;;
esac

prepare() {
  micromamba create -q -y -p "$environment/python" -c conda-forge "$python" pip
  python/bin/python -m pip install -q --no-compile "${pins[@]}" "${test_packages[@]}"
}

check() {
  export PATH=$environment/python/bin:$PATH
  python -m pip freeze --exclude hf-fastpatch >installed-before.txt
  python -m pip install -q .
  if python -m pip freeze | grep -vxFf - installed-before.txt; then
    echo "Installing hf_fastpatch replaced the packages above." >&2
    return 1
  fi
  python -m pytest "$@"
}
