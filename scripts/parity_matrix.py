"""Run the test suite on several versions of transformers, and print a Markdown table.

python scripts/parity_matrix.py 4.57.1 5.0 5.12 newest
python scripts/parity_matrix.py --env .venv-old "4.57.1 torch==2.6.0 torchvision==0.21.0"

Each argument is a version of transformers, perhaps followed by other requirements. They are
installed one after another into one environment, where they stay until something replaces them.
"""

import argparse
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
COLUMNS = ["transformers", "torch", "pillow"]
# The long sweeps over our engines test nothing that differs between versions of transformers.
MARKERS = "not (slow and engines)"


def requirements(row: str) -> list[str]:
    version, *others = row.split()
    pin = {0: "", 1: f"=={version}.*"}.get(version.count("."), f"=={version}")
    return [f"transformers{pin}", *others]


def run_row(python: Path, row: str) -> tuple[list[str], bool]:
    """The table's cells, and whether everything passed."""

    def module(*command: str, check: bool = True) -> int:
        arguments = [str(python), "-m", *command]
        return subprocess.run(arguments, cwd=ROOT, check=check, stdout=sys.stderr).returncode

    # The newest versions install `kernels`, and older ones import it when they find it, and fail.
    module("pip", "uninstall", "--quiet", "--yes", "kernels")
    module("pip", "install", "--quiet", "--upgrade", "-e", ".[test]", *requirements(row))
    listing = f"import importlib.metadata as m; print(*map(m.version, {COLUMNS}))"
    versions = subprocess.check_output([python, "-c", listing], text=True).split()
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        options = "-q", "-n", "2", "-m", MARKERS, f"--junitxml={report}"
        status = module("pytest", *options, check=False)
        counts = ElementTree.parse(report).getroot()[0].attrib
    skipped, failed = int(counts["skipped"]), int(counts["failures"]) + int(counts["errors"])
    passed = int(counts["tests"]) - skipped - failed
    return [*versions, str(passed), str(skipped), str(failed)], status == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="+", metavar="VERSION")
    parser.add_argument("--env", type=Path, default=ROOT / ".venv-matrix", help="made if missing")
    args = parser.parse_args()
    if not args.env.exists():
        venv.create(args.env, with_pip=True)
    python = args.env.absolute() / ("Scripts" if sys.platform == "win32" else "bin") / "python"

    header = [*COLUMNS, "passed", "skipped", "failed"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    all_passed = True
    for row in args.rows:
        cells, passed = run_row(python, row)
        print("|", " | ".join(cells), "|", flush=True)
        all_passed &= passed
    raise SystemExit(not all_passed)


if __name__ == "__main__":
    main()
