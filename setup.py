"""The C++ core, the packages and the dependencies. Everything else is in pyproject.toml."""

import os
import sys
import sysconfig
from contextlib import suppress
from glob import glob

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, FileError, PlatformError

# Contraction stays off because a fused multiply-add rounds differently from upstream's steps.
MSVC_FLAGS = ["/std:c++17", "/O2", "/fp:precise", "/EHsc"]
GCC_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"]
# GCC does not align the stack for AVX on Windows, so its vector moves must not assume that.
MINGW_FLAGS = [*GCC_FLAGS, "-Wa,-muse-unaligned-vector-move", "-DMS_WIN64"]
DEPENDENCIES = [
    "filelock",
    "huggingface-hub>=0.34",
    "packaging",
    "numpy>=1.26",
    "pillow>=11.2.1",
    "safetensors>=0.4.3",
    "torch>=2.6",
    "torchvision>=0.21",
    "tqdm",
    "transformers>=4.57,<6",
]
# The faster PNG decoder is taken only where it has wheels, and with it libdeflate, which verifies
# the checksum that it ignores. No marker can tell musl from glibc.
if "musl" not in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
    machines = "platform_machine in 'x86_64 AMD64 aarch64 arm64 ARM64'"
    for requirement in ("deflate>=0.9", "kornia-rs>=0.2"):
        DEPENDENCIES.append(f"{requirement}; python_version < '3.15' and {machines}")
# One core serves Python 3.11 and later. The limited API of 3.10 has no buffer protocol, and
# free-threaded Python has no limited API, so each of those gets a core of its own.
LIMITED_API = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")


NO_CORE = """
hf_fastpatch: THE C++ CORE DID NOT COMPILE ({error}).
hf_fastpatch: This build is pure Python. It gives the same results, several times more slowly.
hf_fastpatch: Install a C++17 compiler and Python's headers, and build it again.
"""


class BuildCore(build_ext):
    def build_extensions(self) -> None:
        # Python's own flags may name folders of this machine, and the core needs no library there.
        for name in ("linker_so", "linker_so_cxx"):
            if words := getattr(self.compiler, name, None):
                setattr(self.compiler, name, [word for word in words if "-rpath" not in word])
        (core,), kind = self.extensions, self.compiler.compiler_type
        core.extra_compile_args = {"msvc": MSVC_FLAGS, "mingw32": MINGW_FLAGS}.get(kind, GCC_FLAGS)
        if kind == "mingw32":  # Python does not look for the compiler's own libraries on the path
            core.extra_link_args = ["-static"]
        super().build_extensions()

    def run(self) -> None:
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError) as error:
            if "CIBUILDWHEEL" in os.environ:  # a released wheel needs its core
                raise
            self._go_without(error)
            return
        # Python that is started in a clone imports the clone, so that needs the core as well.
        if not self.inplace:
            with suppress(FileError):  # the source tree may be read-only
                self.copy_extensions_to_source()

    def _go_without(self, error: Exception) -> None:
        """The portable engine serves, and the wheel is named for any platform."""
        print(NO_CORE.format(error=error), file=sys.stderr)
        device = "CONOUT$" if sys.platform == "win32" else "/dev/tty"  # pip hides a build's output
        with suppress(OSError), open(device, "w", encoding="utf-8", errors="replace") as terminal:
            terminal.write(NO_CORE.format(error=error))
        for earlier in glob(os.path.join(self.build_lib, "hf_fastpatch", "_core*")):
            if earlier.endswith((".so", ".pyd")):
                os.remove(earlier)
        self.distribution.ext_modules = self.extensions = []
        if wheel := self.distribution.get_command_obj("bdist_wheel", create=False):
            wheel.root_is_pure = True


setup(
    install_requires=DEPENDENCIES,
    packages=[
        *find_namespace_packages(include=["hf_fastpatch*"], exclude=["*.csrc"]),
        "hf_fastpatch.model_cards",
    ],
    package_dir={"hf_fastpatch": "hf_fastpatch", "hf_fastpatch.model_cards": "model_cards"},
    ext_modules=[
        Extension(
            "hf_fastpatch._core",
            sources=sorted(glob("hf_fastpatch/csrc/*.cpp")),
            depends=sorted(glob("hf_fastpatch/csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if LIMITED_API else [],
            py_limited_api=LIMITED_API,
        )
    ],
    cmdclass={"build_ext": BuildCore},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if LIMITED_API else {},
)
