"""What is known of the files that have decoded without an error. It holds no pixels."""

import pickle
import threading
from collections import OrderedDict
from contextlib import suppress
from typing import Any

_MOST_BYTES = 16 << 20
_ENTRY_BYTES = 256  # besides its facts
_LARGEST_FACTS = 256 << 10  # a file's metadata can run to megabytes


class Seen:
    """The least recently used go first. Facts are kept pickled, so each reader has its own."""

    def __init__(self) -> None:
        self._facts: OrderedDict[bytes, bytes] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: bytes) -> Any:
        with self._lock:
            if (facts := self._facts.get(key)) is not None:
                self._facts.move_to_end(key)
        return pickle.loads(facts) if facts else None

    def add(self, key: bytes, facts: object) -> None:
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            if len(pickled := pickle.dumps(facts)) <= _LARGEST_FACTS and key not in self._facts:
                self._put(key, pickled)

    def never_defer(self, key: bytes) -> None:
        self._put(key, b"")

    def _put(self, key: bytes, facts: bytes) -> None:
        with self._lock:
            if (before := self._facts.pop(key, None)) is not None:
                self._bytes -= len(before) + _ENTRY_BYTES
            self._facts[key] = facts
            self._bytes += len(facts) + _ENTRY_BYTES
            while self._bytes > _MOST_BYTES:
                self._bytes -= len(self._facts.popitem(last=False)[1]) + _ENTRY_BYTES
