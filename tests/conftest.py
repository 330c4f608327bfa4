import gc
import os
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

_home = tempfile.TemporaryDirectory()
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
for _name in ("COMPARE", "ENGINE", "ISA", "LEDGER", "OFF", "STRICT", "VLLM"):
    os.environ.pop(f"HF_FASTPATCH_{_name}", None)
os.environ.pop("HF_TOKEN", None)
# Importing torch and transformers makes a million objects and little garbage. The garbage collector
# waits until the tests are collected, and then leaves those objects alone.
gc.disable()

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from support import tiny_models

import hf_fastpatch
from hf_fastpatch.engines.native import core
from hf_fastpatch.engines.native import engine as native
from hf_fastpatch.report import messages as once

if core.MISSING:
    pytest.exit(f'{core.MISSING}. Run: pip install -e ".[test]"', 1)

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("HF_FASTPATCH_TEST_EXAMPLES", 40)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Adds the markers `slow` and `engines` by the rules that pyproject.toml gives for them."""
    cases = yield
    for index, case in enumerate(cases if isinstance(cases, list) else []):
        sweep = case.get_closest_marker("sweep")
        if sweep and index % sweep.kwargs["keep_one_in"]:
            case.add_marker("slow")
        if case.path.parent.name == "engines" or "engine" in case.fixturenames:
            case.add_marker("engines")
    return cases


@pytest.fixture(autouse=True)
def clean_slate():
    torch.set_num_threads(1)
    once._said.clear()
    yield
    hf_fastpatch.disable()


@pytest.fixture(params=[*core.INSTRUCTION_SETS, "portable"])
def engine(request, monkeypatch):
    """Forces each instruction set in turn, then the portable engine."""
    variable = "HF_FASTPATCH_ENGINE" if request.param == "portable" else "HF_FASTPATCH_ISA"
    monkeypatch.setenv(variable, request.param)
    return request.param


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def threads(request, monkeypatch, clean_slate):
    torch.set_num_threads(request.param)
    if request.param > 1:  # small inputs then take the paths of large ones
        monkeypatch.setattr(native, "_BYTES_PER_THREAD", 1)
        monkeypatch.setattr(native, "_STREAMING_BYTES", 0)
    return request.param


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Gives the URL, on loopback, of a temporary file."""
    root = tmp_path_factory.getbasetemp()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=root))
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        yield lambda path: address + quote(Path(path).relative_to(root).as_posix())
        server.shutdown()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {
        kind: tiny_models.build(tmp_path_factory.mktemp(kind), kind) for kind in tiny_models.KINDS
    }


@pytest.fixture(params=tiny_models.KINDS)
def checkpoint(request, checkpoints):
    return checkpoints[request.param]
