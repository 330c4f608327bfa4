"""The helper threads, after an error or an interrupt at any moment."""

import gc
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
from support.interrupts import interrupt_everywhere

from hf_fastpatch.common.threads import parallel_map
from hf_fastpatch.scope import Scope, current_scope, upstream_only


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


@pytest.mark.platforms
def test_a_scope_reaches_our_helpers_and_no_other_thread():
    """Free-threaded Python gives each new thread a copy of the context, as is done here."""
    both = threading.Barrier(2, timeout=30)

    def on_each_thread(_):
        both.wait()
        return current_scope().bypass

    def call():
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(copy_context().run, current_scope).result() == Scope()
        assert parallel_map(on_each_thread, range(2), 2) == [True, True]

    upstream_only(call)
    assert parallel_map(on_each_thread, range(2), 2) == [False, False]
