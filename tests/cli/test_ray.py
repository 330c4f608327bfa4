"""`--ray`, on a local cluster."""

import json
import os

import pytest
from support import QWEN3, assert_same, picture, run_python, upstream

from hf_fastpatch import load_result
from hf_fastpatch.cli import main

pytest.importorskip("ray")
CODE = """
    import os, ray, sys
    from hf_fastpatch.cli import main, scan

    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    model, lost = sys.argv[1], os.path.abspath("lost")

    class Losing(scan.Measure):
        def __call__(self, samples):
            if samples[0].row == 64 and not os.path.exists(lost):
                open(lost, "w").close()
                os._exit(1)
            return super().__call__(samples)

    scan.Measure = Losing
    scan.workers.pickle = ray.cloudpickle  # the workers cannot import a class of this script
    assert main(["scan", "a.jsonl", "in", "--model", model, "-o", "ray.parquet", "--ray"]) == 1
    assert main(["run", "in", "--model", model, "-o", "out", "--ray"]) == 1
"""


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
