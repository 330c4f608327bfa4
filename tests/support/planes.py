"""Parity for the fused classes that return whole pictures or tiles."""

import numpy as np
import pytest
import torch

from hf_fastpatch.common.equality import identical
from hf_fastpatch.processors import compat
from hf_fastpatch.processors.classes import ours_for
from hf_fastpatch.processors.families import family_named
from support import assert_engine


def named(model, kind="Image"):
    family = family_named(f"{model}{kind}Processor")
    return (family and compat.class_of(family)) or pytest.skip("this version lacks the class")


def outcome(processor, inputs, **kwargs):
    try:
        return processor(inputs, **kwargs)
    except Exception as error:
        return error


def strides_of(value):
    """The order of the axes in memory, which a convolution's last bits follow."""
    if isinstance(value, (np.ndarray, torch.Tensor)) and value.dtype != object:
        tensor = torch.as_tensor(value)
        return sorted((a for a in range(tensor.ndim) if tensor.shape[a] > 1), key=tensor.stride)
    items = value.values() if hasattr(value, "keys") else value
    return [strides_of(item) for item in items] if hasattr(value, "__len__") else None


def assert_parity(cls, inputs, engine="native", clean=None, config=None, **kwargs):
    expected = outcome(cls(**config or {}), inputs if clean is None else clean, **kwargs)
    ours = ours_for(cls)(**config or {})
    actual = outcome(ours, inputs, **kwargs)
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected)), (actual, expected)
        return expected
    assert identical(actual, expected)
    assert strides_of(actual) == strides_of(expected)
    if engine:
        assert_engine(ours, inputs, engine, **kwargs)
    return actual
