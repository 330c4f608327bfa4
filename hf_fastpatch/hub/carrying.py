"""The two files of an export: the loader, and the package that it carries.

They depend only on the package's own files, so that anyone can make them again and compare.
"""

import base64
import hashlib
import io
import re
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from .remote_code import platform_name

LOADER, PACKAGE = "fastpatch.py", "fastpatch_package.py"
_ROOT = Path(__file__).parent.parent
_CORE_NAMES = ("_core.abi3.so", "_core.pyd")
_WHEEL_SYSTEMS = {
    "manylinux": "linux",
    "linux": "linux",
    "musllinux": "musl",
    "macosx": "darwin",
    "win": "win32",
}
_WHEEL_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "arm64", "arm64": "arm64"}
_HEADER = f'''"""hf_fastpatch {__version__}, under the Apache License 2.0, as a zip file in base64.

`fastpatch.py` checks and unpacks it, and never runs this file.
"""

'''

Files = dict[str, bytes]


def _is_carried(name: str) -> bool:
    return name.endswith(".py") and not name.startswith(
        ("hf_fastpatch/cli/", "hf_fastpatch/__main__")
    )


def _with_plain_line_ends(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")


def _sources() -> Files:
    paths = {
        f"hf_fastpatch/{path.relative_to(_ROOT).as_posix()}": path for path in _ROOT.rglob("*.py")
    }
    return {
        n: _with_plain_line_ends(path.read_bytes()) for n, path in paths.items() if _is_carried(n)
    }


def _core_of_wheel(path: Path, sources: Files) -> Files:
    tag = re.fullmatch(r".*-([a-z]+)[^-]*?_(x86_64|amd64|aarch64|arm64)\.whl", path.name)
    if not (tag and tag[1] in _WHEEL_SYSTEMS and zipfile.is_zipfile(path)):
        raise ValueError(
            f"{path} is not a wheel for one platform, with the name that it was built with"
        )
    with zipfile.ZipFile(path) as wheel:
        theirs = {
            n: _with_plain_line_ends(wheel.read(n)) for n in wheel.namelist() if _is_carried(n)
        }
        name = next((n for n in _CORE_NAMES if f"hf_fastpatch/{n}" in wheel.namelist()), None)
        if theirs != sources or not name:
            raise ValueError(f"{path} lacks this source or the core; build it from the same commit")
        platform = f"{_WHEEL_SYSTEMS[tag[1]]}-{_WHEEL_MACHINES[tag[2]]}"
        return {f"cores/{platform}/{name}": wheel.read(f"hf_fastpatch/{name}")}


def _own_core() -> Files:
    found = [path for name in _CORE_NAMES if (path := _ROOT / name).exists()]
    return {f"cores/{platform_name()}/{path.name}": path.read_bytes() for path in found}


def _refuse_local_paths(cores: Files) -> None:
    folders = {Path.home(), Path(sys.prefix), Path(sys.base_prefix), _ROOT.parent}
    for name, content in cores.items():
        for folder in folders:
            if len(folder.parts) > 1 and folder.name != "usr" and bytes(folder) + b"/" in content:
                raise ValueError(
                    f"{name} holds the path {folder}, as a build with debugging information does; "
                    "build the package again without that, or export with --source-only"
                )


def code_files(source_only: bool = False, wheels: Sequence[str | Path] = ()) -> Files:
    """In the order of writing. A wheel's core takes the place of ours for the same platform."""
    if source_only and wheels:
        raise ValueError("an export of the source alone takes no wheels")
    sources, cores = _sources(), {} if source_only else _own_core()
    for wheel in wheels:
        cores |= _core_of_wheel(Path(wheel), sources)
    if not cores and not source_only:
        raise ValueError(
            "this installation has no compiled core to carry; reinstall it with a C++ compiler, "
            "give a wheel, or export with --source-only"
        )
    _refuse_local_paths(cores)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        for name, content in sorted((sources | cores).items()):
            member = zipfile.ZipInfo(name)  # which is dated 1980
            member.create_system = 3
            writer.writestr(member, content, zipfile.ZIP_DEFLATED)
    digest = hashlib.sha256(archive.getvalue()).hexdigest()
    loader = sources["hf_fastpatch/hub/remote_code.py"].replace(
        b'SHA256 = ""', f'SHA256 = "{digest}"'.encode()
    )
    # In one line, which transformers' searches for imports pass over at once.
    package = _HEADER.encode() + b'ARCHIVE = """' + base64.b64encode(archive.getvalue()) + b'"""\n'
    return {PACKAGE: package, LOADER: loader}


def platforms_in(files: Files) -> list[str]:
    content = base64.b64decode(files[PACKAGE].partition(b'ARCHIVE = """')[2])
    names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    return [name.split("/")[1] for name in names if name.startswith("cores/")]
