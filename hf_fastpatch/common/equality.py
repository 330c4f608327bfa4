"""Exact equality of results: types, the order of keys, shapes and every byte."""

from dataclasses import is_dataclass
from typing import Any


def _differing_values(ours: Any, theirs: Any) -> int:
    """Of two arrays or tensors of one type and shape. NaNs are equal if their bits are."""
    import numpy as np

    words = []
    for array in (ours, theirs):
        if isinstance(array, (np.ndarray, np.generic)):
            array = np.asarray(array)
        else:
            import torch

            as_integer = getattr(torch, f"int{8 * array.itemsize}")
            # Unlike `Tensor.numpy`, this leaves the storage resizable.
            array = np.from_dlpack(array.detach().cpu().resolve_neg().view(as_integer))
        words.append(array.view(f"u{array.itemsize}") if array.dtype.kind == "f" else array)
    return int(np.count_nonzero(words[0] != words[1]))


def _contents(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or by index. None for any other value."""
    if hasattr(value, "keys"):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118 (not all can be iterated)
    if is_dataclass(value):
        return vars(value)
    if hasattr(value, "getbands"):  # a Pillow image
        pixels = {"pixels": value.tobytes(), "palette": value.getpalette()}
        return {"mode": value.mode, "size": value.size, **pixels, "info": value.info}
    is_ragged_array = getattr(value, "dtype", None) == "O"
    return dict(enumerate(value)) if is_ragged_array or isinstance(value, (list, tuple)) else None


def difference(ours: Any, theirs: Any, name: str = "the result") -> str | None:
    """The first difference between two results, in words. None if they are identical."""
    if type(ours) is not type(theirs):
        return f"{name} is a {type(ours).__name__}, and upstream's a {type(theirs).__name__}"
    if (items := _contents(ours)) is not None:
        others = _contents(theirs) or {}
        if list(items) != list(others):
            ours, theirs = (list(c) if hasattr(ours, "keys") else len(c) for c in (items, others))
            return f"{name} has the items {ours}, and upstream's {theirs}"
        found = (difference(items[key], others[key], f"{name}[{key!r}]") for key in items)
        return next(filter(None, found), None)
    if isinstance(ours, bytes):
        return None if ours == theirs else f"{name} differs"
    if not hasattr(ours, "shape"):
        return None if ours == theirs else f"{name} is {ours!r:.60}, and upstream's {theirs!r:.60}"
    first, second = (
        f"{a.dtype} of shape {tuple(a.shape)} on {getattr(a, 'device', 'cpu')}"
        for a in (ours, theirs)
    )
    if first != second:
        return f"{name} is {first}, and upstream's {second}"
    count = _differing_values(ours, theirs)
    return f"{name}, {first}, differs in {count:,} values" if count else None


def identical(ours: Any, theirs: Any) -> bool:
    return difference(ours, theirs) is None
