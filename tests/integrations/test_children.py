"""A child process is switched on if its parent is, however it is started."""

import multiprocessing

import pytest
from support import orientation, picture, run_python

SCRIPT = """
import multiprocessing, sys

def state():
    import PIL.Image, qwen_vl_utils
    size = qwen_vl_utils.fetch_image({"image": sys.argv[2]}).size
    return size, hasattr(PIL.Image.Image.resize, "__wrapped__")

def pillow_is_patched():
    import PIL.Image
    return hasattr(PIL.Image.Image.resize, "__wrapped__")

def in_a_child(function):
    from concurrent.futures import ProcessPoolExecutor
    with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
        return pool.submit(function).result()

def in_a_grandchild():
    return in_a_child(pillow_is_patched)

if __name__ == "__main__":
    import hf_fastpatch
    assert not in_a_child(pillow_is_patched)  # a fork server now runs already
    with hf_fastpatch.enable(pillow=True):
        assert in_a_child(state) == ((56, 84), True)
        assert in_a_child(in_a_grandchild)
    assert not in_a_child(pillow_is_patched)
"""


@pytest.mark.parametrize("method", sorted({*multiprocessing.get_all_start_methods()} - {"fork"}))
@pytest.mark.sweep(keep_one_in=2)
def test_a_child_agrees_with_its_parent(tmp_path, method):
    pytest.importorskip("qwen_vl_utils")
    picture(56, 84).save(tmp_path / "turned.jpg", exif=orientation(6))
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run_python(
        "import subprocess, sys; subprocess.check_call([sys.executable, *sys.argv[1:]])",
        script,
        method,
        tmp_path / "turned.jpg",
    )
