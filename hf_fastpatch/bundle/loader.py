"""Loads hf_fastpatch's processors, whose output is that of transformers' own, bit for bit.

An installed hf_fastpatch is used if there is one. Otherwise the copy in `fastpatch_package.py` is:
a zip file of the package's Python source and, unless it was left out, its compiled core. That file
is only ever read as data, and must have the SHA-256 below. If this Python and its libraries are
ones that the copy supports, it is unpacked into transformers' cache of modules. Nothing is
downloaded. If any of this fails, transformers' own processors run, and a warning says why.

This file has to run on every Python that transformers supports, from 3.9.
"""

from __future__ import annotations

import base64
import compileall
import hashlib
import importlib
import io
import os
import platform
import stat
import sys
import sysconfig
import tempfile
import time
import warnings
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from packaging.requirements import Requirement
from packaging.version import Version

if TYPE_CHECKING:  # this line makes transformers keep that file beside this one
    from .fastpatch_package import ARCHIVE  # type: ignore[import-not-found] # noqa: F401

# An export fills in these two.
VERSION = ""
SHA256 = ""

REQUIREMENTS = "hf_fastpatch/requirements.txt"  # in the archive
_ENTRY_POINT = "hf_fastpatch.hub.remote_classes"
_UNPACKED = "hf_fastpatch_carried"


def platform_name() -> str:
    # On Windows, `machine` names the processor even for a Python that runs under emulation.
    is_windows = sys.platform == "win32"
    machine = sysconfig.get_platform().removeprefix("win-") if is_windows else platform.machine()
    machine = machine.lower().replace("amd64", "x86_64").replace("aarch64", "arm64")
    is_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
    bits = "" if sys.maxsize > 2**32 else "-32bit"
    return f"{'musl' if is_musl else sys.platform}-{machine}{bits}"


def core_tags() -> list[str]:
    """The builds of the core that this Python can load, best first, with a wheel's ABI tags."""
    if sys.implementation.name != "cpython":
        return []
    minor = sys.version_info[1]
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # it would crash in a core of the stable ABI
        abis = [f"cp3{minor}-cp3{minor}t"]
    else:
        abis = [f"cp3{minor}-cp3{minor}", *(f"cp3{oldest}-abi3" for oldest in range(minor, 1, -1))]
    return [f"{abi}-{platform_name()}" for abi in abis]


def read_archive(folder: Path, sha256: str) -> zipfile.ZipFile:
    for _ in range(10):  # another process may be copying the file at this moment
        text = (folder / "fastpatch_package.py").read_bytes().partition(b'ARCHIVE = """')[2]
        content = base64.b64decode(text + b"==") if text.rstrip().endswith(b'"""') else b""
        if hashlib.sha256(content).hexdigest() == sha256:
            return zipfile.ZipFile(io.BytesIO(content))
        time.sleep(0.1)
    raise ValueError(
        "fastpatch_package.py does not have the SHA-256 that fastpatch.py states; "
        "download the export again"
    )


def _core_in(archive: zipfile.ZipFile) -> str | None:
    """The archive's member that is a core for this Python."""
    cores = {name.split("/")[1]: name for name in archive.namelist() if name.startswith("cores/")}
    return next((cores[tag] for tag in core_tags() if tag in cores), None)


def _version_of(name: str) -> str | None:
    if name == "python":
        return ".".join(map(str, sys.version_info[:3]))
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _check_environment(archive: zipfile.ZipFile) -> None:
    """No installer has checked the bundled copy's requirements, so this does."""
    unmet = []
    for needed in map(Requirement, archive.read(REQUIREMENTS).decode().splitlines()):
        found = _version_of(needed.name)
        # The package runs without a library that it requires on some platforms only.
        if needed.marker and not (found and needed.marker.evaluate()):
            continue
        if not (found and needed.specifier.contains(found, prereleases=True)):
            unmet.append(f"{needed.name}{needed.specifier} (found {found or 'none'})")
    if unmet:
        raise RuntimeError(
            f"this export carries hf_fastpatch {VERSION}, which needs {', '.join(unmet)}; "
            "install what it needs to get its speed"
        )
    if sys.implementation.name != "cpython":
        raise RuntimeError(
            f"this export carries hf_fastpatch {VERSION}, but no build of it for "
            f"{sys.implementation.name} {_version_of('python')}; use CPython"
        )


