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
  [ "$platform" != free-threaded ] || stand_in_for_safetensors
}

# safetensors has no wheel for free-threaded Python, and building it needs Rust and its registry.
# transformers imports it, but these tests read no weights. So its compiled part is left out here.
stand_in_for_safetensors() {
  site=$(python/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  python/bin/python -m pip install -q --no-compile --no-deps --only-binary :all: \
    --python-version 3.11 --abi abi3 --target "$site" safetensors
  rm "$site"/safetensors/_safetensors_rust*.so
  cat >"$site/safetensors/_safetensors_rust.py" <<'END'
from importlib.metadata import version

__version__ = version("safetensors")


class SafetensorError(Exception):
    def __init__(self, *args, **kwargs):
        raise NotImplementedError("this environment lacks the compiled part of safetensors")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return SafetensorError
END
}

check() {
  export PATH=$environment/python/bin:$PATH
  python -m pip freeze --exclude hf-fastpatch >installed-before.txt
  python -m pip install -q .
  if python -m pip freeze | grep -vxFf - installed-before.txt; then
    echo "Installing hf_fastpatch replaced the packages above." >&2
    return 1
  fi
  if [ "$platform" = free-threaded ]; then
    export PYTHON_GIL=0 # torchvision imports Triton, which would turn the GIL back on
    # `run` writes its results with safetensors.
    set -- --deselect 'tests/cli/test_cli.py::test_a_name_that_the_outputs_encoding_lacks_is_escaped[run]' "$@"
  fi
  python -m pytest "$@"
}
