"""Loads hf_fastpatch's processors, whose output is that of transformers' own, bit for bit.

An installed hf_fastpatch is used if there is one. Otherwise the copy in `fastpatch_package.py` is:
a zip file of the package's Python source and, unless it was left out, its compiled core. That file
is only ever read as data. It must have the SHA-256 below, and is unpacked into transformers' cache
of modules. Nothing is downloaded. If any of this fails, transformers' own processors run.
"""

import base64
import compileall
import hashlib
import importlib
import io
import os
import platform
import sys
import tempfile
import time
import warnings
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

if TYPE_CHECKING:  # this line makes transformers keep that file beside this one
    from .fastpatch_package import ARCHIVE  # type: ignore[import-not-found] # noqa: F401

SHA256 = ""


def platform_name() -> str:
    machine = platform.machine().lower().replace("amd64", "x86_64").replace("aarch64", "arm64")
    is_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
    return f"{'musl' if is_musl else sys.platform}-{machine}"


def read_archive(folder: Path, sha256: str) -> zipfile.ZipFile:
    for _ in range(10):  # another process may be copying the file at this moment
        text = (folder / "fastpatch_package.py").read_bytes().partition(b'ARCHIVE = """')[2]
        content = base64.b64decode(text + b"==") if text.rstrip().endswith(b'"""') else b""
        if hashlib.sha256(content).hexdigest() == sha256:
            return zipfile.ZipFile(io.BytesIO(content))
        time.sleep(0.1)
    raise ValueError("fastpatch_package.py does not have the SHA-256 that fastpatch.py states")


def _unpack(archive: zipfile.ZipFile, folder: Path) -> Path:
    """Each file is compared, and replaced whole, so any number of processes can do this at once."""
    is_new, here = False, platform_name()
    for member in archive.namelist():
        name = member.replace(f"cores/{here}/", "hf_fastpatch/")
        if name.startswith("hf_fastpatch/"):
            path, content = folder / name, archive.read(member)
            if not path.is_file() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                (partial := path.with_suffix(f".{os.urandom(8).hex()}")).write_bytes(content)
                is_new = bool(partial.replace(path))
    if is_new:
        compileall.compile_dir(folder, quiet=2, force=True)
    return folder


@cache
def _package() -> Any:
    try:
        if not find_spec("hf_fastpatch"):
            archive = read_archive(Path(__file__).parent, SHA256)
            kept = Path(transformers.utils.HF_MODULES_CACHE, "hf_fastpatch_carried")
            try:
                folder = _unpack(archive, kept / f"{SHA256[:16]}-{platform_name()}")
            except OSError:
                folder = _unpack(archive, Path(tempfile.mkdtemp(prefix="hf-fastpatch-")))
            sys.path.append(str(folder))
        return importlib.import_module("hf_fastpatch.hub.remote_classes")
    except Exception as error:
        warnings.warn(f"hf_fastpatch: transformers' own code runs: {error}", stacklevel=1)
        return None


def _asks_for_pillow(otherwise: bool) -> bool:
    """AutoImageProcessor does not pass `use_fast` or `backend` on, so we look at what it chose."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == "transformers.models.auto.image_processing_auto":
            chosen = frame.f_locals
            return chosen["backend"] == "pil" if "backend" in chosen else not chosen["use_fast"]
    return otherwise


def upstream_class(name: str) -> Any:
    """The class that would be loaded without this file."""
    stem = name.removeprefix("FastPatch").removesuffix("Fast").removesuffix("Pil")
    stem = "Qwen2VLImageProcessor" if stem == "ImageProcessor" else stem  # release 0.1.0's name
    if stem.endswith("VideoProcessor"):
        return getattr(transformers, stem)
    is_pillow = _asks_for_pillow(otherwise=name.endswith("Pil"))
    has_new_names = find_spec("transformers.image_processing_backends")  # from transformers 5.4
    suffix = "Pil" * is_pillow if has_new_names else "Fast" * (not is_pillow)
    return getattr(transformers, stem + suffix, None) or getattr(transformers, stem)


class _Upstream:
    """Loads upstream's class, which returning itself would have marked as remote code for good."""

    @classmethod
    def register_for_auto_class(cls) -> None:
        pass

    @classmethod
    def from_dict(cls, *args: Any, **kwargs: Any) -> Any:
        return upstream_class(cls.__name__).from_dict(*args, **kwargs)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        return upstream_class(cls.__name__).from_pretrained(*args, **kwargs)


def __getattr__(name: str) -> Any:
    package = None if name.startswith("__") else _package()
    if found := package and package.attribute_of(sys.modules[__name__], name):
        return found
    if name.startswith("FastPatch"):
        return type(name, (_Upstream,), {})
    raise AttributeError(name)
