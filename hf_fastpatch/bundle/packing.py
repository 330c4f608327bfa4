"""The two files of an export: the loader, and the archive of this package.

They depend only on the package's own files, so that anyone can make them again and compare.
"""

import base64
import hashlib
import io
import os
import re
import sys
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from .. import __version__
from ..engines.native.core import STABLE_ABI_CORES, core_file
from .loader import REQUIREMENTS, core_tags, platform_name

LOADER, PACKAGE = "fastpatch.py", "fastpatch_package.py"
_ROOT = Path(__file__).parent.parent
_DISTRIBUTION = "hf-fastpatch"
_CORE_IN_WHEEL = r"hf_fastpatch/_core(\.[\w-]+)?\.(so|pyd)"
_WHEEL_NAME = (
    r".*-(?P<abi>cp3\d+-(abi3|cp3\d+t?))"
    r"-(?P<system>[a-z]+)[^-]*?_(?P<machine>x86_64|amd64|aarch64|arm64)\.whl"
)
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


def _is_bundled(name: str) -> bool:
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
        n: _with_plain_line_ends(path.read_bytes()) for n, path in paths.items() if _is_bundled(n)
    }


def _requirements() -> bytes:
    """What an installer would check: Python's version, and the required dependencies."""
    if (bundled := _ROOT.parent / REQUIREMENTS).exists():  # this copy came with an export
        return bundled.read_bytes()
    try:
        declared = metadata.metadata(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        raise ValueError(
            "an export states the package's requirements, which only an installed package "
            "knows; install hf_fastpatch with pip first"
        ) from None
    libraries = [line for line in declared.get_all("Requires-Dist", []) if "extra ==" not in line]
    return "\n".join([f"python{declared['Requires-Python']}", *sorted(libraries), ""]).encode()


def _core_of_wheel(path: Path, sources: Files) -> Files:
    tag = re.fullmatch(_WHEEL_NAME, path.name)
    if not (tag and tag["system"] in _WHEEL_SYSTEMS and zipfile.is_zipfile(path)):
        raise ValueError(
            f"{path} is not a wheel for one platform, with the name that it was built with"
        )
    with zipfile.ZipFile(path) as wheel:
        theirs = {
            n: _with_plain_line_ends(wheel.read(n)) for n in wheel.namelist() if _is_bundled(n)
        }
        name = next((n for n in wheel.namelist() if re.fullmatch(_CORE_IN_WHEEL, n)), None)
        if theirs != sources or not name:
            raise ValueError(f"{path} lacks this source or the core; build it from the same commit")
        if tag["abi"].endswith("abi3") != (Path(name).name in STABLE_ABI_CORES):
            raise ValueError(f"the core in {path} is for another Python than its name says")
        platform = f"{_WHEEL_SYSTEMS[tag['system']]}-{_WHEEL_MACHINES[tag['machine']]}"
        return {f"cores/{tag['abi']}-{platform}/{Path(name).name}": wheel.read(name)}


def _installed_tags() -> list[str]:
    records = (d.read_text("WHEEL") or "" for d in metadata.distributions(name=_DISTRIBUTION))
    abis = re.findall(r"^Tag: (\w+-\w+)-", next(filter(None, records), ""), re.MULTILINE)
    return [f"{abi}-{platform_name()}" for abi in abis]


def _own_core() -> Files:
    """The installed core. It is tagged for this Python alone, unless its wheel declares more."""
    path, loadable = core_file(), core_tags()
    if not (path and loadable):
        return {}
    declared = _installed_tags() if path.name in STABLE_ABI_CORES else []
    tag = next((tag for tag in declared if tag in loadable), loadable[0])
    return {f"cores/{tag}/{path.name}": path.read_bytes()}


def _refuse_local_paths(cores: Files) -> None:
    folders = {Path.home(), Path(sys.prefix), Path(sys.base_prefix), _ROOT.parent}
    for name, content in cores.items():
        for folder in folders:
            prefix = os.fsencode(os.path.join(folder, ""))
            if len(folder.parts) > 1 and folder.name != "usr" and prefix in content:
                raise ValueError(
                    f"{name} holds the path {folder}, as a build with debugging information does; "
                    "build the package again without that, or export with --source-only"
                )


def code_files(source_only: bool = False, wheels: Sequence[str | Path] = ()) -> Files:
    """The two files, in the order to write them. A wheel's core replaces ours of the same tag."""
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
        for name, content in sorted((sources | cores | {REQUIREMENTS: _requirements()}).items()):
            member = zipfile.ZipInfo(name)  # which is dated 1980
            member.create_system = 3
            writer.writestr(member, content, zipfile.ZIP_DEFLATED)
    digest = hashlib.sha256(archive.getvalue()).hexdigest()
    loader = sources["hf_fastpatch/bundle/loader.py"].replace(
        b'VERSION = ""\nSHA256 = ""', f'VERSION = "{__version__}"\nSHA256 = "{digest}"'.encode()
    )
    # The archive is a single line, which transformers' search for imports skips quickly.
    package = _HEADER.encode() + b'ARCHIVE = """' + base64.b64encode(archive.getvalue()) + b'"""\n'
    return {PACKAGE: package, LOADER: loader}


def platforms_in(files: Files) -> list[str]:
    """The tag of each core, such as `cp311-abi3-linux-x86_64`."""
    content = base64.b64decode(files[PACKAGE].partition(b'ARCHIVE = """')[2])
    names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    return [name.split("/")[1] for name in names if name.startswith("cores/")]
