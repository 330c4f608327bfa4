"""The Ray Data example, on a local cluster."""

import os

import pytest
from support import QWEN3, ROOT, picture, run_python, upstream

pytest.importorskip("ray")


def test_the_example(checkpoints, tmp_path):
    from pyarrow import parquet

    (tmp_path / "in").mkdir()
    for seed in range(4):
        picture(90, 130 + 40 * seed, seed).save(tmp_path / "in" / f"{seed}.png")
    code = """
        import ray, runpy, sys
        ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """
    # Without the first, Ray takes the machine's outward address in place of loopback.
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    # Even with usage statistics off, Ray probes cloud metadata addresses unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    env["HOME"] = str(tmp_path)
    arguments = (
        ROOT / "examples/ray_data.py",
        checkpoints["qwen3_vl"],
        tmp_path / "in",
        tmp_path / "out",
    )
    run_python(code, *arguments, env=os.environ | env)
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    assert len(rows) == 4
    for row in rows:
        expected = upstream(config=QWEN3)(row["path"])
        assert row["pixel_values"] == expected["pixel_values"].numpy().tobytes()
        assert [row["image_grid_thw"]] == expected["image_grid_thw"].tolist()
