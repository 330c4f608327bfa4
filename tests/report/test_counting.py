"""`stats` and the logger."""

import logging
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import pytest
from support import linux_only

from hf_fastpatch.report import counting, ledger
from hf_fastpatch.report.counting import note, stats


@pytest.fixture(autouse=True)
def nothing_counted(monkeypatch, caplog):
    monkeypatch.setattr(counting, "_counts", {})
    monkeypatch.setattr(counting, "_reasons", {})
    caplog.set_level(logging.INFO, "hf_fastpatch")


def output_of(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    return done.stdout + done.stderr


def test_calls_add_up():
    assert str(stats()) == "#  route  engine  reason  calls  pictures  seconds"
    note("A", "native", None, 2, 0.25)
    earlier = stats()
    note("A", "upstream", "why", 1, 1.0)
    note("A", "native", None, 3, 0.5)
    assert str(stats()).splitlines()[1:] == [
        "0  A      native    -       2      5         0.7500",
        "1  A      upstream  why     1      1         1.0000",
    ]
    assert earlier[0].pictures == earlier[0]["pictures"] == 2


def test_one_line_for_each_route_and_each_reason(caplog):
    for _ in range(2):
        note("A", "native", None, 1, 0)
        note("A", "triton", None, 1, 0)
        note("A", "portable", "100%s", 1, 0)
        note("B\x1b", "upstream", "two\nlines", 1, 0)
    assert caplog.record_tuples == [
        ("hf_fastpatch", logging.INFO, "A first ran on the native engine"),
        ("hf_fastpatch", logging.INFO, "A fell back on the portable engine: 100%s"),
        ("hf_fastpatch", logging.INFO, r"B\x1b first ran on upstream's code: two\nlines"),
    ]


def test_reasons_are_bounded_and_no_call_is_lost(caplog):
    for number in range(1000):
        note("A", "upstream", f"size {number}", 1, 0)
    assert len(stats()) == len(caplog.records) == 33
    assert astuple(stats()[-1]) == ("A", "upstream", "other reasons", 968, 968, 0)


def test_threads_lose_nothing(caplog):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            pool.map(lambda _: [note("A", "native", None, 2, 1) for _ in range(5000)], range(8))
    finally:
        sys.setswitchinterval(interval)
    assert list(map(astuple, stats())) == [("A", "native", None, 40000, 80000, 40000)]
    assert len(caplog.records) == 1


@linux_only
def test_a_forked_child_starts_from_zero_even_while_a_thread_counts():
    code = """
        import os, threading, warnings
        from hf_fastpatch.report import counting
        warnings.simplefilter("ignore", DeprecationWarning)
        counting.note("A", "native", None, 5, 0)
        (thread := threading.Thread(target=counting.ledger.lock.acquire)).start()
        thread.join()
        if os.fork() == 0:
            counting.note("A", "native", None, 1, 0)
            print([record.pictures for record in counting.stats()])
        else:
            os.wait()
    """
    assert output_of(code) == "[1]\n"


def test_counting_is_silent_and_light():
    code = """
        import sys
        from hf_fastpatch.report import counting, summary, watcher
        counting.note("A", "upstream", "why", 1, 0)
        print({"numpy", "torch", "PIL"} & set(sys.modules))
    """
    assert output_of(code) == "set()\n"


@pytest.mark.platforms
def test_eight_threads_lose_no_count_in_the_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv(ledger.VARIABLE, str(tmp_path))
    monkeypatch.setattr(ledger, "_pages", {})
    monkeypatch.setattr(ledger, "_counters", {})

    def count(_):
        for number in range(20_000):
            ledger.add("A", ledger.ON_PURPOSE, str(number % 20), 1)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(count, range(8)))
    assert [entry[3] for entry in ledger.entries(tmp_path)] == [8000] * 20
