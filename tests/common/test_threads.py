"""The helper threads, after an error or an interrupt at any moment."""

import gc
import threading
import time
import weakref
from concurrent.futures import Future

import numpy as np
import pytest
from support.interrupts import interrupt_everywhere

from hf_fastpatch.common.threads import parallel_map


def test_an_interrupt_leaves_no_lock_held_and_no_helper_working():
    running, outcome = [], Future()

    def work(item):
        if threading.current_thread().name == "hf_fastpatch":
            running.append(item)
            time.sleep(0.003)
            running.pop()
        else:
            time.sleep(0.001)
        return item

    def call():
        assert parallel_map(work, range(3), 2) == [0, 1, 2]

    def interrupt():
        call()
        outcome.set_result([len(running) for _ in interrupt_everywhere(call)])

    threading.Thread(target=interrupt, daemon=True).start()  # so that a hang is a failure
    assert not any(outcome.result(timeout=30))
    call()


@pytest.mark.parametrize("own_error", [ValueError, KeyboardInterrupt])
def test_a_failed_call_keeps_nothing_alive(own_error):
    started, failed = threading.Event(), threading.Event()

    def work(item):
        if threading.current_thread().name == "hf_fastpatch":
            started.wait(30)
            failed.set()
            raise ValueError
        started.set()
        failed.wait(30)
        raise own_error

    items = [np.zeros(1), np.zeros(1)]
    alive = [weakref.ref(item) for item in items]
    gc.disable()
    try:
        try:
            parallel_map(work, items, 2)
        except own_error:
            del items
        assert [item() for item in alive] == [None, None]
    finally:
        gc.enable()
