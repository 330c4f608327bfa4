"""What the image and the video processors share: the course of a call, and saving."""

import copy
from contextlib import ExitStack
from typing import Any, ClassVar

import torch

from ..engines.engine import forced
from ..hub import publishing
from ..report.once import say_once
from . import compat
from .families import Family
from .fusing.job import Job
from .fusing.outlines import SizeRefused
from .fusing.settings import resolve
from .guards import conformance
from .guards.overrides import ClassState, Declined, Doubted, Refused, state_of
from .options import INSTANCE_OPTIONS, Options, applied, refuse_overlap, take_options


def leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list) else [value]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


class FastPatchMixin:
    """Goes before one of upstream's classes. It keeps no state on the instance but the options."""

    output_dtype: torch.dtype | None = None
    cpu_exact: bool | None = None
    input_divisor: float | None = None

    _upstream: ClassVar[Any]
    _family: ClassVar[Family]
    _values_key: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Upstream writes min_pixels and max_pixels into the caller's dict, or into the class's.
        size = kwargs.get("size") or getattr(type(self), "size", None)
        if size is not None:
            kwargs["size"] = copy.copy(size)
        super().__init__(*args, **kwargs)
        compat.forget_options(self, INSTANCE_OPTIONS)

    def to_dict(self) -> dict[str, Any]:
        # A Hub export's classes save upstream's type name too, so that they load without trust.
        exported = type(self).__name__.startswith("FastPatch")
        source = compat.bare(self._upstream, **vars(self)) if exported else self
        saved: dict[str, Any] = self._upstream.to_dict(source)
        for option in INSTANCE_OPTIONS:
            saved.pop(option, None)
        return publishing.as_saved(self, saved)

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        if publishing.is_our_own(cls):
            publishing.register(cls, *args, **kwargs)
        else:  # a subclass is saved with its own module
            cls._upstream.register_for_auto_class.__func__(cls, *args, **kwargs)

    _auto_class = publishing.AutoClass()

    def _gather(self, inputs: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The call's images, or its videos, as a flat list."""
        raise NotImplementedError

    def _job(
        self, state: ClassState, inputs: list[Any], options: Options, kwargs: dict[str, Any]
    ) -> Job:
        raise NotImplementedError

    def _for_upstream(
        self, inputs: list[Any], options: Options, kwargs: dict[str, Any], scope: ExitStack
    ) -> tuple[list[Any], dict[str, Any]]:
        """The inputs and keywords in a form that upstream's own code reads rightly."""
        raise NotImplementedError

    def _decide(self, inputs: list[Any], options: Options, kwargs: dict[str, Any]) -> Job:
        """The checked job. Raises `Declined` where upstream's own code has to run."""
        forced()  # here, so that no check can take its error for a reason to fall back
        state = state_of(type(self))
        state.refuse_overrides(self)
        try:
            job = self._job(state, inputs, options, kwargs)
        except SizeRefused:
            # A later version might be refusing the dry run, and not the picture.
            conformance.check(self, resolve(self, state, kwargs), kwargs, floats=False)
            raise
        conformance.check(self, job.settings, kwargs, job.plan.input_dtype != torch.uint8)
        return job

    def _run(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        options = take_options(self, kwargs)
        if not (inputs := self._gather(inputs, kwargs)):
            return compat.no_result()
        if options.out is not None:
            refuse_overlap(options.out, leaves(inputs))
        try:
            job = self._decide(inputs, options, kwargs)
        except Declined as declined:
            return self._run_declined(declined, inputs, options, kwargs)
        return job.result(options.out)

    def _run_declined(
        self, declined: Declined, inputs: list[Any], options: Options, kwargs: dict[str, Any]
    ) -> Any:
        try:
            result = self._run_upstream(inputs, options, kwargs)
        except (ArithmeticError, RuntimeError, ValueError) as error:
            if isinstance(declined, Doubted):
                raise Refused(declined.refusal) from error
            raise
        if declined.surprising:
            name, reason = type(self).__name__, declined.reason
            message = f"transformers' own code runs for {name}, at its own speed: {reason}."
            say_once(message, topic=state_of(type(self)))
        return result

    def _run_upstream(self, inputs: list[Any], options: Options, kwargs: dict[str, Any]) -> Any:
        with ExitStack() as scope:
            inputs, kwargs = self._for_upstream(inputs, options, kwargs, scope)
            device = None
            if options.cpu_exact and not compat.uses_pillow(self._upstream):
                device = kwargs.get("device", getattr(self, "device", None))
                if device is None:
                    first = leaves(inputs)[0]
                    device = first.device if isinstance(first, torch.Tensor) else "cpu"
                inputs, kwargs = _on_cpu(inputs), {**kwargs, "device": "cpu"}
            result = self._upstream.preprocess(self, inputs, **kwargs)
        if self._values_key in result:
            result[self._values_key] = applied(options, result[self._values_key], device)
        return result

    def _pass_through(self, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Upstream's call on the inputs as they are, which a compiler can trace."""
        options = take_options(self, kwargs)
        if options.input_divisor:
            inputs = _divided(inputs, options.input_divisor)
        result = self._upstream.preprocess(self, inputs, *args, **kwargs)
        for key in ("pixel_values", "pixel_values_videos"):
            if key in result:
                result[key] = applied(options, result[key])
        return result


def _divided(inputs: Any, divisor: float) -> Any:
    if isinstance(inputs, (list, tuple)):
        return [_divided(item, divisor) for item in inputs]
    if not isinstance(inputs, torch.Tensor):
        raise ValueError("under torch.compile, input_divisor takes only tensors")
    return inputs.float() / divisor if inputs.dtype == torch.uint8 else inputs
