"""A forked child never waits for a lock, or a thread, that only its parent has."""

import gc
import weakref

import pytest
import torch
from support import ROOT, linux_only, ours, picture, run_python

from hf_fastpatch.engines.native import engine as native


@linux_only
def test_first_calls_import_nothing_unless_a_fork_would_wait_for_them(tmp_path):
    code = """
        import os, sys, threading, time
        from support import *
        from hf_fastpatch.common.probes import fork_lock

        folder = Path(sys.argv[1])
        Image.fromarray(noise(45, 70, 4)).save(folder / "a.png")
        for name in ("a.jpg", "a.webp"):
            picture().save(folder / name, exif=orientation(6))
        images, pillow, videos = ours(), ours(Pil), ours(Video3)
        unguarded = []

        class Watcher:
            def find_spec(self, name, *_):
                if not fork_lock._is_owned():
                    unguarded.append(name)

        sys.meta_path.insert(0, Watcher())
        for processor in (images, pillow):
            processor([picture(), noise(45, 70, 4), *folder.iterdir()], return_tensors="pt")
        images(noise(45, 70, 3).astype("float32"), output_dtype=torch.bfloat16)
        videos(noise(5, 64, 64, 3))
        assert not unguarded, unguarded

        def first_call():
            with fork_lock:
                started.set()
                time.sleep(0.2)

        torch.set_num_threads(2)
        torch.ones(1 << 22).sum()  # the child inherits OpenMP's pool, but not its threads
        started = threading.Event()
        threading.Thread(target=first_call).start()
        started.wait()
        if (child := os.fork()) == 0:
            import signal
            signal.alarm(60)
            fresh = ours(config=QWEN3)
            fresh([noise(700, 900, 4), picture(700, 900)])
            fresh(noise(700, 900, 4).astype("float32") / 255, do_rescale=False)
            ours(Video2)(noise(4, 700, 900, 3))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(code, tmp_path, cwd=ROOT / "tests")


FORK_DURING_A_FIRST_USE = """
    import faulthandler, os, sys, threading
    from hf_fastpatch.common import probes

    faulthandler.dump_traceback_later(120, exit=True)
    {prepare}
    started, forking, finished = threading.Event(), threading.Event(), threading.Event()

    def first_call():
        with probes.fork_lock:
            started.set()
            forking.wait()
            {work}
            finished.set()

    class Announcing:
        def __getattr__(self, name):
            forking.set()
            return getattr(lock, name)

    (thread := threading.Thread(target=first_call)).start()
    started.wait()
    lock, probes.fork_lock = probes.fork_lock, Announcing()
    if (child := os.fork()) == 0:
        os._exit(not (finished.is_set() == {waits} and lock.acquire(blocking=False)))
    thread.join()
    assert os.waitpid(child, 0)[1] == 0 and lock.acquire(blocking=False)
"""


@linux_only
@pytest.mark.parametrize(
    ("module", "work"),
    [
        ("logging", "logging.getLogger('new')"),
        ("concurrent.futures.thread", "concurrent.futures.ThreadPoolExecutor().submit(int)"),
    ],
)
def test_a_fork_waits_for_a_first_use_that_needs_a_module_imported_after_us(module, work):
    code = FORK_DURING_A_FIRST_USE.format(prepare=f"import {module}", work=work, waits=True)
    assert not run_python(code).stderr.count("Exception ignored")


@linux_only
def test_a_later_librarys_lock_cannot_deadlock_a_fork():
    prepare = (
        "probes._LONGEST_FORK_WAIT, theirs = 0.01, threading.Lock(); "
        "os.register_at_fork(before=theirs.acquire, after_in_parent=theirs.release)"
    )
    code = FORK_DURING_A_FIRST_USE.format(prepare=prepare, work="theirs.acquire()", waits=False)
    assert not run_python(code).stderr.count("Exception ignored")


def test_a_failed_threaded_call_frees_its_output_at_once(tmp_path, monkeypatch):
    picture(600, 600).save(good := tmp_path / "good.jpg")
    (bad := tmp_path / "bad.jpg").write_bytes(good.read_bytes()[:9000])
    outputs, write = [], native.NativeEngine.write
    ours()(good)
    monkeypatch.setattr(
        native.NativeEngine,
        "write",
        lambda self, plan, out: outputs.append(weakref.ref(out)) or write(self, plan, out),
    )
    torch.set_num_threads(2)
    gc.disable()
    try:
        with pytest.raises(OSError, match="truncated"):
            ours()([good, bad] * 4)
        assert [output() for output in outputs] == [None]
    finally:
        gc.enable()
