"""Builds the C++ core. Everything else about the package is in pyproject.toml."""

import os
import sys
from glob import glob

from setuptools import Extension, setup

# Contraction stays off because a fused multiply-add rounds differently from upstream's steps.
if sys.platform == "win32":
    FLAGS = ["/std:c++17", "/O2", "/fp:precise", "/EHsc"]
else:
    FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "hf_fastpatch._core",
            sources=sorted(glob("hf_fastpatch/csrc/*.cpp")),
            depends=sorted(glob("hf_fastpatch/csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS,
            py_limited_api=True,
            # Without a compiler the portable engine serves, but a released wheel needs its core.
            optional="CIBUILDWHEEL" not in os.environ,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