def _write_files(archive: zipfile.ZipFile, folder: Path) -> Path:
    """Each file that differs is replaced atomically, so many processes can do this at once."""
    members = {name: name for name in archive.namelist() if name.startswith("hf_fastpatch/")}
    if core := _core_in(archive):
        members[f"hf_fastpatch/{Path(core).name}"] = core
    is_new = False
    for name, member in members.items():
        path, content = folder / name, archive.read(member)
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.urandom(8).hex()}")
            try:
                partial.write_bytes(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            is_new = True
    if is_new:
        compileall.compile_dir(folder, quiet=2, force=True)
    return folder


def _private_folder() -> Path:
    """A temporary folder that all of a user's processes share, and that nobody else can change."""
    if sys.platform == "win32":  # where each user has a temporary folder of their own
        return Path(tempfile.gettempdir(), _UNPACKED)
    folder = Path(tempfile.gettempdir(), f"{_UNPACKED}-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(
            f"the cache of modules cannot be written, and {folder} is not a private folder of "
            "yours; set HF_MODULES_CACHE to a folder that you can write to"
        )
    return folder


def _unpack(archive: zipfile.ZipFile) -> Path:
    """Several Pythons may share a cache, so each build of the core gets a folder of its own."""
    core = _core_in(archive)
    name = f"{SHA256[:16]}-{core.split('/')[1] if core else 'source'}"
    try:
        return _write_files(archive, Path(transformers.utils.HF_MODULES_CACHE, _UNPACKED, name))
    except OSError:
        return _write_files(archive, _private_folder() / name)


def _has_same_source(archive: zipfile.ZipFile, folder: Path) -> bool:
    return all(
        (folder / name).is_file() and (folder / name).read_bytes() == archive.read(name)
        for name in archive.namelist()
        if name.endswith(".py")
    )


def _warn(message: str) -> None:
    warnings.warn(f"hf_fastpatch: {message}.", stacklevel=2)


def _use_existing_copy(archive: zipfile.ZipFile, folder: Path) -> Any:
    """A process can hold one copy of the package: an installed one, or an earlier export's."""
    is_installed = not folder.parent.name.startswith(_UNPACKED)
    if not is_installed:
        _check_environment(archive)
    version = getattr(importlib.import_module("hf_fastpatch"), "__version__", "0")
    if is_installed:
        origin, advice = "is installed", "upgrade or uninstall hf_fastpatch"
    else:
        origin, advice = "came with another export", "load this one first, in a new process"
    conflict = f"this export carries hf_fastpatch {VERSION}, but {version} {origin}"
    try:
        package = importlib.import_module(_ENTRY_POINT)
    except Exception as error:
        is_too_old = Version(version) < Version("0.3")  # which introduced the entry point
        reason = "is too old for it" if is_too_old else f"fails to import ({error})"
        raise RuntimeError(f"{conflict} and {reason}; {advice}") from error
    if Version(version) < Version(VERSION):
        _warn(f"{conflict} and runs instead; to get the newer code, {advice}")
    elif not is_installed and _core_in(archive) and not find_spec("hf_fastpatch._core"):
        if _has_same_source(archive, folder):  # a core fits only the source that it came with
            package.add_core(_unpack(archive) / "hf_fastpatch")
        else:
            _warn(
                f"{conflict} and runs instead, without a compiled core; to get the core, {advice}"
            )
    return package


def _load_package() -> Any:
    """The package's entry point, or None where transformers' own code has to run."""
    try:
        archive = read_archive(Path(__file__).parent, SHA256)
        existing = find_spec("hf_fastpatch")
        if existing and existing.origin:  # a folder that merely has this name has no origin
            return _use_existing_copy(archive, Path(existing.origin).parent.parent)
        _check_environment(archive)
        sys.path.append(str(_unpack(archive)))
        return importlib.import_module(_ENTRY_POINT)
    except Exception as error:
        _warn(f"transformers' own code runs: {error}")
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


class _UpstreamLoader:
    """Loads transformers' own class. Returning that class would mark it as remote for good."""

    @classmethod
    def register_for_auto_class(cls) -> None:
        pass

    @classmethod
    def from_dict(cls, *args: Any, **kwargs: Any) -> Any:
        return upstream_class(cls.__name__).from_dict(*args, **kwargs)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        return upstream_class(cls.__name__).from_pretrained(*args, **kwargs)


# This is not left to the first use of a class: transformers 4.57 runs the loaders of two folders
# with one name in the same module, where the second finds the classes of the first.
_package = _load_package() if SHA256 else None


def __getattr__(name: str) -> Any:
    package = None if name.startswith("__") else _package
    if found := package and package.attribute_of(sys.modules[__name__], name):
        return found
    if name.startswith("FastPatch"):
        return type(name, (_UpstreamLoader,), {})
    raise AttributeError(name)
