"""`--ray`, on a local cluster."""

import json
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import QWEN3, assert_same, linux_only, picture, run_python, upstream

from hf_fastpatch import load_result
from hf_fastpatch.cli import main
from hf_fastpatch.tools import workers

ray = pytest.importorskip("ray")
CODE = """
    import os, ray, sys
    from hf_fastpatch.cli import main
    from hf_fastpatch.tools import workers

    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    model, lost = sys.argv[1], os.path.abspath("lost")

    def losing(work, samples):
        if samples[0].row == 64 and not os.path.exists(lost):
            open(lost, "w").close()
            os._exit(1)
        return work(samples)

    on_ray, pickle = workers.on_ray, workers.pickle
    workers.on_ray = lambda work, *rest: on_ray(lambda samples: losing(work, samples), *rest)
    workers.pickle = ray.cloudpickle  # the workers cannot import a function of this script
    assert main(["scan", "a.jsonl", "in", "--model", model, "-o", "ray.parquet", "--ray"]) == 1
    workers.on_ray, workers.pickle = on_ray, pickle
    assert main(["run", "in", "--model", model, "-o", "out", "--ray"]) == 1
"""


@pytest.mark.slow
def test_scan_and_run_lose_nothing_with_a_worker(checkpoints, tmp_path, monkeypatch):
    from pyarrow import parquet

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for seed in range(4):
        picture(290, 330 + 40 * seed, seed).save(f"in/{seed}.png")
    (tmp_path / "in/4.png").write_text("not a picture")
    rows = (json.dumps({"image": f"in/{index % 5}.png"}) for index in range(200))
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    # Without the first, Ray takes the machine's outward address in place of loopback.
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    # Even with usage statistics off, Ray probes cloud metadata addresses unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    env["HOME"] = str(tmp_path)
    done = run_python(CODE, model := checkpoints["qwen3_vl"], env=os.environ | env)

    assert main(["scan", "a.jsonl", "in", "--model", model, "-o", "here.parquet"]) == 1
    there, here = (parquet.read_table(f"{where}.parquet") for where in ("ray", "here"))
    assert (tmp_path / "lost").exists() and len(there) == 205 and there.equals(here, True)
    assert "Wrote 4 of 5" in done.stdout and "in/4.png: cannot read" in done.stderr
    for seed in range(4):
        expected = upstream(config=QWEN3)(f"in/{seed}.png", return_tensors="pt")
        assert_same(load_result(f"out/{seed}.png.safetensors"), expected)


@pytest.fixture
def without_a_cluster(monkeypatch, tmp_path):
    """Stands in for `ray.init`, with Ray's own code for the two lookups, and nothing to reach."""
    import requests
    from ray._common.usage import usage_lib
    from ray._private.accelerators import TPUAcceleratorManager
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    seen = SimpleNamespace(urls=[], at_exit=[])

    def request(session, method, url, **_):
        seen.urls.append(url)
        raise requests.ConnectionError

    def init(address, resources=None, **_):
        seen.home = Path.home()
        ResourceAndLabelSpec(num_gpus=0, resources=resources).resolve(True, "127.0.0.1")
        usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))

    monkeypatch.setattr(requests.Session, "request", request)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a name was looked up"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket was connected"))
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: seen.at_exit.append(seen.home.exists()))
    monkeypatch.setattr(
        workers, "atexit", SimpleNamespace(register=(ending := ExitStack()).callback)
    )
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)})
    with ending:
        seen.exit = ending.close
        yield seen


def test_the_stand_in_notices_both_lookups(without_a_cluster):
    ray.init("local")
    assert any("169.254.169.254" in url for url in without_a_cluster.urls)
    assert any("instance/attributes" in url for url in without_a_cluster.urls)


@pytest.mark.parametrize(("address", "variable"), [("", ""), ("local", ""), ("", "local")])
def test_a_local_cluster_asks_no_metadata_address(without_a_cluster, address, variable):
    os.environ["RAY_ADDRESS"] = variable
    workers._connect(address)
    assert without_a_cluster.urls == []
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


@linux_only
def test_ray_sees_the_users_home_and_leaves_it_as_it_was(without_a_cluster, tmp_path):
    (tmp_path / ".local").mkdir()
    for name in (names := [".local/package", "ray_bootstrap_config.yaml"]):
        (tmp_path / name).write_text("the user's")
    workers._connect("")
    assert Path.home() == tmp_path != without_a_cluster.home
    assert (without_a_cluster.home / names[0]).read_text() == "the user's"
    without_a_cluster.exit()
    assert without_a_cluster.at_exit == [True] and not without_a_cluster.home.exists()
    assert {(tmp_path / name).read_text() for name in names} == {"the user's"}
