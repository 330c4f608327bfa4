# shellcheck shell=bash disable=SC2154
# Python for Windows, with the Windows wheels of torch and Pillow, under Wine.

export WINEPREFIX=$environment/wine WINEDEBUG=-all LANG=C.UTF-8
export WINEPATH="Z:$environment/python;Z:$environment/python/Library/bin"
# torch needs Microsoft's runtime libraries, which come with Python, in place of Wine's. Wine's
# installers and its debugger are switched off, because they would wait for an answer.
runtime=ucrtbase,msvcp140,vcruntime140,vcruntime140_1,vcomp140
export WINEDLLOVERRIDES="$runtime=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe="
export KMP_AFFINITY=disabled OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

in_wine() {
  # Under Wine, Python starts only if its standard streams are pipes.
  : | /usr/lib/wine/wine64 "$@" 2>&1 | cat
}

prepare() {
  CONDA_OVERRIDE_WIN=10 micromamba create -q -y -p "$environment/python" --platform win-64 \
    -c conda-forge python=3.12
  local install=(python3 -m pip install -q --no-compile --only-binary :all:
    --target python/Lib/site-packages --python-version 3.12 --platform win_amd64)
  # pip would choose dependencies for this system, and so add CUDA to torch and leave out colorama.
  "${install[@]}" --no-deps "${newest_torch[@]}"
  "${install[@]}" "${test_packages[@]}" colorama deflate jinja2 kornia-rs networkx pillow pyarrow \
    setuptools sympy transformers
  # Wine 8 lacks three functions, which the modules _wmi and shutil and Rust extensions call.
  rm python/DLLs/_wmi.pyd
  echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' >python/Lib/site-packages/wine.pth
  x86_64-w64-mingw32-gcc -shared -x c - -o python/bcryptprimitives.dll <<'END'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL ProcessPrng(BYTE *data, SIZE_T size) { return RtlGenRandom(data, size); }
END
  in_wine reg add 'HKCU\Software\Wine' /v Version /d win10 /f
}

check() {
  # GCC does not align the stack for AVX on Windows, so its vector moves must not assume that.
  x86_64-w64-mingw32-g++ "${core_flags[@]}" -static -Wa,-muse-unaligned-vector-move -DMS_WIN64 \
    -isystem "$environment/python/include" hf_fastpatch/csrc/*.cpp \
    "$environment/python/libs/python3.lib" -o hf_fastpatch/_core.pyd
  in_wine "$environment/python/python.exe" setup.py -q egg_info # an export reads this metadata
  PYTHONPATH=Z:$PWD in_wine "$environment/python/python.exe" -m pytest "$@"
}
