"""The mechanisms that the whole package shares."""

import numpy as np
import pytest
import torch
from support import picture
from support.interrupts import interrupt_everywhere

from hf_fastpatch.common.caching import Cache, frozen
from hf_fastpatch.common.equality import difference, identical
from hf_fastpatch.common.probes import fork_lock, probe
from hf_fastpatch.common.wrapping import run_on_copy
from hf_fastpatch.scope import Scope, current_scope


def test_a_cache_is_bounded_and_keeps_only_what_it_may():
    cache = Cache(2)
    assert [cache.get("a", lambda: 1), cache.get("a", lambda: 2)] == [1, 1]
    assert [cache.get("b", lambda n=n: n, keep=bool) for n in (0, 3, 4)] == [0, 3, 3]
    assert [cache.get("c", lambda: 5), cache.get("a", lambda: 6)] == [5, 6]


def test_a_key_is_a_copy_that_tells_types_apart():
    key = frozen(size := {"edges": [1, 2]})
    size["edges"][0] = 3
    assert key == frozen({"edges": [1, 2]}) != frozen(size)
    assert len({frozen([value]) for value in (1, 1.0, True, np.float64(1))}) == 4
    with pytest.raises(TypeError):
        frozen([torch.zeros(1)])


def test_a_probe_runs_once_with_our_wrappers_bypassed():
    runs, key = [], object()
    for _ in range(2):
        assert probe(key, lambda: runs.append(current_scope().bypass) or 7) == 7
    assert runs == [True]
    with pytest.warns(UserWarning, match="it failed"):
        assert probe(object(), lambda: 1 / 0, "it failed") is None


def test_a_time_out_during_a_probe_reaches_the_program_and_is_not_cached():
    errors, key = [TimeoutError()], object()

    def run():
        if errors:
            raise errors.pop()
        return True

    with pytest.raises(TimeoutError):
        probe(key, run)
    assert probe(key, run)


def test_an_interrupted_probe_leaves_nothing_behind():
    for _ in interrupt_everywhere(lambda: probe(object(), bool)):
        assert not fork_lock._is_owned() and current_scope() == Scope()


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (torch.zeros(2), -torch.zeros(2), "differs in 2 values"),
        (torch.zeros(2), torch.zeros(2, dtype=torch.bfloat16), "bfloat16"),
        ({"a": [np.zeros(2)]}, {"a": [np.zeros(3)]}, "['a'][0] is float64 of shape (2,)"),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, "has the items"),
        ([1], (1,), "is a list"),
        (picture(), picture(seed=1), "['pixels']"),
    ],
)
def test_differences(ours, theirs, words):
    assert words in difference(ours, theirs)
    assert identical(ours, ours) and identical(theirs, theirs)


def test_equality_takes_any_strides_and_changes_nothing():
    tensor = torch.full((3, 4), float("nan"))
    assert identical(tensor, tensor[:1].expand(3, 4)) and identical(tensor[:0], tensor[:0])
    assert tensor.untyped_storage().resizable()


def test_a_copy_writes_back_what_the_call_has_set():
    instance = type("Thing", (), {})()
    instance.part = "own"
    run_on_copy(instance, lambda copy: setattr(copy, "seen", copy.part), part="replaced")
    assert vars(instance) == {"part": "own", "seen": "replaced"}


@pytest.mark.platforms
@pytest.mark.parametrize("shape", [(1,), (1, 1), (3, 4)])
def test_tensors_with_a_stride_of_zero_can_be_compared(shape):
    expanded = torch.tensor(1.5).expand(shape)
    assert identical(expanded, torch.full(shape, 1.5))
    assert not identical(expanded, torch.zeros(shape))
